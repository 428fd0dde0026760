"""Executes a `RowRequest` of a worker's stream."""

from collections.abc import Sequence

import numpy as np

from psstrategy.kernels.table_layout import SCAN_KEY_COUNT
from psstrategy.server.shard.shard import Shard
from psstrategy.tables import SparseShard
from psstrategy.transport.generated import psstrategy_pb2 as pb


def execute_row_request(
    shard: Shard, incarnation: int, request: pb.RowRequest, arrays: Sequence[np.ndarray]
) -> pb.PushPullResponse:
    """`arrays` are the ids and values: the inputs of a chunk, or the outputs of a scan."""
    response, stage = pb.PushPullResponse(), shard.row_write_stage
    shard.flush_row_updates()
    match request.WhichOneof("operation"):
        case "chunk":
            response.rejection_reason = stage.stage_chunk(
                incarnation, request.chunk, arrays[0], arrays[1], shard.count_reserved_push_bytes()
            )
        case "discarded_write_number":
            stage.discard_write(incarnation, request.discarded_write_number)
        case "scan":
            table = shard.store.get_sparse_shard(request.scan.table_id)
            response.row_response.table_row_count = len(table)
            response.row_response.scanned_row_count = _scan_rows(table, request.scan, *arrays)
        case "acknowledged_notice_count":
            if notice := stage.notices.read_notice(incarnation, request.acknowledged_notice_count):
                response.row_response.notice.CopyFrom(notice)
    return response


def _scan_rows(table: SparseShard, scan: pb.RowScan, ids: np.ndarray, values: np.ndarray) -> int:
    """Fill `ids` and `values` if the rows fit. Returns their number, or an estimate if not."""
    row_count, filled_count = len(table) * (scan.stop_key - scan.start_key) // SCAN_KEY_COUNT, 0
    if row_count <= scan.capacity:
        scanned_ids, scanned_values = table.scan_rows(scan.start_key, scan.stop_key)
        if (row_count := len(scanned_ids)) <= scan.capacity:
            ids[:row_count], values[:row_count] = scanned_ids, scanned_values
            filled_count = row_count
    # Unused capacity is sent too, and must not hold other requests' data.
    ids[filled_count:], values[filled_count:] = 0, 0
    return row_count


def has_unread_row_writes(shard: Shard, incarnation: int, request: pb.PushPullRequest) -> bool:
    """Whether to reject a replica's push, lookup or state write. A commit is never rejected."""
    is_lookup = request.pull.lookups and not request.commit_sequence_number
    is_state_write = request.optimizer_state.operation == pb.OptimizerStateRequest.WRITE
    if not (is_lookup or is_state_write or request.HasField("staged_push")):
        return False
    table_ids = (lookup.table_id for lookup in request.pull.lookups)
    return not shard.row_write_stage.notices.admit_request(incarnation, table_ids)
