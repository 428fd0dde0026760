"""version-1/ is a finished search of release 0.1.0. It must never be regenerated."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from psstrategy.autotune import Autotuner
from psstrategy.autotune.config import TunerConfig, parse_config
from psstrategy.autotune.fingerprint import compute_fingerprint
from psstrategy.autotune.space import ProcessLimits
from psstrategy.autotune.trial import Trial
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.autotune.trial_log import TrialLog
from psstrategy.launch import JobSpec, parse_args
from tests.autotune.simulation import SimulatedRunner

FIXTURE_DIRECTORY = Path(__file__).with_name("version-1")
RESULTS_DIRECTORY = Path("autotuning_results")


def test_version_1_records_round_trip():
    lines = (FIXTURE_DIRECTORY / "trials.jsonl").read_text().strip().splitlines()[1:]
    assert len(lines) == 5
    for entry in map(json.loads, lines):
        assert TrialConfig.from_record(entry["asked"]).to_record() == entry["asked"]
        assert Trial.from_record(entry["trial"]).to_record() == entry["trial"]


def test_version_1_search_is_resumed_without_running_a_trial(monkeypatch):
    RESULTS_DIRECTORY.mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "trials.jsonl", RESULTS_DIRECTORY)
    shutil.copy(FIXTURE_DIRECTORY / "config.json", "config.json")
    shutil.copy(FIXTURE_DIRECTORY / "train.py.txt", "train.py")
    # The fingerprint covers the original search's working directory and environment.
    monkeypatch.setattr(Path, "cwd", lambda: Path("/tmp/search"))
    monkeypatch.delenv("CPU_NUM", raising=False)
    command = (
        "--autotuning tune --config config.json --num_gpus 1 --max-restarts 3 --env NAME=value"
    )
    result = Autotuner(parse_args([*command.split(), "train.py"]), {"localhost": [0]}).tune()
    assert str(result.best) == "sync, 1 worker, 1 server, batch 16, sleep=0.01"
    assert [trial.state for trial in result.trials] == ["passed", "passed", "failed"]
    assert [*RESULTS_DIRECTORY.glob("trial-*"), *RESULTS_DIRECTORY.glob("earlier-*")] == []


def test_fingerprint_changes_with_every_input_that_affects_a_trial():
    spec, limits, config = JobSpec("train.py"), ProcessLimits(2, 2), TunerConfig()
    fingerprints = [
        compute_fingerprint(spec, limits, config),
        compute_fingerprint(dataclasses.replace(spec, script_args=["--lr=1"]), limits, config),
        compute_fingerprint(dataclasses.replace(spec, env={"A": "1"}), limits, config),
        compute_fingerprint(spec, ProcessLimits(4, 2), config),
        compute_fingerprint(spec, limits, parse_config({"workers": [2]})),
        compute_fingerprint(spec, limits, parse_config({"autotuning": {"fast": True}})),
    ]
    Path("train.py").write_text("pass")
    fingerprints.append(compute_fingerprint(spec, limits, config))
    assert len(set(fingerprints)) == len(fingerprints)


def test_fingerprint_ignores_output_directories_and_overwrite():
    limits = ProcessLimits(2, 2)
    spec = JobSpec("train.py", run_dir="run", checkpoint_dir="checkpoints", checkpoint_every=5)
    config = parse_config({"autotuning": {"overwrite": True}})
    expected = compute_fingerprint(JobSpec("train.py"), limits, TunerConfig())
    assert compute_fingerprint(spec, limits, config) == expected


def test_log_survives_a_truncated_line_and_resumes_only_the_same_search():
    baseline = SimulatedRunner().run_search({"servers": [1]}).trials[0]
    failed_trial = Trial(TrialConfig(server_count=2), "failed", "simulated")

    def open_log(fingerprint, resume=True):
        log = TrialLog(RESULTS_DIRECTORY, Path("exps"), fingerprint, resume=resume)
        with pytest.raises(ValueError, match="another search"):
            TrialLog(RESULTS_DIRECTORY, Path("exps"), fingerprint, resume=resume)
        log.close()
        return log

    open_log("a").append_trial(TrialConfig(), baseline)
    with (RESULTS_DIRECTORY / "trials.jsonl").open("a") as file:
        file.write('\n{"asked": {"stra')
    open_log("a").append_trial(failed_trial.config, failed_trial)
    log = open_log("a")
    assert log.pop_resumed_trial(TrialConfig()) == baseline
    assert [log.pop_resumed_trial(failed_trial.config) for _ in range(2)] == [failed_trial, None]
    assert open_log("b").resumed_trial_count == 0
    open_log("b").append_trial(TrialConfig(), baseline)
    assert open_log("b", resume=False).resumed_trial_count == 0
