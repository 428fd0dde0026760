"""A worker's part in adaptive batching: scaled learning rates, and a lone worker's noise."""

import math
from collections.abc import Callable
from dataclasses import replace

from psstrategy.goodput.noise import GradientNoise
from psstrategy.optim.scaling import scale_hyperparameters
from psstrategy.tables.gradient import Gradient, compute_squared_gradient_norm
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.noise import decode_noise
from psstrategy.worker.client.push import PreparedPush
from psstrategy.worker.table_handles import Table

# A squared gradient norm above this multiple of the expected noise is treated as signal.
_NOISE_THRESHOLD = 3.0


class LearningRateScaler:
    """The `StepTransform` of an adaptive loop.

    A step's scale is its sample count, over all workers, relative to the reference step for which
    the learning rates were set.
    """

    def __init__(self, get_table: Callable[[int], Table]) -> None:
        self._get_table = get_table
        self._noise: GradientNoise | None = None
        self._reference_sample_count, self._is_only_worker = 1, False
        self._batch_scale = self._step_scale = 0.0
        self._push_weights: list[float] = []
        self._push_squared_norms: list[float] = []

    def record_lease(self, response: pb.LeaseBatchesResponse) -> None:
        has_noise = response.HasField("gradient_noise")
        self._noise = decode_noise(response.gradient_noise) if has_noise else None
        self._reference_sample_count = response.reference_sample_count
        self._is_only_worker = response.is_only_worker

    def set_batch_scale(self, relative_sample_count: float) -> None:
        self._batch_scale = relative_sample_count

    def observe_push(self, push: PreparedPush) -> None:
        self._step_scale += self._batch_scale
        if self._is_only_worker and push.weight:
            self._push_weights.append(push.weight)
            self._push_squared_norms.append(_compute_squared_norm(push))

    def transform_step(self, step: PreparedPush) -> PreparedPush:
        """Return a scaled copy, since a step that a server rejects may be sent again."""
        scale = max(self._step_scale, 1)
        weights, squared_norms = self._push_weights, self._push_squared_norms
        self._step_scale, self._push_weights, self._push_squared_norms = 0.0, [], []
        if not step.weight or (scale == 1 and len(weights) < 2):
            return step
        squared_norm, metadata = _compute_squared_norm(step), step.metadata
        if len(weights) > 1 and math.isclose(sum(weights), step.weight):
            noise = GradientNoise.from_round(weights, squared_norms, squared_norm)
            metadata = metadata._replace(gradient_noise=noise)
        gain = self._compute_gain(scale, squared_norm, sum(metadata.sample_counts))
        gradients = [self._scale_rates(gradient, scale, gain) for gradient in step.shard_gradients]
        return step._replace(shard_gradients=gradients, metadata=metadata)

    def _scale_rates(self, gradient: Gradient, scale: float, gain: float) -> Gradient:
        def scale_table(table_id: int, hyperparameters: bytes) -> bytes:
            optimizer_kind = self._get_table(table_id).spec.optimizer["kind"]
            return scale_hyperparameters(hyperparameters, optimizer_kind, scale, gain)

        dense_hyperparameters = b"".join(
            scale_table(table_id, hyperparameters)
            for table_id, (_, hyperparameters) in gradient.split_dense_tables().items()
        )
        sparse = {
            table_id: rows._replace(hyperparameters=scale_table(table_id, rows.hyperparameters))
            for table_id, rows in gradient.sparse.items()
        }
        return replace(gradient, hyperparameters=dense_hyperparameters, sparse=sparse)

    def _compute_gain(self, scale: float, squared_norm: float, sample_count: float) -> float:
        """The noise estimate lags, but an excessive learning rate raises `squared_norm` at once."""
        if (noise := self._noise) is None or not sample_count:
            return 1.0
        excess = squared_norm - _NOISE_THRESHOLD * noise.variance / sample_count
        noise = noise._replace(sqr=max(noise.sqr, excess))
        return noise.compute_gain(
            scale * self._reference_sample_count, self._reference_sample_count
        )


def _compute_squared_norm(push: PreparedPush) -> float:
    return sum(map(compute_squared_gradient_norm, push.shard_gradients))
