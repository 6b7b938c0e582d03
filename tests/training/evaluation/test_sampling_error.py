import numpy as np
import pytest
from scipy import stats

from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.evaluation.plots import CLASS_AXES, rate_histograms, reliability_diagram
from keras_lbd.training.evaluation.sampling_error import lead, mean_interval, share_interval, wilson


def test_independent_rows_get_the_textbook_intervals():
    values = np.random.default_rng(0).normal(size=400)
    assert mean_interval(values) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    for hits in (0, 310, 400):
        exact = stats.binomtest(hits, 400).proportion_ci(method="wilson")
        assert wilson(hits / 400, 400) == pytest.approx(exact, abs=1e-5)
        assert share_interval(np.arange(400) < hits) == pytest.approx(exact, abs=1e-3)
    assert [lead(values + shift) for shift in (-1, 0, 1)] == [-1, 0, 1]
    assert np.isnan([*mean_interval(values[:1]), *share_interval(np.ones(1))]).all()


@pytest.mark.parametrize("ordered", [False, True])
def test_intervals_hold_where_rows_err_together(ordered):
    random, groups = np.random.default_rng(0), np.repeat(np.arange(20), 30)
    rows = Rows({}, groups, np.arange(600) if ordered else groups, ordered)
    draws = (random.normal(size=20)[groups] + random.normal(size=600) for _ in range(400))
    assert np.mean([lead(values, rows) == 0 for values in draws]) == pytest.approx(0.95, abs=0.03)


def test_a_small_test_set_gets_few_points_with_error_bars():
    curve = {"x": [0.5, 0.6, 0.7, 0.9], "y": [0, 1, 0.5, 1], "rows": [1, 2, 30, 40]}
    [bars] = reliability_diagram({"model": curve}, CLASS_AXES, "test rows").axes[0].containers
    assert bars.has_yerr
    assert bars.lines[0].get_ydata().tolist() == pytest.approx([17 / 33, 1])


def test_one_layers_spike_does_not_flatten_the_others_rates():
    axes = rate_histograms({"input": np.zeros(9), "hidden": np.linspace(0, 1, 500)}).axes[0]
    spike, spread = (x.get_data().values.max() - x.get_data().baseline for x in axes.patches)
    assert spike == pytest.approx(spread)
