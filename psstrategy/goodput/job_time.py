"""Step time of a psstrategy job, for any count of workers and servers, batch size and mode."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.goodput import job_cost_model
from psstrategy.goodput.job_cost_model import METRICS, MODES, Queries
from psstrategy.goodput.regression import Regression, compute_margin
from psstrategy.goodput.step_time import PredictionInterval
from psstrategy.goodput.timings import FloatArray, validate_float_array

MAX_OBSERVATIONS = 2_000
_DEFAULT_GEO_PERIOD = 100
_UNLIMITED_CORES = 1e6


@dataclass(frozen=True)
class Observation:
    """A job at one configuration. Seconds and bytes are means per batch of one worker."""

    workers: int
    servers: int
    batch_size: float
    mode: str
    step: float
    """Total wall time."""
    local: float
    """The part spent on data and compute; in sync, by the slowest worker."""
    bytes_per_step: float = 0.0
    server_busy: float | None = None
    """Time in the tables: that of the busiest server, times the number of servers."""
    server_cpu: float | None = None
    """CPU time of all servers together."""
    worker_cpu: float | None = None
    fold: float = 1
    """Batches per exchange with the servers; in geo, the update frequency."""
    row_share: float = 0.0
    """The fraction of the bytes that are sparse rows, and so grow with the batch."""
    cores: float | None = None
    """Shared by all of the job's processes."""
    nodes: int = 1

    def __post_init__(self) -> None:
        _to_mode_indices(self.mode)
        for name in ("workers", "servers", "fold", "nodes"):
            validate_float_array(name, getattr(self, name), minimum=1)
        for name in ("bytes_per_step", "row_share"):
            validate_float_array(name, getattr(self, name), minimum=0)
        for name in ("batch_size", "cores", *METRICS):
            if getattr(self, name) is not None:
                validate_float_array(name, getattr(self, name))


