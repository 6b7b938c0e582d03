import numpy as np
import pytest
from keras import ops
from scipy import stats
from scipy.spatial.distance import cdist

from keras_lbd.models.posthoc.novelty import (
    Mahalanobis,
    NoveltyDetector,
    RelativeMahalanobis,
    exceeded_by,
    fit_thresholds,
    novelty_outputs,
)


@pytest.mark.parametrize("units", [4, 300])
def test_one_clusters_distance_is_scipys_mahalanobis(units):
    random = np.random.default_rng(0)
    mixing = random.normal(size=(units, units))
    rows, new = np.split(1 + random.normal(size=(160, units)) @ mixing, [150])
    unit, new_unit = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, new))
    covariance = np.cov(unit.T, bias=True)
    covariance += 0.05 * np.trace(covariance) / units * np.eye(units)
    expected = cdist(new_unit, [unit.mean(0)], "mahalanobis", VI=np.linalg.inv(covariance))
    found = Mahalanobis.fit(np.float32(rows)).distances(np.float32(new))
    np.testing.assert_allclose(found, expected[:, 0] / units**0.5, rtol=1e-4)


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


def test_the_relative_distance_finds_rows_between_the_classes_and_is_stored():
    random = np.random.default_rng(0)
    centres, labels = np.eye(20)[:15] + 0.1, np.arange(600) % 15
    rows = (centres[labels] + random.normal(0, 0.1, (600, 20))).astype("float32")
    layer = RelativeMahalanobis.fit(rows[:500], np.eye(15)[labels[:500]])
    between = (rows[500:550] + rows[501:551] + rows[502:552]) / 3
    usual, odd = (ops.convert_to_numpy(layer.distances(x)) for x in (rows[500:], between))
    assert usual.max() < odd.min()
    detector = NoveltyDetector([layer], np.zeros(3), np.ones(3), 0.01, np.empty(0))
    (restored,) = NoveltyDetector.from_text(detector.to_text()).layers
    np.testing.assert_array_equal(ops.convert_to_numpy(restored.distances(between)), odd)
