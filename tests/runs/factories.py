"""Synthetic polls and run records."""

import json

import numpy as np

from psstrategy.runs.record import RunRecorder

EPOCH = 1_700_000_000.0


def make_poll(steps=(), *, generation=1, first_step=0, status=None, workers=2, **poll_lists):
    """`steps` are rows, or step numbers that get a loss of 1 / step and 10 ms each."""
    rows = [
        [step, 1 / step, step * 64, EPOCH + step / 100, 0] if isinstance(step, int) else step
        for step in steps
    ]
    server = {"index": 0, "state": "up", "memory_bytes": 90 << 20, "peak_memory_bytes": 100 << 20}
    server |= {"busy_seconds": 1.5, "bytes_in": 10, "bytes_out": 20}
    server["tables"] = {"clicks": {"rows": 7, "bytes": 448}}
    worker = {"state": "running", "steps": 5, "samples": 160, "peak_memory_bytes": 200 << 20}
    worker["seconds"] = {"data": 0.1, "compute": 0.6, "transfer": 0.2, "wait": 0.1}
    default_status = {
        "state": "running",
        "generation": generation,
        "first_step": first_step,
        "step": rows[-1][0] if rows else first_step,
        "samples": rows[-1][2] if rows else 0,
        "loss": rows[-1][1] if rows else None,
        "strategy": {"mode": "sync"},
        "mode": "sync",
        "fold": 1,
        "batch_size": 32,
        "checkpoint": None,
        "servers": [server],
        "workers": [worker | {"rank": rank} for rank in range(workers)],
    }
    empty_lists = {"timings": [], "metrics": [], "events": []}
    return {"status": default_status | (status or {}), "steps": rows} | empty_lists | poll_lists


def make_timing_window(rank, workers=2, time=EPOCH + 1):
    sizes = {"workers": workers, "servers": 1, "nodes": 1, "batch_size": 32, "fold": 1}
    phases = {"data": 0.02, "compute": 0.15, "transfer": 0.02 * workers, "wait": 0.03}
    work = {"steps": 25, "samples": 800, "bytes": 9}
    return {"time": time, "rank": rank} | sizes | phases | work


def make_event(kind, time=EPOCH, message=""):
    return {"time": time, "kind": kind, "message": message}


def create_recorder(run_dir, workers=2):
    return RunRecorder(run_dir, command=["train.py"], workers=workers, servers=1)


def write_training_run(
    run_dir,
    *,
    mode="async",
    workers=2,
    samples=128_000,
    seed=0,
    loss_factor=1.0,
    time_factor=1.0,
    jitter=0.05,
    outcome="finished",
    **poll_lists,
):
    """Record a run whose noisy loss decreases with the sample count, as in a real job."""
    rng = np.random.default_rng(seed)
    global_batch_size = 32 * (workers if mode == "sync" else 1)
    cumulative_samples = np.arange(global_batch_size, samples + 1, global_batch_size)
    loss = loss_factor * (0.4 + 0.3 * np.exp(-cumulative_samples / 15_000))
    loss *= 1 + rng.normal(0, 0.6 / global_batch_size**0.5, len(cumulative_samples))
    times = EPOCH + np.cumsum(
        time_factor * global_batch_size / 1e4 * rng.lognormal(0, jitter, len(cumulative_samples))
    )
    rows = [
        [step, *row, 0 if mode == "sync" else step % workers]
        for step, row in enumerate(zip(loss, cumulative_samples.tolist(), times, strict=True), 1)
    ]
    poll_lists = {"events": [make_event("joined")]} | poll_lists
    poll_lists.setdefault("timings", [make_timing_window(rank, workers) for rank in range(workers)])
    status = {"mode": mode, "strategy": {"mode": mode}} | poll_lists.pop("status", {})
    recorder = create_recorder(run_dir, workers)
    recorder.record_poll(make_poll(rows, workers=workers, status=status, **poll_lists))
    if outcome:
        recorder.close(outcome)
    return run_dir


def write_external_log(
    prefix, loss=(4, 3, 2, 1), *, steps=None, times=100, memory=(100, 100), **overrides
):
    """Write a run as ModelLink's parser does. A parameter whose value is None is omitted."""
    steps = range(1, len(loss) + 1) if steps is None else steps
    rows = zip(steps, loss, np.broadcast_to(times, len(loss)), strict=True)
    parameters = {"global_batch_size": 8, "seq_length": 1024, "world_size": 2} | overrides
    texts = {
        "loss.tsv": "step\tloss\titer_time\n"
        + "".join("{}\t{}\t{}\n".format(*row) for row in rows),
        "memory.tsv": "rank_id\tmemory\n"
        + "".join("{}\t{}\n".format(*row) for row in enumerate(memory)),
        "parameters.json": json.dumps(
            {key: value for key, value in parameters.items() if value is not None}
        ),
    }
    for name, text in texts.items():
        prefix.with_name(f"{prefix.name}_{name}").write_text(text)
    return prefix
