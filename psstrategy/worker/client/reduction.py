"""A worker's view of its round's mean gradient. server/shard/round_reducer.py has the rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.pull import PullResult
from psstrategy.worker.table_handles import DenseTable

# No member has incarnation 0, so a push that lists it aborts its round.
_INVALID_INCARNATIONS = (0,)


class RoundAbortedError(Exception):
    """A round's workers changed after its reduction, so none of its pushes was applied."""


class Reduction(NamedTuple):
    """The default is an invalid reduction."""

    incarnations: tuple[int, ...] = _INVALID_INCARNATIONS
    """Of the contributors."""
    is_leader: bool = False
    """True for the one contributor that joined first."""
    norm: float = 0.0
    loss: float = math.nan
    worker_step: int = 0
    mean_per_table: dict[DenseTable, np.ndarray] = {}  # noqa: RUF012
    """Omits the tables for which no worker had a gradient."""

    @property
    def is_valid(self) -> bool:
        return self.incarnations != _INVALID_INCARNATIONS

    def compute_clip_scale(self, max_norm: float) -> float:
        """The factor that `torch.nn.utils.clip_grad_norm_` applies."""
        return min(max_norm / (self.norm + 1e-6), 1.0)


def decode_reduction(responses: Sequence[pb.PushPullResponse], means: PullResult) -> Reduction:
    """The result is invalid if a cut gave the shards different contributors."""
    results = [response.reduction for response in responses]
    incarnations = tuple(results[0].incarnations)
    if not incarnations or any(tuple(result.incarnations) != incarnations for result in results):
        return Reduction()
    table_ids = {table_id for result in results for table_id in result.table_ids}
    views = means.create_views(means.dense_values) if means.layout else {}
    return Reduction(
        incarnations,
        results[0].is_leader,
        math.sqrt(sum(result.squared_norm for result in results)),
        results[0].loss,
        responses[0].worker_step,
        {
            table: views[table] if table in views else means.extract_table(table, None, False)
            for table in means.dense_tables
            if table.table_id in table_ids
        },
    )
