"""The actor of Ray's parameter server. It computes in NumPy, which Ray passes without copying."""

import numpy as np

from benchmarks.compare.systems.rpc_server import RpcServer, view_rows_as_scalars
from benchmarks.compare.workloads import ADAGRAD_LR, SGD_LR

# Large tensors are updated in chunks, so that the scaled gradient stays in the cache.
_CHUNK_SIZE = 2**16


class NumpyServer(RpcServer):
    def set_dense(self, tensors: list[np.ndarray]) -> None:
        self.tensors = [tensor.copy() for tensor in tensors]  # Arguments are read-only.
        self.scratch = np.empty(_CHUNK_SIZE, np.float32)

    def push_dense(self, gradients: list[np.ndarray]) -> None:
        for tensor, gradient in zip(self.tensors, gradients, strict=True):
            if tensor.size % _CHUNK_SIZE:
                tensor -= SGD_LR * gradient
                continue
            chunks = zip(
                tensor.reshape(-1, _CHUNK_SIZE), gradient.reshape(-1, _CHUNK_SIZE), strict=True
            )
            for values, gradient_chunk in chunks:
                values -= np.multiply(gradient_chunk, SGD_LR, out=self.scratch)

    def pull_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.rows.take(ids, 0)

    def push_rows(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        accumulators = self.accumulators.take(ids, 0)
        accumulators += gradients * gradients
        view_rows_as_scalars(self.accumulators)[ids] = view_rows_as_scalars(accumulators)
        deltas = np.divide(gradients, np.sqrt(accumulators, out=accumulators), out=accumulators)
        deltas *= ADAGRAD_LR
        rows = self.pull_rows(ids)
        rows -= deltas
        view_rows_as_scalars(self.rows)[ids] = view_rows_as_scalars(rows)
