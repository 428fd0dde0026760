"""The modes, and the flat view of a strategy that workers and servers use."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Self

import attrs


class Mode(StrEnum):
    SYNC = "sync"
    ASYNC = "async"
    HALF_ASYNC = "half-async"
    GEO = "geo"


@attrs.frozen(kw_only=True)
class Settings:
    """The effective values, after the overrides of the mode and the environment.

    `Strategy.resolve` creates them. docs/strategies.md documents the key behind each.
    """

    mode: Mode = attrs.field(converter=Mode)
    max_staleness: int | None  # None: no bound, or not half-async
    geo_steps: int
    slice_var_up: bool
    split_method: str  # "RoundRobin" or "HashName"
    min_block_size: int
    enable_dc_asgd: bool
    print_log: bool
    wait_port: bool
    memory_optimize: bool
    fuse_small_tensors: bool
    wire_dtype: str
    merge_count: int
    queue_size: int
    refreshes_in_background: bool
    sends_per_refresh: int
    send_thread_count: int
    send_wait_times: int
    sum_merged_gradients: bool
    rpc_timeout_seconds: float
    rpc_retry_count: int
    push_thread_count: int
    dense_read_thread_count: int
    lookup_thread_count: int
    server_memory_limit_bytes: int | None  # None: the machine's or container's limit

    @property
    def accumulation_steps(self) -> int:
        """The number of pushes that are accumulated into one step."""
        return self.merge_count if self.mode in (Mode.SYNC, Mode.HALF_ASYNC) else 1

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"mode": self.mode.value}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**values)
