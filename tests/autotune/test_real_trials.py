import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from psstrategy.autotune import Autotuner
from psstrategy.cli import main
from psstrategy.launch import parse_args
from psstrategy.strategy import Strategy
from tests.support.polling import wait_until

SCRIPT = str(Path(__file__).with_name("script.py"))
RESULTS_DIRECTORY = Path("autotuning_results")


def write_config(space, **options):
    config = {**space, "autotuning": {"tuner_type": "gridsearch", **options}}
    Path("config.json").write_text(json.dumps(config))


def test_interrupted_search_resumes_and_trains_with_the_best_config(monkeypatch, capsys):
    for directory in (RESULTS_DIRECTORY, Path("from_option"), Path("from_environment")):
        directory.mkdir()
    (RESULTS_DIRECTORY / "summary.txt").write_text("previous")
    monkeypatch.setenv("PSSTRATEGY_CHECKPOINT_DIR", "from_environment")
    arguments = [
        "--checkpoint-dir",
        "from_option",
        SCRIPT,
        "--save",
        "--deepspeed_config",
        "config.json",
    ]
    write_config({"delay": [0.06, 0.001], "mode": "half-async:2"}, tuner_num_trials=2)

    command = [sys.executable, "-m", "psstrategy", "run", "--autotuning", "tune", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        # Trial 1 fails in job.save(), and trial 2 repeats it with a checkpoint directory.
        status_path = RESULTS_DIRECTORY / "trial-3" / "status.json"
        wait_until(
            lambda: status_path.exists() or process.poll() is not None, interval_seconds=0.02
        )
        process.send_signal(signal.SIGINT)
        assert "to resume the search" in process.communicate()[1]
    assert process.returncode == 130
    assert not (RESULTS_DIRECTORY / "cmd_optimal.txt").exists()

    assert main(["run", "--autotuning", "tune", *arguments]) == 0
    output = capsys.readouterr()
    assert "reusing 1 trial" in output.err
    assert output.out == (RESULTS_DIRECTORY / "summary.txt").read_text()
    assert [
        *Path("from_option").iterdir(),
        *Path("from_environment").iterdir(),
        *RESULTS_DIRECTORY.glob("*/scratch"),
    ] == []
    assert (RESULTS_DIRECTORY / "earlier-1" / "summary.txt").read_text() == "previous"
    assert Strategy.load(RESULTS_DIRECTORY / "strategy_optimal.toml").max_staleness == 2
    for name in ("cmd.txt", "ds_config.json", "metrics.json", "logs/worker-0.log"):
        assert (RESULTS_DIRECTORY / "trial-2" / name).is_file()
    best_args = parse_args(shlex.split((RESULTS_DIRECTORY / "cmd_optimal.txt").read_text())[2:])
    assert (best_args.checkpoint_dir, best_args.autotuning, best_args.env) == (
        "from_option",
        "",
        [],
    )

    trial_directories = set(RESULTS_DIRECTORY.glob("trial-*"))
    assert main(["run", "--autotuning", "run", *arguments]) == 0
    assert "20 steps in half-async with {'delay': 0.001" in capsys.readouterr().out
    assert set(RESULTS_DIRECTORY.glob("trial-*")) == trial_directories
    assert any(Path("from_option").iterdir())


def test_parallel_trials_record_exceptions_kills_and_timeouts(monkeypatch):
    monkeypatch.setenv("PSSTRATEGY_CHECKPOINT_EVERY", "0.1")
    space = {"fault": ["hang", "raise", "kill"]}
    write_config(space, arg_mappings={"fault": "--fault"})
    args = parse_args(["--autotuning", "tune", "--workers", "1", "--config", "config.json", SCRIPT])
    result = Autotuner(args, {"localhost": [0, 1, 2]}).tune()
    hung, raised, killed = result.trials[1:]
    assert (hung.state, raised.state, killed.state) == ("timed out", "failed", "failed")
    assert "RuntimeError: injected fault" in raised.cause
    assert "SIGKILL" in killed.cause
    end_times = [
        (Path(trial.directory) / "metrics.json").stat().st_mtime for trial in (killed, hung)
    ]
    assert end_times == sorted(end_times)
    assert result.best == result.trials[0].config


def test_error_exit_is_repeated_once_with_checkpoints_and_a_kill_is_not():
    write_config({"fault": ["raise", "kill"]}, arg_mappings={"fault": "--fault"})
    args = parse_args(["--autotuning", "tune", "--config", "config.json", SCRIPT])
    Autotuner(args, {"localhost": [0]}).tune()
    commands = [path.read_text() for path in sorted(RESULTS_DIRECTORY.glob("trial-*/cmd.txt"))]
    assert [command.split()[-1] for command in commands[1:]] == ["raise", "raise", "kill"]
    assert ["--checkpoint-dir" in command for command in commands] == [False, False, True, False]


def test_script_with_import_error_leaves_no_best_config(capsys):
    Path("broken.py").write_text("import no_such_module")
    RESULTS_DIRECTORY.mkdir()
    (RESULTS_DIRECTORY / "ds_config_optimal.json").write_text("{}")
    assert main(["run", "--autotuning", "run", "broken.py"]) == 1
    assert "No module named 'no_such_module'" in capsys.readouterr().err
    assert not [*RESULTS_DIRECTORY.glob("*optimal*"), *RESULTS_DIRECTORY.glob("*.jsonl")]


def test_batch_size_option_overrides_the_script(capsys):
    assert main(["run", "--quiet", "--batch-size", "64", SCRIPT]) == 0
    assert "5 steps" in capsys.readouterr().out
