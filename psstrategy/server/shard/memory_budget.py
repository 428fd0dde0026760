"""How much memory new rows may take before the process risks being killed."""

import resource

import psutil

from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.server.shard.table_store import TableStore
from psstrategy.usage import read_cgroup_memory_budgets

# Checkpoints, messages and the host's other processes need memory too.
_USABLE_FRACTION = 0.9
_MAX_HEADROOM_BYTES = 2 << 30


def measure_available_bytes(limit_bytes: int | None) -> int:
    """Return the minimum that remains of `limit_bytes`, the host, each cgroup and each ulimit."""
    process_memory, host_memory = psutil.Process().memory_info(), psutil.virtual_memory()
    budgets = [
        (host_memory.total, host_memory.total - host_memory.available),
        *read_cgroup_memory_budgets(),
    ]
    if limit_bytes is not None:
        budgets.append((limit_bytes, process_memory.rss))
    used_bytes_per_resource = {
        resource.RLIMIT_AS: process_memory.vms,
        resource.RLIMIT_DATA: getattr(process_memory, "data", process_memory.rss),
    }
    for resource_id, used_bytes in used_bytes_per_resource.items():
        if (soft_limit := resource.getrlimit(resource_id)[0]) != resource.RLIM_INFINITY:
            budgets.append((soft_limit, used_bytes))
    return int(
        min(
            max(total_bytes * _USABLE_FRACTION, total_bytes - _MAX_HEADROOM_BYTES) - used_bytes
            for total_bytes, used_bytes in budgets
        )
    )


class RowMemoryBudget:
    """Reserves memory when a push is staged, so that a committed push can always be applied.

    A measurement is slow, so it is repeated only when the cached result does not suffice.
    """

    def __init__(self, store: TableStore, limit_bytes: int | None) -> None:
        self._store, self._limit_bytes = store, limit_bytes
        self._available_bytes = 0

    def expire_measurement(self) -> None:
        """Call periodically, because other processes allocate memory too."""
        self._available_bytes = 0

    def reserve_rows(self, push: StagedPush, other_reserved_bytes: int) -> str:
        """Set `push.reserved_bytes`. Returns the reason if the push must be rejected."""
        pushed_rows = [
            (self._store.get_sparse_shard(table_id), gradient.ids)
            for table_id, gradient in push.gradient.sparse.items()
        ]
        push.reserved_bytes = sum(table.bound_growth_bytes(len(ids)) for table, ids in pushed_rows)
        if self._can_reserve(push.reserved_bytes, other_reserved_bytes):
            return ""
        self._available_bytes = measure_available_bytes(self._limit_bytes)
        if self._can_reserve(push.reserved_bytes, other_reserved_bytes):
            return ""
        bytes_per_table = {
            table.spec.name: table.compute_growth_bytes(ids) for table, ids in pushed_rows
        }
        push.reserved_bytes = sum(bytes_per_table.values())
        if self._can_reserve(push.reserved_bytes, other_reserved_bytes):
            return ""
        table_name = max(bytes_per_table, key=bytes_per_table.__getitem__)
        return self.describe_rejection(table_name, "push")

    def has_capacity(self, size_bytes: int) -> bool:
        if size_bytes > self._available_bytes:
            self._available_bytes = measure_available_bytes(self._limit_bytes)
        return size_bytes <= self._available_bytes

    def describe_rejection(self, table_name: str, operation_name: str) -> str:
        return (
            f"server {self._store.shard_index} is near its memory limit and cannot store new rows "
            f"for table {table_name!r}; the {operation_name} changed nothing. Add servers, bound "
            "the table with max_rows, max_age or admit_after, or raise memory_limit_mb if it is set"
        )

    def consume_bytes(self, size_bytes: int) -> None:
        self._available_bytes -= size_bytes

    def consume_reservations(self, pushes: list[StagedPush]) -> None:
        for push in pushes:
            self._available_bytes -= push.reserved_bytes

    def _can_reserve(self, size_bytes: int, other_reserved_bytes: int) -> bool:
        return not size_bytes or size_bytes + other_reserved_bytes <= self._available_bytes
