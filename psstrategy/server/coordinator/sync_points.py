"""The `WaitAtSyncPoint` RPC: barriers, and the start and end of loops."""

import asyncio

from psstrategy.consistency.data_positions import DataPosition
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait, WaitResult
from psstrategy.errors import JobTimeoutError
from psstrategy.server.coordinator.checkpoint_throttle import CheckpointThrottle
from psstrategy.server.coordinator.checkpointer import BATCH_END_TIMEOUT_SECONDS
from psstrategy.server.coordinator.completion import check_partial_batches
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.worker_record import WorkerRecord
from psstrategy.server.ranks import format_awaited_ranks
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.collectives import (
    decode_collective_result,
    encode_collective_result,
)
from psstrategy.transport.messages.consistency import decode_wait, encode_epoch

DESCRIPTION_PER_SYNC_POINT = {
    SyncPoint.ENTER: "the start of training",
    SyncPoint.BARRIER: "a barrier",
    SyncPoint.LOOP_BARRIER: "a barrier",
    SyncPoint.LOOP_START: "a loop's start",
    SyncPoint.LOOP_END: "a loop's end",
    SyncPoint.EPOCH_START: "an epoch's start",
    SyncPoint.COLLECTIVE: "all_reduce or all_gather",
    SyncPoint.EVALUATION: "an evaluation pass",
}

_MIN_TIMEOUT_CHECK_SECONDS = 0.05


async def wait_at_sync_point(
    generation: Generation, request: pb.WaitAtSyncPointRequest, throttle: CheckpointThrottle
) -> pb.WaitAtSyncPointResponse:
    """The caller sets the response's `worker_count`."""
    wait, tracked_states = decode_wait(request.wait), generation.tracked_states
    await generation.progress_reader.refresh_progress()
    worker = generation.workers.get_connected(request.session)
    was_late_joiner = worker.member.is_late_joiner
    _record_arrival(generation, worker, wait, request)
    result = await _wait_for_result(generation, worker, wait)
    if result.needs_checkpoint:
        await throttle.save_or_skip(generation)
    await generation.progress_reader.refresh_progress()
    generation.workers.get_connected(request.session)
    _record_release(generation, worker, wait, result)
    tracked_state = ""
    if result.epoch and was_late_joiner:
        tracked_state = tracked_states.get_epoch_start_state(result.epoch.loop_id)
    if result.has_caught_up and not tracked_state:
        tracked_state = await _transfer_state(generation, worker.rank, was_late_joiner)
    collective_result = result.collective_result
    return pb.WaitAtSyncPointResponse(
        collective_result=encode_collective_result(collective_result)
        if collective_result
        else None,
        is_behind_job=was_late_joiner and generation.membership.has_begun_loop(wait.loop_id),
        required_global_step=throttle.get_required_step(generation),
        has_batches=result.has_batches,
        must_complete_batches=result.must_complete_batches,
        epoch=encode_epoch(result.epoch),
        is_active=not worker.member.is_late_joiner,
        global_step=generation.progress.counters.global_step,
        worker_step=generation.progress.counters.worker_step,
        has_caught_up=result.has_caught_up,
        tracked_state=tracked_state,
        loop_start_state=(
            tracked_states.get_loop_start_state(wait.loop_id)
            if was_late_joiner and wait.sync_point == SyncPoint.LOOP_START
            else None
        ),
    )


def restore_collective_results(
    generation: Generation, request: pb.RestoreCollectiveResultsRequest
) -> None:
    for result in request.results:
        generation.membership.collectives.history.add_result(decode_collective_result(result))
    generation.cuts.request_cut()


