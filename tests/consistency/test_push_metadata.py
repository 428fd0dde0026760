import math

import pytest

from psstrategy.consistency.push_metadata import (
    PushMetadata,
    TrackedSnapshot,
    collapse_steps,
    concatenate_metadata,
)


def test_concatenation_keeps_every_step_the_last_counts_and_the_first_snapshot():
    pushes = [
        PushMetadata((0.5,), (4,), ((0, 4),), 7, 3),
        PushMetadata((), (), ((8, 9),), 8, 3, TrackedSnapshot(7, "first")),
        PushMetadata((0.25,), (2,), ((4, 6),), 9, 4, TrackedSnapshot(8, "second")),
    ]
    assert concatenate_metadata(pushes) == PushMetadata(
        (0.5, 0.25), (4, 2), ((0, 4), (8, 9), (4, 6)), 9, 4, TrackedSnapshot(7, "first")
    )
    assert concatenate_metadata([]) == PushMetadata()


@pytest.mark.parametrize(
    ("losses", "expected_loss"),
    [((1.0, 5.0), 4.0), ((1.0, math.nan), 1.0), ((math.nan, math.nan), math.nan)],
)
def test_collapsed_step_has_the_weighted_mean_of_the_known_losses(losses, expected_loss):
    step = collapse_steps(PushMetadata(losses, (1, 3)), [0.25, 0.75])
    assert step.losses == pytest.approx((expected_loss,), nan_ok=True)
    assert step.sample_counts == (4,)
