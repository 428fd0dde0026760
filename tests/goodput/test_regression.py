import numpy as np
import pytest

from psstrategy.goodput.regression import LinearEffect, NoiseEffect, Regression, SmoothEffect

LINEAR_EFFECTS = [
    LinearEffect("y", lambda _: 1, 0, 1),
    LinearEffect("y", lambda x: x, 0, 1),
    NoiseEffect("y", 0.1),
]


def fit_regression(effects, x, y):
    return Regression(lambda quantities, _: quantities["y"], effects, x, y)


def test_noise_is_estimated_and_uncertainty_grows_away_from_the_data():
    x = np.linspace(-1, 1, 2000)
    linear_fit = fit_regression(
        LINEAR_EFFECTS, x, 0.5 + 2 * x + 0.03 * np.random.default_rng(0).standard_t(4, len(x))
    )
    probes = np.array([0.0, 10])
    model_sd, noise = linear_fit.predict_uncertainty(probes, 2)
    assert np.all(np.abs(linear_fit.predict_mean(probes, 2) - [0.5, 20.5]) < 3 * model_sd)
    assert model_sd[1] > 10 * model_sd[0]
    assert noise == pytest.approx([0.03, 0.03], rel=0.15)


def test_smooth_effect_fits_nonlinear_data_with_higher_evidence():
    x = np.linspace(0, 6, 200)
    smooth_fit = fit_regression(
        [*LINEAR_EFFECTS, SmoothEffect("y", lambda x: [x], 0.5)], x, np.sin(2 * x)
    )
    assert smooth_fit.predict_mean(x + 0.01, 200) == pytest.approx(np.sin(2 * x + 0.02), abs=0.03)
    assert (
        smooth_fit.log_evidence > fit_regression(LINEAR_EFFECTS, x, np.sin(2 * x)).log_evidence + 50
    )
    assert smooth_fit.predict_uncertainty(np.array([50.0]), 1)[0] > 0.3
