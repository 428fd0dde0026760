import json
import shlex
from pathlib import Path

import pytest

from psstrategy.autotune import Autotuner, ResourceManager
from psstrategy.autotune.commands import format_command, write_trial_files
from psstrategy.autotune.config import parse_config
from psstrategy.autotune.script_flags import replace_flag_value
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.space import ProcessLimits, build_search_space, validate_listed_values
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.launch import parse_args
from psstrategy.strategy import StrategyFactory

BASELINE = TrialConfig("sync", 1, 1, 128, "float32")


def make_space(config, strategy=None, reports_loss=True):
    strategy = strategy or StrategyFactory.create_sync_strategy()
    profile = ScriptProfile(strategy.to_dict(), 128, True, reports_loss)
    return build_search_space(parse_config(config), ProcessLimits(4, 2), BASELINE, profile)


def get_field_values(config, field):
    return {getattr(trial_config, field) for trial_config in make_space(config)[0]}


def make_tuner(command, config=None, resources=None):
    content = config if isinstance(config, bytes) else json.dumps(config).encode()
    Path("c.json").write_bytes(content)
    return Autotuner(parse_args(f"--autotuning tune {command}".split()), resources)


@pytest.mark.parametrize("arguments", ["--autotuning --num_nodes 1 a.py", "--autotuning test a.py"])
def test_missing_or_unknown_action_is_a_usage_error(arguments):
    with pytest.raises(SystemExit):
        parse_args(arguments.split())


@pytest.mark.parametrize(
    ("options", "resources", "node_count", "slot_count"),
    [
        ("", {"a": [0], "b": [0, 1, 2]}, 2, 1),
        ("", {"a": [0, 1], "b": [4, 5]}, 2, 2),
        ("--num_nodes 1 --num_gpus 2", {"a": [0, 1, 2], "b": [0, 1, 2]}, 1, 2),
    ],
)
def test_constructor_counts_resources_and_writes_nothing(
    tmp_path, options, resources, node_count, slot_count
):
    config = {"autotuning": {"enabled": True, "arg_mappings": {}}}
    tuner = make_tuner(f"{options} absent.py --deepspeed_config c.json", config, resources)
    assert (tuner.exp_num_nodes, tuner.exp_num_gpus) == (node_count, slot_count)
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


@pytest.mark.parametrize(
    "command",
    [
        "--config c.json a.py",
        "a.py --deepspeed_config c.json",
        "a.py --deepspeed_config=c.json",
        "a.py --config c.json",
    ],
)
def test_config_is_found_in_launcher_or_script_arguments(command):
    assert (
        make_tuner(command, {"autotuning": {"metric": "latency"}}).config.options.metric
        == "latency"
    )


@pytest.mark.parametrize("content", [b"lr: 0.1", b'{"layers": [1, 2]}'])
def test_script_config_without_autotuning_section_is_ignored(content):
    assert not make_tuner("a.py --config c.json", content).config.values_per_key


def test_config_accepts_any_case_quoted_numbers_and_a_byte_order_mark():
    text = (
        '{"Workers": ["2", 4.0],\r\n "MODE": ["Half_Async"], "Autotuning": {"Metric": "Latency"}}'
    )
    config = make_tuner("--config c.json a.py", text.encode("utf-8-sig")).config
    assert config.values_per_key == {"workers": [2, 4], "mode": ["half-async"]}
    assert config.options.metric == "latency"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": [1, 2]}}, "ZeRO shards a model"),
        ({"autotuning": {"mp_size": 2}}, "no model parallelism"),
        ({"autotuning": {"tuner_typ": "random"}}, "Did you mean 'tuner_type'"),
        ({"autotuning": {"metric": "flops"}}, "metric must be one of"),
        ({"autotuning": {"tuner_num_trials": 0}}, "at least 1"),
        ({"autotuning": {"quality_tolerance": 1}}, "at least 0 and below 1, not 1"),
        ({"autotuning": {"baseline_seconds": "0"}}, "at least 0.1, not 0"),
        ({"autotuning": {"trial_time_limit": True}}, "must be a number"),
        ({"autotuning": {"end_profile_step": 2}}, "above start_profile_step"),
        ({"autotuning": {"min_train_batch_size": 9, "max_train_batch_size": 8}}, "above max_"),
        ({"autotuning": {"arg_mappings": {"lr": "--lr"}}}, "give its values"),
        ({"autotuning": []}, "a JSON object"),
        ({"wokers": [1, 2]}, "Did you mean 'workers'"),
        ({"metric": "latency"}, "belongs under"),
        ({"workers": []}, "is empty"),
        ({"workers": [1, 0]}, "at least 1"),
        ({"mode": ["fast"]}, "no mode 'fast'"),
        ({"build_strategy": {"fuse": [True]}}, "fuse"),
        ({"batch_size": 1, "train_micro_batch_size_per_gpu": 2}, "are the same key"),
        (b'{"workers": 1, "workers": 2}', "given twice"),
        (b'{"workers": [1,]}', "not valid JSON"),
        ([], "not a list"),
    ],
)
def test_invalid_config_is_rejected_with_the_cause(config, message):
    with pytest.raises(ValueError, match=f"c.json: .*{message}"):
        make_tuner("--config c.json a.py", config)


