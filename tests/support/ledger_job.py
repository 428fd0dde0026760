"""A training script whose model is a ledger: one counter per sample, incremented by its push."""

import argparse
import json
import os
import socket
import time

import numpy as np

import psstrategy as ps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=600)
    parser.add_argument("--compute-seconds", type=float, default=0, help="simulated time per batch")
    parser.add_argument("--note", default="", help="text to echo in the result")
    args = parser.parse_args()
    with ps.connect() as job:
        ledger = job.dense("ledger", np.zeros(args.samples, "float32"), ps.optim.SGD(lr=1))
        for batch in job.batches(args.samples, batch_size=10):
            time.sleep(args.compute_seconds)
            gradient = np.zeros(args.samples, "float32")
            gradient[batch] = -1
            job.push({ledger: gradient}, loss=1)
        entries, counts = np.unique(ledger.pull(), return_counts=True)
        result = {
            "rank": job.rank,
            "host": socket.gethostname(),
            "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "tls": any("BEGIN CERTIFICATE" in value for value in os.environ.values()),
            "note": args.note,
            "ledger": list(zip(entries.tolist(), counts.tolist(), strict=True)),
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
