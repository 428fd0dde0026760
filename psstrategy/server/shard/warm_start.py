"""Loads a shard's part of a new table from the source of `--init-from`, off the event loop."""

import asyncio
from typing import TYPE_CHECKING

from psstrategy.errors import CheckpointError
from psstrategy.server.options import ServerOptions
from psstrategy.server.shard.shard import Shard
from psstrategy.tables import DenseSpec, SparseSpec
from psstrategy.transport.generated import psstrategy_pb2 as pb

if TYPE_CHECKING:
    from psstrategy.checkpoint.warm_start.source import WarmStartSource


class WarmStartLoader:
    """A table enters the store only when it is complete, so other tables may be in use."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._source: WarmStartSource | None = None
        self._reference: pb.WarmStartReference | None = None
        self._lock = asyncio.Lock()

    async def add_table(
        self,
        shard: Shard,
        table_id: int,
        spec: DenseSpec | SparseSpec,
        dense_range: tuple[int, int] | None,
        reference: pb.WarmStartReference,
    ) -> None:
        """Idempotent, as `TableStore.add_table` is."""
        async with self._lock:
            shard.require_open()
            if table_id in shard.store.specs:
                return
            try:
                source = await self._open_source(reference)
                if isinstance(spec, SparseSpec):
                    await _load_sparse_table(source, shard, table_id, spec)
                else:
                    await _load_dense_table(source, shard, table_id, spec, dense_range)
            except CheckpointError as error:
                raise CheckpointError(
                    f"server {self._options.index} cannot load table {spec.name!r} from "
                    f"--init-from: {error}"
                ) from None
            shard.memory_budget.expire_measurement()

    async def _open_source(self, reference: pb.WarmStartReference) -> "WarmStartSource":
        from psstrategy.checkpoint.warm_start.source import open_source

        # A launcher's servers have the script's owner. Others do not let a caller choose a path.
        url = self._options.init_from or (reference.url if self._options.supervised else "")
        if not url:
            raise CheckpointError("it was started without that option: pass it to every server")
        if self._source is None or self._reference != reference:
            self._source = await asyncio.to_thread(open_source, url, reference.version)
            self._reference = reference
        return self._source


async def _load_sparse_table(
    source: "WarmStartSource", shard: Shard, table_id: int, spec: SparseSpec
) -> None:
    store = shard.store
    rows = store.create_sparse_shard(spec)
    row_count = source.count_rows(spec.name) // store.shard_count
    if not shard.memory_budget.has_capacity(size_bytes := 4 * rows.width * row_count):
        raise CheckpointError(
            f"its {row_count:,} rows need {size_bytes >> 20:,} MiB, which exceeds the available "
            "memory; add servers, or raise memory_limit_mb if it is set"
        )

    def load_rows() -> None:
        source.load_rows(rows)
        len(rows)  # The first use evicts to `max_rows`, which would block the event loop.

    await asyncio.to_thread(load_rows)
    shard.require_open()
    store.add_sparse_shard(table_id, rows)


async def _load_dense_table(
    source: "WarmStartSource",
    shard: Shard,
    table_id: int,
    spec: DenseSpec,
    dense_range: tuple[int, int] | None,
) -> None:
    dense_ranges = {spec: dense_range} if dense_range else {}
    states = await asyncio.to_thread(source.read_dense_states, dense_ranges)
    shard.require_open()
    shard.store.add_table(table_id, spec, dense_range)
    if dense_range:
        shard.store.dense.load_state(table_id, states[spec.name])
