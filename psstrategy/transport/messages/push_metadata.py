"""A push's metadata, and snapshots of tracked state."""

from psstrategy.consistency.push_metadata import PushMetadata, TrackedSnapshot
from psstrategy.consistency.splits.spec import split_sample_ranges
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.noise import encode_noise
from psstrategy.transport.messages.positions import encode_data_position, encode_push_counts


def encode_push_metadata(metadata: PushMetadata, observed_global_step: int) -> pb.PushMetadata:
    snapshot = metadata.tracked_snapshot
    message = pb.PushMetadata(
        losses=metadata.losses,
        sample_counts=metadata.sample_counts,
        sample_ranges=split_sample_ranges(metadata.sample_ranges),
        push_count=metadata.push_count,
        worker_step=metadata.worker_step,
        observed_global_step=observed_global_step,
        tracked_state=encode_tracked_snapshot(snapshot) if snapshot else None,
    )
    # Most pushes have none of these, and even an argument of None costs time.
    if noise := metadata.gradient_noise:
        message.gradient_noise.CopyFrom(encode_noise(noise))
    if metadata.data_position and (position := encode_data_position(metadata.data_position)):
        message.data_position.CopyFrom(position)
    if counts := metadata.batch_push_counts:
        message.batch_push_counts.CopyFrom(encode_push_counts(counts))
    return message


def encode_tracked_snapshot(snapshot: TrackedSnapshot | None) -> pb.TrackedState | None:
    if snapshot is None:
        return None
    push_count, serialized_state = snapshot
    return pb.TrackedState(push_count=push_count, serialized_state=serialized_state)
