import pickle
from dataclasses import replace

import numpy as np
import pytest

from psstrategy.goodput import JobTimeModel, Observation

# Two workers that mostly wait for an accelerator.
OBSERVATION = Observation(
    *(2, 1, 256, "sync"),
    step=0.0118,
    local=0.0084,
    bytes_per_step=6.6e5,
    server_busy=3.3e-4,
    server_cpu=1.0e-3,
    worker_cpu=1.3e-3,
    row_share=0.75,
    cores=2,
)


def predict_speedup(observation, **overrides):
    model = JobTimeModel.fit([observation])
    return model.throughput(**overrides) / model.throughput()


def test_one_run_is_reproduced_and_all_inputs_broadcast():
    model = JobTimeModel.fit([OBSERVATION])
    assert model.predict() == pytest.approx(OBSERVATION.step, rel=0.03)
    times = model.predict([[1], [8]], [1, 2, 4], 256, ["sync", "async", "geo"])
    assert times.shape == (2, 3)
    assert (times > 0).all()
    assert pickle.loads(pickle.dumps(model)).predict(8, 4) == model.predict(8, 4)


def test_workers_that_compute_gain_nothing_beyond_the_cores():
    cpu_bound = replace(OBSERVATION, worker_cpu=0.0097, step=0.0125)
    assert (
        predict_speedup(cpu_bound, workers=8) < 1.3 < 2.2 < predict_speedup(OBSERVATION, workers=8)
    )
    assert predict_speedup(cpu_bound, workers=8, cores=32) > 2


def test_more_servers_help_only_a_job_that_keeps_them_busy():
    light = replace(OBSERVATION, cores=64)
    heavy = replace(light, step=0.05, server_busy=0.018, server_cpu=0.02, bytes_per_step=2e7)
    assert predict_speedup(light, servers=4) < 1 < 1.5 < predict_speedup(heavy, servers=4)


def test_mode_batch_and_bytes_move_the_forecast_the_right_way():
    model = JobTimeModel.fit([OBSERVATION])
    sync, half_async, geo = model.predict(8, mode=["sync", "half-async", "geo"])
    assert sync > half_async > geo
    assert model.predict(bytes_per_step=1e8) > 3 * model.predict()
    assert 1 < model.predict(batch_size=1024) / model.predict() < 4


def test_more_runs_override_the_priors_and_narrow_the_interval():
    def make_observation(workers):
        return Observation(workers, 1, 256, "sync", 0.01 + 0.004 * workers, 0.0084)

    one_run_model, four_run_model = (
        JobTimeModel.fit([make_observation(1)]),
        JobTimeModel.fit(map(make_observation, [1, 2, 3, 8])),
    )
    assert four_run_model.predict(6) == pytest.approx(make_observation(6).step, rel=0.05)
    wide, narrow = one_run_model.interval(6), four_run_model.interval(6)
    assert narrow.high / narrow.low < wide.high / wide.low
    assert wide.extrapolates
    assert not narrow.extrapolates


@pytest.mark.parametrize(
    "overrides", [{"step": np.nan}, {"local": 0}, {"workers": 0}, {"mode": "fast"}, {"cores": -1}]
)
def test_invalid_observation_field_is_named_in_the_error(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        replace(OBSERVATION, **overrides)


def test_invalid_query_and_empty_fit_are_rejected():
    with pytest.raises(ValueError, match="got 0"):
        JobTimeModel.fit([])
    with pytest.raises(ValueError, match="servers"):
        JobTimeModel.fit([OBSERVATION]).predict(servers=0)
