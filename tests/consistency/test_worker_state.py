"""A `WorkerState` against a model of the job, under seeded schedules of faults."""

import copy
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from psstrategy.consistency.push_metadata import TrackedSnapshot
from psstrategy.consistency.sync_point import SyncPoint
from psstrategy.consistency.worker_state import (
    CatchUpState,
    JoinResult,
    LoopState,
    PushAction,
    SyncPointResult,
    WorkerState,
)
from psstrategy.errors import ServerLostError

LOOP_COUNT, SAMPLE_COUNT = 3, 20


class SessionEndedError(Exception):
    pass


class ProcessCrashError(Exception):
    pass


@dataclass
class JobRecord:
    """Everything that a checkpoint stores and a rollback restores."""

    trained_samples: list = field(default_factory=list)
    """(loop index, position) for each sample that an applied push completed."""
    outside_pushes: list = field(default_factory=list)
    """(name, process id, loop index) for each applied push outside a loop."""
    push_count_per_process: Counter = field(default_factory=Counter)
    worker_step: int = 0
    loop_index: int = -1
    may_repeat_pushes: bool = False


class JobModel:
    """The servers of a job with one worker, whose tracked state is its count of trained samples."""

    def __init__(self, rng):
        self.rng, self.record, self.checkpoint = rng, JobRecord(), JobRecord()
        self.unassigned_positions, self.is_worker_active = [], False

    def call(self, operation, *arguments):
        """A fault may occur before the operation, or before its response arrives."""
        self.inject_fault()
        response = operation(*arguments)
        self.inject_fault()
        return response

    def inject_fault(self):
        draw = self.rng.random()
        if draw < 0.03:
            if self.rng.random() < 0.5:
                self.record = copy.deepcopy(self.checkpoint)
            raise ProcessCrashError if draw < 0.008 else SessionEndedError
        if draw < 0.08:
            self.save_checkpoint()

    def save_checkpoint(self):
        self.checkpoint = copy.deepcopy(self.record)

    def join(self, process_id, required_push_count):
        record, push_count = self.record, self.record.push_count_per_process[process_id]
        if push_count < required_push_count:
            raise ServerLostError
        self.is_worker_active = self.rng.random() < 0.5  # After a rollback it is still expected.
        return JoinResult(
            push_count, record.worker_step, self.is_worker_active, (0, 0), record.may_repeat_pushes
        )

    def apply_push(self, process_id, name, metadata):
        record = self.record
        assert self.is_worker_active
        assert metadata.push_count == record.push_count_per_process[process_id] + 1
        assert metadata.worker_step == record.worker_step + len(metadata.losses)
        assert metadata.tracked_snapshot.serialized_state == str(len(record.trained_samples))
        record.push_count_per_process[process_id] = metadata.push_count
        record.worker_step = metadata.worker_step
        if name:
            record.outside_pushes.append((name, process_id, record.loop_index))
        for sample_range in metadata.sample_ranges:
            record.trained_samples += [(record.loop_index, i) for i in range(*sample_range)]

    def lease_batch(self):
        positions = self.unassigned_positions
        if not positions:
            return None
        start = positions.pop(0)
        stop = positions.pop(0) + 1 if positions[:1] == [start + 1] else start + 1
        return start, stop

    def wait_at_sync_point(self, sync_point, loop_index, has_pushed_outside_loop):
        record, has_batches, has_caught_up = self.record, False, False
        record.may_repeat_pushes |= has_pushed_outside_loop
        if sync_point is SyncPoint.ENTER:
            has_caught_up = not (record.may_repeat_pushes and loop_index <= record.loop_index)
            self.is_worker_active |= has_caught_up
        elif sync_point is SyncPoint.LOOP_END:
            self.save_checkpoint()
        elif loop_index >= record.loop_index:
            has_caught_up = loop_index == record.loop_index
            self.save_checkpoint()  # So a rollback may return to just before a loop's start.
            record.loop_index = loop_index
            self.unassigned_positions = [
                i for i in range(SAMPLE_COUNT) if (loop_index, i) not in record.trained_samples
            ]
            has_batches = bool(self.unassigned_positions)
            self.is_worker_active |= has_batches
        tracked_state = str(len(record.trained_samples)) if has_caught_up else ""
        step, is_active = record.worker_step, self.is_worker_active
        return SyncPointResult(
            has_batches, has_caught_up, is_active, step, step, tracked_state, None
        )


