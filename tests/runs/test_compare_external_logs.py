"""Comparing logs in ModelLink's three-file format, including the cases its comparator misses."""

import json
from math import inf, nan

import pytest

from psstrategy.cli import main
from psstrategy.runs import Comparator
from tests.runs.factories import write_external_log

FLAT_LOSSES = [2.0] * 200


@pytest.fixture
def make_comparator(tmp_path):
    def create_comparator(base=None, test=None, **options):
        runs = {"base": base, "test": test}
        return Comparator(
            *(
                write_external_log(tmp_path / name, **overrides or {})
                for name, overrides in runs.items()
            ),
            **options,
        )

    return create_comparator


def test_equal_runs_pass_every_check(make_comparator):
    comparison = make_comparator()()
    assert comparison
    assert [bool(verdict) for verdict in comparison.verdicts] == [True] * 3
    assert comparison.perf.base == pytest.approx(8 * 1024 / 2 / 0.1)


def test_verdict_has_error_limit_and_worst_step(make_comparator):
    verdict = make_comparator(test={"loss": [4, 3, 2.3, 1]}).compare_loss()
    assert not verdict
    assert (verdict.error, verdict.worst_error) == pytest.approx((0.0375, 0.15))
    assert (verdict.worst_step, verdict.limit) == (3, 0.02)
    assert "3.75%" in verdict.message
    assert make_comparator(test={"loss": [4, 3, 2.3, 1]}, loss_error_rate=0.04).compare_loss()


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"loss": [3.0, 1.0] * 100}, "mean error 50.00%"),
        ({"loss": [*FLAT_LOSSES[:150], nan, *FLAT_LOSSES[151:]]}, "nan or missing at step 151"),
        ({"loss": [*FLAT_LOSSES[:150], inf, *FLAT_LOSSES[151:]]}, "inf at step 151"),
        ({"loss": [*FLAT_LOSSES, nan]}, "at step 201"),
        ({"loss": [*FLAT_LOSSES[:150], 4.0, *FLAT_LOSSES[151:]]}, "100.00% at step 151"),
        ({"loss": FLAT_LOSSES[:-1]}, "stopped at step 199"),
        ({"loss": []}, "no steps"),
        ({"loss": FLAT_LOSSES, "steps": range(2, 202)}, "starts at step 2"),
        ({"loss": FLAT_LOSSES, "steps": range(200)}, "stopped at step 199"),
        ({"loss": [2, 2], "steps": [1, 200]}, "2 of the base's 200"),
        ({"loss": [inf, *FLAT_LOSSES[1:]]}, "skipped 1 leading"),
    ],
)
def test_bad_loss_curve_fails_with_the_cause(make_comparator, test, message):
    verdict = make_comparator({"loss": FLAT_LOSSES}, test).compare_loss()
    assert verdict.status == "fail"
    assert message in verdict.message


def test_rows_pair_by_step(make_comparator):
    assert make_comparator(test={"loss": [1, 2, 4, 3], "steps": [4, 3, 1, 2]}).compare_loss()
    sparser = make_comparator(test={"loss": [4, 2, 1], "steps": [1, 3, 4]}).compare_loss()
    assert sparser
    assert "1 steps of the base" in sparser.notes[0]


def test_matching_skipped_steps_pass_unless_all_are_skipped(make_comparator):
    assert make_comparator({"loss": [inf, inf, 2, 1]}, {"loss": [inf, inf, 2, 1]}).compare_loss()
    assert make_comparator({"loss": [inf]}, {"loss": [inf]}).compare_loss().status == "unknown"


def test_nan_in_the_base_is_unknown(make_comparator):
    assert make_comparator({"loss": [4, nan, 2, 1]}).compare_loss().status == "unknown"


def test_zero_and_negative_base_losses_are_compared(make_comparator):
    assert make_comparator({"loss": [1, 0]}, {"loss": [1, 0]}).compare_loss()
    assert not make_comparator({"loss": [1, 0]}, {"loss": [1, 0.1]}).compare_loss()
    assert make_comparator({"loss": [-2]}, {"loss": [-3]}).compare_loss().error == 0.5


def test_compute_steps_limits_the_check_but_later_nan_fails(make_comparator):
    diverging = make_comparator(
        test={"loss": [4, 3, 2, 9], "times": [1, 100, 100, 900]}, compute_steps=3
    )
    assert diverging()
    assert "800.00% at step 4" in diverging.compare_loss().notes[0]
    assert not make_comparator(test={"loss": [4, 3, 2, nan]}, compute_steps=3).compare_loss()
    assert make_comparator(test={"loss": [4, 3, 2]}, compute_steps=3)()
    too_long = make_comparator(compute_steps=5)()
    assert too_long.loss.status == too_long.perf.status == "fail"


@pytest.mark.parametrize(("times", "status"), [(50, "pass"), (103, "pass"), (104, "fail")])
def test_only_slower_fails(make_comparator, times, status):
    assert make_comparator(test={"times": times}).compare_perf().status == status


def test_warm_up_steps_are_not_timed(make_comparator):
    slow_start = {"times": [900, 900, 100, 100]}
    assert make_comparator(test=slow_start).compare_perf().worst_step == 2
    assert not make_comparator(test=slow_start).compare_perf()
    assert make_comparator(test=slow_start, warm_up=2).compare_perf()
    assert make_comparator(warm_up=4).compare_perf().status == "unknown"


