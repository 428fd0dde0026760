"""Every command reports the same samples per second for a run."""

import re
import shutil
import subprocess
import sys

import pytest

import psstrategy as ps
from psstrategy.autotune.trace import TrialTrace
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.cli import main
from psstrategy.runs import Comparator, Run
from tests.runs.factories import EPOCH, create_recorder, make_event, make_poll, make_timing_window


def make_steps(durations, first_step=1, start=0.0):
    """Return step rows of 64 samples each, which take `durations` seconds from `start` on."""
    rows = []
    for step, duration in enumerate(durations, first_step):
        start += duration
        rows.append([step, None, 64 * step, EPOCH + start, 0])
    return rows


def assert_throughput(recorder, run_dir, expected):
    recorder.close("finished")
    assert recorder.compute_samples_per_second() == pytest.approx(expected, rel=1e-4)
    assert Run.load(run_dir).samples_per_second == pytest.approx(expected, rel=1e-4)
    assert Comparator(run_dir, run_dir).compare_perf().base == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def recorder(tmp_path):
    """Has a slow first step, a stall, and a rollback with a long recovery."""
    recorder = create_recorder(tmp_path)
    timings = [make_timing_window(rank) for rank in range(2)]
    steps = make_steps([5, 0.01, 0.97, 0.01, 0.5, 0.5])
    recorder.record_poll(make_poll(steps, events=[make_event("joined")], timings=timings))
    steps, events = make_steps([0.01], 5, start=60), [make_event("restored", EPOCH + 60)]
    recorder.record_poll(make_poll(steps, generation=2, first_step=4, events=events))
    return recorder


def test_stall_counts_but_first_step_and_recovery_do_not(recorder, tmp_path):
    assert_throughput(recorder, tmp_path, 256)


def test_advise_prints_the_runs_throughput(recorder, tmp_path, capsys):
    assert main(["advise", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[-1] == "256"


def test_report_shows_the_runs_throughput(recorder, tmp_path):
    pytest.importorskip("plotly")
    assert main(["report", str(tmp_path)]) == 0
    cells = re.findall(r'<td class="number">(.*?)</td>', (tmp_path / "report.html").read_text())
    assert cells[7] == "256"


def test_tuner_measures_the_runs_throughput(tmp_path):
    steps = make_steps([5, 0.01, 0.97, 0.02])
    recorder = create_recorder(tmp_path)
    recorder.record_poll(make_poll(steps, events=[make_event("joined")]))
    trace = TrialTrace(TrialConfig(batch_size=64), warmup_step_count=1)
    trace.add_steps(steps, [])
    assert trace.compute_throughput() == pytest.approx(192)
    assert_throughput(recorder, tmp_path, 192)


def test_first_step_after_a_resume_is_not_timed(recorder, tmp_path):
    recorder.close("interrupted")
    resumed = create_recorder(tmp_path)
    steps, events = make_steps([9, 1], 6, start=3600), [make_event("restored", EPOCH + 3600)]
    resumed.record_poll(make_poll(steps, generation=3, first_step=5, events=events))
    assert_throughput(resumed, tmp_path, 5 * 64 / 2)


@pytest.mark.parametrize(("exchange_seconds", "expected"), [([7, 1, 1], 1280), ([2], 640)])
def test_geo_is_timed_by_whole_exchanges(tmp_path, exchange_seconds, expected):
    # Both workers' 10 steps are recorded at the end of each exchange.
    durations = [duration for seconds in exchange_seconds for duration in [seconds] + [1e-6] * 19]
    status = {"mode": "geo", "strategy": ps.StrategyFactory.create_geo_strategy(10).to_dict()}
    recorder = create_recorder(tmp_path)
    recorder.record_poll(
        make_poll(make_steps(durations), status=status, events=[make_event("joined")])
    )
    assert_throughput(recorder, tmp_path, expected)


@pytest.mark.parametrize("steps", [[], [1]])
def test_run_without_a_timed_step_has_zero_throughput(tmp_path, steps):
    recorder = create_recorder(tmp_path)
    recorder.record_poll(make_poll(steps))
    assert recorder.compute_samples_per_second() == Run.load(tmp_path).samples_per_second == 0


def test_deleted_record_has_zero_throughput(recorder, tmp_path):
    shutil.rmtree(tmp_path)
    assert recorder.compute_samples_per_second() == 0


def test_throughput_does_not_import_pandas():
    code = "import sys, psstrategy.runs.throughput; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
