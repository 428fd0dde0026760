import dataclasses
import signal

import pytest

from psstrategy.launch.supervision.restart_policy import (
    MAX_CRASH_LOOP_COUNT,
    FailureReason,
    ProcessExit,
    RestartAction,
    RestartHistory,
    RestartPolicy,
)

POLICY = RestartPolicy(max_restarts=100, has_checkpoints=True)
KILLED = ProcessExit(exit_code=-signal.SIGKILL)
AT_RESTART_LIMIT = RestartHistory(restart_count=100)
HOST_LOSS = {"exit_code": None, "failure_reason": FailureReason.HOST_LOST, "is_host_lost": True}


@pytest.mark.parametrize(
    ("exit_fields", "expected_action", "expected_reason"),
    [
        ({}, RestartAction.REPLACE_PROCESS, "replacing it"),
        (HOST_LOSS, RestartAction.REPLACE_PROCESS, "replacing it"),
        ({"exit_code": 0}, RestartAction.FINISH_WORKER, "finished"),
        ({"exit_code": 3}, RestartAction.PROPAGATE_ERROR, "script failed"),
        ({"exit_code": 3, "is_draining": True}, RestartAction.PROPAGATE_ERROR, "script failed"),
        ({"exit_code": 0, "is_draining": True}, RestartAction.RETIRE_WORKER, "scaled down"),
        ({"is_draining": True}, RestartAction.RETIRE_WORKER, "scaled down"),
        ({"history": AT_RESTART_LIMIT}, RestartAction.ABANDON_WORKER, "--max-restarts 100"),
        ({"was_scheduled": False}, RestartAction.ABANDON_WORKER, "no free resources"),
    ],
)
def test_worker_exit_decision(exit_fields, expected_action, expected_reason):
    worker = dataclasses.replace(KILLED, **exit_fields)
    decision = POLICY.decide_worker_exit(worker, has_other_workers=True)
    assert decision.action is expected_action
    assert expected_reason in decision.reason
    added_restarts = decision.history.restart_count - worker.history.restart_count
    assert added_restarts == (expected_action is RestartAction.REPLACE_PROCESS)


@pytest.mark.parametrize(
    ("exit_fields", "expected_action", "expected_reason"),
    [
        ({}, RestartAction.REPLACE_PROCESS, "replacing it"),
        ({"exit_code": 1}, RestartAction.REPLACE_PROCESS, "replacing it"),
        ({"has_responded": False}, RestartAction.REPLACE_PROCESS, "replacing it"),
        ({"failure_reason": FailureReason.UNRESPONSIVE}, RestartAction.REPLACE_PROCESS, "replac"),
        (
            {"has_responded": False, "failure_reason": FailureReason.STOPPED},
            RestartAction.REPLACE_PROCESS,
            "replacing it",
        ),
        (
            {"has_responded": False, "failure_reason": FailureReason.UNRESPONSIVE},
            RestartAction.FAIL_JOB,
            "firewall",
        ),
        ({"has_responded": False, "exit_code": 1}, RestartAction.PROPAGATE_ERROR, "start"),
        (HOST_LOSS, RestartAction.RESTART_JOB, "restarting the job"),
        ({"history": AT_RESTART_LIMIT}, RestartAction.FAIL_JOB, "--max-restarts 100"),
        ({**HOST_LOSS, "history": AT_RESTART_LIMIT}, RestartAction.FAIL_JOB, "--max-restarts"),
    ],
)
def test_server_exit_decision(exit_fields, expected_action, expected_reason):
    server = dataclasses.replace(KILLED, **exit_fields)
    decision = POLICY.decide_server_exit(server, are_workers_done=False)
    assert decision.action is expected_action
    assert expected_reason in decision.reason
    assert POLICY.decide_server_exit(server, are_workers_done=True).action is RestartAction.IGNORE


def test_server_exit_without_checkpoints_fails_job():
    policy = RestartPolicy(max_restarts=100, has_checkpoints=False)
    decision = policy.decide_server_exit(KILLED, are_workers_done=False)
    assert decision.action is RestartAction.FAIL_JOB
    assert "--no-checkpoint" in decision.reason


def crash_last_worker(policy, global_steps):
    """Crash the only worker at each of `global_steps`, and return the first rejection reason."""
    history = RestartHistory()
    for global_step in global_steps:
        worker = dataclasses.replace(KILLED, global_step=global_step, history=history)
        decision = policy.decide_worker_exit(worker, has_other_workers=False)
        if decision.action is not RestartAction.REPLACE_PROCESS:
            return decision
        history = decision.history
    return None


@pytest.mark.parametrize("max_restarts", [0, 1, 30])
def test_process_is_restarted_exactly_max_restarts_times(max_restarts):
    decision = crash_last_worker(RestartPolicy(max_restarts, has_checkpoints=True), range(100))
    assert decision.action is RestartAction.FAIL_JOB
    assert decision.history.restart_count == max_restarts
    assert decision.reason.endswith("no other worker is left")


def test_crash_loop_is_detected_only_without_progress():
    below_limit = MAX_CRASH_LOOP_COUNT - 1
    assert crash_last_worker(POLICY, [0] * below_limit + [7] * below_limit) is None
    decision = crash_last_worker(POLICY, [0] + [7] * MAX_CRASH_LOOP_COUNT)
    assert "10 times in a row at step 7" in decision.reason


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_abandoned_rank_0_fails_the_job(has_checkpoints):
    policy = RestartPolicy(max_restarts=0, has_checkpoints=has_checkpoints)
    assert policy.check_completion(is_rank_0_abandoned=False) is None
    assert ("is saved" in policy.check_completion(is_rank_0_abandoned=True)) == has_checkpoints
