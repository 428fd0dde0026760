"""The relative error that the checks compare with their limits."""

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.runs.throughput import FloatArray

# Added to a limit, so that rounding does not fail an error that equals it.
EPSILON = 1e-12


def compute_relative_error(base: ArrayLike, test: ArrayLike) -> FloatArray:
    """Return (test - base) / |base|. Equal values give 0, even if both are 0."""
    base, test = np.asarray(base, dtype=float), np.asarray(test, dtype=float)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(test == base, 0.0, (test - base) / np.abs(base))
