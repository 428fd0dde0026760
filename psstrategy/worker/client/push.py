"""A push that is ready to send: merging several, and encoding one shard's part."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psstrategy.consistency.push_metadata import PushMetadata, concatenate_metadata
from psstrategy.tables import add_scaled
from psstrategy.tables.gradient import Allocator, Gradient, combine_gradients
from psstrategy.transport import wire_dtype
from psstrategy.transport.arena import Arena
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.push_options import PushOptions, merge_push_options
from psstrategy.worker.client.shard_request import ShardRequest, pack_table_ids


class PreparedPush(NamedTuple):
    shard_gradients: list[Gradient]
    weight: float
    metadata: PushMetadata
    options: PushOptions | None = None


def merge_pushes(
    pushes: Sequence[PreparedPush], scales: Sequence[float], allocate: Allocator
) -> PreparedPush:
    """Return the scaled sum of `pushes`, with the hyperparameters of the last."""
    shard_gradients = [
        combine_gradients(gradients, scales, -1, allocate)
        for gradients in zip(*(push.shard_gradients for push in pushes), strict=True)
    ]
    metadata = concatenate_metadata([push.metadata for push in pushes])
    options = merge_push_options([push.options for push in pushes])
    return PreparedPush(shard_gradients, sum(push.weight for push in pushes), metadata, options)


def move_dense_gradients(source: PreparedPush, destination: PreparedPush) -> PreparedPush:
    """Add the dense values of `source` to `destination`, on each shard where the tables match.

    Returns the remainder of `source`, which is itself unchanged in case of an interruption.
    """
    remainders = list(source.shard_gradients)
    pairs = zip(source.shard_gradients, destination.shard_gradients, strict=True)
    for shard_index, (gradient, total) in enumerate(pairs):
        if gradient.dense_table_ids and gradient.dense_table_ids == total.dense_table_ids:
            add_scaled(gradient.dense_values, 1.0, total.dense_values, True)
            remainders[shard_index] = Gradient(sparse=gradient.sparse)
    return source._replace(shard_gradients=remainders)


def have_same_hyperparameters(first: PreparedPush, second: PreparedPush) -> bool:
    """Whether the pushes can be summed, since a sum has one learning rate per table."""
    for left, right in zip(first.shard_gradients, second.shard_gradients, strict=True):
        do_dense_tables_match = (
            left.hyperparameters == right.hyperparameters
            and left.dense_table_ids == right.dense_table_ids
        )
        if left.dense_table_ids and right.dense_table_ids and not do_dense_tables_match:
            return False
        for table_id in left.sparse.keys() & right.sparse.keys():
            if left.sparse[table_id].hyperparameters != right.sparse[table_id].hyperparameters:
                return False
    return True


def build_stage_request(
    gradient: Gradient, weight: float, sequence_number: int, dtype: pb.WireDtype, arena: Arena
) -> ShardRequest:
    """Raises ValueError if a value is out of range for `dtype`."""
    request = ShardRequest()
    message, inputs = request.message.staged_push, request.inputs
    message.sequence_number, message.weight, message.dtype = sequence_number, weight, dtype
    if gradient.dense_table_ids:
        message.dense_table_ids = pack_table_ids(gradient.dense_table_ids)
        message.dense_hyperparameters = gradient.hyperparameters
        if gradient.replaced_table_ids:
            message.replaced_table_ids.extend(gradient.replaced_table_ids)
        inputs.append(_to_wire_dtype(gradient.dense_values, dtype, arena))
    for table_id, rows in gradient.sparse.items():
        message.sparse_gradients.add(
            table_id=table_id,
            row_count=len(rows.ids),
            hyperparameters=rows.hyperparameters,
            decay_exponent=rows.decay_exponent or None,
        )
        inputs += (rows.ids, _to_wire_dtype(rows.values, dtype, arena))
        if rows.admission_counts is not None:
            inputs.append(rows.admission_counts)
    return request


def _to_wire_dtype(values: np.ndarray, dtype: pb.WireDtype, arena: Arena) -> np.ndarray:
    if dtype == pb.FLOAT32:
        return values
    wire_values = arena.allocate_array(values.size, np.uint16)
    if not wire_dtype.downcast(values, dtype, wire_values):
        raise ValueError(
            "nothing was pushed: a gradient is too large for wire_dtype "
            f"{wire_dtype.format_wire_dtype(dtype)}; use a wider one"
        )
    return wire_values
