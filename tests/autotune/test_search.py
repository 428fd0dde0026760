from dataclasses import replace

import numpy as np
import pytest

from psstrategy.autotune.summary import format_summary
from psstrategy.autotune.surrogate import SurrogateModel
from psstrategy.autotune.trace import TrialTrace
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.errors import JobError
from tests.autotune import simulation
from tests.autotune.simulation import SAMPLE_COUNT, SimulatedRunner, compute_exact_cost

SMALL_SPACE = {"mode": ["sync", "async"], "workers": [1, 4], "batch_size": [64, 128, 512]}
EXHAUSTIVE = {"tuner_type": "gridsearch", "tuner_early_stopping": 0}


@pytest.mark.parametrize("seed", range(3))
def test_model_finds_best_config_of_default_space_in_few_trials(seed):
    result = SimulatedRunner(noise=0.02, seed=seed).run_search()
    best_cost = compute_exact_cost(TrialConfig("async", 4, 1, 64))
    assert result.space_size == 8 * 3 * 2 * 3 * 2
    assert compute_exact_cost(result.best) <= 1.1 * best_cost
    assert len(result.trials) <= 12


def test_model_learns_that_a_promising_mode_is_slow():
    def compute_step_seconds(config):
        return simulation.compute_step_seconds(config) * (1 if config.mode == "half-async" else 5)

    space = {"mode": ["sync", "async", "half-async", "geo"], "workers": "auto", "servers": [1, 2]}
    result = SimulatedRunner(compute_step_seconds).run_search(space)
    assert (result.best.mode, result.best.worker_count) == ("half-async", 4)


def test_small_loss_excess_penalizes_similar_configs_less_than_large_one():
    result = SimulatedRunner().run_search({"mode": ["async"], "workers": [4]}, **EXHAUSTIVE)
    (baseline, trial), target = result.trials, result.target

    def predict_relative_samples(relative_excess):
        worse_trial = replace(trial, state="worse", loss=target.loss * (1 + relative_excess))
        model = SurrogateModel(
            [baseline, worse_trial], target, [replace(trial.config, server_count=2)]
        )
        return np.exp(model.log_samples_to_pass.mean[0]) / target.sample_count

    assert predict_relative_samples(0.0005) < 1.05 < 1.2 < predict_relative_samples(0.02)


def test_shortest_time_to_loss_is_preferred_to_highest_throughput():
    result = SimulatedRunner().run_search(SMALL_SPACE, **EXHAUSTIVE)
    fastest = max(result.trials, key=lambda trial: trial.throughput)
    assert (fastest.config.batch_size, fastest.state) == (512, "worse")
    assert str(result.best) == "async, 4 workers, 1 server, batch 64"
    assert len(result.trials) == 12


@pytest.mark.parametrize(("metric", "batch_size"), [("throughput", 128), ("latency", 64)])
@pytest.mark.parametrize("end_profile_step", [None, 20])
def test_other_metrics_select_fastest_config_that_meets_the_target(
    metric, batch_size, end_profile_step
):
    space = SMALL_SPACE | {"workers": [4]}
    result = SimulatedRunner().run_search(
        space, metric=metric, end_profile_step=end_profile_step, **EXHAUSTIVE
    )
    assert (result.best.mode, result.best.batch_size) == ("async", batch_size)


def test_slower_trial_stops_at_end_profile_step():
    space = {"batch_size": [32]}
    result = SimulatedRunner().run_search(
        space, metric="throughput", end_profile_step=20, **EXHAUSTIVE
    )
    assert result.trials[1].sample_count < SAMPLE_COUNT / 20


def test_warmup_steps_are_not_timed():
    times = np.cumsum([1, 5, 5] + [0.1] * 7)
    steps = [[step, 0.5, 10 * step, time] for step, time in enumerate(times, 1)]
    throughputs = []
    for warmup_step_count in (3, 1):
        trace = TrialTrace(TrialConfig(batch_size=10), warmup_step_count)
        trace.add_steps(steps, [])
        throughputs.append(trace.compute_throughput())
    assert throughputs == pytest.approx([100, 90 / 10.7])


@pytest.mark.parametrize("final_loss", [2.0, np.nan, np.inf])
def test_trial_that_diverges_after_reaching_the_target_is_rejected(final_loss):
    def compute_loss(config, samples):
        normal_loss = simulation.compute_loss(config, samples)
        return np.where(
            (samples > 0.85 * SAMPLE_COUNT) & (config.batch_size == 32), final_loss, normal_loss
        )

    result = SimulatedRunner(compute_loss=compute_loss).run_search(
        {"mode": ["async"], "workers": 4, "batch_size": [32]}
    )
    assert final_loss == np.inf or result.trials[1].cost < result.trials[0].cost
    assert result.trials[1].state == "worse"
    assert result.confirmation.best is None


@pytest.mark.parametrize(
    ("name", "value", "is_accepted"),
    [("test_auc", 0.7, False), ("AUC", 0.9, True), ("val/loss", 0.9, False), ("rows", 1, True)],
)
def test_logged_metric_is_compared_with_the_baseline(name, value, is_accepted):
    runner = SimulatedRunner(
        get_logged_metrics=lambda config: {name: value if config.worker_count == 4 else 0.8}
    )
    result = runner.run_search({"mode": ["async"], "workers": [4]})
    assert (result.best.worker_count == 4) == is_accepted


