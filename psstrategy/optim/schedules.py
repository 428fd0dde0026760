"""Learning-rate schedules. Each maps a zero-based step to a learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from psstrategy.validation import validate_integer, validate_number


def _validate_fields(
    schedule: object, number_fields: tuple[str, ...], step_count_field: str | None = None
) -> None:
    class_name = type(schedule).__name__
    for name in number_fields:
        validate_number(f"{class_name}: {name}", getattr(schedule, name))
    if step_count_field:
        step_count = getattr(schedule, step_count_field)
        validate_integer(f"{class_name}: {step_count_field}", step_count, 1)


@dataclass(frozen=True)
class StepDecay:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        _validate_fields(self, ("lr", "gamma"), "step_size")

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma ** (step // self.step_size)


@dataclass(frozen=True)
class ExponentialDecay:
    """`lr * gamma**step`."""

    lr: float
    gamma: float

    def __post_init__(self) -> None:
        _validate_fields(self, ("lr", "gamma"))

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma**step


@dataclass(frozen=True)
class CosineDecay:
    """Cosine annealing from `lr` to `min_lr` over `steps` steps, then `min_lr`."""

    lr: float
    steps: int
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        _validate_fields(self, ("lr", "min_lr"), "steps")

    def __call__(self, step: int) -> float:
        cosine_factor = (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
        return self.min_lr + (self.lr - self.min_lr) * cosine_factor


@dataclass(frozen=True)
class LinearWarmup:
    """Increases linearly to `lr` over `steps` steps. A schedule in `lr` then starts at step 0."""

    lr: float | Callable[[int], float]
    steps: int

    def __post_init__(self) -> None:
        _validate_fields(self, () if callable(self.lr) else ("lr",), "steps")

    def __call__(self, step: int) -> float:
        base_lr = self.lr(max(step - self.steps, 0)) if callable(self.lr) else self.lr
        return base_lr * min((step + 1) / self.steps, 1)
