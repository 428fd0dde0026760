"""Members, sync points, loops and batch plans."""

from typing import cast

from psstrategy.consistency.batch_size import BatchPlan
from psstrategy.consistency.commit_scheduler import MemberInfo
from psstrategy.consistency.epochs import EpochPosition
from psstrategy.consistency.leases import LoopId, LoopSpec
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.goodput.batch_choice import BatchConfig, BatchSizeLimits
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.collectives import decode_collective_call, encode_collective_call


def encode_member(member: MemberInfo) -> pb.MemberInfo:
    return pb.MemberInfo(
        rank=member.rank,
        incarnation=member.incarnation,
        is_active=member.is_active,
        join_order=member.join_order,
    )


def decode_member(message: pb.MemberInfo) -> MemberInfo:
    return MemberInfo(message.rank, message.incarnation, message.is_active, message.join_order)


def encode_loop_id(loop_id: LoopId) -> pb.LoopId:
    barrier_count, loop_index = loop_id
    return pb.LoopId(barrier_count=barrier_count, loop_index=loop_index)


def decode_loop_id(message: pb.LoopId) -> LoopId:
    return message.barrier_count, message.loop_index


def encode_epoch(position: EpochPosition | None) -> pb.EpochPosition | None:
    if position is None:
        return None
    return pb.EpochPosition(
        call_id=encode_loop_id(position.call_id),
        epoch=position.epoch,
        epoch_count=position.epoch_count,
        loop_id=encode_loop_id(position.loop_id),
        has_exited=position.has_exited,
    )


def decode_epoch(message: pb.EpochPosition) -> EpochPosition | None:
    """Return None for a field that is not set."""
    if not message.HasField("call_id"):
        return None
    call_id, loop_id = decode_loop_id(message.call_id), decode_loop_id(message.loop_id)
    return EpochPosition(call_id, message.epoch, message.epoch_count, loop_id, message.has_exited)


def encode_wait(wait: SyncPointWait) -> pb.SyncPointWait:
    sample_count, epoch_count, shuffle, seed = wait.loop_spec
    limits, call = wait.batch_size_limits, wait.collective_call
    return pb.SyncPointWait(
        sync_point=cast(pb.SyncPoint, wait.sync_point.value),
        loop_id=encode_loop_id(wait.loop_id),
        loop_spec=pb.LoopSpec(
            sample_count=sample_count, epoch_count=epoch_count, shuffle=shuffle, seed=seed
        ),
        batch_size=wait.batch_size,
        batch_size_limits=_encode_limits(limits) if limits else None,
        epoch=encode_epoch(wait.epoch),
        has_unpushed_batches=wait.has_unpushed_batches,
        collective_call=encode_collective_call(call) if call else None,
        is_source_loop=wait.is_source_loop,
    )


def decode_wait(message: pb.SyncPointWait) -> SyncPointWait:
    sync_point, loop_spec = SyncPoint(message.sync_point), message.loop_spec
    has_samples = loop_spec.sample_count or message.is_source_loop
    if sync_point == SyncPoint.LOOP_START and not (message.batch_size and has_samples):
        raise ValueError("malformed message: a loop's sample_count and batch_size must be positive")
    if sync_point == SyncPoint.EPOCH_START and not message.epoch.HasField("call_id"):
        raise ValueError("malformed message: a wait at an epoch's start needs the epoch")
    has_limits = message.HasField("batch_size_limits")
    is_collective = sync_point == SyncPoint.COLLECTIVE
    return SyncPointWait(
        sync_point,
        decode_loop_id(message.loop_id),
        LoopSpec(loop_spec.sample_count, loop_spec.epoch_count, loop_spec.shuffle, loop_spec.seed),
        message.batch_size,
        _decode_limits(message.batch_size_limits) if has_limits else None,
        collective_call=decode_collective_call(message.collective_call) if is_collective else None,
        is_source_loop=message.is_source_loop,
        epoch=decode_epoch(message.epoch),
        has_unpushed_batches=message.has_unpushed_batches,
    )


def encode_batch_plan(plan: BatchPlan) -> pb.BatchPlan:
    (batch_size, accumulation_steps), relative_sample_count = plan
    return pb.BatchPlan(
        batch_size=batch_size,
        accumulation_steps=accumulation_steps,
        relative_sample_count=relative_sample_count,
    )


def decode_batch_plan(message: pb.BatchPlan) -> BatchPlan:
    config = BatchConfig(message.batch_size, message.accumulation_steps)
    return BatchPlan(config, message.relative_sample_count)


def _encode_limits(limits: BatchSizeLimits) -> pb.BatchSizeLimits:
    min_step_samples, max_step_samples, max_atomic_batch_size, min_accumulation_steps = limits
    return pb.BatchSizeLimits(
        min_step_samples=min_step_samples,
        max_step_samples=max_step_samples,
        max_atomic_batch_size=max_atomic_batch_size,
        min_accumulation_steps=min_accumulation_steps,
    )


def _decode_limits(message: pb.BatchSizeLimits) -> BatchSizeLimits:
    limits = BatchSizeLimits(
        message.min_step_samples,
        message.max_step_samples,
        message.max_atomic_batch_size,
        message.min_accumulation_steps,
    )
    if 0 in limits:
        raise ValueError(f"malformed message: batch_size_limits must be positive, not {limits}")
    return limits
