"""Comparing psstrategy's own records, which may differ in mode and size."""

import json
from math import nan

import pandas as pd
import pytest

from psstrategy.cli import main
from psstrategy.runs import Comparator
from tests.runs.factories import EPOCH, create_recorder, make_poll, write_training_run


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_training_run(tmp_path_factory.mktemp("base"))


def edit_table(run_dir, name, edit):
    path = run_dir / f"run_{name}.tsv"
    edit(pd.read_csv(path, sep="\t")).to_csv(path, sep="\t", index=False)
    return run_dir


def make_loss_setter(rows, value):
    return lambda table: table.assign(loss=table["loss"].mask(table["step"].isin(rows), value))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_reruns_pass_and_a_model_5_percent_worse_fails(base, tmp_path, seed):
    rerun = Comparator(base, write_training_run(tmp_path / "rerun", seed=seed))()
    assert rerun
    assert not rerun.differences
    degraded = write_training_run(tmp_path / "worse", seed=seed, loss_factor=1.05)
    verdict = Comparator(base, degraded).compare_loss()
    assert (verdict.status, verdict.error) == ("fail", pytest.approx(0.05, abs=0.01))


@pytest.mark.parametrize(
    ("floor", "lag", "loss_factor", "should_pass"),
    [(0.005, 2, 1, True), (0, 2, 1, True), (0.005, 20, 1, False), (0.005, 0, 1.05, False)],
)
def test_steeply_falling_loss_may_lag_a_few_steps(tmp_path, floor, lag, loss_factor, should_pass):
    def write_steep_run(name, lag, loss_factor):
        def set_losses(table):
            return table.assign(
                loss=loss_factor * (floor + 8 * 0.85 ** (table["step"] - lag).clip(1))
            )

        return edit_table(write_training_run(tmp_path / name, samples=12_800), "loss", set_losses)

    verdict = Comparator(
        write_steep_run("base", 0, 1), write_steep_run("test", lag, loss_factor)
    ).compare_loss()
    assert bool(verdict) == should_pass


def test_a_better_model_passes(base, tmp_path):
    assert Comparator(base, write_training_run(tmp_path, seed=1, loss_factor=0.9)).compare_loss()


def test_a_model_that_is_worse_only_at_the_end_fails(base, tmp_path):
    def raise_late_losses(table):
        return table.assign(loss=table["loss"] * (1 + 0.05 * (table["step"] > 3000)))

    verdict = Comparator(
        base, edit_table(write_training_run(tmp_path, seed=1), "loss", raise_late_losses)
    ).compare_loss()
    assert verdict.error < 0.02
    assert not verdict
    assert verdict.worst_step > 3000


def test_sync_on_8_workers_compares_with_async_on_2(base, tmp_path):
    test = write_training_run(tmp_path, mode="sync", workers=8, seed=1, time_factor=0.5)
    comparison = Comparator(base, test, target_loss=0.5)()
    assert comparison
    assert comparison.perf.test / comparison.perf.base == pytest.approx(2, rel=0.01)
    assert comparison.differences == {
        "global_batch_size": (32, 256),
        "workers": (2, 8),
        "mode": ("async", "sync"),
    }
    target = comparison.time_to_target
    assert target.base.samples == pytest.approx(19_700, rel=0.1)
    assert target.test.seconds / target.base.seconds == pytest.approx(0.5, rel=0.1)
    assert json.loads(json.dumps(comparison.to_dict()))["time_to_target"]["loss"] == 0.5
    assert Comparator(base, test, target_loss=0.1).compute_time_to_target().test is None


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.iloc[:-1],
        lambda table: table.iloc[5:],
        lambda table: table.assign(step=table["step"] + 1),
        make_loss_setter([700], nan),
        make_loss_setter([700], 10.0),
    ],
    ids=["short", "late", "shifted", "nan", "spike"],
)
def test_incomplete_or_corrupt_curve_fails(tmp_path, mode, edit):
    base, test = (write_training_run(tmp_path / name, mode=mode, samples=64_000) for name in "ab")
    assert Comparator(base, edit_table(test, "loss", edit)).compare_loss().status == "fail"


