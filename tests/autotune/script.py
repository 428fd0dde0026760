"""A least-squares training script for real trials. Its flags inject faults."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import numpy as np

import psstrategy as ps

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="none")
parser.add_argument("--deepspeed_config")
parser.add_argument("--save", action="store_true")
args = parser.parse_args()
config = json.loads(Path(args.deepspeed_config).read_text()) if args.deepspeed_config else {}

features = np.random.default_rng(0).standard_normal((320, 4), "float32")
with ps.connect() as job:
    weights = job.dense("weights", np.zeros(4, "float32"), ps.optim.SGD(lr=0.02))
    for step, batch in enumerate(job.batches(len(features), 16)):
        if step == 3 and job.rank == 0:
            if args.fault == "raise":
                raise RuntimeError("injected fault")
            if args.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if args.fault == "hang":
                time.sleep(1000)
        time.sleep(config.get("delay", 0.001))
        errors = features[batch] @ weights.pull() - features[batch].sum(1)
        job.push({weights: features[batch].T @ errors / len(batch)}, loss=np.mean(errors**2))
    if args.save:
        job.save()
    print(f"no error here: {step + 1} steps in {job.strategy.mode} with {config}")
