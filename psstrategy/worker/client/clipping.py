"""Clips a sync push by the norm of its round's mean gradient."""

from collections.abc import Container
from dataclasses import replace

from psstrategy.optim.scaling import fold_gradient_scale
from psstrategy.tables.gradient import Gradient
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.push import PreparedPush
from psstrategy.worker.client.shard_client import ShardClient


def clip_push(push: PreparedPush, client: ShardClient) -> PreparedPush:
    """Return `push` scaled as its options specify. Reduces it, unless its caller has."""
    if not (push.options and (clip := push.options.clip)):
        return push
    excluded_table_ids = {table.table_id for table in clip.excluded_tables}
    if (reduction := push.options.reduction) is None:
        message = pb.ReductionRequest(computes_norm=True, excluded_table_ids=excluded_table_ids)
        reduction = client.reduce(push.shard_gradients, push.weight, message, ())
    gradients = push.shard_gradients
    if (scale := reduction.compute_clip_scale(clip.max_norm)) < 1:
        gradients = [_scale_gradient(item, scale, excluded_table_ids) for item in gradients]
    options = replace(push.options, reduction=reduction)
    return push._replace(shard_gradients=gradients, options=options)


def _scale_gradient(
    gradient: Gradient, scale: float, excluded_table_ids: Container[int]
) -> Gradient:
    """Return a copy whose hyperparameters make the servers' kernels apply `scale`."""
    dense_hyperparameters = b"".join(
        packed if table_id in excluded_table_ids else fold_gradient_scale(packed, scale)
        for table_id, (_, packed) in gradient.split_dense_tables().items()
    )
    sparse = {
        table_id: rows._replace(hyperparameters=fold_gradient_scale(rows.hyperparameters, scale))
        for table_id, rows in gradient.sparse.items()
    }
    return replace(gradient, hyperparameters=dense_hyperparameters, sparse=sparse)
