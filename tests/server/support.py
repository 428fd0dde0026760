"""Pushes for a shard that is driven directly, without a connection."""

import numpy as np

import psstrategy as ps
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.tables import SparseSpec
from psstrategy.tables.gradient import Gradient, RowGradient
from psstrategy.transport.generated import psstrategy_pb2 as pb

OPTIMIZER = ps.optim.SGD(lr=1)


def create_sparse_spec(name="rows"):
    return SparseSpec(name, 1, OPTIMIZER.get_state_layout(), init_std=0.0)


def create_row_gradient(row_id=5, value=-1.0):
    values = np.full((1, 1), value, np.float32)
    return RowGradient(np.array([row_id]), values, None, OPTIMIZER.pack_hyperparameters(0))


def create_push(member, row_gradients=None, weight=1.0, **metadata):
    gradient = Gradient(sparse=row_gradients or {})
    return StagedPush(member, weight, gradient, pb.PushMetadata(**metadata))
