import numpy as np
import pytest

from psstrategy import tables
from tests.tables.drivers import sample_normal


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf, -np.inf])
def test_non_finite_value_is_detected_at_any_index_within_bounds(non_finite_value):
    for size in (1, 8, 17, 40, 45):
        for index in range(size + 1):
            values, out = np.full((2, size + 1), -3e38, np.float32)
            values[index] = non_finite_value
            assert tables.copy_finite(values[:size], out[:size]) == (index == size)
            assert tables.all_finite(values[:size]) == (index == size)
            np.testing.assert_array_equal(out, [*values[:size], np.float32(-3e38)])


def test_parallel_copy_checks_every_range(thread_pool):
    values, out = np.ones(10**6, np.float32), np.zeros(10**6, np.float32)
    assert tables.copy_finite(values, out, thread_pool)
    assert out.all()
    values[-1] = np.nan
    assert not tables.copy_finite(values, out, thread_pool)


def test_add_scaled_and_squared_norm_match_numpy():
    values, out = sample_normal(np.random.default_rng(0), 2, 100_003)
    tables.add_scaled(values, 2, out, False)
    tables.add_scaled(values, -0.5, out, True)
    np.testing.assert_array_equal(out, values * np.float32(1.5))
    assert tables.compute_squared_norm(values) == pytest.approx(
        np.sum(values.astype(float) ** 2), 1e-7
    )


@pytest.mark.parametrize("value", [1e25, 1e-30])
def test_squared_norm_is_correct_when_float32_squares_overflow_or_underflow(value):
    squared_norm = tables.compute_squared_norm(np.full(4, value, np.float32))
    assert squared_norm == pytest.approx(4 * value**2, rel=1e-6, abs=0)
