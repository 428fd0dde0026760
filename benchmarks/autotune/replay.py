"""Replay searches over the runs of `benchmarks.autotune.record`.

    python -m benchmarks.autotune.replay DIRECTORY [--seeds 30] [--workloads NAME...]

The real `TrialEvaluator` receives the recorded steps at the launcher's poll interval, so trials
stop where they would in a live search. A trial is a random run of its configuration, with its times
scaled by random noise. Its wall time is that run's start-up and shut-down plus its training up to
the stop. A configuration's true cost is the median over its runs.
"""

import argparse
import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.autotune.record import SPACES, get_baseline_config, read_index
from psstrategy.advice import find_steady_intervals
from psstrategy.autotune.config import parse_config
from psstrategy.autotune.evaluator import TrialEvaluator
from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.search import run_search
from psstrategy.autotune.space import ProcessLimits
from psstrategy.autotune.trial import Trial, TrialRequest
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.launch.supervision.poller import POLL_INTERVAL_SECONDS
from psstrategy.runs import Run

NEAR_OPTIMAL_RATIO = 1.1


class RecordedRun:
    def __init__(self, run_directory: Path, wall_seconds: float) -> None:
        run = Run.load(run_directory)
        self.wall_seconds = wall_seconds
        self._steps = run.steps[["step", "loss", "samples", "time"]].to_numpy()
        self._timings = run.timings.groupby("rank").head(1).to_dict("records")
        self._strategy = run.parameters["strategy"]
        self._steady_interval = find_steady_intervals(run)[-1]

    def replay_trial(self, request: TrialRequest, time_scale: float = 1.0) -> Trial:
        evaluator, steps = TrialEvaluator(request, AutotuningOptions()), self._steps.copy()
        start_time, end_time = steps[[0, -1], 3]
        times = steps[:, 3] = start_time + (steps[:, 3] - start_time) * time_scale
        trace, now = evaluator.trace, start_time
        trace.strategy, trace.uses_job_batches = self._strategy, True
        while not evaluator.should_stop() and now < times[-1]:
            now = min(now + POLL_INTERVAL_SECONDS, times[-1])
            trace.add_steps(steps[times <= now], self._timings)
        trial = evaluator.make_result({}, self._steady_interval)
        return dataclasses.replace(trial, wall_seconds=self.wall_seconds - end_time + now)


RunsPerConfig = dict[TrialConfig, list[RecordedRun]]


class ReplayRunner:
    """A `TrialRunner` over recorded runs."""

    def __init__(self, runs_per_config: RunsPerConfig, noise: float, seed: int) -> None:
        self._runs_per_config, self._noise = runs_per_config, noise
        self._rng = np.random.default_rng(seed)
        self.total_seconds = 0.0

    def count_parallel_trials(self, configs: Sequence[TrialConfig]) -> int:
        return 1

    def run_trials(self, requests: Sequence[TrialRequest]) -> list[Trial]:
        [request] = requests
        runs = self._runs_per_config[request.config]
        run = runs[self._rng.integers(len(runs))]
        trial = run.replay_trial(request, self._rng.lognormal(0, self._noise))
        self.total_seconds += trial.wall_seconds
        return [trial]


def load_runs(directory: Path, workload: str) -> RunsPerConfig:
    runs_per_config: RunsPerConfig = defaultdict(list)
    for entry in read_index(directory, workload):
        run = RecordedRun(directory / entry["run"], entry["seconds"])
        runs_per_config[TrialConfig.from_record(entry["config"])].append(run)
    return runs_per_config


def get_median_trial(runs: list[RecordedRun], request: TrialRequest) -> Trial:
    trials = [run.replay_trial(request) for run in runs]
    return sorted(trials, key=lambda trial: trial.ranking_cost)[len(trials) // 2]


def print_reference_trials(trials: list[Trial], baseline: Trial) -> None:
    def get_throughput(trial: Trial) -> float:
        return trial.throughput or 0

    valid_trials = [trial for trial in trials if trial.is_ranked]
    for label, trial in {
        "default": baseline,
        "best": min(trials, key=lambda trial: trial.ranking_cost),
        "highest throughput": max(trials, key=get_throughput),
        "highest throughput that meets the target": max(valid_trials, key=get_throughput),
    }.items():
        result = f"{trial.ranking_cost:.2f} s" if trial.is_ranked else trial.cause
        print(f"  {label}: {trial.config}: {result}")


def report_workload(directory: Path, workload: str, seed_count: int, noise: float) -> None:
    runs_per_config, baseline = load_runs(directory, workload), get_baseline_config(workload)
    target = get_median_trial(runs_per_config[baseline], TrialRequest(baseline, math.inf)).target
    median_trials = {
        config: get_median_trial(runs, TrialRequest(config, math.inf, target))
        for config, runs in runs_per_config.items()
    }
    costs = {config: trial.ranking_cost for config, trial in median_trials.items()}
    best_cost = min(costs.values())
    near_optimal = {config for config in costs if costs[config] <= NEAR_OPTIMAL_RATIO * best_cost}
    exhaustive_seconds = sum(
        statistics.mean(run.wall_seconds for run in runs) for runs in runs_per_config.values()
    )
    print(
        f"\n{workload}: {len(costs)} configurations in {exhaustive_seconds:.0f} s, "
        f"{len(near_optimal)} within 10%"
    )
    print_reference_trials(list(median_trials.values()), median_trials[baseline])

    tuner_config, limits = parse_config(SPACES[workload]), ProcessLimits(baseline.worker_count, 1)
    runners = [ReplayRunner(runs_per_config, noise, seed) for seed in range(seed_count)]
    results = [
        run_search(tuner_config, limits, baseline, runner, seed=seed)
        for seed, runner in enumerate(runners)
    ]
    selected_costs = np.array([costs[result.best] for result in results])
    cost_ratios = selected_costs / best_cost
    time_fractions = [runner.total_seconds / exhaustive_seconds for runner in runners]
    print(
        f"  model_based: within 10% for {np.sum(cost_ratios <= NEAR_OPTIMAL_RATIO)} of "
        f"{seed_count} seeds, median {np.median(cost_ratios) - 1:.1%} and worst "
        f"{cost_ratios.max() - 1:.1%} above the best; "
        f"{np.median(costs[baseline] / selected_costs):.2f}x the default; "
        f"{np.mean([len(result.trials) - 1 for result in results]):.1f} trials; "
        f"{np.mean(time_fractions):.1%} of the exhaustive time, at most {max(time_fractions):.1%}"
    )
    # A search that found no near-optimal configuration counts as trying the whole space.
    trial_counts = [
        next(
            (count for count, trial in enumerate(trials, 1) if trial.config in near_optimal),
            len(costs) - 1,
        )
        for trials in (result.trials[1:] for result in results)
    ]
    # In a random order, the first of k among n has the mean position (n + 1) / (k + 1).
    random_count = len(costs) / (len(near_optimal) + 1)
    print(
        f"  trials to the first within 10%: {np.mean(trial_counts):.1f}, random {random_count:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory with the recorded runs")
    parser.add_argument("--seeds", type=int, default=30, help="searches per workload")
    parser.add_argument("--workloads", nargs="+", choices=SPACES, default=list(SPACES))
    parser.add_argument(
        "--noise", type=float, default=0.03, help="relative noise of a trial's time"
    )
    args = parser.parse_args()
    for workload in args.workloads:
        report_workload(args.directory, workload, args.seeds, args.noise)


if __name__ == "__main__":
    main()
