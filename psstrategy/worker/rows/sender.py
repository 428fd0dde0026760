"""Sends a write of rows in one session: stages it on every shard, then commits it."""

import contextlib
import time

import numpy as np
import xxhash

from psstrategy.consistency.row_writes import RowWriteKind, RowWriteVerdict
from psstrategy.errors import JobError, ServerMemoryError
from psstrategy.tables import deduplicate_ids, gather_rows
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import encode_loop_id
from psstrategy.transport.rpc import methods
from psstrategy.worker.client.shard_request import ShardRequest
from psstrategy.worker.rows.row_write import RowBatch, RowWriteHeader
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.table_handles import SparseTable

_PROGRESS_INTERVAL_SECONDS = 0.25


def send_write(
    session: WorkerSession, batch: RowBatch, header: RowWriteHeader, is_retry: bool
) -> RowWriteVerdict:
    """Idempotent. Raises `ValueError` or `ServerMemoryError` only if nothing was changed."""
    request = pb.CommitRowWriteRequest(
        session=session.coordinator.session_id,
        write_number=header.write_number,
        next_loop_id=encode_loop_id(header.next_loop_id) if header.next_loop_id else None,
        table_name=batch.table.name,
        kind=batch.kind.name,
        id_digest=header.id_digest,
        may_be_repeated=header.may_be_repeated,
    )
    if is_retry or header.may_be_repeated:  # Staging would take time and memory for nothing.
        verdict = _call_coordinator(session, request)
        if not verdict.changes_rows:
            return verdict
    digest = xxhash.xxh3_64(f"{header.next_loop_id} {batch.kind.name} {batch.table.name}".encode())
    digest.update(header.id_digest.to_bytes(8))
    message = pb.RowWriteChunk(
        write_number=header.write_number, table_id=batch.table.table_id, kind=batch.kind.name
    )
    try:
        for message.chunk_index, (ids, values) in enumerate(batch.iter_chunks()):
            if header.may_be_duplicated:
                digest.update(values.reshape(-1).data)
            _send_chunk(session, message, ids, values)
    except BaseException as error:
        if isinstance(error, ServerMemoryError) or not isinstance(error, JobError):
            _discard_write(session, header.write_number)
        raise
    request.is_staged = True
    request.content_digest = digest.intdigest() if header.may_be_duplicated else 0
    return _call_coordinator(session, request)


def send_initial_rows(session: WorkerSession, table: SparseTable) -> None:
    """Fill a table that no worker can use yet, so the shards apply each chunk at once."""
    message = pb.RowWriteChunk(table_id=table.table_id, kind=pb.REPLACE, is_initialization=True)
    # An earlier initializer may have written some rows.
    _send_chunk(session, message, np.empty(0, np.int64), np.empty((0, table.dim), np.float32))
    message.kind, report_time = pb.ASSIGN, time.monotonic()
    for chunk in table.initial_rows() if table.initial_rows else ():
        if not (isinstance(chunk, tuple | list) and len(chunk) == 2):
            raise TypeError(
                f"table {table.name!r}: initial_rows must yield (ids, values) pairs, not "
                f"{type(chunk).__name__}"
            )
        for ids, values in RowBatch.create(table, RowWriteKind.ASSIGN, *chunk).iter_chunks():
            _send_chunk(session, message, ids, values)
            if time.monotonic() > report_time + _PROGRESS_INTERVAL_SECONDS:
                # This restarts the timeout of the workers that wait for the table.
                session.coordinator.declare_table(table.spec, False, has_initial_rows=True)
                report_time = time.monotonic()


def _call_coordinator(session: WorkerSession, request: pb.CommitRowWriteRequest) -> RowWriteVerdict:
    return RowWriteVerdict[session.coordinator.call(methods.COMMIT_ROW_WRITE, request).verdict]


def _send_chunk(
    session: WorkerSession, message: pb.RowWriteChunk, ids: np.ndarray, values: np.ndarray
) -> None:
    """Send each shard the rows that it owns. Of an id's rows, the last is sent."""
    client, dim = session.shard_client, values.shape[1]
    unique_ids = deduplicate_ids(ids, client.shard_count)
    offsets, row_count = unique_ids.shard_offsets.tolist(), len(unique_ids.unique)
    rows = session.arena.allocate_array(row_count * dim)
    if len(rows):
        last_indices = np.empty(row_count, np.int32)
        last_indices[unique_ids.inverse] = np.arange(len(ids), dtype=np.int32)
        gather_rows(values, last_indices, rows)
    requests = [ShardRequest() for _ in range(client.shard_count)]
    for request, start, stop in zip(requests, offsets, offsets[1:], strict=False):
        message.row_count = stop - start
        request.message.row_request.chunk.CopyFrom(message)
        request.inputs += unique_ids.unique[start:stop], rows[start * dim : stop * dim]
    client.call_shards(enumerate(requests))


def _discard_write(session: WorkerSession, write_number: int) -> None:
    requests = [ShardRequest() for _ in range(session.shard_client.shard_count)]
    for request in requests:
        request.message.row_request.discarded_write_number = write_number
    with contextlib.suppress(JobError):  # The end of the session discards it too.
        session.shard_client.call_shards(enumerate(requests))
