import copy
import pickle
from pathlib import Path

from psstrategy.strategy import (
    BuildStrategy,
    DistributeTranspilerConfig,
    HashName,
    ServerRuntimeConfig,
    StrategyFactory,
    TrainerRuntimeConfig,
)
from tests.strategy.base_case import QUEUE_SIZE, StrategyTestCase, create_all_strategies

# Section, class, and one key with a value other than its default.
SECTIONS = [
    ("program_config", DistributeTranspilerConfig, "min_block_size", 81920),
    ("build_strategy", BuildStrategy, "memory_optimize", False),
    ("trainer_runtime_config", TrainerRuntimeConfig, QUEUE_SIZE, 20),
    ("server_runtime_config", ServerRuntimeConfig, "_rpc_send_thread_num", 24),
]
INVALID_VALUES = [
    ("program_config", "min_block_size", [8191, 8192.5, "big", None, 2**63]),
    ("program_config", "slice_var_up", ["False", 0, None]),
    ("program_config", "split_method", ["Random", int, 3]),
    ("program_config", "geo_sgd_need_push_nums", [0, True]),
    ("build_strategy", "wire_dtype", ["int8", None]),
    ("build_strategy", "memory_optimize", ["yes", 1]),
    ("trainer_runtime_config", QUEUE_SIZE, ["banana", "", "0", -1, 1.5, True, None]),
    ("trainer_runtime_config", "communicator_is_sgd_optimizer", ["2", "maybe"]),
    ("server_runtime_config", "_rpc_get_thread_num", [0, -1, "many", 2.0, True]),
    ("server_runtime_config", "memory_limit_mb", [0, "1GB"]),
]


def set_section(strategy, section, argument):
    getattr(strategy, f"set_{section}")(argument)


def get_section(strategy, section):
    return getattr(strategy, f"get_{section}")()


class SetterTest(StrategyTestCase):
    def setUp(self):
        super().setUp()
        self.strategy = StrategyFactory.create_async_strategy()

    def test_object_replaces_the_old_config(self):
        for section, config_class, key, value in SECTIONS:
            config = config_class()
            config.update({key: value})
            set_section(self.strategy, section, config)
            self.assertIs(get_section(self.strategy, section), config)
            self.assertEqual(self.strategy.to_dict()[section][key], value)

    def test_dict_changes_only_its_keys_in_the_live_config(self):
        for section, _, key, value in SECTIONS:
            config = get_section(self.strategy, section)
            before = config.to_dict()
            set_section(self.strategy, section, {key: value})
            self.assertEqual(config.to_dict(), before | {key: value})

    def test_unknown_key_is_rejected_and_changes_nothing(self):
        for section, config_class, key, value in SECTIONS:
            with self.assertRaisesRegex(
                ValueError, f"{config_class.__name__} doesn't have key 'unknown'"
            ):
                set_section(self.strategy, section, {key: value, "unknown": None})
        self.assertEqual(self.strategy, StrategyFactory.create_async_strategy())

    def test_methods_and_private_names_are_not_keys(self):
        for key in ("update", "_owner", "__class__", 3):
            with self.assertRaisesRegex(ValueError, "doesn't have key"):
                self.strategy.set_program_config({key: 1})

    def test_any_other_type_is_rejected(self):
        for section, config_class, _, _ in SECTIONS:
            for argument in (None, "text", [], config_class, self.strategy):
                with self.assertRaisesRegex(
                    TypeError, f"input type: dict or {config_class.__name__}"
                ):
                    set_section(self.strategy, section, argument)

    def test_invalid_values_are_rejected_by_name_in_dicts_and_assignments(self):
        for section, key, values in INVALID_VALUES:
            config = get_section(self.strategy, section)
            for value in values:
                with self.subTest(key=key, value=repr(value)):
                    with self.assertRaisesRegex(ValueError, key):
                        set_section(self.strategy, section, {key: value})
                    with self.assertRaisesRegex(ValueError, key):
                        if section == "trainer_runtime_config":
                            config.runtime_configs[key] = value
                        else:
                            setattr(config, key, value)
        self.assertEqual(self.strategy, StrategyFactory.create_async_strategy())

    def test_misspelled_key_gets_suggestion(self):
        for section, misspelled_key, expected_key in [
            ("program_config", "min_blok_size", "min_block_size"),
            ("server_runtime_config", "rpc_send_thread_num", "_rpc_send_thread_num"),
            ("trainer_runtime_config", "send_queue_size", QUEUE_SIZE),
        ]:
            with self.assertRaisesRegex(ValueError, f"Did you mean '{expected_key}'"):
                set_section(self.strategy, section, {misspelled_key: 1})
        with self.assertRaisesRegex(ValueError, "Did you mean 'wire_dtype'"):
            BuildStrategy().wire_type = "float16"

    def test_unsupported_paddle_key_is_rejected_with_the_reason(self):
        with self.assertRaisesRegex(ValueError, "doesn't have key.*NCCL"):
            self.strategy.set_program_config({"nccl_comm_num": 2})
        with self.assertRaisesRegex(ValueError, "operator fusion"):
            self.strategy.get_build_strategy().fuse_elewise_add_act_ops = True

    def test_split_method_takes_a_class_or_its_name(self):
        for argument in (HashName, "HashName", "hashname"):
            self.assertIs(DistributeTranspilerConfig(split_method=argument).split_method, HashName)

    def test_config_passed_to_two_strategies_is_copied(self):
        program, trainer = DistributeTranspilerConfig(), TrainerRuntimeConfig()
        geo = StrategyFactory.create_geo_strategy(5)
        for strategy in (geo, self.strategy):
            strategy.set_program_config(program)
            strategy.set_trainer_runtime_config(trainer)
        self.assertTrue(geo.get_program_config().geo_sgd_mode)
        self.assertFalse(self.strategy.get_program_config().geo_sgd_mode)
        self.assertEqual(geo.resolve().queue_size, 5)
        self.assertEqual(self.strategy.resolve().queue_size, 1)

    def test_copies_are_equal_and_independent(self):
        for strategy in create_all_strategies():
            for strategy_copy in (copy.deepcopy(strategy), pickle.loads(pickle.dumps(strategy))):
                self.assertEqual(strategy_copy.resolve(), strategy.resolve())
                strategy_copy.set_trainer_runtime_config({"rpc_retry_times": 0})
                self.assertNotEqual(strategy_copy, strategy)

    def test_debug_options_keep_their_defaults_and_are_read_as_a_copy(self):
        self.strategy.set_debug_opt({"dump_fields": ("h", "h@GRAD"), "dump_fields_path": Path("d")})
        self.strategy.get_debug_opt()["dump_fields"].clear()
        self.assertEqual(
            self.strategy.get_debug_opt(),
            {
                "dump_param": [],
                "dump_fields": ["h", "h@GRAD"],
                "dump_fields_path": "d",
                "dump_file_num": 16,
            },
        )

    def test_debug_options_are_validated(self):
        for options in (
            {"dump_param": "w"},
            {"dump_file_num": 0},
            {"dump_fields_path": 3},
            {"x": 1},
        ):
            with self.assertRaisesRegex(ValueError, next(iter(options))):
                self.strategy.set_debug_opt(options)
        with self.assertRaisesRegex(TypeError, "input type: dict"):
            self.strategy.set_debug_opt(None)
