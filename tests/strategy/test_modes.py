import json
import os
import subprocess
import sys

from psstrategy.strategy import (
    BuildStrategy,
    DistributeTranspilerConfig,
    Mode,
    Settings,
    Strategy,
    StrategyFactory,
    as_strategy,
)
from tests.strategy.base_case import (
    MERGE_COUNT,
    QUEUE_SIZE,
    StrategyTestCase,
    create_all_strategies,
)

MODE_FLAGS = ("sync_mode", "runtime_split_send_recv", "half_async", "completely_not_async")


class ModeTest(StrategyTestCase):
    def test_each_mode_reapplies_its_flags_after_setter(self):
        expected = {
            Mode.SYNC: [False, True, True, True],
            Mode.ASYNC: [False, True, False, False],
            Mode.HALF_ASYNC: [False, True, True, False],
            Mode.GEO: [False, True, False, False],
        }
        for default_strategy, replaced_strategy in zip(
            create_all_strategies(), create_all_strategies(), strict=True
        ):
            replaced_strategy.set_program_config(DistributeTranspilerConfig(half_async=True))
            replaced_strategy.set_build_strategy(BuildStrategy())
            for strategy in (default_strategy, replaced_strategy):
                program = strategy._program_config
                self.assertEqual(
                    [getattr(program, name) for name in MODE_FLAGS], expected[strategy.mode]
                )
                self.assertEqual(program.geo_sgd_mode, strategy.mode is Mode.GEO)
                self.assertEqual(program.geo_sgd_need_push_nums, 5 if program.geo_sgd_mode else 100)
                self.assertIs(strategy._build_strategy.async_mode, True)

    def test_setting_key_that_mode_overrides_warns(self):
        geo = StrategyFactory.create_geo_strategy(5)
        with self.assertWarnsRegex(UserWarning, "geo_sgd_need_push_nums is fixed at 5"):
            geo.set_program_config({"geo_sgd_need_push_nums": 7})
        self.assertEqual(geo.resolve().geo_steps, 5)

    def test_factory_validates_its_arguments(self):
        for invalid_value in (0, -1, 2.5, "5", None, True):
            with self.assertRaisesRegex(ValueError, "update_frequency"):
                StrategyFactory.create_geo_strategy(invalid_value)
        for invalid_value in (-1, 2.5, "many", False):
            with self.assertRaisesRegex(ValueError, "max_staleness"):
                StrategyFactory.create_half_async_strategy(invalid_value)
        with self.assertRaisesRegex(TypeError, "StrategyFactory"):
            Strategy()

    def test_staleness_reaches_the_settings(self):
        create_strategy = StrategyFactory.create_half_async_strategy
        resolved = [
            strategy.resolve().max_staleness
            for strategy in (create_strategy(), create_strategy(0), create_strategy(None))
        ]
        self.assertEqual(resolved, [8, 0, None])

    def test_geo_rejects_delay_compensation_however_it_is_set(self):
        geo = StrategyFactory.create_geo_strategy()
        for config in ({"enable_dc_asgd": True}, DistributeTranspilerConfig(enable_dc_asgd=True)):
            with self.assertRaisesRegex(ValueError, "enable_dc_asgd"):
                geo.set_program_config(config)
        self.assertFalse(geo.resolve().enable_dc_asgd)
        geo.get_program_config().enable_dc_asgd = True
        with self.assertRaisesRegex(ValueError, "enable_dc_asgd"):
            geo.resolve()

    def test_bare_config_selects_its_mode_by_the_first_match_and_is_not_changed(self):
        split = {"sync_mode": False, "runtime_split_send_recv": True}
        for flags, mode in [
            ({"geo_sgd_mode": True}, Mode.SYNC),
            ({"sync_mode": False, "geo_sgd_mode": True}, Mode.HALF_ASYNC),
            (split | {"geo_sgd_mode": True, "half_async": True}, Mode.GEO),
            (split | {"half_async": True}, Mode.HALF_ASYNC),
            (split, Mode.ASYNC),
        ]:
            config = DistributeTranspilerConfig(**flags, geo_sgd_need_push_nums=7)
            config.min_block_size = 10_000
            before = config.to_dict()
            settings = as_strategy(config).resolve()
            self.assertEqual(
                (settings.mode, settings.geo_steps, settings.min_block_size), (mode, 7, 10_000)
            )
            self.assertEqual(config.to_dict(), before)

    def test_as_strategy_returns_strategies_and_rejects_other_types(self):
        strategy = StrategyFactory.create_sync_strategy()
        self.assertIs(as_strategy(strategy), strategy)
        for invalid_value in (None, "sync", BuildStrategy()):
            with self.assertRaisesRegex(TypeError, "StrategyFactory"):
                as_strategy(invalid_value)

    def test_differences_name_each_key(self):
        strategy, other = (StrategyFactory.create_geo_strategy(frequency) for frequency in (5, 6))
        other.set_build_strategy({"wire_dtype": "float16"})
        self.assertEqual(
            strategy.differences(other),
            ["update_frequency: 5 != 6", "build_strategy.wire_dtype: 'float32' != 'float16'"],
        )
        sync = StrategyFactory.create_sync_strategy()
        self.assertEqual(strategy.differences(sync), ["mode: 'geo' != 'sync'"])
        self.assertEqual(strategy.differences(strategy), [])

    def test_repr_shows_arguments_and_str_is_toml(self):
        geo = StrategyFactory.create_geo_strategy(5)
        self.assertEqual(repr(geo), "GeoStrategy(update_frequency=5)")
        self.assertIn("\nmin_block_size = 8192\n", str(geo))

    def test_importing_strategies_loads_no_heavy_library(self):
        code = "import sys, psstrategy.strategy; print({'numpy', 'grpc'} & set(sys.modules))"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", code]).strip(), b"set()")


