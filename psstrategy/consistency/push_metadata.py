"""What a push adds to the job's progress when it is applied."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from psstrategy.consistency.data_positions import DataPosition
from psstrategy.consistency.partial_batches import BatchPushCounts
from psstrategy.consistency.range_set import SampleRange
from psstrategy.goodput.noise import GradientNoise


class TrackedSnapshot(NamedTuple):
    """The state of a worker's tracked objects after its first `push_count` pushes."""

    push_count: int
    serialized_state: str


class PushMetadata(NamedTuple):
    """`losses` and `sample_counts` have one entry per training step. A missing loss is NaN."""

    losses: tuple[float, ...] = ()
    sample_counts: tuple[float, ...] = ()
    sample_ranges: tuple[SampleRange, ...] = ()
    """The ranges of the loop's sample order that the push completes."""
    push_count: int = 0
    """The worker's push count, including this push."""
    worker_step: int = 0
    """The worker's step after this push."""
    tracked_snapshot: TrackedSnapshot | None = None
    """From before the push's first batch."""
    data_position: DataPosition | None = None
    """Outside a loop, if it has changed."""
    batch_push_counts: BatchPushCounts | None = None
    """In a loop, once a batch has had several pushes."""
    gradient_noise: GradientNoise | None = None


def concatenate_metadata(pushes: Sequence[PushMetadata]) -> PushMetadata:
    """The metadata of consecutive pushes that are sent as one."""
    return PushMetadata(
        tuple(loss for push in pushes for loss in push.losses),
        tuple(sample_count for push in pushes for sample_count in push.sample_counts),
        tuple(sample_range for push in pushes for sample_range in push.sample_ranges),
        max((push.push_count for push in pushes), default=0),
        max((push.worker_step for push in pushes), default=0),
        next((push.tracked_snapshot for push in pushes if push.tracked_snapshot), None),
        next((push.data_position for push in reversed(pushes) if push.data_position), None),
        next((push.batch_push_counts for push in reversed(pushes) if push.batch_push_counts), None),
    )


def collapse_steps(metadata: PushMetadata, weights: Sequence[float]) -> PushMetadata:
    """Replace the steps with one, whose loss is the mean of the known losses by `weights`."""
    if len(metadata.losses) < 2:
        return metadata
    terms = [
        (loss, weight)
        for loss, weight in zip(metadata.losses, weights, strict=True)
        if weight and not math.isnan(loss)
    ]
    total_weight = sum(weight for _, weight in terms)
    mean_loss = sum(loss * weight for loss, weight in terms) / total_weight if terms else math.nan
    return metadata._replace(losses=(mean_loss,), sample_counts=(sum(metadata.sample_counts),))
