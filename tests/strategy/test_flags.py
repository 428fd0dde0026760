import os
import warnings

from psstrategy.strategy import ServerRuntimeConfig, StrategyFactory, TrainerRuntimeConfig
from tests.strategy.base_case import (
    MERGE_COUNT,
    QUEUE_SIZE,
    StrategyTestCase,
    create_all_strategies,
)

POOL_SIZE, WAIT_TIMES = "communicator_thread_pool_size", "communicator_send_wait_times"


class FlagsTest(StrategyTestCase):
    def test_async_gets_all_nine_flags_as_strings(self):
        os.environ["CPU_NUM"] = "100"
        config = StrategyFactory.create_async_strategy().get_trainer_runtime_config()
        self.assertEqual(
            config.get_communicator_flags(),
            {
                MERGE_COUNT: "100",
                QUEUE_SIZE: "100",
                "communicator_independent_recv_thread": "1",
                "communicator_min_send_grad_num_before_recv": "100",
                POOL_SIZE: "5",
                WAIT_TIMES: "5",
                "communicator_is_sgd_optimizer": "1",
                "rpc_deadline": "180000",
                "rpc_retry_times": "3",
            },
        )

    def test_sync_and_half_async_follow_cpu_num_at_the_call_and_warn(self):
        sync, _, half_async, _ = create_all_strategies()
        os.environ["CPU_NUM"] = "2"
        for strategy in (sync, half_async):
            config = strategy.get_trainer_runtime_config()
            config.runtime_configs.update({MERGE_COUNT: "2", QUEUE_SIZE: "50"})
            with self.assertWarnsRegex(
                UserWarning, f"{QUEUE_SIZE} follows CPU_NUM: using 2, not 50"
            ):
                flags = config.get_communicator_flags()
            self.assertEqual(
                flags, {MERGE_COUNT: "2", QUEUE_SIZE: "2", POOL_SIZE: "5", WAIT_TIMES: "5"}
            )
            self.assertEqual(config.runtime_configs[QUEUE_SIZE], "50")

    def test_defaults_emit_no_warning(self):
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            for strategy in create_all_strategies():
                strategy.get_trainer_runtime_config().get_communicator_flags()
        self.assertEqual(caught_warnings, [])

    def test_geo_flags_follow_update_frequency_in_replaced_config(self):
        geo, config = StrategyFactory.create_geo_strategy(5), TrainerRuntimeConfig()
        geo.set_trainer_runtime_config(config)
        self.assertEqual(
            config.get_communicator_flags(),
            {MERGE_COUNT: "5", QUEUE_SIZE: "5", POOL_SIZE: "5", WAIT_TIMES: "5"},
        )
        geo.get_program_config().geo_sgd_need_push_nums = 9
        self.assertEqual(config.get_communicator_flags()[MERGE_COUNT], "9")

    def test_returned_flags_are_a_copy(self):
        config = TrainerRuntimeConfig()
        config.get_communicator_flags()[POOL_SIZE] = "99"
        self.assertEqual(config.runtime_configs[POOL_SIZE], "5")

    def test_integers_are_stored_as_strings(self):
        config = TrainerRuntimeConfig()
        config.runtime_configs[QUEUE_SIZE] = 50
        config.runtime_configs |= {MERGE_COUNT: " 07 "}
        self.assertEqual(
            [config.runtime_configs[key] for key in (QUEUE_SIZE, MERGE_COUNT)], ["50", "7"]
        )

    def test_set_of_flags_cannot_change(self):
        config = TrainerRuntimeConfig()
        with self.assertRaisesRegex(ValueError, "doesn't have key"):
            config.runtime_configs.setdefault("unknown", "1")
        with self.assertRaisesRegex(TypeError, "cannot be removed"):
            del config.runtime_configs[QUEUE_SIZE]
        with self.assertRaisesRegex(ValueError, "Assign to runtime_configs"):
            config.communicator_send_queue_size = 3
        self.assertEqual(config, TrainerRuntimeConfig())

    def test_defaults_come_from_the_environment_at_construction(self):
        os.environ |= {f"FLAGS_{QUEUE_SIZE}": "7", "FLAGS_rpc_get_thread_num": "3", "CPU_NUM": ""}
        trainer, server = TrainerRuntimeConfig(), ServerRuntimeConfig()
        os.environ |= {f"FLAGS_{QUEUE_SIZE}": "8", "FLAGS_rpc_get_thread_num": "4"}
        self.assertEqual(
            [trainer.runtime_configs[key] for key in (QUEUE_SIZE, MERGE_COUNT)], ["7", "1"]
        )
        self.assertEqual((server._rpc_get_thread_num, server._rpc_send_thread_num), (3, 12))

    def test_invalid_environment_variable_is_named(self):
        for variable in ("CPU_NUM", "FLAGS_rpc_deadline", "FLAGS_rpc_send_thread_num"):
            os.environ[variable] = "banana"
            with self.assertRaisesRegex(ValueError, f"environment variable {variable} .*banana"):
                StrategyFactory.create_sync_strategy()
            del os.environ[variable]