class SettingsTest(StrategyTestCase):
    def test_each_key_changes_its_own_setting_and_no_other(self):
        program, build = "program_config", "build_strategy"
        trainer, server = "trainer_runtime_config", "server_runtime_config"
        defaults = StrategyFactory.create_async_strategy().resolve().to_dict()
        for section, key, value, setting, expected in [
            (program, "slice_var_up", False, "slice_var_up", False),
            (program, "split_method", "HashName", "split_method", "HashName"),
            (program, "min_block_size", 9000, "min_block_size", 9000),
            (program, "enable_dc_asgd", True, "enable_dc_asgd", True),
            (program, "print_log", True, "print_log", True),
            (program, "wait_port", False, "wait_port", False),
            (build, "memory_optimize", False, "memory_optimize", False),
            (build, "fuse_small_tensors", False, "fuse_small_tensors", False),
            (build, "wire_dtype", "bfloat16", "wire_dtype", "bfloat16"),
            (trainer, MERGE_COUNT, 3, "merge_count", 3),
            (trainer, QUEUE_SIZE, 3, "queue_size", 3),
            (trainer, "communicator_independent_recv_thread", 0, "refreshes_in_background", False),
            (trainer, "communicator_min_send_grad_num_before_recv", 3, "sends_per_refresh", 3),
            (trainer, "communicator_thread_pool_size", 3, "send_thread_count", 3),
            (trainer, "communicator_send_wait_times", 0, "send_wait_times", 0),
            (trainer, "communicator_is_sgd_optimizer", False, "sum_merged_gradients", False),
            (trainer, "rpc_deadline", 1500, "rpc_timeout_seconds", 1.5),
            (trainer, "rpc_retry_times", 0, "rpc_retry_count", 0),
            (server, "_rpc_send_thread_num", 3, "push_thread_count", 3),
            (server, "_rpc_get_thread_num", 3, "dense_read_thread_count", 3),
            (server, "_rpc_prefetch_thread_num", 3, "lookup_thread_count", 3),
            (server, "memory_limit_mb", 3, "server_memory_limit_bytes", 3 * 2**20),
        ]:
            actual = (
                Strategy.from_dict({"mode": "async", section: {key: value}}).resolve().to_dict()
            )
            self.assertEqual(dict(actual.items() - defaults.items()), {setting: expected})

    def test_settings_follow_cpu_num_except_in_geo(self):
        os.environ["CPU_NUM"] = "4"
        self.assertEqual(
            [strategy.resolve().merge_count for strategy in create_all_strategies()], [4, 4, 4, 5]
        )

    def test_settings_round_trip_through_json(self):
        for strategy in create_all_strategies():
            loaded = Settings.from_dict(json.loads(json.dumps(strategy.resolve().to_dict())))
            self.assertEqual(loaded, strategy.resolve())
            self.assertIs(loaded.mode, strategy.mode)
