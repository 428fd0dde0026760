"""Paddle's parameter server: paddle.distributed.fleet over brpc, in async mode.

Each workload uses Paddle's fastest API. Dense rounds run the send operator alone and fetch
nothing; sparse and ctr rounds run in C++, through `train_from_dataset`.
"""

import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import static
from paddle.distributed import fleet

from benchmarks.compare import workloads
from benchmarks.compare.client import Client, CtrRound, DenseRound, SparseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.isolation import require_isolation
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import (
    BATCH_COUNT,
    EMBEDDING_DIM,
    FIELD_COUNT,
    HIDDEN_SIZE,
    ROW_COUNT,
    SGD_LR,
)

_HOST, _PORT = "127.0.0.1", 36001  # Always free, because the network namespace is private.


class PaddleClient(Client):
    uses_standard_adagrad = False
    # Paddle's servers lose pushes to some elements, at times more than one in ten.
    relative_tolerance = 0.25
    # It aborts on a message of 64 MiB.
    max_tensor_size = 2**24 - 1024

    def __init__(self, task: Task) -> None:
        """Build the workload's program. The server derives its tables from the same one."""
        self.task, self.workload = task, workloads.WORKLOADS[task.workload_names[0]]
        self.dataset: Any = None
        strategy = fleet.DistributedStrategy()
        strategy.a_sync = True
        strategy.a_sync_configs = {"k_steps": 0, "launch_barrier": False}
        loss = (
            self._build_dense_loss()
            if self.workload.tensor_sizes
            else self._build_sparse_loss(strategy)
        )
        self.dense_names = [
            parameter.name for parameter in loss.block.all_parameters() if parameter.name != "rows"
        ]
        fleet.distributed_optimizer(paddle.optimizer.SGD(SGD_LR), strategy).minimize(loss)
        self.program = loss.block.program

    def _build_dense_loss(self) -> Any:
        zeros = paddle.nn.initializer.Constant(0.0)
        sizes = [min(size, self.max_tensor_size) for size in self.workload.tensor_sizes]
        tensors = [
            static.create_parameter([size], "float32", default_initializer=zeros) for size in sizes
        ]
        return paddle.add_n([paddle.sum(tensor) for tensor in tensors])

    def _build_sparse_loss(self, strategy: Any) -> Any:
        self.inputs = [
            static.data("ids", [-1, 1], "int64", lod_level=int(self.workload.batch_size > 0))
        ]
        attributes = paddle.ParamAttr("rows", paddle.nn.initializer.Uniform(-0.01, 0.01))
        self.rows = static.nn.sparse_embedding(
            self.inputs[0], [ROW_COUNT, EMBEDDING_DIM], param_attr=attributes
        )
        strategy.sparse_table_configs = {
            "rows": {
                f"table_parameters.rows.accessor.{accessor}_sgd_param.name": "SparseAdaGradSGDRule"
                for accessor in ("embed", "embedx")
            }
        }
        if self.workload.kind != "ctr":
            return paddle.sum(self.rows)
        self.inputs.append(static.data("labels", [-1, 1], "float32"))
        concatenated_rows = paddle.reshape(self.rows, [-1, FIELD_COUNT * EMBEDDING_DIM])
        logits = static.nn.fc(static.nn.fc(concatenated_rows, HIDDEN_SIZE, activation="relu"), 1)
        return paddle.nn.functional.binary_cross_entropy_with_logits(logits, self.inputs[1])

    def connect_worker(self, rank: int) -> None:
        # Paddle's own launch barrier polls every 3 s, which would inflate its start-up time.
        while not _is_listening():
            time.sleep(0.02)
        self.rank, self.executor = rank, static.Executor(paddle.CPUPlace())
        self.executor.run(static.default_startup_program())
        fleet.init_worker()
        self.runtime = fleet.fleet._runtime_handle

    def _filter_program(self, *operator_types: str) -> Any:
        program = self.program.clone()
        block = program.global_block()
        for index, operator in reversed(list(enumerate(block.ops))):
            if operator.type not in operator_types:
                block._remove_op(index)
        return program

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        program = self._filter_program("send", "send_barrier")
        for name, gradient in zip(self.dense_names, gradients, strict=True):
            program.global_block().var(f"{name}@GRAD").persistable = True
            static.global_scope().var(f"{name}@GRAD").get_tensor().set(gradient, paddle.CPUPlace())
        return lambda: self.executor.run(program, use_program_cache=True)

    def set_up_fill(self, gradient: np.ndarray) -> SparseRound:
        def run_round(ids: np.ndarray) -> None:
            # Paddle merges 12 pushes into a message. With whole batches those merges get lost.
            for half in np.array_split(ids, 2):
                self.executor.run(self.program, _make_feed(half), use_program_cache=True)

        return run_round

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        self._write_batches()
        return _reject_single_round

    def set_up_ctr(self) -> CtrRound:
        self._write_batches()
        return _reject_single_round

    def _write_batches(self) -> None:
        """Write one file per batch. For each input, a line has a count and then the values."""
        batch_size = self.workload.batch_size
        ids = (
            workloads.make_id_batches(batch_size, self.rank).reshape(
                BATCH_COUNT, batch_size, FIELD_COUNT
            )
            + 1
        )
        labels = workloads.make_label_batches(batch_size, self.rank).astype(np.int64)
        self.batch_files = [
            str(self.task.get_path(f"batch-{self.rank}-{index}")) for index in range(BATCH_COUNT)
        ]
        for file, batch, batch_labels in zip(self.batch_files, ids, labels, strict=True):
            columns = [
                np.full(batch_size, FIELD_COUNT),
                batch,
                np.ones_like(batch_labels),
                batch_labels,
            ]
            np.savetxt(file, np.column_stack(columns[: 2 * len(self.inputs)]), "%d")

    def prepare_window(
        self, run_round: Callable[[int], object], batch_indices: list[int]
    ) -> Callable[[], object]:
        if not self.workload.batch_size:
            return super().prepare_window(run_round, batch_indices)
        # Loading a dataset a second time crashes, so each window gets a new one.
        if self.dataset is not None:
            self.dataset.release_memory()
        self.dataset = paddle.distributed.InMemoryDataset()
        self.dataset.init(
            batch_size=self.workload.batch_size,
            thread_num=1,
            use_var=self.inputs,
            pipe_command="cat",
        )
        self.dataset.set_filelist([self.batch_files[index] for index in batch_indices])
        self.dataset.load_into_memory()
        return lambda: self.executor.train_from_dataset(self.program, self.dataset)

    def flush_pushes(self) -> None:
        if self.dataset is None:  # `train_from_dataset` ends with a flush of its own.
            self.runtime._worker.client_flush()

    def prepare_read_back(self) -> None:
        time.sleep(0.5)  # A flush does not cover a merge that is in progress.
        self.flush_pushes()

    def read_dense(self) -> list[np.ndarray]:
        scope = static.global_scope()
        for context in self.runtime._send_ctx.values():
            if not context.is_sparse():
                names = [name.removesuffix("@GRAD") for name in context.origin_varnames()]
                self.runtime._worker.pull_dense_params(scope, context.table_id(), names)
        return [np.array(scope.find_var(name).get_tensor()) for name in self.dense_names]

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        program = self._filter_program("distributed_lookup_table")
        # An executor that has run a program before `train_from_dataset` crashes on it after.
        executor = static.Executor(paddle.CPUPlace())
        return executor.run(program, _make_feed(ids), [self.rows.name])[0].reshape(
            -1, EMBEDDING_DIM
        )

    def get_server_pid(self) -> int:
        return self.task.wait_for_value("server-pid")


