import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from psstrategy.runs import Run
from psstrategy.runs.record import RunRecorder
from tests.runs.factories import EPOCH, create_recorder, make_event, make_poll, make_timing_window


def read_step_numbers(run_dir):
    return Run.load(run_dir).steps["step"].tolist()


def make_metric(step):
    return {"time": EPOCH + step / 100, "rank": 0, "step": step, "values": {"auc": step / 10}}


def test_running_job_has_files_in_modellink_format(tmp_path):
    create_recorder(tmp_path).record_poll(make_poll([1, 2], events=[make_event("joined")]))
    loss = (tmp_path / "run_loss.tsv").read_text()
    assert loss == "step\tloss\titer_time\n1\t1\t10.0000\n2\t0.5\t10.0000\n"
    memory = (tmp_path / "run_memory.tsv").read_text()
    assert memory == "rank_id\tmemory\n0\t200.000\n1\t200.000\n-1\t100.000\n"
    parameters = json.loads((tmp_path / "run_parameters.json").read_text())
    expected = {"global_batch_size": 64, "seq_length": 1, "world_size": 2, "outcome": "running"}
    assert expected.items() <= parameters.items()


def test_a_job_that_never_started_leaves_an_empty_readable_record(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.record_poll(None)
    recorder.record_poll(make_poll(generation=0, workers=0, status={"servers": [], "mode": None}))
    recorder.close("failed")
    run = Run.load(tmp_path)
    assert run.outcome == "failed"
    for table in (run.steps, run.memory, run.timings, run.servers, run.metrics, run.events):
        assert table.empty


def test_a_step_without_a_loss_is_recorded(tmp_path):
    create_recorder(tmp_path).record_poll(make_poll([[1, None, 64, EPOCH, None]]))
    steps = Run.load(tmp_path).steps
    assert steps["loss"].isna().all()
    assert steps["samples"].tolist() == [64]


def test_rolled_back_steps_and_metrics_are_removed(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.record_poll(make_poll(range(1, 13), metrics=[make_metric(3), make_metric(9)]))
    recorder.record_poll(make_poll(generation=0, status={"state": "recovering"}))
    assert read_step_numbers(tmp_path) == list(range(1, 13))
    recorder.record_poll(make_poll(generation=2, first_step=5))
    assert read_step_numbers(tmp_path) == [1, 2, 3, 4, 5]
    assert Run.load(tmp_path).metrics["step"].tolist() == [3]


def test_a_recovery_counts_in_wall_time_but_not_in_a_step(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.record_poll(make_poll([1, 2, 3], events=[make_event("joined")]))
    repeated_steps = [[3, 0.3, 192, EPOCH + 5.01, 0]]
    recorder.record_poll(
        make_poll(
            repeated_steps, generation=2, first_step=2, events=[make_event("restored", EPOCH + 5)]
        )
    )
    last_row = Run.load(tmp_path).steps.iloc[-1]
    assert (last_row["iter_time"], last_row["elapsed"]) == pytest.approx((10, 5.01), rel=1e-4)


def test_one_poll_may_hold_steps_from_both_sides_of_a_rollback(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.record_poll(make_poll([1, 2]))
    recorder.record_poll(make_poll([3, 4, 5, 6, 4, 5], generation=2, first_step=3))
    assert read_step_numbers(tmp_path) == [1, 2, 3, 4, 5]


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 120)), max_size=5))
def test_any_series_of_rollbacks_leaves_each_step_once(tmp_path_factory, rollbacks):
    run_dir = tmp_path_factory.mktemp("run")
    recorder, last_step = create_recorder(run_dir), 0
    for generation, (retained_fraction, new_step_count) in enumerate(rollbacks, 1):
        first_step = int(last_step * retained_fraction)
        last_step = first_step + new_step_count
        recorder.record_poll(
            make_poll(
                range(first_step + 1, last_step + 1), generation=generation, first_step=first_step
            )
        )
    assert read_step_numbers(run_dir) == list(range(1, last_step + 1))


