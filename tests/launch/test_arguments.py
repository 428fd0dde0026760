import os

import pytest

from psstrategy.launch import job_spec, parse_args
from psstrategy.launch.network import create_connection_config
from psstrategy.launch.reporting.plan import describe_plan


@pytest.fixture
def build_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "hosts").write_text("a slots=2\nb slots=4\nc slots=2\n")
    return lambda options: job_spec(parse_args([*options.split(), "train.py"]))


@pytest.mark.parametrize(
    "script_args",
    [[], ["--workers", "9", "-h"], ["--", "x"], ["a b", "", "'\"$x", "--", "--autotuning"]],
)
def test_remaining_arguments_are_passed_to_script(script_args):
    args = parse_args(["--workers", "2", "train.py", *script_args])
    assert (args.workers, args.user_script, args.user_args) == (2, "train.py", script_args)


def test_deepspeed_options_keep_their_names_and_defaults():
    args = parse_args(["x.py"])
    assert (args.num_nodes, args.num_gpus, args.include, args.autotuning) == (-1, -1, "", "")
    command = "--autotuning tune --num_nodes 2 --num_gpus=4 -H h -i a --ssh_port 22 --config c x.py"
    args = parse_args(command.split())
    assert (args.autotuning, args.num_nodes, args.num_gpus) == ("tune", 2, 4)
    assert (args.hostfile, args.include, args.ssh_port, args.config) == ("h", "a", 22, "c")


@pytest.mark.parametrize(
    "command", ["", "--autotuning", "--autotuning x.py", "--autotuning on x.py", "--wrkers 2 x.py"]
)
def test_usage_errors_exit(command):
    with pytest.raises(SystemExit):
        parse_args(command.split())


def test_one_worker_runs_in_each_selected_slot(build_spec):
    spec = build_spec("-H hosts --exclude a --num_nodes 1 --num_gpus 3")
    assert (spec.hosts, spec.workers) == ({"b": [0, 1, 2]}, 3)


def test_plan_spreads_servers_and_fills_slots_in_order(build_spec):
    plan = describe_plan(
        build_spec("-H hosts -i a:1@b --workers 3 --servers 3 --ssh_port 2200")
    ).splitlines()
    assert plan[4:10] == [
        "server 0: a",
        "server 1: b",
        "server 2: a",
        "worker 0: a, CUDA_VISIBLE_DEVICES=1",
        "worker 1: b, CUDA_VISIBLE_DEVICES=0",
        "worker 2: b, CUDA_VISIBLE_DEVICES=1",
    ]
    assert " -p 2200 -- a " in plan[10]


@pytest.mark.parametrize(
    ("options", "visible_devices", "expected_devices"),
    [
        ("--num_gpus 2", "4,5", ["4", "5"]),
        ("--num_gpus 2", "7, 2, 0,", ["7", "2"]),
        ("--num_gpus 2", "GPU-8932f937,MIG-3a1c", ["GPU-8932f937", "MIG-3a1c"]),
        ("--num_gpus 2", "", ["", ""]),
        ("--num_gpus 2", "-1", ["-1", "-1"]),
        ("--num_gpus 8 --workers 2", "4,5", ["4", "5"]),
        ("--num_gpus 2 --env CUDA_VISIBLE_DEVICES=2,3", "4,5", ["2", "3"]),
        ("-H hosts -i a", "4,5", ["0", "1"]),
        ("-H hosts -i a:1 --env CUDA_VISIBLE_DEVICES", "4,5", ["5"]),
    ],
)
def test_slots_are_indices_into_visible_devices(
    build_spec, monkeypatch, options, visible_devices, expected_devices
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    lines = describe_plan(build_spec(options)).splitlines()
    devices = [line.partition("=")[2] for line in lines if line.startswith("worker")]
    assert devices == expected_devices


@pytest.mark.parametrize("strategy", ["async", "strategy.toml"])
@pytest.mark.parametrize(
    "variable",
    ["FLAGS_rpc_deadline=900000", "CPU_NUM=4", "PSSTRATEGY_SILENCE=60", "PYTHONPATH=/libraries"],
)
def test_env_option_has_same_effect_as_exported_variable(
    build_spec, tmp_path, monkeypatch, strategy, variable
):
    def describe_job(options):
        spec = build_spec(f"-H hosts --strategy {strategy} {options}")
        connection_config = create_connection_config(spec, ["127.0.0.1"], ["127.0.0.1"])
        return spec.strategy.to_dict(), connection_config.heartbeat_timeout, describe_plan(spec)

    (tmp_path / "strategy.toml").write_text('mode = "async"')
    name, value = variable.split("=")
    monkeypatch.delenv(name, raising=False)
    with_option = describe_job(f"--env {variable}")
    assert name not in os.environ
    assert describe_job("") != with_option
    monkeypatch.setenv(name, value)
    assert describe_job("") == with_option


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-H missing", "cannot read the hostfile missing"),
        ("-H hosts --workers 9", "the hosts have 8 slots"),
        ("-H hosts --num_nodes 4", "there are 3 hosts"),
        ("-H hosts --num_gpus 3", "a has slots=2"),
        ("-H hosts -e a@b@c", "no slot is left"),
        ("-H hosts --ray auto", "not both"),
        ("-H hosts --advertise d=10.0.0.1", "not a host of this job"),
        ("--include a", "require --hostfile"),
        ("--ssh_port 22", "require --hostfile"),
        ("--ray-gpus 1", "require --ray"),
        ("--ray auto --ray-gpus 1 --env CUDA_VISIBLE_DEVICES=0", "remove it from --env"),
        ("--workers 0", "--workers must be"),
        ("--servers 1000000", "--servers must be"),
        ("--no-checkpoint --checkpoint-every 5", "--no-checkpoint excludes"),
        ("--no-checkpoint --checkpoint-dir c", "--no-checkpoint excludes"),
        ("--checkpoint-dir c --checkpoint-every nan", "must be above 0"),
        ("--tls-key k", "together"),
        ("--env NOT_SET_ANYWHERE", "no such variable"),
        ("--strategy fast", "fast"),
        ("--strategy async --env CPU_NUM=many", "CPU_NUM"),
        ("--env PSSTRATEGY_SILENCE=long", "PSSTRATEGY_SILENCE must be a number"),
    ],
)
def test_invalid_options_are_rejected(build_spec, options, message):
    with pytest.raises(ValueError, match=message):
        build_spec(options)
