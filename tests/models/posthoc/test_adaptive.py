from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from keras_lbd.models.likelihoods.quantile import NORMAL_SCORES, PROBABILITIES
from keras_lbd.models.posthoc.adaptive import (
    NORMAL_HALF_WIDTHS,
    Forecasts,
    fit_widths,
    independent_windows,
)


def forecasts_of(quantiles, windows, steps, resolution=0.0, zero_below=-np.inf):
    by_window = (np.full((windows, 1), each) for each in (resolution, zero_below))
    quantiles = np.broadcast_to(quantiles, (windows, steps, 15))
    return Forecasts(quantiles, np.ones((windows, steps)), *by_window, NORMAL_HALF_WIDTHS)


def covered(forecasts, actuals, level):
    lower, upper = forecasts.interval(level)
    return (lower <= actuals) & (actuals <= upper)


def test_normal_quantiles_give_the_normal_distribution_at_any_level():
    forecasts = forecasts_of(3 + 2 * NORMAL_SCORES, 1, 1)
    for probability in (0.001, 0.2, 0.5, 0.995):
        assert forecasts.quantile(probability) == pytest.approx(stats.norm.ppf(probability, 3, 2))
    assert forecasts.scores(np.array([[-5.0]]), 0.5) == pytest.approx(-4)


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
def test_calibration_mends_each_step(level):
    random, forecasts = np.random.default_rng(0), forecasts_of(NORMAL_SCORES, 4000, 3)
    held, new = random.normal(size=(2, 4000, 3)) * [0.6, 1, 1.5]
    half_widths, factors = fit_widths(forecasts.scores(held, 0.5)[None], 4000)
    fitted = replace(forecasts, widths=forecasts.widths * factors[0], half_widths=half_widths)
    np.testing.assert_allclose(covered(fitted, new, level).mean(axis=0), level, atol=0.025)


def test_intervals_adapt_to_a_change_from_earlier_windows_alone():
    actuals = np.random.default_rng(0).normal(0, 3, (200, 8))
    forecasts, series = forecasts_of(NORMAL_SCORES, 200, 8), np.repeat([0, 1], 100)
    adapted = forecasts.adapted(forecasts.scores(actuals, 0.5), series)
    assert (adapted.widths[[0, 100]] == 1).all()
    assert covered(forecasts, actuals, 0.8).mean() < 0.4
    assert covered(adapted, actuals, 0.8)[20:100].mean() == pytest.approx(0.8, abs=0.03)


def test_right_quantiles_of_counts_are_not_narrowed_by_their_ties():
    random, counts = np.random.default_rng(0), stats.poisson(0.4)
    quantiles = np.interp(PROBABILITIES, counts.cdf(np.arange(-1, 9)), np.arange(-1, 9) + 0.5)
    forecasts = forecasts_of(quantiles, 5000, 1, resolution=1.0, zero_below=0.05)
    scores = forecasts.scores(random.poisson(0.4, (5000, 1)) * 1.0, random.random((5000, 1)))
    assert np.mean(np.abs(scores) < 1.2816) == pytest.approx(0.8, abs=0.04)
    assert [each[0, 0] for each in forecasts.interval(0.8)] == [0, 1]


def test_series_that_err_together_count_for_less_and_get_wider_intervals():
    random, origins = np.random.default_rng(0), np.repeat(np.arange(4), 50)
    apart = random.normal(size=(200, 6))
    together = random.normal(size=(4, 6))[origins] + apart / 10
    assert independent_windows(apart, origins) > 100
    assert independent_windows(together, origins) < 5
    few, many = (fit_widths(apart[None], windows)[0][899] for windows in (2, 200))
    assert few > 1.05 * many
