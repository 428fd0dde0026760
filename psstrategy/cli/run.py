"""Run a training script. Servers and workers are started, monitored and restarted.

Workers' output passes through. Progress and the summary go to stderr.

Examples:
  psstrategy run --workers 2 --servers 2 train.py --epochs 3
  psstrategy run --workers 4 --strategy geo:50 --checkpoint-dir saved train.py
  psstrategy run --autotuning tune train.py
  psstrategy run --hostfile hosts --checkpoint-dir /shared/saved train.py
"""

import argparse
import contextlib
import sys

from psstrategy.launch import JobSpec, arguments, job_spec, run_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if args.autotuning:
        return _run_autotuning(args)
    if args.config:
        raise ValueError("--config requires --autotuning tune or --autotuning run")
    spec = job_spec(args)
    if args.dry_run:
        from psstrategy.launch.reporting.plan import describe_plan

        print(describe_plan(spec))
        return 0
    return _run_training(spec, args)


def _run_autotuning(args: argparse.Namespace) -> int:
    from psstrategy.autotune import Autotuner
    from psstrategy.autotune.trial_job import TrialInterrupted

    tuner = Autotuner(args, arguments.select_resources(args))
    if args.dry_run:
        print(tuner.describe_plan())
        return 0
    try:
        tuner.tune()
    except TrialInterrupted as interruption:
        return interruption.exit_code
    print(tuner.summary, end="", flush=True)
    return _run_training(tuner.get_best_job_spec(), args) if args.autotuning == "run" else 0


def _run_training(spec: JobSpec, args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        on_poll = None
        if args.metrics_port is not None:
            from psstrategy.runs.prometheus import MetricsEndpoint

            endpoint = stack.enter_context(MetricsEndpoint(args.metrics_port))
            print(f"psstrategy: metrics at {endpoint.url}", file=sys.stderr)
            on_poll = endpoint.record_poll
        outcome = run_job(spec, quiet=args.quiet, echo=True, on_poll=on_poll)
    if outcome.error:
        print(f"psstrategy: {outcome.state}: {outcome.error}", file=sys.stderr)
    if outcome.state == "failed":
        if checkpoint := outcome.status["checkpoint"]:
            location = f"step {checkpoint['step']:,} in {outcome.status['checkpoint_dir']}"
            print(f"psstrategy: the latest checkpoint is {location}", file=sys.stderr)
        print(f"psstrategy: the logs are in {outcome.run_dir / 'logs'}", file=sys.stderr)
    return outcome.exit_code
