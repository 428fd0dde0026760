"""The parts of a push that change dense tables without an optimizer."""

import numpy as np

from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.server.shard.table_store import TableStore
from psstrategy.tables import DenseSpec
from psstrategy.tables.typed_values import decode_words, encode_words


def apply_dense_writes(store: TableStore, pushes: list[StagedPush]) -> None:
    """For one push or one round. The assignment of the worker that joined first prevails."""
    writers = [push for push in pushes if push.assigned_table_ids or push.added_words]
    for push in sorted(writers, key=lambda push: -push.member.join_order):
        if push.assigned_values is not None:
            store.dense.select(push.assigned_table_ids).write(push.assigned_values)
    for table_id in {table_id for push in writers for table_id in push.added_words}:
        _add_mean(store, table_id, [push for push in pushes if push.weight > 0] or pushes[:1])


def _add_mean(store: TableStore, table_id: int, pushes: list[StagedPush]) -> None:
    spec, selection = store.specs[table_id], store.dense.select((table_id,))
    assert isinstance(spec, DenseSpec) and spec.dtype is not None
    dtype, shape, zeros = spec.dtype, (spec.element_count,), np.zeros(spec.size, np.float32)
    first_change, *other_changes = (
        decode_words(push.added_words.get(table_id, zeros), dtype, shape) for push in pushes
    )
    # Only the deviations pass through float64, so equal changes of any magnitude are exact.
    deviation, total_weight = np.zeros(shape), sum(push.weight for push in pushes)
    for push, change in zip(pushes[1:], other_changes, strict=True):
        deviation += (change - first_change) * (push.weight / total_weight)
    if first_change.dtype.kind == "i":
        deviation = deviation.round()
    selection.read(words := np.empty(spec.size, np.float32))
    values = decode_words(words, dtype, shape) + first_change + deviation.astype(dtype)
    selection.write(encode_words(values))
