import json
import shlex

import pytest

import psstrategy as ps
from psstrategy.cli import main
from psstrategy.launch import parse_args
from psstrategy.runs.record import RunRecorder
from tests.runs.factories import EPOCH, make_poll, make_timing_window, write_external_log


def run_advise(capsys, *arguments):
    status = main(["advise", *map(str, arguments)])
    captured = capsys.readouterr()
    return status, captured.out + captured.err


def parse_next_command(text):
    argv = shlex.split(next(line for line in text.splitlines() if "  psstrategy run" in line))
    return parse_args(argv[2:])


def write_run(
    run_dir, workers=2, command=("train.py",), status=None, slow_rank=None, **window_overrides
):
    recorder = RunRecorder(run_dir, command=list(command), workers=workers, servers=1)
    phases = {"transfer": 0.03, "wait": 0.005, "cpu": 0.02}
    windows = [
        make_timing_window(rank, workers, EPOCH + window_index / 4)
        | phases
        | window_overrides
        | ({"compute": 1.0, "wait": 0} if rank == slow_rank else {})
        for window_index in range(8)
        for rank in range(workers)
    ]
    steps = [[step, 1.0, 64 * step, EPOCH + step / 100, 3] for step in range(1, 200)]
    recorder.record_poll(
        make_poll(steps, workers=workers, status={"cores": 16} | (status or {}), timings=windows)
    )
    recorder.close("finished")
    return run_dir


@pytest.mark.parametrize(
    ("overrides", "bottleneck"),
    [
        ({"data": 1.0}, "data"),
        ({"compute": 1.0}, "compute"),
        ({"transfer": 1.0}, "network"),
        ({"slow_rank": 1, "wait": 0.85}, "a straggler, worker 1"),
    ],
)
def test_slow_phase_is_named_as_the_bottleneck(tmp_path, capsys, overrides, bottleneck):
    assert f"Bottleneck: {bottleneck}." in run_advise(capsys, write_run(tmp_path, **overrides))[1]


@pytest.mark.parametrize("counter", ["busy_seconds", "stalled_seconds", "cpu_seconds"])
def test_overloaded_server_is_named_as_the_bottleneck(tmp_path, capsys, counter):
    # A window lasts 1.175 s, in which each of the two workers transfers 1,175 bytes.
    run_dir = write_run(tmp_path, transfer=1.0, servers=2, bytes=1175)
    samples = [
        {"time": EPOCH + second, "index": index, "tables": {}}
        | dict.fromkeys(["bytes_in", "bytes_out"], 500 * second)
        | dict.fromkeys(["busy_seconds", "stalled_seconds", "cpu_seconds"], 0.01 * second)
        | {counter: load * second}
        for second in range(3)
        for index, load in enumerate([0.01, 0.9])
    ]
    lines = [json.dumps(sample) + "\n" for sample in samples]
    (run_dir / "run_servers.jsonl").write_text("".join(lines))
    assert "Bottleneck: server 1." in run_advise(capsys, run_dir)[1]


def test_cpu_contention_is_attributed_to_compute(tmp_path, capsys):
    run = write_run(tmp_path, 8, status={"cores": 2}, transfer=0.55, cpu=0.18)
    text = run_advise(capsys, run)[1]
    assert "Bottleneck: compute" in text
    assert "of 2 cores busy" in text


def test_the_next_command_parses_and_keeps_the_scripts_arguments(tmp_path, capsys):
    command = ["my train.py", "--name", "a; $(b)"]
    runs = [write_run(tmp_path / str(workers), workers, command) for workers in (1, 2)]
    status, text = run_advise(capsys, *runs)
    args = parse_next_command(text)
    assert (status, [args.user_script, *args.user_args]) == (0, command)
    assert args.workers == 8
    assert " 1.00 " in text


def test_noise_turns_throughput_into_goodput(tmp_path, capsys):
    def get_advice(variance):
        run_dir = write_run(tmp_path / str(variance), gradient_sqr=1, gradient_variance=variance)
        return run_advise(capsys, run_dir)[1]

    low_noise, high_noise = get_advice(1), get_advice(100_000)
    assert parse_next_command(low_noise).workers <= 2 < parse_next_command(high_noise).workers
    assert "about 100,000 samples" in high_noise
    assert "max_batch_size=" in high_noise
    assert "max_batch_size=" not in low_noise


def test_fewer_cores_lower_the_forecast(tmp_path, capsys):
    run = write_run(tmp_path, cpu=0.19)
    many_core_workers, few_core_workers = (
        parse_next_command(run_advise(capsys, run, "--cores", core_count)[1]).workers
        for core_count in (32, 2)
    )
    assert few_core_workers <= 4 < many_core_workers


def test_unknown_efficiency_is_reported_with_the_staleness(tmp_path, capsys):
    text = run_advise(capsys, write_run(tmp_path, status={"mode": "async"}))[1]
    assert "efficiency is unknown in async, where gradients were 3.0 steps stale" in text
    assert parse_next_command(text).strategy == "async"


def test_next_command_keeps_the_geo_update_frequency(tmp_path, capsys):
    strategy = ps.StrategyFactory.create_geo_strategy(50).to_dict()
    run_dir = write_run(tmp_path, status={"mode": "geo", "strategy": strategy})
    assert parse_next_command(run_advise(capsys, run_dir)[1]).strategy == "geo:50"


def test_unusable_runs_are_rejected_with_the_cause(tmp_path, capsys):
    RunRecorder(tmp_path / "empty", command=["train.py"], workers=1, servers=1).close("failed")
    other = write_run(tmp_path / "other", command=["other.py"])
    for runs, message in [
        ([tmp_path / "empty"], "no timed steps"),
        ([tmp_path / "missing"], "not a run directory"),
        ([write_external_log(tmp_path / "foreign")], "no phase timings"),
        ([write_run(tmp_path / "one"), other], "other.py, train.py"),
        ([other, "--cores", 0], "at least 1"),
    ]:
        status, text = run_advise(capsys, *runs)
        assert status == 1
        assert message in text