def _record_arrival(
    generation: Generation,
    worker: WorkerRecord,
    wait: SyncPointWait,
    request: pb.WaitAtSyncPointRequest,
) -> None:
    barrier_count, loop_index = wait.loop_id
    if wait.sync_point == SyncPoint.BARRIER:
        worker.next_loop_id = (barrier_count + 1, 0)
    elif wait.sync_point == SyncPoint.LOOP_START:
        worker.next_loop_id, worker.batch_size = (barrier_count, loop_index + 1), wait.batch_size
        if not worker.member.is_late_joiner:
            generation.tracked_states.record_loop_start(wait.loop_id, request.loop_start_state)
    elif wait.sync_point == SyncPoint.EPOCH_START and wait.epoch:
        worker.next_loop_id = wait.epoch.loop_id
        if not worker.member.is_late_joiner:
            generation.tracked_states.record_epoch_start(
                wait.epoch.loop_id, request.loop_start_state
            )
            generation.tracked_states.discard_lost_workers()
    worker.epoch, positions = wait.epoch, generation.membership.positions
    positions.allows_repeats |= request.allows_repeats
    generation.tracked_states.record_state(worker, request.tracked_state, is_ordered=True)
    generation.membership.has_pushed_outside_loop |= request.has_pushed_outside_loop
    generation.membership.record_wait(worker.rank, wait)
    if wait.ends_segment:
        position = DataPosition(worker.next_loop_id, loader_state=request.loader_state)
        positions.record_arrival(worker.rank, position)
    if wait.ends_segment or wait.sync_point == SyncPoint.LOOP_END:
        generation.progress.partial_batches.exit_loop(worker.member.incarnation)
    generation.progress.record_activity()


def _record_release(
    generation: Generation, worker: WorkerRecord, wait: SyncPointWait, result: WaitResult
) -> None:
    """Raises if the job has lost part of a batch."""
    if error := check_partial_batches(generation):
        raise error
    if result.epoch:
        worker.epoch, worker.next_loop_id = result.epoch, result.epoch.loop_id
    if wait.sync_point in (SyncPoint.LOOP_START, SyncPoint.EPOCH_START):
        is_skipped = not (result.has_batches or result.has_caught_up)
        worker.has_requested_loop = True
        worker.skipped_sample_count = wait.loop_spec.samples if is_skipped else 0
        worker.has_skipped_source_loop = is_skipped and wait.is_source_loop
    if result.has_batches:
        incarnation = worker.member.incarnation
        generation.progress.partial_batches.enter_loop(incarnation, worker.next_loop_id)


async def _wait_for_result(
    generation: Generation, worker: WorkerRecord, wait: SyncPointWait
) -> WaitResult:
    """Wait until a cut releases the worker. The timeout restarts at every activity of the job."""
    result = worker.wait_result = asyncio.get_running_loop().create_future()
    generation.cuts.request_cut()
    timeout_seconds = generation.settings.rpc_timeout_seconds
    while not result.done():
        idle_seconds = generation.progress.get_idle_seconds()
        if idle_seconds >= timeout_seconds and not generation.checkpoints.is_saving:
            awaited_ranks = generation.membership.list_awaited_ranks(worker.rank)
            raise JobTimeoutError(
                f"worker {worker.rank} waited {timeout_seconds:g} s at "
                f"{DESCRIPTION_PER_SYNC_POINT[wait.sync_point]} for "
                f"{format_awaited_ranks(awaited_ranks)}; if that is normal, raise rpc_deadline"
            )
        wait_seconds = max(timeout_seconds - idle_seconds, _MIN_TIMEOUT_CHECK_SECONDS)
        await generation.tasks.wait_for_any([result], wait_seconds)
    return result.result()


async def _transfer_state(generation: Generation, rank: int, is_late_joiner: bool) -> str:
    """Return the tracked state for a worker that has caught up with the job."""
    if is_late_joiner and (donor := generation.tracked_states.find_donor(rank)):
        state = donor.request_state()
        await generation.progress_reader.wait_for_states([state], BATCH_END_TIMEOUT_SECONDS)
        if state.done():
            return state.result()
    return generation.tracked_states.get_starting_state(rank, is_late_joiner)
