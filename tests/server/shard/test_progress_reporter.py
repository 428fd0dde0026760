from psstrategy.consistency.commit_scheduler import MemberInfo
from psstrategy.server.shard.progress_reporter import ProgressReporter
from psstrategy.transport.generated import psstrategy_pb2 as pb
from tests.server.support import create_push

MEMBERS = [MemberInfo(rank, rank + 1, is_active=True) for rank in range(3)]


def test_report_is_returned_until_it_is_acknowledged():
    reporter = ProgressReporter(pb.StepCounters(global_step=10), uses_rounds=False)

    def apply_and_read(acknowledged_sequence_number):
        reporter.record_applied_group([create_push(MEMBERS[0], losses=[1], sample_counts=[4])])
        reports = reporter.read_reports(acknowledged_sequence_number)
        return [[step.global_step for step in report.steps] for report in reports]

    assert apply_and_read(0) == [[11]]
    assert apply_and_read(0) == [[11], [12]]
    assert apply_and_read(1) == [[12], [13]]
    assert reporter.read_reports(3) == []


def test_round_is_one_step_with_the_weighted_mean_loss():
    reporter = ProgressReporter(pb.StepCounters(), uses_rounds=True)
    reporter.record_applied_group(
        [
            create_push(
                MEMBERS[0], weight=3, losses=[1], sample_counts=[3], sample_ranges=[0, 0, 3]
            ),
            create_push(
                MEMBERS[1], weight=1, losses=[5], sample_counts=[1], sample_ranges=[0, 3, 4]
            ),
            create_push(MEMBERS[2], weight=0, push_count=1),
        ]
    )
    [report] = reporter.read_reports(0)
    assert report.counters == pb.StepCounters(global_step=1, worker_step=1, sample_count=4)
    assert ([step.loss for step in report.steps], report.sample_ranges) == ([2], [0, 0, 4])
    assert [worker.push_count for worker in report.workers] == [0, 0, 1]


def test_report_keeps_the_first_and_last_two_tracked_states():
    reporter = ProgressReporter(pb.StepCounters(), uses_rounds=False)
    for push_count in range(100):
        state = pb.TrackedState(push_count=push_count, serialized_state="{}")
        reporter.record_staged_push(create_push(MEMBERS[0], tracked_state=state))
    [[worker]] = [report.workers for report in reporter.read_reports(0)]
    assert [state.push_count for state in worker.tracked_states] == [0, 98, 99]
