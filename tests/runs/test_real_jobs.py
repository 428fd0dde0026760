"""Records that the launcher writes for real processes."""

import subprocess
import sys
from pathlib import Path

import pytest

from psstrategy.advice import find_steady_intervals
from psstrategy.launch import read_status
from psstrategy.runs import Comparator, Run

SCRIPT = Path(__file__).with_name("click_model.py")
SAMPLE_COUNT = 40_000


def launch_job(run_dir, strategy, *script_args):
    options = ["--quiet", "--workers", "2", "--strategy", strategy, "--run-dir", run_dir]
    command = [sys.executable, "-m", "psstrategy", "run", *options, SCRIPT, *script_args]
    subprocess.run(command, check=True)
    return run_dir


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return launch_job(tmp_path_factory.mktemp("base"), "async")


def test_job_writes_a_complete_record(base):
    run = Run.load(base)
    assert run.outcome == "finished"
    assert run.steps["step"].tolist() == list(range(1, SAMPLE_COUNT // 64 + 1))
    assert run.steps["samples"].iloc[-1] == SAMPLE_COUNT
    assert set(run.timings["rank"]) == {0, 1}
    assert run.memory["rank_id"].tolist() == [-1, 0, 1]
    assert list(run.final_metrics) == ["accuracy"]
    assert run.tables["table"].tolist() == ["weights"]


def test_final_status_has_the_records_samples_per_second(base):
    expected = Run.load(base).samples_per_second
    assert read_status(base)["samples_per_second"] == pytest.approx(expected)
    assert expected > 0


def test_record_has_every_input_of_the_advice(base):
    run = Run.load(base)
    interval = find_steady_intervals(run)[-1]
    observation = interval.observation
    assert (observation.mode, observation.servers, observation.batch_size) == ("async", 1, 64)
    assert observation.bytes_per_step > 0
    assert list(interval.phase_seconds) == ["data", "compute", "transfer", "wait"]
    assert run.servers.notna().all(axis=None)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["async"], "pass"), (["sync"], "pass"), (["async", "--logit-noise", "0.5"], "fail")],
    ids=["rerun", "sync", "5% worse"],
)
def test_only_a_worse_model_fails_the_loss_check(base, tmp_path, arguments, status):
    verdict = Comparator(base, launch_job(tmp_path, *arguments)).compare_loss()
    assert verdict.status == status, verdict