def _make_feed(ids: np.ndarray) -> dict[str, np.ndarray]:
    return {"ids": ids.reshape(-1, 1) + 1}  # Paddle reserves id 0 for padding.


def _reject_single_round(*_: np.ndarray) -> None:
    raise RuntimeError("these rounds run only through `prepare_window`, not individually")


def _is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, _PORT)) == 0


def main(directory: str, role: str) -> None:
    require_isolation()
    task = Task.load(directory)
    server_address, *worker_addresses = (
        f"{_HOST}:{_PORT + index}" for index in range(task.worker_count + 1)
    )
    rank = 0 if role == "server" else int(role)
    os.environ.update(
        TRAINING_ROLE="PSERVER" if role == "server" else "TRAINER",
        POD_IP=_HOST,
        PADDLE_PORT=str(_PORT if role == "server" else _PORT + 1 + rank),
        PADDLE_PSERVERS_IP_PORT_LIST=server_address,
        PADDLE_TRAINER_ENDPOINTS=",".join(worker_addresses),
        PADDLE_TRAINERS_NUM=str(task.worker_count),
        PADDLE_TRAINER_ID=str(rank),
        CPU_NUM="1",
    )
    paddle.enable_static()
    fleet.init(is_collective=False)
    client = PaddleClient(task)
    if role == "server":
        task.publish_value("server-pid", os.getpid())
        fleet.init_server()
        fleet.run_server()
        return
    client.connect_worker(rank)
    run_workloads(client, task, rank)
    os._exit(0)  # A graceful shutdown takes seconds and is not measured.


if __name__ == "__main__":
    main(*sys.argv[1:])
