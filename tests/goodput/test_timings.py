import numpy as np
import pytest

from psstrategy.goodput import StepTimeModel, Timings, fit_perf_params

VALID_TIMINGS = Timings([1, 2], [1, 4], [8, 8], [0.1, 0.1], [0.1, 0.3])


@pytest.mark.parametrize("fit", [fit_perf_params, StepTimeModel.fit])
@pytest.mark.parametrize(
    ("timings", "message"),
    [
        ([[]] * 5, "empty"),
        (VALID_TIMINGS._replace(atomic_bsz=[8]), r"equal length.*atomic_bsz \(1,\)"),
        (np.ones((5, 2, 2)), "flat"),
        (VALID_TIMINGS._replace(optim_step_time=[0.1, np.nan]), "optim_step_time.*nan at index 1"),
        (VALID_TIMINGS._replace(optim_step_time=[0.1, np.inf]), "optim_step_time.*inf"),
        (VALID_TIMINGS._replace(accum_step_time=[0, 0.1]), "accum_step_time.*positive"),
        (VALID_TIMINGS._replace(accum_step_time=[-1, 0.1]), "accum_step_time.*positive"),
        (VALID_TIMINGS._replace(num_replicas=[0, 4]), "num_replicas.*at least 1"),
        (VALID_TIMINGS._replace(atomic_bsz=["big", 8]), "atomic_bsz must hold numbers"),
    ],
)
def test_invalid_timings_are_named_in_the_error(fit, timings, message):
    with pytest.raises(ValueError, match=message):
        fit(*timings)
