"""A `TrialRunner` that simulates a training script and uses the real `TrialEvaluator`."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from psstrategy.autotune.config import parse_config
from psstrategy.autotune.evaluator import TrialEvaluator
from psstrategy.autotune.search import run_search
from psstrategy.autotune.space import ProcessLimits
from psstrategy.autotune.trial import Trial
from psstrategy.autotune.trial_config import TrialConfig

SAMPLE_COUNT, BATCH_SIZE = 64_000, 128


def compute_step_seconds(config):
    seconds_per_mode = {"sync": 0.003 * config.worker_count, "half-async": 0.003}
    communication_seconds = seconds_per_mode.get(config.mode, 0.0005)
    server_seconds = 0.001 * (config.server_count - 1)
    return 0.003 + 7e-5 * config.batch_size + communication_seconds + server_seconds


def compute_progress(config, sample_count):
    """Return the progress relative to the baseline's run. Averaging and geo intervals reduce it."""
    averaged_count = config.worker_count if config.mode in ("sync", "geo") else 1
    geo_interval = config.mode_parameter if config.mode == "geo" else 0
    staleness_penalty = 1 + 0.002 * geo_interval * (config.worker_count - 1)
    efficiency = (128 + BATCH_SIZE) / (128 + config.batch_size * averaged_count)
    return sample_count / SAMPLE_COUNT * efficiency / staleness_penalty


def compute_loss(config, sample_count):
    return 0.2 + 0.5 / (1 + 4 * compute_progress(config, sample_count))


def compute_exact_cost(config):
    """Return the seconds to the baseline's final loss, or infinity if the script ends first."""
    samples_to_target = SAMPLE_COUNT / compute_progress(config, SAMPLE_COUNT)
    throughput = config.worker_count * config.batch_size / compute_step_seconds(config)
    return samples_to_target / throughput if samples_to_target <= SAMPLE_COUNT else math.inf


@dataclasses.dataclass
class SimulatedRunner:
    compute_step_seconds: Callable = compute_step_seconds
    compute_loss: Callable = compute_loss
    get_logged_metrics: Callable = lambda config: {}
    compute_score: Callable | None = None
    """Every worker logs it as auc, after each eighth of the run."""
    should_fail: Callable = lambda config: False
    noise: float = 0.0
    seed: int = 0
    max_parallel_trials: int = 1
    uses_job_batches: bool = True

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.trials = []
        self.parallel_trial_counts = []

    def count_parallel_trials(self, configs):
        return min(self.max_parallel_trials, len(configs))

    def run_trials(self, requests):
        self.parallel_trial_counts.append(len(requests))
        self.trials += [self.simulate_trial(request) for request in requests]
        return self.trials[-len(requests) :]

    def simulate_trial(self, request):
        batch_size = request.config.batch_size or BATCH_SIZE
        config = dataclasses.replace(request.config, batch_size=batch_size)
        if self.should_fail(config):
            cause = "worker 0 exited with status 1: ValueError: simulated"
            return Trial(request.config, "failed", cause)
        round_size = batch_size * config.worker_count
        samples = np.append(np.arange(round_size, SAMPLE_COUNT, round_size), SAMPLE_COUNT)
        times = samples / round_size * self.compute_step_seconds(config)
        times *= self.rng.lognormal(0, self.noise)
        losses = np.broadcast_to(self.compute_loss(config, samples), samples.shape)
        steps = np.column_stack([np.arange(len(samples)) + 1, losses, samples, times])
        evaluation_steps = steps[np.searchsorted(samples, np.linspace(0, SAMPLE_COUNT, 9)[1:])]
        evaluator, now = TrialEvaluator(request, self.options), 0.0
        trace = evaluator.trace
        trace.uses_job_batches, trace.batch_size = self.uses_job_batches, batch_size
        window = {"time": 0, "batch_size": 0, "data": 0, "compute": 0, "transfer": 0, "wait": 0}
        while not evaluator.should_stop() and now < times[-1]:
            now += 0.25
            trace.add_steps(steps[times <= now], [window])
            for step, _, sample_count, time in evaluation_steps if self.compute_score else ():
                for rank in range(config.worker_count if time <= now else 0):
                    score = self.compute_score(config, sample_count)
                    trace.add_logged_value(rank, int(step), "auc", score)
        logged_metrics = self.get_logged_metrics(config) if now >= times[-1] else {}
        return dataclasses.replace(evaluator.make_result(logged_metrics, None), wall_seconds=now)

    def run_search(self, space=None, **options):
        tuner_config = parse_config({**(space or {}), "autotuning": options})
        self.options = tuner_config.options
        return run_search(tuner_config, ProcessLimits(4, 2), TrialConfig(), self, seed=self.seed)
