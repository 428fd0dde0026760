import pytest

from psstrategy.worker import step_timer


@pytest.mark.parametrize(
    ("events", "expected_seconds"),
    [
        ("5 pull 2", (5, 2)),
        ("5 pull 2 pull 1", (5, 3)),
        ("7", (0, 7)),
        ("pull data 5 pull 2", (5, 2)),
        ("pull data 5 compute 1 pull 2", (5, 3)),
        ("data 5 compute 2 data 5 compute 2", (10, 4)),
    ],
)
def test_step_is_split_into_data_and_compute(monkeypatch, events, expected_seconds):
    elapsed_seconds = 0
    monkeypatch.setattr(step_timer, "perf_counter", lambda: elapsed_seconds)
    timer = step_timer.StepTimer()
    for event in ["push", *events.split(), "push"]:
        if event == "push":
            timer.begin_call(is_push=True)
            timer.end_step(1, (0, 0.0))
        elif event == "pull":
            timer.begin_call()
            timer.end_call(is_pull=True)
        elif event.isdigit():
            elapsed_seconds += int(event)
        else:
            timer.begin_phase(is_compute=event == "compute")
    assert (timer.totals.data_seconds, timer.totals.compute_seconds) == expected_seconds
