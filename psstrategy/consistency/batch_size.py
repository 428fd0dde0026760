"""The adaptive batch size of sync loops that have a `max_batch_size`."""

from typing import Any, NamedTuple, Self

from psstrategy.goodput.batch_choice import (
    MIN_TIMING_COUNT,
    BatchConfig,
    BatchSizeLimits,
    BatchSizeOptimizer,
)
from psstrategy.goodput.noise import GradientNoise

# Workers receive the gradient noise only with a lease, so a longer one would leave it outdated.
_MAX_PLANNED_STEPS = 64
# The initial `overhead_samples`, as a multiple of the first batch. An overestimate costs a few
# steps, and an underestimate many.
_INITIAL_OVERHEAD_FACTOR = 64


class BatchPlan(NamedTuple):
    """The configuration of one leased batch."""

    config: BatchConfig
    relative_sample_count: float
    """The samples assigned to all workers with this batch, over `reference_sample_count`."""


class BatchSizeController:
    """Outlives a loop, so that the next loop with the same limits continues at the same size."""

    def __init__(self, limits: BatchSizeLimits) -> None:
        self.limits = limits
        self.config = limits.split_step(limits.min_samples)
        self.reference_sample_count = 0
        """The samples in the first step, which the learning rates were set for."""
        self.noise: GradientNoise | None = None
        self.stable_step_count = 0
        """The steps planned since `config` last changed."""
        self._optimizer = BatchSizeOptimizer(_INITIAL_OVERHEAD_FACTOR * limits.min_samples)
        self._worker_count = 0
        self._config_per_sample_count: dict[int, BatchConfig] = {}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        min_samples, max_samples, max_atomic_batch_size, min_accumulation_steps = record["limits"]
        controller = cls(
            BatchSizeLimits(
                min_samples=min_samples,
                max_samples=max_samples,
                max_atomic_batch_size=max_atomic_batch_size,
                min_accumulation_steps=min_accumulation_steps,
            )
        )
        batch_size, accumulation_steps = record["choice"]
        controller.config = BatchConfig(
            batch_size=batch_size, accumulation_steps=accumulation_steps
        )
        controller.reference_sample_count = record["reference"]
        if record["noise"]:
            squared_norm, variance, standard_error = record["noise"]
            controller.noise = GradientNoise(
                sqr=squared_norm, variance=variance, standard_error=standard_error
            )
        controller._optimizer = BatchSizeOptimizer(record["knee"])
        return controller

    def to_record(self) -> dict[str, Any]:
        """The keys and the order of each list are part of the checkpoint format."""
        limits, noise = self.limits, self.noise
        return {
            "limits": [
                limits.min_samples,
                limits.max_samples,
                limits.max_atomic_batch_size,
                limits.min_accumulation_steps,
            ],
            "choice": [self.config.batch_size, self.config.accumulation_steps],
            "reference": self.reference_sample_count,
            "noise": [noise.sqr, noise.variance, noise.standard_error] if noise else None,
            "knee": self._optimizer.overhead_samples,
        }

    def record_step_time(self, sample_count: int, seconds: float) -> None:
        """Record an applied step. The partial step at the end of an epoch is ignored."""
        if config := self._config_per_sample_count.get(sample_count):
            self._optimizer.record_step_time(config, seconds)

    def plan_batches(self, worker_count: int, requested_count: int, epoch_size: int) -> int:
        """Choose `config` again, and return the number of batches to assign to each worker."""
        if worker_count != self._worker_count:
            self._worker_count, self._config_per_sample_count = worker_count, {}
            self._optimizer = BatchSizeOptimizer(self._optimizer.overhead_samples)
        if not self.reference_sample_count:
            self.reference_sample_count = worker_count * self.config.sample_count
        if (config := self._choose_config(worker_count, epoch_size)) != self.config:
            self.config, self.stable_step_count = config, 0
        self._config_per_sample_count[worker_count * config.sample_count] = config
        # A worker requests a lease before its last batch, so the last step is not yet timed.
        max_step_count = min(max(MIN_TIMING_COUNT + 2, self.stable_step_count), _MAX_PLANNED_STEPS)
        step_count = min(max_step_count, -(-requested_count // config.accumulation_steps))
        self.stable_step_count += step_count
        return step_count * config.accumulation_steps

    def create_batch_plan(self, sample_count: int) -> BatchPlan:
        """`sample_count` is the total of one batch from each worker."""
        return BatchPlan(self.config, sample_count / self.reference_sample_count)

    def _choose_config(self, worker_count: int, epoch_size: int) -> BatchConfig:
        config, limits = self.config, self.limits
        # A round ends with its epoch, so a larger round would leave workers idle.
        max_samples = min(limits.max_samples, epoch_size // worker_count)
        limits = limits._replace(max_samples=max(limits.min_samples, max_samples))
        if worker_count == 1:  # Measuring the noise requires two gradients.
            limits = limits._replace(min_accumulation_steps=max(2, limits.min_accumulation_steps))
        if config.sample_count > limits.max_samples:
            return limits.split_step(limits.max_samples)
        if config.accumulation_steps < limits.min_accumulation_steps and self.stable_step_count:
            return limits.split_step(config.sample_count * (2 if self.noise is None else 1))
        if self.noise:
            return self._optimizer.choose_config(config, limits, self.noise, worker_count)
        return config