def test_quality_tolerance_accepts_a_slightly_worse_model():
    space = {"mode": ["async"], "workers": [4], "batch_size": [160]}
    assert SimulatedRunner().run_search(space).confirmation.best is None
    assert SimulatedRunner().run_search(space, quality_tolerance=0.1).confirmation.best


def test_noise_alone_rarely_replaces_the_baseline():
    def search_with_seed(seed):
        runner = SimulatedRunner(lambda config: 0.002, noise=0.1, seed=seed)
        return runner.run_search({"servers": [1, 2, 3, 4, 5, 6]}, **EXHAUSTIVE)

    results = list(map(search_with_seed, range(20)))
    assert sum(result.confirmation.best is not None for result in results) <= 1
    assert sum(bool(result.confirmation.candidates) for result in results) >= 10
    assert "Nothing beats the baseline beyond noise" in format_summary(results[0], "")


def test_repeats_are_interleaved_with_the_baseline():
    runner = SimulatedRunner(lambda config: 0.01 if config.server_count == 1 else 0.008)
    result = runner.run_search({"servers": [2]})
    assert [trial.config.server_count for trial in runner.trials] == [1, 2, 2, 1, 1, 2]
    assert "1.25 times as fast" in format_summary(result, "")


def test_next_candidate_is_confirmed_if_a_repeat_fails():
    runner = SimulatedRunner(lambda config: 0.01 / config.server_count)
    runner.should_fail = lambda config: config.server_count == 4 and len(runner.trials) > 2
    assert runner.run_search({"servers": [2, 4]}, **EXHAUSTIVE).best.server_count == 2


def test_only_the_model_based_tuner_prunes():
    def compute_step_seconds(config):
        return 0.01 * config.server_count**2

    pruned = SimulatedRunner(compute_step_seconds).run_search({"servers": [2]}).trials[1]
    unpruned = (
        SimulatedRunner(compute_step_seconds).run_search({"servers": [2]}, **EXHAUSTIVE).trials[1]
    )
    assert (pruned.state, unpruned.state) == ("pruned", "behind")
    assert pruned.wall_seconds < unpruned.wall_seconds / 5


@pytest.mark.parametrize(
    ("options", "expected_trial_count"),
    [({}, 5), ({"tuner_early_stopping": 2}, 2), ({"tuner_num_trials": 3}, 3)],
)
def test_early_stopping_and_trial_limit_end_the_search(options, expected_trial_count):
    runner = SimulatedRunner(lambda config: 0.002 * config.server_count)
    result = runner.run_search({"servers": list(range(1, 10))}, tuner_type="random", **options)
    assert len(result.trials) == 1 + expected_trial_count


def test_exploration_is_parallel_and_confirmation_is_serial():
    runner = SimulatedRunner(max_parallel_trials=3)
    runner.run_search(SMALL_SPACE, **EXHAUSTIVE)
    assert runner.parallel_trial_counts[:5] == [1, 3, 3, 3, 2]
    assert set(runner.parallel_trial_counts[5:]) == {1}


def test_model_avoids_values_of_failed_trials():
    result = SimulatedRunner(should_fail=lambda config: config.mode == "async").run_search()
    assert 1 <= sum(trial.state == "failed" for trial in result.trials) <= 3
    assert result.confirmation.best


def test_listed_config_replaces_a_failed_baseline():
    runner = SimulatedRunner(should_fail=lambda config: config.batch_size == 128)
    result = runner.run_search({"batch_size": [32, 64]})
    assert result.best.batch_size in (32, 64)
    assert "command failed" in result.notes[0]


def test_script_error_is_raised_if_every_trial_fails():
    with pytest.raises(JobError, match="ValueError: simulated"):
        SimulatedRunner(should_fail=lambda config: True).run_search(SMALL_SPACE)


@pytest.mark.parametrize(
    "limit", [{"baseline_seconds": 2}, {"trial_time_limit": 6}, {"end_profile_step": 130}]
)
def test_long_script_is_compared_over_its_first_samples(limit):
    result = SimulatedRunner().run_search(SMALL_SPACE, **limit)
    assert result.target.sample_count < SAMPLE_COUNT / 3
    assert "only the first" in result.notes[0]
    assert max(trial.sample_count for trial in result.trials) < SAMPLE_COUNT / 2
    assert result.best.batch_size == 64


def test_script_without_loss_gets_only_configs_with_the_same_updates():
    result = SimulatedRunner(compute_loss=lambda config, samples: np.nan).run_search(**EXHAUSTIVE)
    configs = [trial.config for trial in result.trials]
    assert {
        (config.mode, config.worker_count * config.batch_size, config.wire_dtype)
        for config in configs
    } == {("sync", 128, "float32")}
    assert len(configs) == 6
    assert "reports no loss" in format_summary(result, "")
    assert result.target.metric == "throughput"


def test_custom_data_loader_keeps_its_worker_count_and_batch_size():
    result = SimulatedRunner(uses_job_batches=False).run_search({"mode": "async"}, **EXHAUSTIVE)
    assert {(trial.config.worker_count, trial.config.batch_size) for trial in result.trials} == {
        (1, None)
    }
    assert "does not use job.batches" in result.notes[0]
