"""The `CommitRowWrite` RPC. A staged write is applied in a cut: on every shard, or on none."""

from psstrategy.consistency.row_writes import (
    RowWriteIdentity,
    RowWriteKind,
    RowWriteSite,
    RowWriteVerdict,
)
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.worker_record import WorkerRecord
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import decode_loop_id


async def commit_row_write(
    generation: Generation, request: pb.CommitRowWriteRequest
) -> pb.CommitRowWriteResponse:
    worker, ledger = generation.workers.get_connected(request.session), generation.row_write_ledger
    await generation.progress_reader.refresh_progress()
    write = _decode_identity(worker, request)
    verdicts: list[RowWriteVerdict] = []

    def decide_write() -> RowWriteVerdict:
        global_step = generation.progress.counters.global_step
        # A worker that was fenced for a while is behind the job, although it has pushed.
        is_behind = write.site and generation.membership.has_begun_loop(write.site.loop_id)
        checked_write = write._replace(may_be_repeated=True) if is_behind else write
        return ledger.decide_write(checked_write, global_step, generation.workers.is_client_lost)

    def commit_in_cut() -> pb.RowWriteCommit:
        verdicts.append(verdict := decide_write())
        if not worker.departure:  # A fenced worker's staged writes may already be gone.
            ledger.record_write(write, generation.progress.counters.global_step, verdict)
        return pb.RowWriteCommit(
            incarnation=request.session.incarnation,
            write_number=request.write_number,
            is_applied=verdict.changes_rows and not worker.departure,
            inserts_only_missing_rows=verdict is RowWriteVerdict.INSERT_MISSING,
        )

    generation.progress.record_activity()
    if request.is_staged:
        await generation.cuts.commit_row_write(commit_in_cut)
    else:
        verdicts.append(decide_write())
    if verdicts[0] is RowWriteVerdict.REPEATED:
        # The process that made the write is gone, and cannot resend it after a rollback.
        await generation.checkpoints.save_row_writes()
    generation.workers.get_connected(request.session)
    return pb.CommitRowWriteResponse(verdict=verdicts[0].name)


def _decode_identity(worker: WorkerRecord, request: pb.CommitRowWriteRequest) -> RowWriteIdentity:
    site = None
    if request.HasField("next_loop_id"):
        loop_id = decode_loop_id(request.next_loop_id)
        site = RowWriteSite(loop_id, request.table_name, RowWriteKind(request.kind))
    return RowWriteIdentity(
        worker.client_id,
        request.write_number,
        site,
        request.id_digest,
        request.may_be_repeated,
        request.content_digest,
        follows_training=bool(worker.progress.push_count or (site and site.loop_id[1])),
    )
