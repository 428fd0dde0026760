"""A physical limit for TCP: a round's bytes go to a server and back on one raw gRPC stream.

A sparse round carries only its distinct rows, and takes two round trips: the pull and the push.
"""

import queue
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from benchmarks.compare import workloads
from benchmarks.compare.client import Client, DenseRound, SparseRound
from benchmarks.compare.driver import run_workloads
from benchmarks.compare.task import Task

_CHUNK_BYTES = 2**20


def _make_chunks(size_bytes: int) -> list[bytes]:
    return [
        b"\1" * min(_CHUNK_BYTES, size_bytes - start)
        for start in range(0, size_bytes, _CHUNK_BYTES)
    ]


def _serve_requests(requests: Iterator[bytes], _: object) -> Iterator[bytes]:
    """A request is a sequence of chunks. The last starts with a zero byte and the reply size."""
    reply_per_size: dict[int, list[bytes]] = {}
    for chunk in requests:
        if chunk[0] == 0:
            size_bytes = int.from_bytes(chunk[1:9])
            if size_bytes not in reply_per_size:
                reply_per_size[size_bytes] = _make_chunks(size_bytes)
            yield from reply_per_size[size_bytes]


class StreamClient(Client):
    updates_model = False

    def __init__(self, channel: grpc.Channel) -> None:
        self.request_queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.responses = channel.stream_stream("/Limit/RoundTrip")(
            iter(self.request_queue.get, None)
        )

    def _make_round_trip(self, request_bytes: int, reply_bytes: int) -> DenseRound:
        request, reply_chunk_count = _make_chunks(request_bytes), len(_make_chunks(reply_bytes))
        request[-1] = b"\0" + reply_bytes.to_bytes(8) + request[-1][9:]

        def run_round() -> None:
            for chunk in request:
                self.request_queue.put(chunk)
            for _ in range(reply_chunk_count):
                next(self.responses)

        return run_round

    def set_up_dense(self, gradients: list[np.ndarray]) -> DenseRound:
        size_bytes = sum(gradient.nbytes for gradient in gradients)
        return self._make_round_trip(size_bytes, size_bytes)

    def set_up_sparse(self, gradient: np.ndarray) -> SparseRound:
        ids = np.unique(workloads.make_id_batches(len(gradient) // workloads.FIELD_COUNT, 0)[0])
        row_bytes = len(ids) * gradient[0].nbytes
        pull = self._make_round_trip(ids.nbytes, row_bytes)
        push = self._make_round_trip(ids.nbytes + row_bytes, 1)
        return lambda _: (pull(), push())


def main(directory: str, role: str) -> None:
    task = Task.load(directory)
    if role == "server":
        methods = {"RoundTrip": grpc.stream_stream_rpc_method_handler(_serve_requests)}
        handlers = [grpc.method_handlers_generic_handler("Limit", methods)]
        server = grpc.server(ThreadPoolExecutor(task.worker_count), handlers)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        task.publish_value("port", port)
        server.wait_for_termination()
    with grpc.insecure_channel(f"127.0.0.1:{task.wait_for_value('port')}") as channel:
        client = StreamClient(channel)
        run_workloads(client, task, int(role))
        client.request_queue.put(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
