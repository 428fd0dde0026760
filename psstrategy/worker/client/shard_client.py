"""Pulls and two-phase pushes over one stream to each shard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from psstrategy.errors import JobError, ServerMemoryError
from psstrategy.tables.gradient import Gradient
from psstrategy.transport.arena import Arena
from psstrategy.transport.client_connections import PendingRequest
from psstrategy.transport.errors import UnreachableError, UnreadRowWritesError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.push_metadata import encode_push_metadata
from psstrategy.transport.shard_stream import ShardStream
from psstrategy.worker.client.buffer_lease import BufferLease
from psstrategy.worker.client.flat_layout import FlatLayoutCache
from psstrategy.worker.client.pull import PullResult, SparseLookups
from psstrategy.worker.client.push import PreparedPush, build_stage_request
from psstrategy.worker.client.push_options import add_push_options
from psstrategy.worker.client.reduction import Reduction, RoundAbortedError, decode_reduction
from psstrategy.worker.client.shard_request import ShardRequest
from psstrategy.worker.protocol_hooks import ProtocolHook, RequestPhase, run_hooks
from psstrategy.worker.table_handles import DenseTable, StorageUsage, Table

_PendingPerShard = dict[int, PendingRequest]


@dataclass(slots=True)
class PendingPull:
    """A pull in flight. `ShardClient.wait_for_pull` returns its result, any number of times."""

    result: PullResult
    pending_per_shard: _PendingPerShard


class ShardClient:
    """For one thread at a time. `global_step` and `worker_step` are from the latest response."""

    def __init__(
        self,
        streams: Sequence[ShardStream],
        arena: Arena,
        wire_dtype: pb.WireDtype,
        hooks: Sequence[ProtocolHook],
    ) -> None:
        self.shard_count = len(streams)
        self.global_step = self.worker_step = self.transferred_bytes = 0
        self.commit_wait_seconds = 0.0
        self.training_worker_count = 0
        self.has_in_doubt_push = False
        """Only some shards may have received a commit. A rejoin resolves the push."""
        self._streams, self._arena, self._hooks = streams, arena, hooks
        self._layouts = FlatLayoutCache(self.shard_count)
        self._push_dtype = self._pull_dtype = wire_dtype
        self._sequence_number = 0
        self._buffer_lease = BufferLease()

    def connect_streams(self) -> None:
        """Otherwise each stream connects at its first request."""
        for stream in self._streams:
            stream.connect()

    def record_steps(self, global_step: int, worker_step: int) -> None:
        """For step counts that did not come from this client's own responses."""
        self.global_step, self.worker_step = global_step, worker_step

    def start_pull(
        self, dense_tables: tuple[DenseTable, ...], lookups: SparseLookups, as_float32: bool
    ) -> PendingPull:
        """Send one request to each shard that stores a part of the values."""
        requests = [ShardRequest() for _ in self._streams]
        dtype = pb.FLOAT32 if as_float32 else self._pull_dtype
        result = self._add_pull(requests, dense_tables, lookups, dtype)
        return PendingPull(result, self._send_requests(enumerate(requests), skip_empty_pulls=True))

    def wait_for_pull(self, pull: PendingPull) -> PullResult:
        for response in self._receive_responses(pull.pending_per_shard):
            if response.has_overflow:
                # Such a value, BatchNorm's batch count for example, will stay out of range.
                self._pull_dtype = pb.FLOAT32
                retry = self.start_pull(pull.result.dense_tables, pull.result.lookups, True)
                pull.result = self.wait_for_pull(retry)
                break
        pull.pending_per_shard = {}
        pull.result.upcast_values()
        return pull.result

    def push(
        self,
        push: PreparedPush,
        dense_tables: tuple[DenseTable, ...],
        lookups: SparseLookups,
        as_float32: bool = False,
        sync_step: int | None = None,
    ) -> PullResult:
        """Apply `push` on every shard or on none, and pull values as they are after it.

        The .proto defines `sync_step`. Raises `RoundAbortedError` if no shard applied the round.
        """
        self._sequence_number = sequence_number = self._sequence_number + 1
        dtype = pb.FLOAT32 if as_float32 else self._push_dtype
        requests = [
            build_stage_request(gradient, push.weight, sequence_number, dtype, self._arena)
            for gradient in push.shard_gradients
        ]
        if push.options:
            add_push_options(requests, push.options, self._layouts, self._arena)
        if sync_step is not None:
            for request in requests:
                request.message.staged_push.sync_step = sync_step
        metadata = encode_push_metadata(push.metadata, self.global_step)
        requests[0].message.staged_push.metadata.CopyFrom(metadata)
        staged: _PendingPerShard = {}
        if self.shard_count > 1:  # A single shard stages and commits in one request.
            staged = self._send_requests(enumerate(requests))
            self._receive_responses(staged)
            requests = [ShardRequest() for _ in self._streams]
        for request in requests:
            request.message.commit_sequence_number = sequence_number
        result = self._add_pull(requests, dense_tables, lookups, self._pull_dtype)
        committed: _PendingPerShard = {}
        try:
            committed = self._send_requests(enumerate(requests))
            result = self.wait_for_pull(PendingPull(result, committed))
        except (JobError, RoundAbortedError):
            raise
        except BaseException:  # A signal handler raised.
            self._abandon_requests(staged or committed)
            raise
        self._buffer_lease.replace_with_row_buffers((staged or committed).values())
        return result

    def reduce(
        self,
        shard_gradients: list[Gradient],
        weight: float,
        message: pb.ReductionRequest,
        mean_tables: tuple[DenseTable, ...],
    ) -> Reduction:
        """Contribute to the round's mean gradient, and wait for that of `mean_tables`."""
        requests = [
            build_stage_request(gradient, weight, 0, self._push_dtype, self._arena)
            for gradient in shard_gradients
        ]
        for request in requests:
            request.message.reduction.CopyFrom(message)
        if mean_tables:  # The worker's optimizer continues from pulled values, so none is rounded.
            self._pull_dtype = pb.FLOAT32
        means = self._add_pull(requests, mean_tables, {}, pb.FLOAT32)
        pending: _PendingPerShard = {}
        try:
            pending = self._send_requests(enumerate(requests))
            return decode_reduction(self._receive_responses(pending), means)
        except JobError:
            raise
        except BaseException:  # A signal handler raised.
            self._abandon_requests(pending)
            raise

    def call_shards(
        self, indexed_requests: Iterable[tuple[int, ShardRequest]]
    ) -> list[pb.PushPullResponse]:
        """Send at most one request to each shard, concurrently, and wait for all responses."""
        return self._receive_responses(self._send_requests(indexed_requests))

    def initialize_table(self, table: DenseTable, values: np.ndarray) -> None:
        flat_values, indexed_requests = values.ravel(), []
        for shard_index, start, stop in table.slices:
            request = ShardRequest()
            request.message.initialize_table_id = table.table_id
            request.inputs.append(flat_values[start:stop])
            indexed_requests.append((shard_index, request))
        self.call_shards(indexed_requests)

    def fetch_usage(self, table: Table) -> StorageUsage:
        requests = [ShardRequest() for _ in self._streams]
        for request in requests:
            request.message.pull.usage_table_ids.append(table.table_id)
        usages = [response.table_usages[0] for response in self.call_shards(enumerate(requests))]
        return StorageUsage(
            sum(usage.row_count for usage in usages), sum(usage.size_bytes for usage in usages)
        )

    def close(self) -> None:
        """The arena must allocate nothing afterwards. The servers have their own mappings."""
        self._buffer_lease.release_buffers()

    def _abandon_requests(self, pending_per_shard: _PendingPerShard) -> None:
        self.has_in_doubt_push = True
        self._buffer_lease.add_all_buffers(pending_per_shard.values())
        for stream in self._streams:
            stream.abort(UnreachableError("a push was interrupted"))

    def _add_pull(
        self,
        requests: Sequence[ShardRequest],
        dense_tables: tuple[DenseTable, ...],
        lookups: SparseLookups,
        dtype: pb.WireDtype,
    ) -> PullResult:
        layout = self._layouts.get_layout(dense_tables) if dense_tables else None
        result = PullResult(layout, lookups)
        result.add_to_requests(requests, dtype, self._arena)
        return result

    def _send_requests(
        self, indexed_requests: Iterable[tuple[int, ShardRequest]], skip_empty_pulls: bool = False
    ) -> _PendingPerShard:
        hooks, pending_per_shard = self._hooks, {}
        for shard_index, request in indexed_requests:
            message, inputs, outputs = request.message, request.inputs, request.outputs
            if skip_empty_pulls and not outputs:
                continue
            for array in (*inputs, *outputs):
                self.transferred_bytes += array.nbytes
            if hooks:
                run_hooks(hooks, RequestPhase.BEFORE_SEND, shard_index, message)
            stream = self._streams[shard_index]
            pending_per_shard[shard_index] = stream.send_request(message, inputs, outputs)
            if hooks:
                run_hooks(hooks, RequestPhase.AFTER_SEND, shard_index, message)
        return pending_per_shard

    def _receive_responses(self, pending_per_shard: _PendingPerShard) -> list[pb.PushPullResponse]:
        hooks, responses = self._hooks, []
        for shard_index, pending in pending_per_shard.items():
            if hooks:
                run_hooks(hooks, RequestPhase.BEFORE_RECEIVE, shard_index, pending.request)
            responses.append(self._streams[shard_index].wait_for_response(pending))
            if hooks:
                run_hooks(hooks, RequestPhase.AFTER_RECEIVE, shard_index, pending.request)
        max_wait_seconds = 0.0
        for response in responses:
            if response.rejection_reason:
                if response.has_unread_row_writes:
                    raise UnreadRowWritesError(response.rejection_reason)
                raise ServerMemoryError(response.rejection_reason)
            if response.is_round_aborted:
                raise RoundAbortedError
            max_wait_seconds = max(max_wait_seconds, response.commit_wait_seconds)
            if response.global_step:
                self.global_step, self.worker_step = response.global_step, response.worker_step
                self.training_worker_count = response.training_worker_count
        self.commit_wait_seconds += max_wait_seconds
        return responses
