"""TensorFlow's parameter server: tf.distribute.Server over gRPC, one session call a round.

Gradients and pulled values live in variables on the worker. They cannot be folded into
constants there, and they are not copied in and out of Python.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.compare import workloads
from benchmarks.compare.client import Client, CtrRound, DenseRound, SparseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.isolation import require_isolation
from benchmarks.compare.task import Task
from benchmarks.compare.workloads import (
    ADAGRAD_INITIAL_ACCUMULATOR,
    ADAGRAD_LR,
    EMBEDDING_DIM,
    FIELD_COUNT,
    FILL_ROW_COUNT,
    ROW_COUNT,
    SGD_LR,
)

_SERVER_DEVICE = "/job:ps/task:0"
_PORT = 29520  # Always free, because the network namespace is private.


class TensorFlowClient(Client):
    def __init__(self, cluster: Any, task: Task, rank: int) -> None:
        self.task, self.rank, self.device = task, rank, f"/job:worker/task:{rank}"
        self.config = tf.ConfigProto(device_filters=[_SERVER_DEVICE, self.device])
        self.worker_server = tf.distribute.Server(cluster, "worker", rank, config=self.config)
        self.session: Any = None
        self.graph_count = 0

    @contextmanager
    def _build_graph(self) -> Iterator[None]:
        """Build a graph, by default on the worker, then initialise its variables."""
        if self.session:
            self.session.close()
        self.graph_count += 1
        self.server_variables: list[Any] = []
        self.worker_variables: list[Any] = []
        self.feed: dict[Any, np.ndarray] = {}
        with tf.Graph().as_default() as graph, tf.device(self.device):
            self.ids = tf.placeholder(tf.int64, [None])
            yield
        self.session = tf.Session(self.worker_server.target, graph, self.config)
        variables = self.worker_variables + (self.server_variables if self.rank == 0 else [])
        self.session.run([variable.initializer for variable in variables], self.feed)

    def _add_server_variable(self, name: str, make_initial_value: Any) -> Any:
        """Create a variable on the server, which the workers share by name."""
        with tf.device(_SERVER_DEVICE):
            self.server_variables.append(
                tf.Variable(make_initial_value(), name=name, use_resource=True)
            )
        return self.server_variables[-1]

    def _add_worker_variable(self, values: np.ndarray) -> Any:
        initial_value = tf.placeholder(tf.float32, values.shape)
        self.feed[initial_value] = values
        self.worker_variables.append(
            tf.Variable(initial_value, name=f"local{self.graph_count}", use_resource=True)
        )
        return self.worker_variables[-1]

    def _add_table(self, row_count: int) -> None:
        self.rows = self._add_server_variable(
            f"rows{row_count}", lambda: tf.fill([row_count, EMBEDDING_DIM], 0.0)
        )
        self.accumulators = self._add_server_variable(
            f"accumulators{row_count}",
            lambda: tf.fill([row_count, EMBEDDING_DIM], ADAGRAD_INITIAL_ACCUMULATOR),
        )
        self.looked_up_rows = self._look_up_rows(self.ids)

    def _look_up_rows(self, ids: Any) -> Any:
        with tf.device(_SERVER_DEVICE):
            return self.rows.sparse_read(ids)

    def _apply_adagrad(self, ids: Any, gradient: Any) -> Any:
        with tf.device(_SERVER_DEVICE):
            return tf.raw_ops.ResourceSparseApplyAdagrad(
                var=self.rows.handle,
                accum=self.accumulators.handle,
                lr=ADAGRAD_LR,
                grad=gradient,
                indices=ids,
                use_locking=True,
            )

    def _apply_sgd(self, tensor: Any, gradient: Any) -> Any:
        with tf.device(_SERVER_DEVICE):
            return tf.raw_ops.ResourceApplyGradientDescent(
                var=tensor.handle, alpha=SGD_LR, delta=gradient, use_locking=True
            )

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        with self._build_graph():
            self.tensors, assign_ops = [], []
            for index, gradient in enumerate(gradients):
                name = f"dense{self.graph_count}_{index}"
                tensor = self._add_server_variable(
                    name, lambda shape=gradient.shape: tf.fill(shape, 0.0)
                )
                update = self._apply_sgd(tensor, self._add_worker_variable(gradient).read_value())
                with tf.control_dependencies([update]), tf.device(_SERVER_DEVICE):
                    new_value = tensor.read_value()
                assign_ops.append(
                    self._add_worker_variable(gradient).assign(new_value, read_value=False)
                )
                self.tensors.append(tensor)
            round_op = tf.group(assign_ops)
        return lambda: self.session.run(round_op)

    def set_up_fill(self, gradient: np.ndarray) -> SparseRound:
        with self._build_graph():
            self._add_table(FILL_ROW_COUNT)
            round_op = self._apply_adagrad(
                self.ids, self._add_worker_variable(gradient).read_value()
            )
        return lambda ids: self.session.run(round_op, {self.ids: ids})

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        with self._build_graph():
            self._add_table(ROW_COUNT)
            source, target = (
                self._add_worker_variable(gradient),
                self._add_worker_variable(gradient),
            )
            unique_ids, inverse = tf.unique(self.ids)
            assign_op = target.assign(
                tf.gather(self._look_up_rows(unique_ids), inverse), read_value=False
            )
            with tf.control_dependencies([assign_op]):
                summed_gradients = tf.unsorted_segment_sum(
                    source.read_value(), inverse, tf.size(unique_ids)
                )
            round_op = self._apply_adagrad(unique_ids, summed_gradients)
        return lambda ids: self.session.run(round_op, {self.ids: ids})

    def set_up_ctr(self) -> CtrRound:
        with self._build_graph():
            self._add_table(ROW_COUNT)
            self.tensors = [
                self._add_server_variable(f"network{index}", values.copy)
                for index, values in enumerate(workloads.make_initial_network())
            ]
            with tf.device(_SERVER_DEVICE):
                weight, bias, output_weight, output_bias = parameters = [
                    tensor.read_value() for tensor in self.tensors
                ]
            label_input = tf.placeholder(tf.float32, [workloads.WORKLOADS["ctr"].batch_size])
            unique_ids, inverse = tf.unique(self.ids)
            rows = tf.gather(self._look_up_rows(unique_ids), inverse)
            hidden = tf.nn.relu(
                tf.reshape(rows, [label_input.shape[0], FIELD_COUNT * EMBEDDING_DIM]) @ weight
                + bias
            )
            logits = tf.reshape(hidden @ output_weight + output_bias, label_input.shape)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=label_input, logits=logits)
            row_gradients, *dense_gradients = tf.gradients(
                tf.reduce_mean(losses), [rows, *parameters]
            )
            summed_gradients = tf.unsorted_segment_sum(row_gradients, inverse, tf.size(unique_ids))
            updates = [
                self._apply_adagrad(unique_ids, summed_gradients),
                *map(self._apply_sgd, self.tensors, dense_gradients),
            ]
            with tf.device(_SERVER_DEVICE):
                round_op = tf.group(updates)
        return lambda ids, labels: self.session.run(round_op, {self.ids: ids, label_input: labels})

    def read_dense(self) -> list[np.ndarray]:
        return self.session.run(self.tensors)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        return self.session.run(self.looked_up_rows, {self.ids: ids})

    def get_server_pid(self) -> int:
        return self.task.wait_for_value("server-pid")


def main(directory: str, role: str) -> None:
    require_isolation()
    tf.disable_eager_execution()
    task = Task.load(directory)
    server_address, *worker_addresses = (
        f"127.0.0.1:{_PORT + index}" for index in range(task.worker_count + 1)
    )
    cluster = tf.train.ClusterSpec({"ps": [server_address], "worker": worker_addresses})
    if role == "server":
        server = tf.distribute.Server(cluster, "ps", 0)
        task.publish_value("server-pid", os.getpid())
        server.join()
    run_workloads(TensorFlowClient(cluster, task, int(role)), task, int(role))
    os._exit(0)  # A tf.distribute.Server has no clean way to stop.


if __name__ == "__main__":
    main(*sys.argv[1:])
