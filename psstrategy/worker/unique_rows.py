"""Values and gradients of a sparse table that are not expanded to a row per occurrence."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class UniqueRows(NamedTuple):
    """One row per distinct id. The id at flat index `i` has the row `rows[inverse[i]]`."""

    rows: np.ndarray
    inverse: np.ndarray


class DeferredRows(NamedTuple):
    """The gradient of a sparse table, which is computed directly into the push's buffer.

    `add_rows(inverse, sums)` adds the gradient of the id at flat index `i` to `sums[inverse[i]]`,
    and returns whether those sums are finite. A push may call it more than once.
    """

    ids: np.ndarray
    add_rows: Callable[[np.ndarray, np.ndarray], bool]
