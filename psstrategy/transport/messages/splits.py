"""The listings and leases of `job.read_batches`."""

from collections.abc import Sequence

import numpy as np

from psstrategy.consistency.range_set import RangeSet, edges_to_ranges
from psstrategy.consistency.splits.ledger import SplitLease
from psstrategy.consistency.splits.spec import ListingEntry, PassId, SourceSpec, WorkItem
from psstrategy.transport.generated import psstrategy_pb2 as pb

_ENTRY_DTYPE = np.dtype("<u8,<u4,<u8,?")


def encode_entries(entries: Sequence[ListingEntry]) -> bytes:
    return np.fromiter(entries, _ENTRY_DTYPE, len(entries)).tobytes()


def decode_entries(packed_entries: bytes) -> list[ListingEntry]:
    return list(map(ListingEntry._make, np.frombuffer(packed_entries, _ENTRY_DTYPE).tolist()))


def encode_source_spec(spec: SourceSpec) -> pb.SourceSpec:
    phase, epoch, repetition = spec.first_pass
    return pb.SourceSpec(
        entries=encode_entries(spec.entries),
        phase=phase,
        epoch=epoch,
        repetition=repetition,
        pass_count=spec.pass_count,
        shuffle=spec.shuffle,
        seed=spec.seed,
        follow=spec.follow,
    )


def decode_source_spec(message: pb.SourceSpec) -> SourceSpec:
    return SourceSpec(
        decode_entries(message.entries),
        PassId(message.phase, message.epoch, message.repetition),
        message.pass_count,
        message.shuffle,
        message.seed,
        message.follow,
    )


def encode_split_lease(lease: SplitLease) -> pb.SplitLease:
    return pb.SplitLease(
        entries=encode_entries([item.entry for item in lease.items]),
        items=[
            pb.SplitLease.Item(
                entry_index=item.entry_index,
                pass_index=item.pass_index,
                order_seed=item.order_seed,
                offset_ranges=item.ranges.edges,
            )
            for item in lease.items
        ],
        queued_weight=lease.queued_weight,
        share_weight=lease.share_weight,
    )


def decode_split_lease(message: pb.SplitLease) -> SplitLease:
    items = [
        WorkItem(
            entry,
            item.entry_index,
            item.pass_index,
            item.order_seed,
            RangeSet(edges_to_ranges(item.offset_ranges)),
        )
        for entry, item in zip(decode_entries(message.entries), message.items, strict=True)
    ]
    return SplitLease(items, int(message.queued_weight), int(message.share_weight))