@pytest.mark.parametrize("times", [nan, 0, -5, [100, 100, nan, 100]])
def test_missing_times_never_pass(make_comparator, times):
    assert make_comparator(test={"times": times}).compare_perf().status == "unknown"


@pytest.mark.parametrize("key", ["global_batch_size", "seq_length", "world_size"])
def test_unequal_sizes_fail_the_speed_check(make_comparator, key):
    comparison = make_comparator(test={key: 64})()
    assert comparison.perf.status == "fail"
    assert key in comparison.perf.message
    assert list(comparison.differences) == [key]


def test_slower_run_fails_with_zero_sequence_length(make_comparator):
    verdict = make_comparator({"seq_length": 0}, {"seq_length": 0, "times": 1000}).compare_perf()
    assert (verdict.status, verdict.error) == ("fail", pytest.approx(0.9))
    assert make_comparator(test={"seq_length": 0}).compare_perf().status == "unknown"


def test_deepspeeds_keys_and_seconds_compare_with_megatrons(make_comparator):
    deepspeed = {"global_batch_size": None, "train_batch_size": 8, "seq_length": None}
    deepspeed |= {"seq-length": 1024, "world_size": None}
    assert make_comparator({"world_size": 8}, deepspeed | {"times": 0.1}).compare_perf()
    time_factor = make_comparator({"world_size": 8}, deepspeed | {"times": 0.2}).compare_perf()
    assert time_factor.error == pytest.approx(0.5)
    assert "ms in the base and s in the test" in time_factor.notes[0]
    explicit_units = make_comparator({"time_unit": "ms"}, {"time_unit": "s"}).compare_perf()
    assert explicit_units.error == pytest.approx(0.999)


def test_difference_within_noise_adds_a_note(make_comparator):
    verdict = make_comparator(test={"times": [100, 80, 130, 96]}).compare_perf()
    assert "within the timing noise" in verdict.notes[0]
    assert "noise" not in str(make_comparator(test={"times": 110}).compare_perf())


def test_memory_is_checked_per_rank(make_comparator):
    verdict = make_comparator(test={"memory": [10, 190]}).compare_memory()
    assert (verdict.status, verdict.worst_rank, verdict.test) == ("fail", 1, 190)
    assert make_comparator(test={"memory": [50, 100.3]}).compare_memory()
    assert not make_comparator(test={"memory": [50, 100.4]}).compare_memory()


@pytest.mark.parametrize("memory", [[], [100], [100, nan], [100, 100, 100]])
def test_memory_with_ranks_missing_never_passes(make_comparator, memory):
    assert make_comparator(test={"memory": memory}).compare_memory().status == "unknown"


@pytest.mark.parametrize(
    "options", [{"loss_error_rate": nan}, {"warm_up": -1}, {"compute_steps": 0}, {"warm_up": 1.5}]
)
def test_invalid_option_is_named_in_the_error(make_comparator, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        make_comparator(**options)


@pytest.mark.parametrize(
    ("test", "flags", "status"),
    [
        ({}, [], 0),
        ({"loss": [4, 3, 2, nan]}, [], 1),
        ({"memory": [inf]}, [], 2),
        ({"memory": [], "times": 200}, [], 1),
        ({"times": 200}, ["--perf_error_rate", "0.6"], 0),
        ({"memory": [101, 101]}, ["--mem-error-rate", "0.02"], 0),
        ({}, ["--warm_up", "-1"], 2),
    ],
)
def test_the_exit_status_and_json_agree(tmp_path, capsys, test, flags, status):
    runs = write_external_log(tmp_path / "base"), write_external_log(tmp_path / "test", **test)
    assert main(["compare", *map(str, runs), *flags, "--json"]) == status
    document = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert document["status"] == ["pass", "fail", "unknown"][status]


def test_a_missing_run_or_file_cannot_be_compared(tmp_path, capsys):
    base, test = (str(write_external_log(tmp_path / name)) for name in ("base", "test"))
    assert main(["compare", base, str(tmp_path)]) == 2
    assert f"pass one of these prefixes: {base}, {test}" in capsys.readouterr().err
    (tmp_path / "test_parameters.json").unlink()
    assert main(["compare", base, f"{test}_loss.tsv"]) == 2
    assert "test_parameters.json" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("base", "test", "statuses"),
    [
        ("gpt2_tp4", "gpt2_pp4", ["pass", "pass", "fail"]),
        ("gpt2_pp4", "gpt2_tp4", ["pass", "fail", "fail"]),
        ("gpt2_dp4", "gpt2_pp4", ["fail", "fail", "unknown"]),
        ("llama_meg", "llama_ds", ["pass", "unknown", "unknown"]),
        ("bert_h100", "bert_h100", ["pass", "pass", "pass"]),
        ("bert_h100", "bert_a100", ["fail", "fail", "pass"]),
        ("bert_a100", "bert_a100", ["fail", "pass", "pass"]),
    ],
)
def test_real_logs_get_the_right_verdicts(shared_data, base, test, statuses):
    comparison = Comparator(shared_data / "runs" / base, shared_data / "runs" / test)()
    assert [verdict.status for verdict in comparison.verdicts] == statuses
