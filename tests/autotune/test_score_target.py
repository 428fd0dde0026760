"""The metric `time_to_NAME`, for a score that the script logs."""

import json
import math
from pathlib import Path

import pytest

from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.summary import format_summary
from psstrategy.cli import main
from psstrategy.errors import JobError
from tests.autotune.simulation import SAMPLE_COUNT, SimulatedRunner, compute_progress

SPACE = {"mode": ["sync", "async"], "workers": [1, 4], "batch_size": [64, 128]}
EXHAUSTIVE = {"tuner_type": "gridsearch", "tuner_early_stopping": 0}
SCRIPT = """
import psstrategy as ps

with ps.connect() as job:
    table = job.dense("w", 0.0, ps.optim.SGD(lr=1))
    for gap in (9, 2, 2):
        for _ in job.batches(20, 2):
            job.push({table: 1.0})
        job.log(gap=gap)
"""


def compute_auc(config, sample_count):
    return 0.9 - 0.4 / (1 + 4 * compute_progress(config, sample_count))


@pytest.mark.parametrize("options", [EXHAUSTIVE, {}])
def test_score_replaces_the_training_loss_as_the_target(options):
    """Async has a high training loss, which would reject it under time_to_loss."""
    runner = SimulatedRunner(
        compute_loss=lambda config, _: 9 if config.mode == "async" else 1, compute_score=compute_auc
    )
    result = runner.run_search(SPACE, metric="auc", **options)
    assert str(result.best) == "async, 4 workers, 1 server, batch 64"
    assert result.target.score.value == pytest.approx(0.99 * 0.82)
    assert QualityTarget.from_record(result.target.to_record()) == result.target
    assert "By time to auc" in format_summary(result, "command")


@pytest.mark.parametrize("final_score", [0.7, math.nan])
def test_trial_that_reaches_the_score_and_loses_it_is_rejected(final_score):
    def compute_score(config, sample_count):
        if config.mode != "async":
            return compute_auc(config, sample_count)
        return 0.9 if sample_count < SAMPLE_COUNT else final_score

    result = SimulatedRunner(compute_score=compute_score).run_search(
        {"mode": ["async"]}, metric="time_to_auc", **EXHAUSTIVE
    )
    assert result.best.mode == "sync" and "misses the target" in result.trials[1].cause


def test_short_baseline_continues_to_its_first_evaluation():
    runner = SimulatedRunner(compute_score=compute_auc)
    result = runner.run_search(SPACE, metric="time_to_auc", baseline_seconds=0.1, **EXHAUSTIVE)
    assert SAMPLE_COUNT / 8 <= result.target.sample_count < SAMPLE_COUNT / 4
    assert result.best.mode == "async"


def test_score_that_is_not_logged_or_has_no_direction_is_named():
    with pytest.raises(JobError, match="no finite ndcg"):
        SimulatedRunner(compute_score=compute_auc).run_search(SPACE, metric="time_to_ndcg")
    with pytest.raises(ValueError, match="time_to_NAME:max"):
        AutotuningOptions.from_dict({"metric": "time_to_gap"})


def test_real_trial_is_timed_to_its_first_passing_evaluation():
    Path("train.py").write_text(SCRIPT)
    config = {"workers": [1], "servers": [1], "mode": ["sync"], "batch_size": [2]}
    config["autotuning"] = {"metric": "time_to_gap:min"}
    Path("config.json").write_text(json.dumps(config))
    assert main(["run", "--autotuning", "tune", "--config", "config.json", "train.py"]) == 0
    metrics = json.loads(Path("autotuning_results/trial-1/metrics.json").read_text())
    assert metrics["time_to_gap"] * metrics["throughput"] > 0
    assert "Target: gap of 2.02" in Path("autotuning_results/summary.txt").read_text()
    trial_record = json.loads(Path("autotuning_results/trials.jsonl").read_text().splitlines()[-1])
    assert trial_record["trial"]["need"] == 40
