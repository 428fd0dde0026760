import numpy as np
import pytest

from psstrategy.goodput import TimingProfile


def get_timing_rows(profile):
    return np.transpose(profile.timings()).tolist()


def test_an_optimizer_step_less_its_sync_is_one_more_accumulation_sample():
    profile = TimingProfile()
    profile.add_accum_step(1, 2, 32, step_time=4, count=2)
    profile.add_optim_step(1, 2, 32, step_time=5, sync_time=1)
    profile.add_optim_step(1, 2, 32, step_time=7, sync_time=3)
    profile.add_accum_step(1, 2, 64, step_time=9)
    assert get_timing_rows(profile) == [[1, 2, 32, 3, 6]]
    assert get_timing_rows(TimingProfile(profile.sums)) == get_timing_rows(profile)


def test_the_older_form_falls_back_to_step_less_sync_only_without_accumulation():
    steps = {"step_time": 10, "sync_time": 2, "count": 2}
    accumulation = {"accumulation_step_time": 18, "accumulation_count": 6}
    profile = TimingProfile({(1, 2, 32, 0): steps, (1, 2, 32, 3): steps | accumulation})
    assert get_timing_rows(profile) == [[1, 2, 32, 4, 5], [1, 2, 32, 3, 5]]


@pytest.mark.parametrize(
    ("sums", "message"),
    [
        ({}, "no optimizer step"),
        ({(1, 2): {}}, "profile key"),
        ({(1, 0, 8): {}}, "num_replicas"),
        ({(1, 2, 8): {"step_time": 1}}, "optim_step_time"),
        ({(1, 2, 8): {"optim_step_time": 1}}, "times and counts"),
        ({(1, 2, 8): {"optim_step_time": np.nan, "optim_count": 1}}, "finite"),
    ],
)
def test_invalid_sums_are_named_in_the_error(sums, message):
    with pytest.raises(ValueError, match=message):
        TimingProfile(sums).timings()


def test_rejected_step_leaves_the_profile_unchanged():
    profile = TimingProfile()
    with pytest.raises(ValueError, match="exceeds its step time"):
        profile.add_optim_step(1, 2, 32, step_time=1, sync_time=2)
    assert profile.sums == {}
