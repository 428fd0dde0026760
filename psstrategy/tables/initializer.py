"""The distribution of the values that an id reads until it has a stored row."""

import dataclasses
import hashlib
import numbers
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from psstrategy.validation import validate_integer

MAX_STANDARD_SCORE = 6.0
"""The generator has 24 bits, so its normal variates stay below this magnitude."""

_MIN_TRUNCATED_PROBABILITY = 1e-4  # Leaves over 1,000 distinct values.
_MAX_MAGNITUDE = 1e37  # Keeps all values finite in float32.


@dataclass(frozen=True)
class Initializer:
    """Values are `offset + scale * variate`. Construct one with a class method.

    A "uniform" variate is in [-1, 1]. A "normal" one is standard normal, truncated to
    [`min_score`, `max_score`]. Variates depend only on `stream_key`, the id and the column; by
    default the key is derived from the table's seed and name.

    The field names are keys of the checkpoint format.
    """

    distribution: str
    offset: float
    scale: float
    min_score: float = -MAX_STANDARD_SCORE
    max_score: float = MAX_STANDARD_SCORE
    stream_key: int | None = None

    def __post_init__(self) -> None:
        if self.distribution not in ("normal", "uniform"):
            raise ValueError(
                f"Initializer: distribution must be 'normal' or 'uniform', not "
                f"{self.distribution!r}"
            )
        for name in "offset", "scale", "min_score", "max_score":
            object.__setattr__(self, name, _validate_real(name, getattr(self, name)))
        if self.stream_key is not None:
            validate_integer("Initializer: stream_key", self.stream_key, -(2**63), 2**63 - 1)
        probability = _compute_cdf(self.max_score) - _compute_cdf(self.min_score)
        if probability < _MIN_TRUNCATED_PROBABILITY:
            raise ValueError(
                f"Initializer: the bounds keep a probability of {max(probability, 0):.1g}, but "
                f"the minimum is {_MIN_TRUNCATED_PROBABILITY}"
            )

    @classmethod
    def normal(cls, mean: float = 0.0, std: float = 1.0) -> Self:
        if _validate_real("std", std) < 0:
            raise ValueError(f"Initializer: std must not be negative, but is {std}")
        return cls("normal", _validate_real("mean", mean), std)

    @classmethod
    def constant(cls, value: float) -> Self:
        return cls("normal", _validate_real("value", value), 0.0)

    @classmethod
    def uniform(cls, low: float = 0.0, high: float = 1.0) -> Self:
        low, high = _validate_real("low", low), _validate_real("high", high)
        if low > high:
            raise ValueError(f"Initializer: low={low} exceeds high={high}")
        return cls("uniform", (low + high) / 2, (high - low) / 2)

    @classmethod
    def truncated_normal(cls, mean: float, std: float, low: float, high: float) -> Self:
        """The normal distribution of `mean` and `std`, given that values are in [low, high]."""
        if _validate_real("std", std) <= 0:
            raise ValueError(f"Initializer: std must be positive, but is {std}")
        min_score = max((low - mean) / std, -MAX_STANDARD_SCORE)
        return cls("normal", mean, std, min_score, min((high - mean) / std, MAX_STANDARD_SCORE))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        if record.keys() != {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(f"Initializer: invalid keys {sorted(record)} in the record")
        return cls(**record)

    def to_record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def variate_bounds(self) -> tuple[float, float]:
        return (-1.0, 1.0) if self.distribution == "uniform" else (self.min_score, self.max_score)

    def compute_kernel_parameters(self) -> np.ndarray:
        """The float32 parameters of `write_initial_values`, in the order of `table_layout`."""
        low, high = -1.0, 1.0
        if (self.min_score, self.max_score) != (-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE):
            # The margin keeps rounding away from the quantile function's poles at -1 and 1.
            low = max(2 * _compute_cdf(self.min_score) - 1, -1 + 2**-22)
            high = min(2 * _compute_cdf(self.max_score) - 1, 1 - 2**-22)
        value_bounds = sorted(self.offset + self.scale * bound for bound in self.variate_bounds)
        is_normal = self.distribution == "normal"
        parameters = is_normal, self.offset, self.scale, (high + low) / 2, (high - low) / 2
        return np.array([*parameters, *value_bounds], np.float32)


def derive_stream_key(seed: int, table_name: str) -> int:
    digest = hashlib.blake2b(f"{seed}:{table_name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _compute_cdf(score: float) -> float:
    return statistics.NormalDist().cdf(score)


def _validate_real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"Initializer: {name} must be a number, not {value!r}")
    if not abs(float(value)) <= _MAX_MAGNITUDE:
        raise ValueError(f"Initializer: {name} must be finite in float32, but is {value}")
    return float(value)
