"""Executes the requests of one worker's `PushPull` stream."""

import time

from psstrategy.server.shard.optimizer_state import execute_state_request
from psstrategy.server.shard.request import DecodedRequest
from psstrategy.server.shard.row_requests import execute_row_request, has_unread_row_writes
from psstrategy.server.shard.shard import Shard
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.transport.arena import MappedArena
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.server_connections import (
    GrpcServerConnection,
    ServerConnection,
    complete_handshake,
)
from psstrategy.transport.sockets.listener import DataSocketListener


class StreamHandler:
    def __init__(self, shard: Shard, handshake: pb.Handshake) -> None:
        self._shard, self._handshake = shard, handshake
        self._rank, self._incarnation = handshake.session.rank, handshake.session.incarnation
        self._worker_arena = MappedArena()

    async def serve_requests(
        self, grpc_connection: GrpcServerConnection, listener: DataSocketListener
    ) -> None:
        """Handle requests in order until the worker disconnects."""
        connection: ServerConnection = grpc_connection
        try:
            connection = await complete_handshake(
                grpc_connection, self._handshake, self._worker_arena, listener
            )
            while True:
                await self._handle_request(connection)
        finally:
            # A traceback may reference this handler, and must not keep the worker's memory mapped.
            self._worker_arena = MappedArena()
            connection.close()

    async def _handle_request(self, connection: ServerConnection) -> None:
        shard, request = self._shard, await connection.receive_request()
        shard.require_open()
        if request.new_segments:
            self._worker_arena.map_segments(request.new_segments)
        shard.end_buffer_lease(self._rank)  # After the response, the worker reuses those buffers.
        decoded = DecodedRequest(request, shard.store, self._worker_arena)
        await connection.receive_arrays(decoded.inline_inputs)
        decoded.upcast_inputs()
        response = await self._execute_request(request, decoded)
        shard.received_bytes += decoded.input_bytes
        shard.sent_bytes += decoded.output_bytes
        outputs = () if response.rejection_reason else decoded.inline_outputs
        await connection.send_response(response, outputs)

    async def _execute_request(
        self, request: pb.PushPullRequest, decoded: DecodedRequest
    ) -> pb.PushPullResponse:
        """Execute the request's operations in the order of the .proto."""
        shard, response = self._shard, pb.PushPullResponse()
        member = shard.get_member(self._rank, self._incarnation)
        if request.HasField("row_request"):
            return execute_row_request(
                shard, member.incarnation, request.row_request, decoded.row_arrays
            )
        if shard.has_row_replicas and has_unread_row_writes(shard, member.incarnation, request):
            return pb.PushPullResponse(
                rejection_reason="rows were written", has_unread_row_writes=True
            )
        if request.HasField("optimizer_state"):
            shard.flush_row_updates()
            response.update_counts.extend(
                execute_state_request(shard.store, request.optimizer_state, decoded.state_arrays)
            )
        if decoded.gradient is not None:
            message = request.staged_push
            push = StagedPush(
                member,
                message.weight,
                decoded.gradient,
                message.metadata,
                sequence_number=message.sequence_number,
                assigned_table_ids=decoded.assigned_table_ids,
                assigned_values=decoded.assigned_values,
                added_words=decoded.added_words,
                reduced_incarnations=tuple(message.reduced_incarnations),
            )
            if request.HasField("reduction"):
                return await self._execute_reduction(request.reduction, push, decoded)
            if message.HasField("sync_step"):
                push.sync_step = message.sync_step
            if rejection_reason := shard.stage_push(message.sequence_number, push):
                return pb.PushPullResponse(rejection_reason=rejection_reason)
        is_dense_output_current = False
        if sequence_number := request.commit_sequence_number:
            committed_push = shard.commit_push(
                member, sequence_number, decoded.pulled_table_ids, decoded.dense_output
            )
            if wait_seconds := await shard.wait_for_commit(member, sequence_number):
                # Other pushes may have been applied since the output was filled.
                response.commit_wait_seconds = wait_seconds
            elif committed_push:
                is_dense_output_current = committed_push.is_dense_output_filled
            if shard.reducer.is_aborted(member.incarnation, sequence_number):
                response.is_round_aborted = True
        if decoded.initial_values is not None:
            shard.store.dense.select((request.initialize_table_id,)).write(decoded.initial_values)
        response.has_overflow = not self._fill_outputs(decoded, is_dense_output_current)
        for table_id in request.pull.usage_table_ids:
            response.table_usages.append(shard.get_table_usage(table_id))
        return self._add_step_counts(response)

    async def _execute_reduction(
        self, request: pb.ReductionRequest, push: StagedPush, decoded: DecodedRequest
    ) -> pb.PushPullResponse:
        shard = self._shard
        result = shard.reducer.add_contribution(
            push, request, decoded.pulled_table_ids, decoded.dense_output
        )
        wait_seconds = await shard.wait_for_reduction(push.member, result)
        response = pb.PushPullResponse(reduction=result.result(), commit_wait_seconds=wait_seconds)
        return self._add_step_counts(response)

    def _add_step_counts(self, response: pb.PushPullResponse) -> pb.PushPullResponse:
        if reporter := self._shard.progress_reporter:
            response.global_step, response.worker_step = reporter.global_step, reporter.worker_step
            response.training_worker_count = len(self._shard.training_incarnations)
        return response

    def _fill_outputs(self, decoded: DecodedRequest, is_dense_output_current: bool) -> bool:
        """Return whether all values are within the range of the wire dtype."""
        shard = self._shard
        if decoded.lookups:
            shard.flush_row_updates()
        start_time = time.perf_counter()
        if decoded.dense_output is not None and not is_dense_output_current:
            shard.read_dense(self._rank, decoded.pulled_table_ids, decoded.dense_output)
        if decoded.lookups:
            shard.store.look_up_tables(decoded.lookups)
        is_in_range = decoded.downcast_outputs()
        shard.busy_seconds += time.perf_counter() - start_time
        return is_in_range