def test_disabled_tuner_does_not_run():
    with pytest.raises(ValueError, match="enabled"):
        make_tuner("--config c.json a.py", {"autotuning": {"enabled": False}}).tune()


def test_lists_above_the_slot_count_or_size_limit_are_rejected():
    with pytest.raises(ValueError, match="8 workers, but there are 4 slots"):
        validate_listed_values(parse_config({"workers": [8]}), ProcessLimits(4, 1, slot_count=4))
    values = list(range(1, 100))
    with pytest.raises(ValueError, match="the limit is"):
        validate_listed_values(
            parse_config({"workers": values, "servers": values, "batch_size": values}),
            ProcessLimits(1, 1),
        )


def test_default_space_covers_every_dimension():
    assert {strategy.partition(":")[0] for strategy in get_field_values({}, "strategy")} == {
        "sync",
        "async",
        "half-async",
        "geo",
    }
    assert {"geo:5", "geo:100", "half-async:2", "half-async:32"} < get_field_values({}, "strategy")
    assert get_field_values({}, "worker_count") == {1, 2, 4}
    assert get_field_values({}, "server_count") == {1, 2}
    assert get_field_values({}, "batch_size") == {64, 128, 256}
    assert get_field_values({}, "wire_dtype") == {"float32", "bfloat16"}


def test_lists_define_the_space_and_single_values_fix_a_key():
    strategies = [
        trial_config.strategy
        for trial_config in make_space({"mode": ["async", "geo"], "update_frequency": [2, 9]})[0]
    ]
    assert strategies == ["async", "geo:2", "geo:9"]
    assert get_field_values({"max_staleness": [0, None]}, "strategy") == {
        "half-async:0",
        "half-async:none",
    }
    assert get_field_values({"servers": [2], "workers": "auto"}, "worker_count") == {1, 2, 4}
    assert get_field_values({"workers": 2}, "worker_count") == {2}
    assert len(get_field_values({"workers": 2}, "strategy")) == 8
    assert get_field_values({"workers": [1, 2, 3], "train_batch_size": [64]}, "batch_size") == {
        64,
        32,
    }


@pytest.mark.parametrize(
    ("options", "expected_sizes"),
    [
        ({"num_tuning_micro_batch_sizes": 5}, {32, 64, 128, 256, 512}),
        ({"max_train_micro_batch_size_per_gpu": 64}, {16, 32, 64}),
        ({"min_train_micro_batch_size_per_gpu": 256}, {256, 512, 1024}),
        ({"max_train_batch_size": 256}, {64, 128}),
        ({"min_train_batch_size": 512}, {256}),
    ],
)
def test_batch_sizes_respect_their_bounds(options, expected_sizes):
    assert get_field_values({"workers": 2, "autotuning": options}, "batch_size") == expected_sizes


def test_fast_searches_only_mode_and_batch_size():
    assert len(make_space({"autotuning": {"fast": True}})[0]) == 4 * 3 - 1


