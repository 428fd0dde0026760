"""The job's state as `psstrategy status` and the run record show it."""

import time
from collections.abc import Mapping

from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.sync_points import DESCRIPTION_PER_SYNC_POINT
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.noise import encode_noise


def build_timing_record(
    generation: Generation, rank: int, timings: pb.StepTimings
) -> pb.TimingRecord:
    workers, noise = generation.workers.latest_record_per_rank, generation.shard_monitor.get_noise()
    training_ranks = [
        member_rank
        for member_rank, member in generation.membership.member_per_rank.items()
        if not member.is_late_joiner
    ]
    hosts = {workers[member_rank].host for member_rank in training_ranks if member_rank in workers}
    return pb.TimingRecord(
        timings=timings,
        timestamp=time.time(),
        rank=rank,
        worker_count=max(1, len(training_ranks)),
        server_count=generation.shard_monitor.shard_count,
        host_count=max(1, len(hosts)),
        gradient_noise=encode_noise(noise) if noise else None,
    )


def build_job_status(
    generation: Generation, pending_push_per_rank: Mapping[int, pb.PendingPush]
) -> pb.JobStatus:
    """Return the fields of the status that belong to the generation."""
    progress, ledger = generation.progress, generation.membership.ledger
    noise = generation.shard_monitor.get_noise()
    ranks = {*generation.workers.list_member_ranks(), *generation.workers.latest_record_per_rank}
    status = pb.JobStatus(
        generation=generation.id,
        first_step=generation.initial_state.global_step,
        global_step=progress.counters.global_step,
        sample_count=progress.counters.sample_count,
        loss=progress.loss,
        mode=generation.settings.mode.value,
        accumulation_steps=generation.settings.accumulation_steps,
        batch_size=_get_batch_size(generation),
        noise_scale=noise.scale if noise else None,
        core_count=_count_cores(generation),
        total_sample_count=ledger.spec.total_sample_count if ledger else None,
        completed_sample_count=ledger.completed_ranges.element_count if ledger else None,
        fraction_done=generation.membership.get_fraction_done(),
        servers=generation.shard_monitor.list_stats(),
        workers=[
            _build_worker_status(generation, rank, pending_push_per_rank.get(rank))
            for rank in sorted(ranks)
        ],
    )
    if manifest := generation.checkpoints.latest_manifest:
        status.latest_checkpoint.CopyFrom(
            pb.JobStatus.Checkpoint(
                name=manifest.name, global_step=manifest.job["step"], timestamp=manifest.time
            )
        )
    return status


def _get_batch_size(generation: Generation) -> int | None:
    if (ledger := generation.membership.ledger) and (controller := ledger.batch_size_controller):
        return controller.config.sample_count // controller.limits.min_accumulation_steps
    workers = generation.workers.latest_record_per_rank
    return next(filter(None, (workers[rank].batch_size for rank in sorted(workers))), None)


def _count_cores(generation: Generation) -> int:
    """Return the sum over the job's hosts of the largest core count that a process reported."""
    workers = generation.workers.latest_record_per_rank.values()
    reports = [(stats.host, stats.core_count) for stats in generation.shard_monitor.list_stats()]
    reports += [(worker.host, worker.core_count) for worker in workers]
    return sum(dict(sorted(reports)).values())


def _build_worker_status(
    generation: Generation, rank: int, pending_push: pb.PendingPush | None
) -> pb.WorkerStatus:
    worker = generation.workers.latest_record_per_rank.get(rank)
    if worker is None:
        return pb.WorkerStatus(rank=rank, state="expected")
    status = pb.WorkerStatus(
        rank=rank,
        pid=worker.pid,
        host=worker.host,
        step_count=worker.progress.step_count,
        sample_count=worker.progress.sample_count,
        peak_memory_bytes=worker.peak_memory_bytes,
        phase_seconds=worker.phase_seconds,
    )
    if worker.departure:
        status.state = worker.departure
    elif wait := worker.member.wait:
        status.state, status.waiting_at = "waiting", DESCRIPTION_PER_SYNC_POINT[wait.sync_point]
        status.awaited_ranks.extend(generation.membership.list_awaited_ranks(rank))
    elif pending_push and pending_push.is_committed:
        status.state, status.waiting_at = "waiting", "a push"
        status.awaited_ranks.extend(pending_push.awaited_ranks)
    else:
        status.state = "joining" if worker.member.is_late_joiner else "running"
    return status
