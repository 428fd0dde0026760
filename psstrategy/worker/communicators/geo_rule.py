"""The worker's part of geo's rule. `server/shard/row_averaging.py` averages the rows."""

import numpy as np

from psstrategy.optim import SGD
from psstrategy.tables.sparse.row_map import RowMap
from psstrategy.worker.table_handles import DenseTable

# After one exchange without other workers' steps, a worker may only be the first of its round.
_MIN_SOLO_EXCHANGE_COUNT = 2
# Step numbers are stored as float32, which is exact up to this value.
_MAX_STEP = 2**24


def is_replaced_by_updates(table: DenseTable) -> bool:
    """Whether a step cancels the table's old values, as for BatchNorm's running statistics.

    An exchange then replaces the servers' values too. Deltas from outdated values would overshoot,
    and could make a small variance negative.
    """
    optimizer = table.optimizer
    if not isinstance(optimizer, SGD) or optimizer.momentum:
        return False
    return optimizer.lr == optimizer.weight_decay == 1


class DenseAveraging:
    """A dense table gets the mean of all workers' deltas, unless one worker trains alone.

    The worker scales its delta, so that every slice of a table gets the same change in whatever
    order the shards apply the exchanges.
    """

    def __init__(self) -> None:
        self.restart_at(0)

    def restart_at(self, global_step: int) -> None:
        """After a barrier, any worker may start to train."""
        self._global_step, self._solo_exchange_count = global_step, 0

    def record_exchange(self, step_count: int, global_step: int) -> None:
        """`global_step` includes the `step_count` steps of the exchange."""
        is_solo = global_step == self._global_step + step_count
        self._solo_exchange_count = self._solo_exchange_count + 1 if is_solo else 0
        self._global_step = global_step

    def get_delta_scale(self, worker_count: int) -> float:
        return 1.0 if self._solo_exchange_count >= _MIN_SOLO_EXCHANGE_COUNT else 1 / worker_count


class L2Balancer:
    """Gives lazy L2 the strength that it has in sync, for an optimizer that normalizes gradients.

    Sync divides the gradient of a row that one of N workers has by N, and then adds the L2 term.
    Locally that term would be N times weaker, so the gradient is divided here too. A row that this
    worker updates every `gap` steps is in about N / `gap` workers' batches, and is divided by
    `gap`.
    """

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._last_steps, self._step = RowMap(table_name, 1), 0

    def scale_gradients(
        self, ids: np.ndarray, gradients: np.ndarray, worker_count: int
    ) -> np.ndarray:
        if self._step == _MAX_STEP:
            self._last_steps, self._step = RowMap(self._table_name, 1), 0
        self._step += 1
        last_steps = self._last_steps.read_rows(ids)
        self._last_steps.write_rows(ids, np.full(len(ids), self._step, np.float32))
        gaps = np.minimum(self._step - last_steps, worker_count)
        gaps[last_steps == 0] = worker_count
        return gradients / gaps

    def remove(self, ids: np.ndarray) -> None:
        self._last_steps.remove(ids)
