"""The position of a script's own loader, and the pushes of a batch."""

from psstrategy.consistency.data_positions import DataPosition
from psstrategy.consistency.partial_batches import BatchPushCounts
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import decode_loop_id, encode_loop_id


def encode_data_position(position: DataPosition | None) -> pb.DataPosition | None:
    if position is None:
        return None
    loop_id, worker_count, loader_state = position
    return pb.DataPosition(
        loop_id=encode_loop_id(loop_id), worker_count=worker_count, loader_state=loader_state
    )


def decode_data_position(message: pb.DataPosition) -> DataPosition | None:
    """Return None for a field that is not set."""
    if not message.HasField("loop_id"):
        return None
    return DataPosition(decode_loop_id(message.loop_id), message.worker_count, message.loader_state)


def encode_push_counts(counts: BatchPushCounts) -> pb.BatchPushCounts:
    current_count, min_count, max_count = counts
    return pb.BatchPushCounts(current_count=current_count, min_count=min_count, max_count=max_count)


def decode_push_counts(message: pb.BatchPushCounts) -> BatchPushCounts:
    """A field that is not set means that the worker has made one push for each batch."""
    if not message.max_count:
        return BatchPushCounts().add_push()
    return BatchPushCounts(message.current_count, message.min_count, message.max_count)
