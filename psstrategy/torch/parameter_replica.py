"""A model's parameter as a local replica of a dense table."""

import numpy as np
import torch

from psstrategy.optim import Optimizer
from psstrategy.torch.arrays import to_float32_array
from psstrategy.worker import Job


class ParameterReplica:
    def __init__(self, job: Job, name: str, tensor: torch.Tensor, optimizer: Optimizer) -> None:
        self.tensor = tensor
        self.table = job.dense(name, to_float32_array(tensor), optimizer)
        self._pulled_version, self._pulled_values = tensor._version, np.empty(0)
        self._view, self._view_address = np.empty(0), 0
        self.is_written_by_script = False

    def is_modified(self, compare_values: bool) -> bool:
        """Whether the script has written to the parameter, which the servers would never see.

        A write through `.data` does not increment the version, so only `compare_values` finds it.
        """
        tensor = self.tensor
        if tensor._version == self._pulled_version and not compare_values:
            return False
        return not torch.from_numpy(self._pulled_values).to(tensor).equal(tensor)

    def is_sample_modified(self) -> bool:
        """Compare up to 512 values, which is cheap enough for every step."""
        stride = self._pulled_values.size >> 8 | 1
        expected, tensor = self._pulled_values.reshape(-1)[::stride], self.tensor
        if tensor.data_ptr() == self._view_address:
            view = self._view
            actual = view.reshape(-1)[::stride] if view.flags.c_contiguous else view.flat[::stride]
            return actual.tobytes() != expected.tobytes() and bool((actual != expected).any())
        sample = tensor.detach().reshape(-1)[::stride]
        return not torch.from_numpy(expected).to(tensor).equal(sample)

    def compute_negated_change(self) -> np.ndarray:
        """Return the pulled values, as rounded to the parameter's dtype, minus the present ones."""
        pulled_values = torch.from_numpy(self._pulled_values).to(self.tensor.dtype)
        return np.asarray(to_float32_array(pulled_values) - to_float32_array(self.tensor))

    def revert_values(self) -> None:
        self.assign_values(self._pulled_values)

    def assign_values(self, values: np.ndarray) -> None:
        tensor, self._pulled_values = self.tensor, values
        if tensor.data_ptr() == self._view_address:
            self._view[...] = values  # For small tensors NumPy is several times faster.
            torch.autograd.graph.increment_version(tensor)
        else:
            tensor.detach().copy_(torch.from_numpy(values))
            if tensor.is_cpu and tensor.dtype is torch.float32:
                self._view, self._view_address = to_float32_array(tensor), tensor.data_ptr()
        self._pulled_version = tensor._version
