import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from psstrategy.goodput import GoodputFunction, StepTimeModel


@pytest.fixture
def function(true_params):
    return GoodputFunction(true_params, (1.0, 8.0), 128)


@pytest.mark.parametrize(
    ("nodes", "replicas", "network"), [(1, 1, 0), (1, 2, 1), (1, 4, 2), (2, 2, 4), (2, 6, 12)]
)
def test_goodput_follows_the_formula(nodes, replicas, network):
    function = GoodputFunction((1, 0.02, 4, 2, 1, 0.5, 2), (1, 3), 100)
    batch = replicas * 100 * 3
    throughput = batch / (2 * 3 + np.hypot(3, network))
    efficiency = 4 / (3 + batch / 100)
    assert function.throughput(nodes, replicas, 100, 2) == pytest.approx(throughput)
    assert function.efficiency(batch) == pytest.approx(efficiency)
    assert function(nodes, replicas, 100, 2) == pytest.approx(throughput * efficiency)


def test_without_gradient_statistics_a_larger_batch_gains_nothing(true_params):
    assert GoodputFunction(true_params, (0, 0), 128).efficiency([128, 512]).tolist() == [1, 0.25]


def test_narrow_integers_do_not_overflow(function):
    uint8_goodput = function(*np.array([[2], [200], [250], [255]], np.uint8))
    assert uint8_goodput == pytest.approx(function(2, 200, 250, 255))


@given(seed=st.integers(0, 2**32), replicas=st.integers(2, 24), accumulation=st.booleans())
def test_optimize_beats_fifty_samples_and_nearly_matches_every_batch(seed, replicas, accumulation):
    rng = np.random.default_rng(seed)
    perf = rng.gamma(2, [0.05, 5e-4, 0.1, 0.01, 0.02, 0.005, 1])
    function = GoodputFunction(perf, rng.gamma(2, [1, 10]), 128)

    def find_best_goodput(local_sizes):
        batch_counts = np.ceil(local_sizes / 200 - 1e-8)
        values = function(2, replicas, np.ceil(local_sizes / batch_counts - 1e-8), batch_counts - 1)
        return values[(batch_counts == 1) | accumulation].max()

    goodput, atomic, steps = function.optimize(2, replicas, 8192, (None, 200), accumulation)
    assert goodput == pytest.approx(function(2, replicas, atomic, steps))
    assert atomic <= 200
    assert goodput >= find_best_goodput(np.geomspace(128, 8192) / replicas) * (1 - 1e-12)
    assert goodput >= find_best_goodput(np.arange(128, 8193) / replicas) * 0.999


def test_initial_batch_is_split_without_max_batch_size(function):
    _, atomic, steps = function.optimize(1, np.array([[1, 2], [3, 5]]))
    assert atomic.tolist() == [[128, 64], [43, 26]]
    assert not steps.any()
    assert [type(value) for value in function.optimize(1, 3)] == [float, int, int]


def test_one_replica_grows_its_batch_only_by_accumulating(true_params):
    function = GoodputFunction(true_params, (1, 1000), 128)
    assert function.optimize(1, 1, 4096)[1:] == (128, 0)
    _, atomic, steps = function.optimize(1, 1, 4096, accumulation=True)
    assert steps == 1
    assert atomic > 128


def test_infeasible_range_has_zero_goodput(function):
    assert function.optimize(1, [1, 4], 128, (1, 32))[0].astype(bool).tolist() == [False, True]


def test_min_atomic_size_overrides_max_batch_size(function):
    assert function.optimize(1, 4, 128, (64, 256))[1:] == (64, 0)


@pytest.mark.parametrize("accumulation", [False, True])
def test_initial_batch_below_the_range_is_raised_to_its_minimum(function, accumulation):
    replicas = np.arange(1, 9)
    goodput, atomic, steps = function.optimize(1, replicas, None, (256, 256), accumulation)
    assert (atomic.tolist(), steps.tolist()) == ([256] * 8, [0] * 8)
    assert goodput == pytest.approx(function(1, replicas, 256, 0))


def test_accumulated_batches_below_the_range_are_raised_to_its_minimum(function):
    assert function.optimize(1, 1, None, (100, 120), True) == (function(1, 1, 100, 1), 100, 1)


def test_min_atomic_size_exceeds_max_batch_size_only_if_nothing_else_fits(true_params):
    function = GoodputFunction(true_params, (1, 1e6), 128)
    assert function.optimize(1, 2, 600, (200, 256), True)[1:] == (256, 0)


@given(
    replicas=st.integers(1, 8),
    min_atomic=st.integers(1, 300),
    range_width=st.integers(0, 100),
    max_batch_size=st.integers(128, 2000),
    accumulation=st.booleans(),
)
def test_every_feasible_range_has_positive_goodput(
    replicas, min_atomic, range_width, max_batch_size, accumulation
):
    function = GoodputFunction((0.1, 0.002, 0.2, 0.02, 0.05, 0.005, 1.5), (1, 8), 128)
    max_atomic = min_atomic + range_width
    goodput, atomic, _ = function.optimize(
        1, replicas, max_batch_size, (min_atomic, max_atomic), accumulation
    )
    is_feasible = accumulation or replicas * max_atomic >= 128
    assert (goodput > 0) == (min_atomic <= atomic <= max_atomic) == is_feasible


def test_a_step_time_model_gives_the_goodput_of_the_formula_it_learned(function, make_timings):
    learned = GoodputFunction(StepTimeModel.fit(*make_timings()), (1.0, 8.0), 128)
    arguments = [1, 1, 3], [1, 4, 12], 4096, (16, 128), True
    assert learned.optimize(*arguments)[0] == pytest.approx(function.optimize(*arguments)[0], 0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda function: function(1, 2, 8, 0), "at least 128, got 16"),
        (lambda function: function(1, 2, 128, -1), "accum_steps"),
        (lambda function: function.efficiency(0), "batch_size"),
        (lambda function: function.optimize(3, 2), "3 nodes for 2 replicas"),
        (lambda function: function.optimize(1, 2.5), "num_replicas must be an integer"),
        (lambda function: function.optimize(1, 2, 64), "max_batch_size.*at least 128"),
        (lambda function: function.optimize(1, 2, 512, (64, 32)), "atomic_bsz_range.*at least 64"),
        (lambda _: GoodputFunction([1] * 7, (1, np.nan), 8), "grad_params"),
        (lambda _: GoodputFunction([-1] * 7, (1, 1), 8), "perf_params"),
        (lambda _: GoodputFunction([1] * 7, (1, 1), 0), "init_batch_size"),
    ],
)
def test_invalid_argument_is_named_in_the_error(function, call, message):
    with pytest.raises(ValueError, match=message):
        call(function)
