import pytest

from psstrategy.launch.reporting.formatting import format_progress
from psstrategy.launch.supervision.coordinator_view import CoordinatorView, TimeLeftEstimator


@pytest.mark.parametrize(
    ("fractions", "expected_seconds"),
    [
        ([None, None], None),
        ([0.5, 0.5], None),
        ([None, 0.0, 0.0, 0.1, 0.2], 8),
        ([0.0, 0.25, 0.25, 0.5], 3),
        ([0.0, 0.9, 0.5, 0.6], 4),
    ],
)
def test_time_left_ignores_start_up_and_lost_progress_but_not_pauses(fractions, expected_seconds):
    estimator = TimeLeftEstimator()
    for timestamp, fraction in enumerate(fractions):
        estimator.record_fraction(timestamp, fraction)
    assert estimator.estimate_seconds() == pytest.approx(expected_seconds)


def test_progress_line_has_the_fraction_done_and_the_time_left():
    status = CoordinatorView().build_status([])
    assert format_progress(status) == "step 0"
    status |= {"step": 1200, "fraction_done": 0.25, "seconds_left": 180}
    assert format_progress(status) == "step 1,200 (25%, 3.0 min left)"