@pytest.mark.parametrize("outcome", ["failed", None])
def test_a_run_that_did_not_finish_fails(base, tmp_path, outcome):
    assert (
        Comparator(base, write_training_run(tmp_path, outcome=outcome)).compare_loss().status
        == "fail"
    )


def test_compute_steps_checks_the_start_of_a_running_job(base, tmp_path):
    test = write_training_run(tmp_path, mode="sync", samples=64_000, seed=1, outcome=None)
    assert Comparator(base, test, compute_steps=2000)()
    assert not Comparator(base, test, compute_steps=2100).compare_loss()


def test_sync_runs_pair_by_step_unless_a_change_reshuffled_them(tmp_path):
    base = write_training_run(tmp_path / "base", mode="sync")
    identical_verdict = Comparator(
        base, write_training_run(tmp_path / "same", mode="sync")
    ).compare_loss()
    assert (identical_verdict.error, "2,000 steps" in identical_verdict.message) == (0, True)
    assert not Comparator(
        base, write_training_run(tmp_path / "drift", mode="sync", seed=1)
    ).compare_loss()
    reshuffled = write_training_run(
        tmp_path / "changed", mode="sync", seed=1, status={"batch_size": 31}
    )
    assert "windows" in Comparator(base, reshuffled).compare_loss().message
    assert Comparator(base, reshuffled).compare_loss()


@pytest.mark.parametrize(("loss_period", "status"), [(10, "pass"), (1000, "unknown")])
def test_steps_without_a_loss_are_not_nan(tmp_path, loss_period, status):
    recorder = create_recorder(tmp_path)
    rows = [
        [step, None if step % loss_period else 1.0, step * 8, EPOCH + step, 0]
        for step in range(1, 100)
    ]
    recorder.record_poll(make_poll(rows, status={"mode": "async"}))
    recorder.close("finished")
    assert Comparator(tmp_path, tmp_path).compare_loss().status == status


def test_slowdown_beyond_the_noise_fails(base, tmp_path):
    test = write_training_run(tmp_path, seed=1, time_factor=1.06)
    verdict = Comparator(base, test).compare_perf()
    assert (verdict.status, verdict.notes) == ("fail", [])


@pytest.mark.parametrize(("mean_factor", "exit_status"), [(1.11, 2), (1.02, 0), (0.9, 0)])
def test_slowdown_over_the_limit_but_within_the_noise_cannot_be_compared(
    base, tmp_path, capsys, mean_factor, exit_status
):
    def add_drift(table):
        drift = mean_factor * (0.5 + table["step"] / len(table))
        return table.assign(iter_time=table["iter_time"] * drift)

    test = edit_table(write_training_run(tmp_path), "loss", add_drift)
    assert main(["compare", str(base), str(test)]) == exit_status
    output = capsys.readouterr().out
    assert "within the timing noise" in output
    assert ("cannot compare" in output) == (exit_status == 2)


def test_final_loss_over_the_limit_but_within_the_noise_cannot_be_compared(tmp_path):
    def write_noisy_run(name, final_factor):
        def set_losses(table):
            noisy_losses = 1 + 0.3 * (-1) ** table["step"]
            return table.assign(
                loss=noisy_losses.mask(table["step"] > 120, final_factor * noisy_losses)
            )

        return edit_table(write_training_run(tmp_path / name, samples=160 * 32), "loss", set_losses)

    verdict = Comparator(write_noisy_run("base", 1), write_noisy_run("test", 1.08)).compare_loss()
    assert verdict.error < verdict.limit
    assert verdict.status == "unknown"
    assert "cannot compare" in verdict.notes[0]


@pytest.mark.parametrize(
    ("rank", "extra_megabytes", "should_pass"), [(-1, 1, True), (-1, 20, False), (7, 20, False)]
)
def test_memory_is_checked_per_process(base, tmp_path, rank, extra_megabytes, should_pass):
    def add_memory(table):
        return table.assign(memory=table["memory"] + extra_megabytes * (table["rank_id"] == rank))

    test = edit_table(write_training_run(tmp_path, workers=8, samples=640), "memory", add_memory)
    verdict = Comparator(base, test).compare_memory()
    assert (bool(verdict), verdict.worst_rank) == (should_pass, rank)
