import pickle

import numpy as np
import pytest

from psstrategy.goodput import StepTimeModel, fit_perf_params
from psstrategy.goodput.step_time import MAX_ROWS
from tests.support.step_time_traces import compute_held_out_error, make_training_masks, read_trace


@pytest.fixture
def model(make_timings):
    return StepTimeModel.fit(*make_timings(noise=0.02))


@pytest.mark.parametrize("split", ["16 random", "64 random", "<= 8 replicas"])
def test_real_traces_are_predicted_better_than_by_the_linear_formula(shared_data, split):
    errors, coverage = [], []
    for name in ["bert", "cifar10", "ncf"]:
        trace = read_trace(shared_data / "step-times" / name)
        for is_training in make_training_masks(trace, draw_count=10, seed=0)[split]:
            models = (
                StepTimeModel.fit(*trace[:, is_training]),
                fit_perf_params(*trace[:, is_training]),
            )
            errors.append([compute_held_out_error(model, trace, is_training) for model in models])
            low, high, _ = models[0].interval(*trace[:3, ~is_training])
            coverage.append(
                np.mean((low < trace[4, ~is_training]) & (trace[4, ~is_training] < high))
            )
    model_error, linear_error = np.mean(errors, axis=0)
    assert model_error < 0.7 * linear_error
    assert 0.85 < np.mean(coverage) < 0.97


def test_a_network_that_grows_linearly_is_recognised(true_params, model):
    assert model.predict(16, 64, 128) == pytest.approx(true_params.predict(16, 64, 128), rel=0.1)
    assert model.predict_accum(2, 4, 128) == pytest.approx(
        true_params.predict_accum(2, 4, 128), 0.03
    )


def test_saturating_ring_network_is_recognised(make_timings):
    nodes, replicas, batch, accum_time, _ = make_timings(nodes=[1, 2, 3, 4], per_node=[1, 2])
    optim_time = accum_time + np.where(nodes > 1, 1, 0.3) * 2 * (replicas - 1) / replicas
    model = StepTimeModel.fit(nodes, replicas, batch, accum_time, optim_time)
    assert model.predict(16, 32, 64) == pytest.approx(0.228 + 2 * 31 / 32, rel=0.15)


def test_fit_is_robust_to_one_outlier(true_params, make_timings):
    timings = make_timings(noise=0.02)
    timings.optim_step_time[-2] *= 5
    predicted = StepTimeModel.fit(*timings).predict(*timings[:3])
    assert predicted == pytest.approx(true_params.predict(*timings[:3]), rel=0.05)


@pytest.mark.parametrize(
    "grid",
    [
        {"nodes": [1], "per_node": [1], "batches": [64]},
        {"nodes": [4], "per_node": [2], "batches": [64]},
        {"nodes": [1], "per_node": [1]},
        {"nodes": [1]},
        {"batches": [64]},
    ],
)
def test_sparse_data_is_reproduced_and_extrapolation_has_a_wider_interval(make_timings, grid):
    timings = make_timings(**grid)
    model = StepTimeModel.fit(*timings)
    assert model.predict(*timings[:3]) == pytest.approx(timings.optim_step_time, rel=0.03)
    batches = np.array([16, 64, 256, 1024])
    seconds = model.predict(8, 32, batches)
    assert np.all(np.diff(seconds) > 0)
    assert np.all(np.diff(batches / seconds) > 0)
    near, far = model.interval(*timings[:3]), model.interval(8, 32, 1024)
    assert far.high / far.low > np.max(near.high / near.low)
    assert far.extrapolates
    assert not near.extrapolates.any()


def test_single_replica_may_have_network_time():
    model = StepTimeModel.fit([1] * 3, [1, 2, 4], [64] * 3, [1e-3] * 3, [2e-3, 2.6e-3, 4e-3])
    assert model.predict(1, [1, 2, 4], 64) == pytest.approx([2e-3, 2.6e-3, 4e-3], rel=0.07)


@pytest.mark.parametrize(
    ("configuration", "extrapolates"),
    [
        ((3, 6, 100), False),
        ((3, 12, 16), False),
        ((5, 10, 64), True),
        ((2, 16, 64), True),
        ((1, 8, 64), True),
        ((2, 4, 8), True),
        ((2, 4, 512), True),
    ],
)
def test_extrapolation_is_flagged(model, configuration, extrapolates):
    assert model.interval(*configuration).extrapolates == extrapolates


def test_predictions_broadcast_into_plain_arrays(model):
    grid = model.predict(2, [[2], [8]], np.arange(1, 3001))
    assert grid.shape == (2, 3000)
    assert grid[1, 2999] == pytest.approx(model.predict(2, 8, 3000))
    assert type(model.predict(2, 8, 64)) is np.ndarray
    assert model.predict([], [], 64).shape == (0,)


def test_more_confidence_takes_a_wider_interval(model):
    narrow, wide = model.interval(2, 8, 64, confidence=0.5), model.interval(2, 8, 64)
    assert wide.low < narrow.low < model.predict(2, 8, 64) < narrow.high < wide.high


def test_a_model_is_a_pure_function_of_its_timings(make_timings):
    timings = make_timings(noise=0.02)
    model = StepTimeModel.fit(*timings)
    before = model.predict(8, 32, 100)
    reversed_model = StepTimeModel.fit(*np.fliplr(timings))
    timings.optim_step_time[:] = 1
    assert pickle.loads(pickle.dumps(model)).predict(8, 32, 100) == before
    assert reversed_model.predict(8, 32, 100) == pytest.approx(before, rel=1e-6)


def test_invalid_argument_is_named_in_the_error(model):
    with pytest.raises(ValueError, match="num_replicas"):
        model.predict(1, 0, 64)
    with pytest.raises(ValueError, match="confidence"):
        model.interval(1, 1, 64, confidence=90)
    with pytest.raises(ValueError, match="average them"):
        StepTimeModel.fit(*np.ones((5, MAX_ROWS + 1)))