def test_a_resumed_job_continues_its_record_after_a_crash_and_a_failed_start(tmp_path):
    create_recorder(tmp_path).record_poll(
        make_poll(range(1, 9), events=[make_event("joined")], timings=[make_timing_window(0)])
    )
    for name, partial_line in [
        ("loss.tsv", "9\t0."),
        ("events.jsonl", '{"ti'),
        ("timings.tsv", "17"),
    ]:
        with (tmp_path / f"run_{name}").open("a") as file:
            file.write(partial_line)
    assert read_step_numbers(tmp_path) == list(range(1, 9))
    create_recorder(tmp_path).close("failed")

    recorder = create_recorder(tmp_path)
    recorder.record_event("started", "again")
    resumed_steps = [[step, 0.1, step * 64, EPOCH + 3600 + (step - 5) / 100, 0] for step in (6, 7)]
    events = [make_event("restored", EPOCH + 3600)]
    recorder.record_poll(
        make_poll(
            resumed_steps,
            generation=7,
            first_step=5,
            events=events,
            timings=[make_timing_window(1)],
        )
    )
    recorder.close("finished")
    run = Run.load(tmp_path)
    assert run.steps["step"].tolist() == list(range(1, 8))
    assert run.steps["elapsed"].iloc[-1] == pytest.approx(0.10, abs=1e-4)
    assert set(run.events["kind"]) == {"joined", "started", "restored"}
    assert run.timings["rank"].tolist() == [0, 1]


def test_new_job_archives_the_previous_record(tmp_path):
    for step_count in (3, 2, 1):
        recorder = create_recorder(tmp_path)
        recorder.record_poll(make_poll(range(1, step_count + 1)))
        recorder.close("finished")
    assert read_step_numbers(tmp_path / "previous-1") == [1, 2, 3]
    assert read_step_numbers(tmp_path / "previous-2") == [1, 2]
    assert read_step_numbers(tmp_path) == [1]


def test_server_samples_and_launcher_events_follow_the_servers_clock(tmp_path):
    recorder = create_recorder(tmp_path)
    recorder.record_poll(make_poll(range(1, 201), events=[make_event("joined")]))
    recorder.record_event("restarted", "worker 1")
    run = Run.load(tmp_path)
    assert 2 <= run.servers["elapsed"].item() <= run.events["elapsed"].iloc[-1] < 600


def test_disk_error_stops_recording_without_raising(tmp_path, caplog):
    recorder = create_recorder(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    recorder.record_poll(make_poll([1]))
    recorder.record_poll(make_poll([2]))
    recorder.close("finished")
    assert caplog.text.count("no longer being recorded") == 1


def test_the_recorder_imports_neither_pandas_nor_numpy():
    code = "import sys, psstrategy.runs.record; print({'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_version_1_record_stays_readable():
    run = Run.load(Path(__file__).parent / "version-1")
    assert (run.outcome, run.parameters["mode"]) == ("finished", "sync")
    assert run.steps["loss"].tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert run.steps["samples"].tolist() == [64, 128, 192, 256]
    assert run.steps["elapsed"].tolist() == pytest.approx([0.01, 0.02, 0.03, 0.04], abs=1e-5)
    assert run.memory.to_numpy().tolist() == [[-1, 100], [0, 200], [1, 200]]
    assert run.timings["compute"].tolist() == [0.15, 0.15]
    assert run.servers["rows"].tolist() == [7]
    assert run.tables.to_numpy().tolist() == [["clicks", 0, 7, 448]]
    assert run.metrics[["name", "value"]].to_numpy().tolist() == [["auc", 0.4]]
    assert run.events["kind"].tolist() == ["joined"]


def test_newer_format_version_is_rejected(tmp_path):
    create_recorder(tmp_path)
    (tmp_path / "run_parameters.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        read_step_numbers(tmp_path)


def test_step_time_excludes_waiting_for_workers_after_a_rollback(tmp_path):
    events = [
        {"time": EPOCH + seconds, "kind": kind, "message": ""}
        for seconds, kind in [(1, "restored"), (9, "joined")]
    ]
    recorder = RunRecorder(tmp_path, command=["train.py"], workers=2, servers=1)
    recorder.record_poll(make_poll([1, 2]))
    recorder.record_poll(
        make_poll([[3, 1.0, 192, EPOCH + 9.01, 0]], generation=2, first_step=2, events=events)
    )
    recorder.close("finished")
    run = Run.load(tmp_path)
    assert run.steps["iter_time"].iloc[-1] == pytest.approx(10, abs=0.01)
    assert run.parameters["launches"][0]["mode"] == "sync"
