"""Goodput: samples per second times the statistical efficiency of the batch size."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from psstrategy.goodput.params import GradParams, PerfParams
from psstrategy.goodput.timings import FloatArray, validate_float_array, validate_integer_array

BatchRange = tuple[int | None, int | None]
IntegerArray = NDArray[np.int64]

_CANDIDATE_COUNT = 50
_REFINEMENT_COUNT = 2
_ROUNDING_TOLERANCE = 1e-8  # Keeps 64.000000001 samples from being rounded up to 65.


@runtime_checkable
class StepTimePredictor(Protocol):
    """The model interface of `GoodputFunction`. Both methods broadcast and return seconds."""

    def predict(
        self, num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
    ) -> FloatArray: ...

    def predict_accum(
        self, num_nodes: ArrayLike, num_replicas: ArrayLike, atomic_bsz: ArrayLike
    ) -> FloatArray: ...


class GoodputFunction:
    """Training progress per second, counted in samples at the initial batch size.

    `perf_params` is a `PerfParams`, its seven values, or a fitted `StepTimeModel`.

    >>> goodput = GoodputFunction((0.1, 0.001, 0.2, 0.01, 0.05, 0.01, 1.5), (1.0, 8.0), 128)
    >>> goodput.optimize(num_nodes=1, num_replicas=4, max_batch_size=512)[1:]
    (128, 0)
    """

    def __init__(
        self,
        perf_params: StepTimePredictor | Sequence[float],
        grad_params: Sequence[float],
        init_batch_size: int,
    ) -> None:
        if not isinstance(perf_params, StepTimePredictor):
            perf_params = PerfParams(*perf_params)
        if isinstance(perf_params, PerfParams):
            validate_float_array("perf_params", perf_params, minimum=0)
            validate_float_array("perf_params.gamma", perf_params.gamma)
            validate_float_array("alpha_c + beta_c", perf_params.alpha_c + perf_params.beta_c)
        self._model = perf_params
        self._grad_params = GradParams(*validate_float_array("grad_params", grad_params, minimum=0))
        self._init_batch_size = int(
            validate_integer_array("init_batch_size", init_batch_size, minimum=1)
        )

    def evaluate(
        self,
        num_nodes: ArrayLike,
        num_replicas: ArrayLike,
        atomic_bsz: ArrayLike,
        accum_steps: ArrayLike,
    ) -> FloatArray:
        """Throughput times efficiency, for a batch no smaller than the initial one."""
        throughput = self.throughput(num_nodes, num_replicas, atomic_bsz, accum_steps)
        batch_size = _compute_total_batch_size(num_replicas, atomic_bsz, accum_steps)
        validate_float_array(
            "num_replicas x atomic_bsz x (accum_steps + 1)",
            batch_size,
            minimum=self._init_batch_size,
        )
        return throughput * self.efficiency(batch_size)

    __call__ = evaluate

    def throughput(
        self,
        num_nodes: ArrayLike,
        num_replicas: ArrayLike,
        atomic_bsz: ArrayLike,
        accum_steps: ArrayLike,
    ) -> FloatArray:
        """Samples per second, with `accum_steps` local steps before each optimizer step."""
        accum_counts = validate_float_array("accum_steps", accum_steps, minimum=0)
        configuration = num_nodes, num_replicas, atomic_bsz
        seconds = self._model.predict(*configuration)
        if accum_counts.any():
            seconds = seconds + accum_counts * self._model.predict_accum(*configuration)
        return _compute_total_batch_size(num_replicas, atomic_bsz, accum_counts) / seconds

    def efficiency(self, batch_size: ArrayLike) -> FloatArray:
        """Progress per sample, relative to the initial batch size."""
        scale = validate_float_array("batch_size", batch_size) / self._init_batch_size
        sqr, var = self._grad_params
        gain = (var + sqr) / (var / scale + sqr) if var + sqr > 0 else 1.0
        return gain / scale

    def optimize(
        self,
        num_nodes: ArrayLike,
        num_replicas: ArrayLike,
        max_batch_size: int | None = None,
        atomic_bsz_range: BatchRange | None = None,
        accumulation: bool = False,
    ) -> tuple[Any, Any, Any]:
        """The best (goodput, atomic batch, accumulation steps): scalars for scalars, else arrays.

        Goodput is 0 where the initial batch exceeds `atomic_bsz_range` without accumulation.
        Rounding the atomic batch up, or its lower limit, can take the batch past `max_batch_size`.
        """
        nodes, replicas = validate_placements(num_nodes, num_replicas, minimum=1)
        max_total_size = self._init_batch_size if max_batch_size is None else max_batch_size
        max_total_size = int(
            validate_integer_array("max_batch_size", max_total_size, minimum=self._init_batch_size)
        )
        min_atomic, max_atomic = atomic_bsz_range or (None, None)
        min_atomic = int(
            validate_integer_array("the start of atomic_bsz_range", min_atomic or 1, minimum=1)
        )
        max_atomic = max_atomic or max(min_atomic, max_total_size)
        max_atomic = int(
            validate_integer_array("the end of atomic_bsz_range", max_atomic, minimum=min_atomic)
        )
        best = self._search(
            nodes.ravel(), replicas.ravel(), max_total_size, (min_atomic, max_atomic), accumulation
        )
        goodput, atomic_bsz, accum_steps = (
            column.reshape(nodes.shape) if nodes.ndim else column.item() for column in best
        )
        return goodput, atomic_bsz, accum_steps

    def _search(
        self,
        nodes: IntegerArray,
        replicas: IntegerArray,
        max_total_size: int,
        atomic_range: tuple[int, int],
        accumulation: bool,
    ) -> tuple[FloatArray, IntegerArray, IntegerArray]:
        """Evaluate geometrically spaced per-replica batch sizes, then refine around the best."""
        min_atomic, max_atomic = atomic_range
        min_local = np.maximum(self._init_batch_size, min_atomic * replicas) / replicas
        max_local = np.maximum(max_total_size / replicas, min_local)
        local_sizes = np.geomspace(min_local, max_local, _CANDIDATE_COUNT)
        spacing = (max_local / min_local) ** (1 / (_CANDIDATE_COUNT - 1))
        best_sizes = np.empty((0, len(nodes)))
        for _ in range(1 + _REFINEMENT_COUNT):
            # Goodput drops at each further accumulation step, so its peaks are at full batches.
            full_batch_sizes = (
                np.ceil(local_sizes / max_atomic) * max_atomic
                if accumulation
                else np.full_like(local_sizes[:1], max_atomic)
            )
            local_sizes = np.vstack(
                [best_sizes, local_sizes, np.clip(full_batch_sizes, min_local, max_local)]
            )
            atomic_bsz, accum_steps = self._split_local_batch(
                local_sizes, replicas, atomic_range, accumulation
            )
            goodput = self.evaluate(nodes, replicas, atomic_bsz, accum_steps)
            goodput[atomic_bsz > max_atomic] = 0
            # `min_atomic` may take a batch past `max_total_size` only if no other candidate fits.
            is_oversized = (atomic_bsz - 1) * (accum_steps + 1) >= max_local
            goodput[is_oversized & ~is_oversized.all(axis=0)] = 0
            best_indices = goodput.argmax(axis=0), np.arange(len(nodes))
            best_sizes = local_sizes[best_indices]
            bracket = np.clip([best_sizes / spacing, best_sizes * spacing], min_local, max_local)
            local_sizes = np.geomspace(bracket[0], bracket[1], _CANDIDATE_COUNT)
            spacing = spacing ** (2 / (_CANDIDATE_COUNT - 1))
        return goodput[best_indices], atomic_bsz[best_indices], accum_steps[best_indices]

    def _split_local_batch(
        self,
        local_sizes: FloatArray,
        replicas: IntegerArray,
        atomic_range: tuple[int, int],
        accumulation: bool,
    ) -> tuple[IntegerArray, IntegerArray]:
        """Split per-replica batches into the fewest atomic batches, raised to the minimum size."""
        min_atomic, max_atomic = atomic_range
        # Gradient noise cannot be estimated from one gradient, so a single replica may increase
        # its batch only by accumulating at least two.
        is_single_replica = replicas == 1
        initial_size = max(self._init_batch_size, min_atomic)
        if accumulation:
            exceeds_initial = is_single_replica & (local_sizes > initial_size + _ROUNDING_TOLERANCE)
            batch_counts = np.maximum(
                np.ceil(local_sizes / max_atomic - _ROUNDING_TOLERANCE), 1 + exceeds_initial
            )
        else:
            local_sizes = np.where(is_single_replica, initial_size, local_sizes)
            batch_counts = np.ones_like(local_sizes)
        atomic_bsz = np.ceil(local_sizes / batch_counts - _ROUNDING_TOLERANCE).astype(np.int64)
        return np.maximum(atomic_bsz, min_atomic), batch_counts.astype(np.int64) - 1


def validate_placements(
    num_nodes: ArrayLike, num_replicas: ArrayLike, *, minimum: int
) -> tuple[IntegerArray, IntegerArray]:
    """Broadcast the counts, and check that every node has a replica and every replica a node."""
    nodes, replicas = np.broadcast_arrays(
        validate_integer_array("num_nodes", num_nodes, minimum=minimum),
        validate_integer_array("num_replicas", num_replicas, minimum=minimum),
    )
    is_invalid = (nodes > replicas) | ((nodes == 0) & (replicas > 0))
    if is_invalid.any():
        raise ValueError(
            f"num_nodes must be between 1 and num_replicas, got {nodes[is_invalid][0]} nodes "
            f"for {replicas[is_invalid][0]} replicas"
        )
    return nodes, replicas


def _compute_total_batch_size(
    num_replicas: ArrayLike, atomic_bsz: ArrayLike, accum_steps: ArrayLike
) -> FloatArray:
    return np.multiply(num_replicas, atomic_bsz, dtype=np.float64) * np.add(accum_steps, 1.0)