class WorkerProcess:
    """One run of the script. Up to `queue_size` pushes wait in a queue, which a fault discards."""

    def __init__(self, job, process_id, uses_rounds, queue_size, visited_states):
        self.job, self.process_id, self.visited_states = job, process_id, visited_states
        self.state, self.queue, self.queue_size = WorkerState(uses_rounds), [], queue_size
        self.state.record_join(job.join(process_id, 0))
        self.trained_count = len(job.record.trained_samples)
        self.snapshot_before_batches = None

    def run_script(self):
        self.push("setup")
        for _ in range(LOOP_COUNT):
            for start, stop in self.iter_batches():
                if self.job.rng.random() < 0.8:  # Otherwise the next push completes this batch.
                    self.push()
                self.trained_count += stop - start
        self.push("teardown")
        self.run_with_rejoin(self.flush_queue)

    def push(self, name=None):
        while (action := self.state.decide_push()) not in (PushAction.DROP, PushAction.SKIP):
            self.visited_states |= {self.state.loop_state, self.state.catch_up_state}
            if action is PushAction.ENTER:
                self.run_with_rejoin(self.wait_at_sync_point, SyncPoint.ENTER)
                continue
            metadata = self.build_metadata(losses=(0.0,))
            try:
                self.send_push(name, metadata)
                return
            except SessionEndedError:
                self.rejoin()
                if self.state.is_applied(metadata):
                    return
        self.visited_states |= {action, self.state.loop_state, self.state.catch_up_state}

    def iter_batches(self):
        state = self.state
        self.run_with_rejoin(self.flush_queue)
        state.begin_loop(str(self.trained_count))
        while True:
            try:
                if self.run_with_rejoin(self.start_loop).has_batches:
                    yield from self.iter_session_batches()
                if not state.is_stale:
                    break
            except SessionEndedError:
                self.rejoin()
        state.end_loop()

    def start_loop(self):
        if self.state.is_stale:
            self.trained_count = int(self.state.rewind_loop())
        return self.wait_at_sync_point(SyncPoint.LOOP_START)

    def iter_session_batches(self):
        state = self.state
        while sample_range := self.job.call(self.job.lease_batch):
            if not state.unpushed_ranges:
                self.snapshot_before_batches = self.capture_snapshot()
            state.begin_batch([sample_range], sample_range[1] - sample_range[0])
            yield sample_range
            state.end_batch()
            if state.is_stale and self.job.rng.random() < 0.5:
                self.push()  # A second push of a stale batch must be dropped too.
            if state.is_stale:
                return
        if state.unpushed_ranges:
            self.send_push(None, self.build_metadata(losses=()))
        self.flush_queue()
        self.wait_at_sync_point(SyncPoint.LOOP_END)

    def capture_snapshot(self):
        return TrackedSnapshot(self.state.push_count, str(self.trained_count))

    def build_metadata(self, losses):
        has_batches = self.state.unpushed_ranges
        snapshot = self.snapshot_before_batches if has_batches else self.capture_snapshot()
        return self.state.build_push_metadata(losses, losses, snapshot)

    def send_push(self, name, metadata):
        self.queue.append((name, metadata))
        self.flush_queue(self.job.rng.randint(0, self.queue_size))
        self.state.record_push(metadata, True, self.job.record.worker_step)

    def flush_queue(self, max_length=0):
        while len(self.queue) > max_length:
            self.job.call(self.job.apply_push, self.process_id, *self.queue.pop(0))

    def wait_at_sync_point(self, sync_point):
        state = self.state
        _, loop_index = state.loop.loop_id if state.loop else state.next_loop_id
        result = self.job.call(
            self.job.wait_at_sync_point, sync_point, loop_index, state.has_pushed_outside_loop
        )
        if tracked_state := state.record_release(sync_point, result):
            self.trained_count = int(tracked_state)
        return result

    def run_with_rejoin(self, operation, *arguments):
        while True:
            try:
                return operation(*arguments)
            except SessionEndedError:
                self.rejoin()

    def rejoin(self):
        self.queue.clear()
        required_push_count = self.state.get_required_push_count()
        self.state.record_rejoin(self.job.join(self.process_id, required_push_count))


