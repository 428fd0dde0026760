"""AdaptDL's side of `adaptdl_comparison`: JSON requests on stdin, JSON responses on stdout."""

import json
import sys
import time

import numpy as np
from adaptdl import goodput


def fit_params(timings: list[list[float]]) -> dict:
    columns = np.array(timings)
    start_time = time.process_time()
    params = goodput.fit_perf_params(*columns)
    return {"params": params, "seconds": time.process_time() - start_time}


def compute_loss(params: list[float], timings: list[list[float]]) -> float:
    return goodput._obj_fn(params, *np.array(timings))


def optimize_goodput(
    function_arguments: list, node_counts: list[int], replica_counts: list[int], limits: list
) -> list:
    function = goodput.GoodputFunction(*function_arguments)
    optimum = function.optimize(np.array(node_counts), np.array(replica_counts), *limits)
    return [column.tolist() for column in optimum]


if __name__ == "__main__":
    handlers = {
        handler.__name__: handler for handler in (fit_params, compute_loss, optimize_goodput)
    }
    json.dump([handlers[sys.argv[1]](*request) for request in json.load(sys.stdin)], sys.stdout)
