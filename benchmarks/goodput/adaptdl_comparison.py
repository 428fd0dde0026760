"""Compare the goodput function and the step time fits with AdaptDL 0.2.11.

    python -m benchmarks.goodput.adaptdl_comparison TRACES

TRACES has one directory per model, with Pollux's placements.csv and scalability.csv. AdaptDL is
installed into a separate environment. Its NumPy version requires Python 3.11.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import environments
from psstrategy.goodput import GoodputFunction, PerfParams, StepTimeModel, fit_perf_params
from tests.support.step_time_traces import compute_held_out_error, make_training_masks, read_trace

REQUIREMENTS = ["adaptdl==0.2.11", "numpy<1.24", "autograd==1.6.2"]


def call_adaptdl(interpreter: Path, function_name: str, requests: list) -> list:
    """Call a function of `adaptdl_peer` once per argument list in `requests`."""
    process = subprocess.run(
        [interpreter, Path(__file__).with_name("adaptdl_peer.py"), function_name],
        input=json.dumps(requests, default=np.ndarray.tolist),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(process.stdout)


def time_fit(fit: Callable, timings: np.ndarray) -> tuple:
    """Return the fitted model and the CPU milliseconds."""
    start_time = time.process_time()
    return fit(*timings), 1000 * (time.process_time() - start_time)


def compare_goodput(interpreter: Path, seed: int) -> None:
    """Run both optimizers on random parameters, and evaluate psstrategy at AdaptDL's optima."""
    rng = np.random.default_rng(seed)
    replica_counts = np.arange(1, 33)
    node_counts = (replica_counts + 3) // 4
    requests = [
        (
            (rng.gamma(2, [0.05, 5e-4, 0.1, 0.01, 0.02, 0.005, 1]), rng.gamma(2, [1, 10]), 128),
            node_counts,
            replica_counts,
            limits,
        )
        for _ in range(100)
        for limits in [(), (4096,), (4096, (32, 256)), (16384, (32, 256), True)]
    ]
    responses = call_adaptdl(interpreter, "optimize_goodput", requests)
    differences, ratios = [], []
    for (arguments, *_, limits), (peer_goodput, *optimum) in zip(requests, responses, strict=True):
        function = GoodputFunction(*arguments)
        goodput = function(node_counts, replica_counts, *optimum)
        differences.append(np.abs(goodput / peer_goodput - 1))
        ratios.append(function.optimize(node_counts, replica_counts, *limits)[0] / peer_goodput)
    print(
        f"Goodput at {np.size(differences)} points: "
        f"largest relative difference {np.max(differences):.1e}"
    )
    print(f"optimize, psstrategy / AdaptDL: from {np.min(ratios):.6f} to {np.max(ratios):.3f}\n")


def compare_fits(interpreter: Path, trace: np.ndarray, masks: list[np.ndarray]) -> pd.DataFrame:
    rows, loss_requests = [], []
    training_sets = [trace[:, mask] for mask in masks]
    responses = call_adaptdl(interpreter, "fit_params", [[timings] for timings in training_sets])
    for mask, timings, response in zip(masks, training_sets, responses, strict=True):
        params, params_ms = time_fit(fit_perf_params, timings)
        model, model_ms = time_fit(StepTimeModel.fit, timings)
        peer_params = PerfParams(*response["params"])
        low, high, _ = model.interval(*trace[:3, ~mask])
        measured = trace[4, ~mask]
        loss_requests += [(params, timings), (peer_params, timings)]
        rows.append(
            {
                "AdaptDL ms": 1000 * response["seconds"],
                "formula ms": params_ms,
                "AdaptDL %": 100 * compute_held_out_error(peer_params, trace, mask),
                "formula %": 100 * compute_held_out_error(params, trace, mask),
                "model %": 100 * compute_held_out_error(model, trace, mask),
                "covered %": 100 * np.mean((low <= measured) & (measured <= high)),
                "model ms": model_ms,
            }
        )
    responses = call_adaptdl(interpreter, "compute_loss", loss_requests)
    losses, peer_losses = np.reshape(responses, (-1, 2)).T
    return pd.DataFrame(rows).assign(excess_loss=losses - peer_losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--draws", type=int, default=30, help="draws of each random split")
    parser.add_argument("--seed", type=int, default=2021)
    environments.add_cache_argument(parser)
    args = parser.parse_args()
    directories = sorted(path.parent for path in args.traces.glob("*/placements.csv"))
    if not directories:
        parser.error(f"{args.traces} has no directory with a placements.csv")
    traces = {directory.name: read_trace(directory) for directory in directories}
    interpreter = environments.ensure_environment(
        args.cache.absolute() / "adaptdl", REQUIREMENTS, share_torch=False
    )

    compare_goodput(interpreter, args.seed)
    fit_perf_params(1, 1, 1, 1, 1)  # Imports SciPy, which is excluded from both sides' times.
    fits = pd.concat(
        {
            (split, name): compare_fits(interpreter, trace, masks)
            for name, trace in traces.items()
            for split, masks in make_training_masks(trace, args.draws, args.seed).items()
        }
    )
    excess_loss = fits.pop("excess_loss")
    print(f"fit_perf_params, psstrategy's loss minus AdaptDL's in {len(fits)} fits: ", end="")
    print(f"from {excess_loss.min():.1e} to {excess_loss.max():.1e}\n")
    table = fits.groupby(level=[0, 1]).mean()
    for split, means in table.groupby(level=0).mean().iterrows():
        table.loc[(split, "~mean"), :] = means  # The tilde sorts it last.
    table.insert(2, "speed-up", table["AdaptDL ms"] / table["formula ms"])
    table.insert(6, "error ratio", table["model %"] / table["AdaptDL %"])
    print(table.sort_index().rename({"~mean": "mean"}).round(2).to_string())


if __name__ == "__main__":
    main()
