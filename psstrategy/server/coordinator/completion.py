"""What the end of a script means for the job: finished, or wrong although the script succeeded."""

from psstrategy.consistency.data_positions import ALLOW_REPEATS_ADVICE
from psstrategy.consistency.loop_history import NEW_JOB_ADVICE
from psstrategy.errors import JobError, MismatchError
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.worker_record import WorkerRecord
from psstrategy.server.ranks import format_awaited_ranks


def record_finish(generation: Generation, worker: WorkerRecord) -> Exception | None:
    """Call once the worker is removed. Returns the error that its script is to end with."""
    membership, progress = generation.membership, generation.progress
    history, positions = membership.history, membership.positions
    has_trained = progress.applied_group_count > 0
    positions.record_finish(worker.rank, has_trained or worker.has_requested_loop)
    progress.partial_batches.exit_loop(worker.member.incarnation)
    if worker.epoch and worker.epoch.is_running:
        position = worker.epoch._replace(loop_id=worker.next_loop_id, has_exited=True)
        membership.epochs.record_position(position)
    is_last_worker = not generation.workers.has_members()
    if worker.has_requested_loop and (
        _has_left_replay(generation, worker) or (is_last_worker and history.has_unvisited_loops)
    ):
        return MismatchError(
            f"worker {worker.rank} ended its script before the loop that the job had reached. "
            "Finished loops yield no batches in a resumed script or a replacement worker, so code "
            "between them, such as early stopping, sees no progress: loop over job.iter_epochs, "
            "which skips finished epochs"
        )
    if not is_last_worker or positions.list_lagging_ranks():
        return None
    step = progress.counters.global_step
    if has_trained or (worker.has_requested_loop and not history.is_relaunch(step)):
        history.record_finish(step)
        positions.clear()
    elif worker.has_requested_loop:
        return MismatchError(
            f"the job in this checkpoint directory finished at step {step}, and this launch has "
            "trained nothing: add files or raise the number of epochs to continue it, or "
            f"{NEW_JOB_ADVICE}"
        )
    return None


def check_partial_batches(generation: Generation) -> JobError | None:
    detector = generation.progress.partial_batches
    if generation.membership.positions.allows_repeats:
        detector.clear_interruptions()
    if not detector.has_partial_batch:
        return None
    return JobError(
        "the script makes several pushes for one batch, and a fault or a checkpoint has "
        "interrupted a batch, whose remaining pushes are lost: make one push for each batch of "
        f"job.batches, read files with job.read_batches, or {ALLOW_REPEATS_ADVICE}"
    )


def list_lost_loaders(generation: Generation) -> list[int]:
    """Return the ranks that have samples of their own loader left, and were lost or never came."""
    workers = generation.workers.latest_record_per_rank
    return [
        rank
        for rank in generation.membership.positions.list_lagging_ranks()
        if rank not in workers or workers[rank].departure == "lost"
    ]


def check_absent_ranks(generation: Generation, absent_ranks: set[int]) -> JobError | None:
    if not (ranks := [rank for rank in list_lost_loaders(generation) if rank in absent_ranks]):
        return None
    return JobError(
        f"{format_awaited_ranks(ranks)} will not be replaced, and no other worker can train the "
        "rest of its own data loader: raise --max-restarts, take batches from job.batches or "
        f"job.read_batches, or {ALLOW_REPEATS_ADVICE}"
    )


def _has_left_replay(generation: Generation, worker: WorkerRecord) -> bool:
    """A later loop over other data may belong to other ranks, so the worker need not reach it."""
    if worker.next_loop_id <= generation.membership.sources.latest_loop_id:
        return worker.has_skipped_source_loop
    ledger = generation.membership.ledger
    return (
        ledger is not None
        and worker.next_loop_id <= ledger.loop_id
        and worker.skipped_sample_count == ledger.spec.samples
    )