def test_trial_configs_keep_the_other_keys_of_the_script_strategy():
    script_strategy = StrategyFactory.create_half_async_strategy(3)
    script_strategy.set_program_config({"enable_dc_asgd": True})
    config = {"mode": ["async", "geo"], "build_strategy": {"fuse_small_tensors": [False]}}
    [trial_config], [note] = make_space(config, script_strategy)
    settings = trial_config.make_strategy(script_strategy.to_dict()).resolve()
    assert (settings.mode, settings.enable_dc_asgd) == ("async", True)
    assert not settings.fuse_small_tensors
    assert "geo:100 is excluded" in note


def test_script_without_loss_drops_listed_values_that_change_the_updates():
    config = {"mode": ["sync", "async"], "servers": [2], "lr": [0.1]}
    config["autotuning"] = {"arg_mappings": {"lr": "--lr"}}
    assert make_space(config, reports_loss=False)[0] == []
    config = {"mode": ["sync", "async"], "build_strategy": {"fuse_small_tensors": [False]}}
    assert [trial_config.mode for trial_config in make_space(config, reports_loss=False)[0]] == [
        "sync"
    ]


@pytest.mark.parametrize("hosts", ["a, b", ["a", "b"]])
def test_trials_get_disjoint_slots(hosts):
    manager = ResourceManager(None, hosts, 2, None, None, None)
    assert manager.allocate_slots([1, 1, 2]) == [{"a": [0]}, {"b": [0]}, {"a": [1], "b": [1]}]
    assert manager.allocate_slots([3, 2, 1]) == [{"a": [0, 1], "b": [0]}]
    assert len(manager.allocate_slots([9, 1])) == 1


def test_mappings_are_stripped_and_zero_is_passed_as_a_value():
    args = parse_args(["a.py", "--lr", "1", "data"])
    manager = ResourceManager(args, "a", 1, None, None, {" lr ": " --lr ", "decay": "-d"})
    assert manager.arg_mappings == {"lr": "--lr", "decay": "-d"}
    assert manager.build_script_args({"lr": 0, "decay": 0.0}) == ["--lr", "0", "data", "-d", "0.0"]


@pytest.mark.parametrize(
    ("arguments", "value", "expected"),
    [
        ("--n=1 --nn 2", 5, "--n=5 --nn 2"),
        ("--n -1 --n 2", 5, "--n 5 --n 5"),
        ("x -- --n", 5, "x --n 5 -- --n"),
        ("--n 1 2 --m", [3, 4], "--n 3 4 --m"),
    ],
)
def test_flag_value_is_replaced_in_every_syntax(arguments, value, expected):
    assert replace_flag_value(arguments.split(), "--n", value) == expected.split()


def test_formatted_command_parses_to_the_same_arguments():
    arguments = ["-H", "my hosts", "--num_gpus", "2", "--env", "A=$(b)", "--env", "C=;", "--quiet"]
    args = parse_args([*arguments, "a b.py", "--workers", "it's"])
    assert parse_args(shlex.split(format_command(args))[2:]) == args


def test_formatted_command_contains_no_secret():
    options = ["--env", "AWS_SECRET_ACCESS_KEY=hunter1", "--checkpoint-dir", "ftp://me:hunter2@h/d"]
    command = format_command(parse_args([*options, "train.py", "--password", "hunter3", "--lr=1"]))
    assert "hunter" not in command
    assert "AWS_SECRET_ACCESS_KEY=" in command and "--lr=1" in command


@pytest.mark.parametrize(
    ("arguments", "expected"), [([], ["--b", "32"]), (["--b=8", "x"], ["--b=32", "x"])]
)
def test_mapped_batch_size_is_passed_only_through_its_flag(tmp_path, arguments, expected):
    key = "train_micro_batch_size_per_gpu"
    config = {key: [32, 64], "autotuning": {"arg_mappings": {key: "--b"}}}
    tuner = make_tuner(f"--config c.json a.py {' '.join(arguments)}", config)
    paths = {"strategy_path": tmp_path / "strategy.toml", "config_path": tmp_path / "output.json"}
    args = write_trial_files(tuner.rm, tuner.config, TrialConfig(batch_size=32), None, **paths)
    assert (args.user_args, args.batch_size) == (expected, None)
    assert json.loads(paths["config_path"].read_text())[key] == 32
