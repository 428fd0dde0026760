"""A worker's part in evaluation passes. `consistency.splits.evaluation` has the rules."""

import secrets
from collections import Counter
from collections.abc import Iterator
from typing import Any

from psstrategy.consistency.splits.evaluation import EvaluationCall, EvaluationId, EvaluationPlan
from psstrategy.consistency.splits.ledger import SplitLease
from psstrategy.consistency.splits.spec import SourceSpec, WorkItem
from psstrategy.consistency.splits.work_queue import WorkItemQueue
from psstrategy.consistency.sync_point import SyncPoint
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.data.catalog import SourceCatalog
from psstrategy.data.pipeline import BatchPipeline, Transform
from psstrategy.errors import JobError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.evaluation import decode_plan, encode_evaluation_call
from psstrategy.transport.rpc import methods
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.snapshots import SnapshotRecorder
from psstrategy.worker.step_timer import StepTimer


class Evaluator:
    """Reading a share needs no server, so a rollback in a pass repeats no row."""

    def __init__(
        self,
        guard: CallGuard,
        manager: SessionManager,
        state: WorkerState,
        snapshots: SnapshotRecorder,
        timer: StepTimer,
    ) -> None:
        self._guard, self._manager, self._state, self._snapshots = guard, manager, state, snapshots
        self._timer = timer
        self._call_count_per_id: Counter[EvaluationId] = Counter()
        self._worker_id, self._previous_plan_id = secrets.randbits(63), 0
        self._latest_call: EvaluationCall | None = None
        manager.add_rejoin_callback(self._restore_plan)

    def iter_batches(
        self, catalog: SourceCatalog, spec: SourceSpec, batch_size: int, transform: Transform
    ) -> Iterator[Any]:
        worker_id = self._worker_id
        evaluation_id = self._create_evaluation_id(catalog.compute_digest(spec.entries))
        proposal = EvaluationPlan(secrets.randbits(63) + 1, spec.entries)
        call = EvaluationCall(evaluation_id, worker_id, proposal, self._previous_plan_id)
        order_seeds = [spec.get_order_seed(index) for index in range(spec.pass_count)]
        while True:
            plan, read_round_count = (
                self._guard.run_call(self._fetch_plan, call),
                len(call.plan.rounds),
            )
            if len(plan.rounds) == read_round_count or worker_id not in plan.participant_ids:
                return
            self._latest_call = call = call._replace(plan=plan)
            self._previous_plan_id = plan.plan_id
            for items in plan.list_shares(worker_id, order_seeds)[read_round_count:]:
                yield from self._iter_share(catalog, items, batch_size, spec.shuffle, transform)
            if plan.participant_ids == {worker_id}:
                return

    def _create_evaluation_id(self, source_digest: int) -> EvaluationId:
        evaluation_id = EvaluationId(self._state.next_loop_id, source_digest, 0)
        if self._state.loop:
            return evaluation_id
        counts = self._call_count_per_id
        if any(other_id.loop_id != evaluation_id.loop_id for other_id in counts):
            counts.clear()
        counts[evaluation_id] += 1
        return evaluation_id._replace(call_index=counts[evaluation_id])

    def _fetch_plan(self, call: EvaluationCall) -> EvaluationPlan:
        def wait_for_plan(session: WorkerSession) -> EvaluationPlan:
            session.communicator.flush()
            _declare_call(session, call)
            snapshot = self._snapshots.capture_if_reportable()
            self._manager.wait_at_sync_point(SyncPoint.EVALUATION, snapshot)
            request = pb.GetEvaluationPlanRequest(session=session.coordinator.session_id)
            return decode_plan(session.coordinator.call(methods.GET_EVALUATION_PLAN, request))

        plan, rounds = self._manager.run_with_rejoin(wait_for_plan), call.plan.rounds
        if not rounds:
            self._manager.refresh_values()
        elif plan.rounds[: len(rounds)] != rounds or call.worker_id not in plan.participant_ids:
            raise JobError(
                "job.read_batches: this worker was unreachable during an evaluation pass, and "
                "others have read its rows again; start the job again to resume"
            )
        return plan

    def _iter_share(
        self,
        catalog: SourceCatalog,
        items: list[WorkItem],
        batch_size: int,
        shuffle: bool,
        transform: Transform,
    ) -> Iterator[Any]:
        catalog.require_entries([item.entry for item in items])
        work_queue = WorkItemQueue()
        work_queue.enqueue(items)
        pipeline = BatchPipeline(
            catalog, batch_size, shuffle, lambda: SplitLease(*work_queue.lease(), 1), transform
        )
        try:
            while result := pipeline.read_batch():
                # Heartbeats then report progress, so the workers that wait do not time out.
                self._timer.begin_call()
                self._timer.discard_step()
                yield result[1]
        finally:
            pipeline.close()

    def _restore_plan(self, session: WorkerSession) -> None:
        """It shows that this worker is alive, and that a replacement must not repeat the pass."""
        if self._latest_call:
            _declare_call(session, self._latest_call)


def _declare_call(session: WorkerSession, call: EvaluationCall) -> None:
    request = encode_evaluation_call(session.coordinator.session_id, call)
    session.coordinator.call(methods.DECLARE_EVALUATION, request)
