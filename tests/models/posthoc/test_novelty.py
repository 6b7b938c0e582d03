import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.likelihoods.regression import Gaussian
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.novelty import (
    Mahalanobis,
    NoveltyDetector,
    exceeded_by,
    fit_thresholds,
    novelty_outputs,
)
from keras_lbd.models.predictions import Mixture

SCALES = Calibration().scales()
EXCESS = np.float32([0, 0.1, 1, 10, 1e6])


def test_one_clusters_distance_is_scipys_mahalanobis():
    random = np.random.default_rng(0)
    rows, new = np.split(1 + random.normal(size=(160, 4)) @ random.normal(size=(4, 4)), [150])
    unit, new_unit = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, new))
    covariance = np.cov(unit.T, bias=True)
    covariance += 0.05 * np.trace(covariance) / 4 * np.eye(4)
    expected = cdist(new_unit, [unit.mean(0)], "mahalanobis", VI=np.linalg.inv(covariance)) / 2
    found = Mahalanobis.fit(np.float32(rows)).distances(np.float32(new))
    np.testing.assert_allclose(found, expected[:, 0], rtol=1e-4)


@pytest.mark.parametrize("rows", [40, 150, 2000])
def test_a_threshold_is_exceeded_by_about_its_share(rows):
    samples = np.random.default_rng(0).exponential(size=(400, rows))
    shares = stats.expon.sf([exceeded_by(values, 0.01) for values in samples])
    assert shares.mean() == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("by_columns", [0, 0.02])
def test_all_causes_together_flag_the_share_whatever_the_members_scales(by_columns):
    random = np.random.default_rng(0)
    scores = [scale * random.lognormal(0, 0.4, (4000, 4)) for scale in (1, 3, 0.5)]
    usual, limit = fit_thresholds(scores, random.random(12_000) < by_columns, 0.05)
    fresh = np.float32(random.lognormal(0, 0.4, (100_000, 4)))
    cells = np.float32(2 * (random.random((100_000, 1)) < by_columns))
    outputs = novelty_outputs(
        NoveltyDetector([], usual, limit, 0.05, np.empty(0)).distance(fresh, cells)
    )
    assert np.mean(outputs["unfamiliar"]) == pytest.approx(0.05, abs=0.007)
    np.testing.assert_array_equal(outputs["unfamiliar"], outputs["novelty"] > 0.5)


def test_a_score_that_overflowed_is_unfamiliar():
    novelty = NoveltyDetector([], np.zeros(3, "float32"), np.ones(3, "float32"), 0.01, np.empty(0))
    outputs = novelty_outputs(novelty.distance(np.float32([[0, 0, np.nan], [np.inf, 0, 0]]), None))
    np.testing.assert_allclose(outputs["novelty"], 1, atol=1e-5)


def test_inflated_probabilities_are_a_mixture_with_one_hot_predictions():
    likelihood, draws = Categorical(), np.float32([[0.9, 0.08, 0.02], [0.6, 0.3, 0.1]])
    likelihood.build((None, 3))
    mean, each = draws.mean(0), stats.entropy(draws, axis=1).mean()
    one = {"mean": mean, "entropy": stats.entropy(mean)}
    one["mutual_information"] = one["entropy"] - each
    summary = {name: np.float32([value] * 5) for name, value in one.items()}
    inflated = {
        name: np.asarray(x)
        for name, x in likelihood.inflate_uncertainty(summary, EXCESS, SCALES).items()
    }
    assert all((inflated[name][0] == summary[name][0]).all() for name in summary)
    assert (inflated["mean"].argmax(1) == 0).all()
    assert (np.diff(inflated["mean"].max(1)) < 0).all()

    weight = 0.999 / 2  # at an excess of 1
    mixed = (1 - weight) * mean + weight / 3
    np.testing.assert_allclose(inflated["mean"][2], mixed, rtol=1e-5)
    information = stats.entropy(mixed) - (1 - weight) * each
    assert inflated["mutual_information"][2] == pytest.approx(information, rel=1e-5)

    sets = Calibration(set_thresholds=(0.7,) * 3).sets.apply(inflated["mean"], EXCESS > 0)
    assert np.sum(sets, axis=1).tolist() == [1, 3, 3, 3, 3]


@pytest.mark.parametrize("log", [False, True])
def test_inflated_intervals_widen_until_they_hold_the_usual_targets(log):
    likelihood = Gaussian(TargetScale(1.0, 0.3, log))
    means, stds = np.float32([[3.9, 4.1]] * 5), np.full((5, 2), 0.1, "float32")
    summary = Mixture(means.T, stds.T, likelihood.target).moments()
    summary |= {"_locations": means, "_scales": stds}
    arrays = {
        name: np.asarray(x)
        for name, x in likelihood.inflate_uncertainty(summary, EXCESS, SCALES).items()
    }
    lower, upper = likelihood.result(arrays, Calibration()).interval(0.9)
    assert all((arrays[name][0] == np.asarray(summary[name])[0]).all() for name in summary)
    assert np.ptp(arrays["mean"]) == 0
    for spread in (upper - lower, arrays["std"], arrays["epistemic_std"]):
        assert (np.diff(spread) > 0).all()
    assert lower[3] < likelihood.target.restore(-1.6)
