"""Gating on a metric that the script logged with `job.log`."""

import json
from math import inf, nan

import pytest

from psstrategy.cli import main
from psstrategy.runs import Comparator, Run
from tests.runs.factories import EPOCH, write_external_log, write_training_run


@pytest.fixture
def write_run(tmp_path):
    def write_run(run_name, *entries, name="auc", **options):
        """An entry is (rank, step, value), or a value that rank 0 logged at step 20."""
        rows = [entry if isinstance(entry, tuple) else (0, 20, entry) for entry in entries]
        metrics = [
            {"time": EPOCH, "rank": rank, "step": step, "values": {name: value}}
            for rank, step, value in rows
        ]
        return str(write_training_run(tmp_path / run_name, samples=640, metrics=metrics, **options))

    return write_run


@pytest.mark.parametrize(
    ("name", "suffix", "base", "test", "status"),
    [
        ("auc", "", 0.8, 0.796, "pass"),
        ("auc", "", 0.8, 0.795, "fail"),
        ("auc", "", 0.8, 0.9, "pass"),
        ("val/AUC", "", 0.8, 0.7, "fail"),
        ("auc_loss", "", 0.8, 0.9, "fail"),
        ("loss", "", 0.8, 0.1, "pass"),
        ("auc", ":min", 0.8, 0.9, "fail"),
        ("day:reward", ":max", -2.0, -2.1, "fail"),
        ("day:reward", ":max", -2.0, -1.0, "pass"),
        ("error", "", 0.0, 0.0, "pass"),
        ("error", "", 0.0, 1e-9, "fail"),
        ("auc", "", 0.8, nan, "fail"),
        ("auc", "", 0.8, inf, "fail"),
        ("auc", "", nan, 0.8, "unknown"),
    ],
)
def test_direction_and_tolerance_decide_the_exit_status(
    write_run, capsys, name, suffix, base, test, status
):
    runs = write_run("base", base, name=name), write_run("test", test, name=name)
    exit_status = main(["compare", *runs, "--metric", name + suffix, "--json"])
    document = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert document["metrics"][name]["status"] == status
    assert document["loss"]["status"] == "pass"
    assert exit_status == ["pass", "fail", "unknown"].index(status)


def test_verdict_has_the_values_and_honors_the_error_rate(write_run):
    runs = write_run("base", 0.8), write_run("test", 0.78)
    assert Comparator(*runs)()
    verdict = Comparator(*runs).compare_metric("auc")
    assert (verdict.base, verdict.test, verdict.error) == pytest.approx((0.8, 0.78, 0.025))
    assert str(verdict) == "metric FAIL    auc is 0.78 against 0.8, -2.50% (limit 0.50% lower)"
    assert Comparator(*runs, metric="auc", metric_error_rate=0.03)().metrics["auc"]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([(0, 10, 0.9), (0, 20, 0.5)], 0.5),
        ([(0, 20, 0.1), (0, 20, 0.5), (1, 20, 0.7)], 0.6),
        ([(0, 9, 0.1), (1, 11, 0.1), (1, 18, 0.7), (0, 20, 0.5)], 0.6),
        ([(0, 9, 0.1), (1, 11, 0.1), (0, 20, 0.5)], 0.5),
        ([(0, 10, 0.9), (0, 20, nan), (1, 20, 0.7)], nan),
    ],
    ids=["last not best", "same step", "async ranks", "rank that left", "nan"],
)
def test_final_value_is_the_mean_of_the_last_evaluation(write_run, entries, expected):
    final_metrics = Run.load(write_run("run", *entries)).final_metrics
    assert final_metrics == {"auc": pytest.approx(expected, nan_ok=True)}


def test_missing_metric_cannot_be_compared(write_run, tmp_path, capsys):
    base = write_run("base", 0.8)
    for runs, message in [
        ((base, write_run("f1", 0.8, name="f1")), "test run did not log 'auc': it logged 'f1'"),
        ((write_run("none"), base), "base run did not log 'auc': pass it to job.log"),
        ((str(write_external_log(tmp_path / "log")),) * 2, "did not log 'auc'"),
    ]:
        assert main(["compare", *runs, "--metric", "auc"]) == 2
        assert message in capsys.readouterr().out


def test_every_metric_must_pass(write_run):
    run = write_run("run", 0.8)
    comparison = Comparator(run, run, metric=["auc", "f1"])()
    assert [verdict.status for verdict in comparison.metrics.values()] == ["pass", "unknown"]
    assert not comparison


def test_running_job_is_compared_only_within_compute_steps(write_run):
    base = write_run("base", (0, 10, 0.7), (0, 20, 0.8))
    # A sync step of two workers has twice the samples of an async one.
    test = write_run("test", (0, 5, 0.7), (0, 10, 0.1), mode="sync", outcome=None)
    statuses = [
        Comparator(base, test, compute_steps=steps).compare_metric("auc").status
        for steps in (None, 5, 10, 20)
    ]
    assert statuses == ["unknown", "unknown", "pass", "fail"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric", "reward"], "pass reward:max if a higher value is better"),
        (["--metric", "auc", "--metric", "auc:min"], "both directions"),
        (["--metric", "auc", "--metric-error-rate", "-1"], "metric_error_rate"),
        (["--metric-error-rate", "0.1"], "requires --metric"),
    ],
)
def test_invalid_metric_option_is_rejected(write_run, capsys, flags, message):
    run = write_run("run", 0.8)
    assert main(["compare", run, run, *flags]) == 2
    assert message in capsys.readouterr().err