class JobTimeModel:
    """Seconds that each worker takes per batch. Immutable, so threads may share one.

    All calls broadcast. An omitted argument defaults to the last observation's value, except
    that `bytes_per_step` depends on the batch size and `fold` on the mode.

    >>> run = Observation(2, 1, 256, "sync", step=0.021, local=0.020, worker_cpu=0.001, cores=8)
    >>> model = JobTimeModel.fit([run])
    >>> (model.throughput(workers=[2, 4]) / model.throughput()).round()
    array([1., 2.])
    """

    def __init__(self, observations: Iterable[Observation]) -> None:
        self.observations = observations = tuple(observations)
        if not 0 < len(observations) <= MAX_OBSERVATIONS:
            raise ValueError(
                f"the fit takes 1 to {MAX_OBSERVATIONS} observations, got {len(observations)}"
            )
        self._typical_batch_size = np.exp(
            np.log([observation.batch_size for observation in observations]).mean()
        )
        measurements = [
            (observation, name)
            for observation in observations
            for name in METRICS
            if getattr(observation, name) is not None
        ]
        columns = {
            field.name: [getattr(observation, field.name) for observation, _ in measurements]
            for field in fields(Observation)
            if field.name not in (*METRICS, "row_share")
        }
        columns["cores"] = [cores or _UNLIMITED_CORES for cores in columns["cores"]]
        queries, _ = self._make_queries(**columns)
        self._measured = replace(
            queries, metric_index=np.array([METRICS.index(name) for _, name in measurements])
        )
        typical_local_seconds = float(
            np.exp(np.log([observation.local for observation in observations]).mean())
        )
        has_sparse_rows = any(observation.row_share for observation in observations)
        candidates = [
            Regression(
                job_cost_model.compute_log_metric,
                job_cost_model.make_effects(
                    typical_local_seconds, self._typical_batch_size, has_sparse_rows, cpu_bound_odds
                ),
                self._measured,
                np.log([getattr(observation, name) for observation, name in measurements]),
            )
            for cpu_bound_odds in job_cost_model.CPU_BOUND_ODDS
        ]
        self._regression = max(candidates, key=lambda candidate: candidate.log_evidence)

    @classmethod
    def fit(cls, observations: Iterable[Observation]) -> Self:
        """Fit to runs of one script. One is enough."""
        return cls(observations)

    def predict(self, *args: ArrayLike | None, **kwargs: ArrayLike | None) -> FloatArray:
        """Seconds per batch, given any of `workers, servers, batch_size, mode, fold,
        bytes_per_step, cores, nodes`, by name or in that order."""
        queries, shape = self._make_queries(*args, **kwargs)
        return np.exp(self._regression.predict_mean(queries, len(queries.metric_index))).reshape(
            shape
        )

    def throughput(self, *args: ArrayLike | None, **kwargs: ArrayLike | None) -> FloatArray:
        """Samples per second of the whole job."""
        queries, shape = self._make_queries(*args, **kwargs)
        sample_counts = queries.workers * queries.relative_batch_size * self._typical_batch_size
        return sample_counts.reshape(shape) / self.predict(*args, **kwargs)

    def interval(
        self, *args: ArrayLike | None, confidence: float = 0.9, **kwargs: ArrayLike | None
    ) -> PredictionInterval:
        """Return the range that contains a measured step time with probability `confidence`."""
        queries, shape = self._make_queries(*args, **kwargs)
        model_sd, noise = self._regression.predict_uncertainty(queries, len(queries.metric_index))
        margin = np.exp(compute_margin(model_sd, noise, confidence))
        extrapolates = ~np.isin(queries.mode, self._measured.mode)
        for axis in ("workers", "servers", "relative_batch_size", "fold"):
            requested, measured = getattr(queries, axis), getattr(self._measured, axis)
            extrapolates |= (requested < measured.min()) | (requested > measured.max())
        median, margin = self.predict(*args, **kwargs), margin.reshape(shape)
        return PredictionInterval(median / margin, median * margin, extrapolates.reshape(shape))

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.observations,)

    def _make_queries(
        self,
        workers: ArrayLike | None = None,
        servers: ArrayLike | None = None,
        batch_size: ArrayLike | None = None,
        mode: ArrayLike | None = None,
        fold: ArrayLike | None = None,
        bytes_per_step: ArrayLike | None = None,
        cores: ArrayLike | None = None,
        nodes: ArrayLike | None = None,
    ) -> tuple[Queries, tuple[int, ...]]:
        last = self.observations[-1]

        def validate_or_default(
            name: str, value: ArrayLike | None, default: Any, minimum: float | None
        ) -> FloatArray:
            return validate_float_array(name, default if value is None else value, minimum=minimum)

        mode_indices = _to_mode_indices(last.mode if mode is None else mode)
        fold_per_mode = {"geo": _DEFAULT_GEO_PERIOD} | {
            observation.mode: observation.fold for observation in self.observations
        }
        folds = validate_or_default(
            "fold", fold, np.array([fold_per_mode.get(name, 1) for name in MODES])[mode_indices], 1
        )
        batch_sizes = validate_or_default("batch_size", batch_size, last.batch_size, None)
        if bytes_per_step is None:
            exchange_bytes = self._estimate_exchange_bytes(batch_sizes * folds)
        else:
            exchange_bytes = (
                validate_float_array("bytes_per_step", bytes_per_step, minimum=0) * folds
            )
        columns = np.broadcast_arrays(
            validate_or_default("workers", workers, last.workers, 1),
            validate_or_default("servers", servers, last.servers, 1),
            batch_sizes / self._typical_batch_size,
            mode_indices,
            folds,
            exchange_bytes,
            validate_or_default("cores", cores, last.cores or _UNLIMITED_CORES, None),
            1.0 * (validate_or_default("nodes", nodes, last.nodes, 1) > 1),
            np.array(METRICS.index("step")),
        )
        return Queries(*(column.ravel() for column in columns)), columns[0].shape

    def _estimate_exchange_bytes(self, sample_counts: FloatArray) -> FloatArray:
        """Extrapolate the bytes in an exchange of `sample_counts` from the nearest observation."""
        latest_first = self.observations[::-1]
        samples_per_exchange = np.array(
            [observation.batch_size * observation.fold for observation in latest_first]
        )
        nearest_index = np.abs(np.log(sample_counts[..., None] / samples_per_exchange)).argmin(
            axis=-1
        )
        exchange_bytes = np.array(
            [observation.bytes_per_step * observation.fold for observation in latest_first]
        )[nearest_index]
        row_fraction = np.array([min(observation.row_share, 1) for observation in latest_first])[
            nearest_index
        ]
        # Popular ids repeat, so distinct rows grow more slowly than samples (Heaps' law).
        return exchange_bytes * (
            1
            - row_fraction
            + row_fraction * (sample_counts / samples_per_exchange[nearest_index]) ** 0.8
        )


def _to_mode_indices(mode: ArrayLike) -> Any:
    matches = np.asarray(mode, dtype=str)[..., None] == np.array(MODES)
    if not matches.any(axis=-1).all():
        raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    return matches.argmax(axis=-1)