@pytest.mark.parametrize(("uses_rounds", "queue_size"), [(True, 0), (False, 0), (False, 3)])
def test_samples_and_pushes_are_applied_exactly_once_under_faults(uses_rounds, queue_size):
    visited_states = set()
    all_samples = [(loop_index, i) for loop_index in range(LOOP_COUNT) for i in range(SAMPLE_COUNT)]
    for seed in range(100):
        job = JobModel(random.Random(seed))
        for process_id in range(1000):
            process = WorkerProcess(job, process_id, uses_rounds, queue_size, visited_states)
            try:
                process.run_script()
                break
            except (ProcessCrashError, ServerLostError):
                continue
        assert sorted(job.record.trained_samples) == all_samples, seed
        assert process.trained_count == len(all_samples), seed
        # A new process repeats a push outside a loop only if the job has not begun a later loop.
        pushes = job.record.outside_pushes
        assert len(set(pushes)) == len(pushes), seed
        assert {(name, loop_index) for name, _, loop_index in pushes} == {
            ("setup", -1),
            ("teardown", LOOP_COUNT - 1),
        }, seed
        assert pushes[-1][:2] == ("teardown", process_id), seed
    unreachable_states = {LoopState.PUSHES_LOST, CatchUpState.SKIPPING}
    expected_states = {*LoopState, *CatchUpState, PushAction.DROP, PushAction.SKIP}
    assert visited_states == expected_states - unreachable_states


def create_training_state():
    """Return a state in a loop, after one push."""
    state = WorkerState(uses_rounds=False)
    state.record_join(JoinResult(0, 0, True, (0, 0), False))
    state.begin_loop("")
    state.record_release(SyncPoint.LOOP_START, SyncPointResult(True, False, True, 0, 0, "", None))
    state.begin_batch([(0, 4)], 4)
    state.record_push(state.build_push_metadata((0.0,), (4,), None), True, 0)
    return state


def test_leaving_a_loop_after_a_rollback_is_an_error():
    state = create_training_state()
    for _ in range(2):  # A later rejoin that loses nothing does not hide the rollback.
        state.record_rejoin(JoinResult(0, 0, True, (0, 0), False))
    state.end_loop()
    with pytest.raises(ServerLostError, match="left its loop"):
        state.decide_push()


def test_leaving_a_loop_after_a_rejoin_without_loss_is_allowed():
    state = create_training_state()
    state.record_rejoin(JoinResult(1, 1, True, (0, 0), False))
    assert state.decide_push() is PushAction.DROP
    state.end_loop()
    assert state.decide_push() is PushAction.SEND


def test_worker_that_skips_a_finished_loop_keeps_its_state_but_does_not_report_it():
    state = create_training_state()
    state.end_loop()
    state.begin_loop("")
    result = SyncPointResult(False, False, True, 9, 9, "job's state", None)
    assert state.record_release(SyncPoint.LOOP_START, result) == ""
    assert (state.worker_step, state.can_report_tracked_state) == (1, False)


def test_samples_of_a_batch_are_counted_by_its_first_push_only():
    state = create_training_state()
    assert state.compute_push_weight(None) == (4, 0)
    state.begin_batch([(4, 6)], 2)
    state.begin_batch([(6, 9)], 3)
    assert (state.compute_push_weight(0.5), state.unpushed_ranges) == ((0.5, 5), [(4, 9)])
    state.end_loop()
    assert (state.compute_push_weight(None), state.compute_push_weight(7.0)) == ((1, 1), (7, 7))
