import os
import unittest
from unittest import mock

from psstrategy.strategy import StrategyFactory

MERGE_COUNT = "communicator_max_merge_var_num"
QUEUE_SIZE = "communicator_send_queue_size"


def create_all_strategies():
    return [
        StrategyFactory.create_sync_strategy(),
        StrategyFactory.create_async_strategy(),
        StrategyFactory.create_half_async_strategy(),
        StrategyFactory.create_geo_strategy(5),
    ]


class StrategyTestCase(unittest.TestCase):
    """Runs each test without the caller's CPU_NUM and FLAGS_ variables."""

    def setUp(self):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CPU_NUM", "FLAGS_"))
        }
        self.enterContext(mock.patch.dict(os.environ, environment, clear=True))
