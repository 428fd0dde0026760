"""The interface that a system's worker implements in order to be measured."""

from collections.abc import Callable

import numpy as np
import psutil

from benchmarks.compare.workloads import BagBatch

DenseRound = Callable[[], object]
SparseRound = Callable[[np.ndarray], object]
CtrRound = Callable[[np.ndarray, np.ndarray], object]
CollectionRound = Callable[[int], object]


class Client:
    """One worker. A system overrides the methods that its workloads need.

    Each `set_up_*` method creates new tables and returns the function that runs one round. All
    workers call it, and they synchronize before the first round.
    """

    # False for a physical limit, which has no values to check.
    updates_model = True
    # Whether a round applies the mean of the workers' gradients rather than their sum.
    averages_gradients = False
    # Whether sparse rows follow PyTorch's Adagrad. If not, they only have to change.
    uses_standard_adagrad = True
    # The allowed relative error of a value that is read back.
    relative_tolerance = 0.0
    max_tensor_size = 2**31

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        """Tensors start at zero. A round pushes `gradients` and pulls the new values."""
        raise NotImplementedError

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        """A round pulls a row for each id, then pushes a row of `gradient` for each."""
        raise NotImplementedError

    def set_up_fill(self, gradient: np.ndarray) -> SparseRound:
        """A round pushes `gradient` to distinct, new ids."""
        raise NotImplementedError

    def set_up_ctr(self) -> CtrRound:
        """A round is one training step on ids and labels."""
        raise NotImplementedError

    def set_up_collection(self, dim: int, batches: list[BagBatch]) -> CollectionRound:
        """A round is one synchronous training step on the batch with that index."""
        raise NotImplementedError

    def evaluate_batch(self, batch_index: int) -> tuple[np.ndarray, float]:
        """Return a collection's pooled rows and the loss. All workers call it together."""
        raise NotImplementedError

    def prepare_window(
        self, run_round: Callable[[int], object], batch_indices: list[int]
    ) -> Callable[[], object]:
        """Return the function to time, which runs one round for each of `batch_indices`."""

        def run_window() -> None:
            for batch_index in batch_indices:
                run_round(batch_index)

        return run_window

    def flush_pushes(self) -> None:
        """Wait for this worker's queued pushes. This is part of the timed window."""

    def prepare_read_back(self) -> None:
        """Called on all workers before the final values are read."""

    def read_dense(self) -> list[np.ndarray]:
        raise NotImplementedError

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def get_server_pid(self) -> int:
        raise NotImplementedError

    def get_server_memory_bytes(self) -> int:
        """Return the server's private memory, which excludes buffers shared with the workers."""
        memory = psutil.Process(self.get_server_pid()).memory_info()
        return memory.rss - memory.shared
