"""Bags of occurrences, pooled from unique rows. All arrays are C-contiguous. Thread-safe."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from psstrategy import kernels

NO_WEIGHTS = np.empty(0, np.float32)


class Bags(NamedTuple):
    """The bags of one feature. Their pooled rows are the columns from `column` of a matrix.

    Occurrence `i` has the unique row `inverse[i]`.
    """

    offsets: np.ndarray
    """int64. Bag `b` has the occurrences from `offsets[b] - offsets[0]` to those of bag `b + 1`."""
    weights: np.ndarray
    """float32, one per occurrence, or `NO_WEIGHTS`."""
    is_mean: bool
    column: int

    def pool_rows(self, rows: np.ndarray, inverse: np.ndarray, out: np.ndarray) -> None:
        self._run_kernel(kernels.pool_rows, rows, inverse, (self.weights, self.is_mean), out)

    def add_gradient(self, gradient: np.ndarray, inverse: np.ndarray, sums: np.ndarray) -> bool:
        """Add the gradient of the unique rows to `sums`. Returns whether the sums are finite."""
        arguments = self.weights, self.is_mean
        return self._run_kernel(kernels.add_pooled_gradient, sums, inverse, arguments, gradient)

    def compute_weight_gradient(
        self, gradient: np.ndarray, rows: np.ndarray, inverse: np.ndarray
    ) -> np.ndarray:
        out = np.empty(len(inverse), np.float32)
        self._run_kernel(kernels.compute_weight_gradient, rows, inverse, (out,), gradient)
        return out

    def _run_kernel(
        self,
        kernel: Callable[..., int],
        rows: np.ndarray,
        inverse: np.ndarray,
        arguments: tuple,
        matrix: np.ndarray,
    ) -> bool:
        offsets, weights, _, column = self
        (bag_count, stride), dim = matrix.shape, rows.shape[1]
        if len(offsets) != bag_count + 1 or not 0 <= column <= stride - dim:
            raise ValueError(
                f"{len(offsets) - 1} bags of dim {dim} at column {column} do not fit a matrix of "
                f"shape {matrix.shape}"
            )
        if len(weights) and len(weights) != len(inverse):
            raise ValueError(f"{len(inverse)} occurrences have {len(weights)} weights")
        if not (rows.flags.c_contiguous and matrix.flags.c_contiguous):
            raise ValueError("the rows and the pooled matrix must be C-contiguous")
        status = kernel(
            rows.ravel(), inverse, offsets, *arguments, matrix.ravel(), stride, column, dim
        )
        if status < 0:
            raise IndexError(
                f"the offsets do not partition {len(inverse)} occurrences, or inverse has an index "
                f"that is out of range for {len(rows)} rows"
            )
        return status == 1
