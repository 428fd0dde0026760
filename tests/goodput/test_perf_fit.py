import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import minimize

from psstrategy.goodput import FitError, PerfParams, Timings, fit_perf_params, perf_fit, perf_loss


def test_noiseless_timings_recover_their_parameters(true_params, make_timings):
    assert fit_perf_params(*make_timings()) == pytest.approx(true_params, rel=1e-3)


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_no_nearby_parameters_have_a_lower_loss(make_timings, unit):
    *configuration, accum_time, optim_time = make_timings(noise=0.05)
    timings = Timings(*configuration, accum_time * unit, optim_time * unit)
    fitted = fit_perf_params(*timings)
    refined = minimize(
        lambda log_factors: perf_loss(fitted * np.exp(log_factors), timings),
        np.zeros(7),
        method="Nelder-Mead",
    )
    assert perf_loss(fitted, timings) < refined.fun + 1e-7


def test_a_thousand_points_with_more_nodes_than_replicas_reach_the_true_loss():
    rng = np.random.default_rng(0)
    true_params = PerfParams(0.1, 0.01, 0.5, 1.0, 1e-6, 1e-6, 1.2)
    nodes = rng.integers(1, 11, 1000)
    configuration = nodes, rng.integers(1, nodes + 1), rng.integers(32, 1024, 1000)
    noise = np.maximum(rng.normal(0, 0.01, 1000), 0)
    timings = Timings(
        *configuration,
        true_params.predict_accum(*configuration) + noise,
        true_params.predict(*configuration) + noise,
    )
    assert perf_loss(fit_perf_params(*timings), timings) <= perf_loss(true_params, timings)


def test_one_batch_size_pins_the_fixed_cost_to_half(make_timings):
    timings = make_timings(batches=[64], noise=0.02)
    assert fit_perf_params(*timings).alpha_c == pytest.approx(timings.accum_step_time.mean() / 2)


def test_one_node_makes_the_cluster_a_tenth_slower_than_the_node(make_timings):
    fitted = fit_perf_params(*make_timings(nodes=[1]))
    assert fitted.alpha_r > 0.01
    assert fitted[2:4] == pytest.approx([1.1 * fitted.alpha_r, 1.1 * fitted.beta_r])


def test_unseen_placements_and_slopes_cost_nothing(make_timings):
    fitted = fit_perf_params(*make_timings(nodes=[1, 2], per_node=[1]))
    assert fitted.alpha_n > 0.1
    assert fitted[3:6] == pytest.approx([0, 0, 0], abs=2e-8)


def test_a_slope_is_pinned_when_only_the_other_placement_shows_one():
    fitted = fit_perf_params([1, 2, 2], [2, 2, 8], [8, 16, 8], [1, 2, 1], [1.5, 3, 3])
    assert fitted.beta_r < 2e-8 < fitted.beta_n


def test_a_single_point_is_reproduced():
    assert fit_perf_params([2], [4], [32], [0.1], [0.3]).predict(2, 4, 32) == pytest.approx(0.3)


def test_unconverged_fit_raises(make_timings, monkeypatch):
    monkeypatch.setattr(perf_fit, "_MAX_ITERATIONS", 1)
    with pytest.raises(FitError, match="Iteration limit"):
        fit_perf_params(*make_timings(noise=0.05))


def test_importing_the_package_does_not_import_scipy():
    code = "import sys, psstrategy.goodput; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
