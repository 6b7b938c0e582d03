"""The segmenter's and the recommender's metrics, against scikit-learn and plain loops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import metrics
from sklearn.linear_model import Ridge

from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.models.zoo.recommender import hide_items
from keras_lbd.training.evaluation import plots
from keras_lbd.training.evaluation.classification import (
    PixelMaps,
    pixel_losses,
    probability_metrics,
    segmentation_metrics,
)
from keras_lbd.training.evaluation.ranking import ease, user_metrics

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(0, 999), st.integers(3, 11), st.integers(3, 11), st.integers(2, 6))
def test_segmentation_metrics(seed, height, width, classes):
    random = np.random.default_rng(seed)
    y = random.integers(-1, classes, (3, height, width))
    y[0, :4, :4] = -1  # a patch with no label
    mean, entropy = random.dirichlet(np.ones(classes), y.shape), random.random(y.shape)
    prediction = ClassPrediction(mean, entropy, entropy)
    found = segmentation_metrics(y, PixelMaps.of(prediction), pixel_losses(y, prediction))

    truth, probabilities, best = y[y >= 0], mean[y >= 0], mean.argmax(-1)
    patches = []
    for image, top, left in np.ndindex(3, -(-height // 4), -(-width // 4)):
        patch = image, slice(4 * top, 4 * top + 4), slice(4 * left, 4 * left + 4)
        if (labelled := y[patch] >= 0).any():
            patches.append(((y == best)[patch][labelled].mean(), entropy[patch][labelled].mean()))
    right, doubt = np.transpose(patches)
    thresholds = np.linspace(doubt.min(), doubt.max(), 21)
    expected = {
        "accuracy": metrics.accuracy_score(truth, best[y >= 0]),
        "mean_iou": metrics.jaccard_score(truth, best[y >= 0], average="macro"),
        "nll": metrics.log_loss(truth, probabilities, labels=range(classes)),
        "brier": np.square(probabilities - np.eye(classes)[truth]).sum(axis=1).mean(),
        "ece": probability_metrics(truth, probabilities)["ece"],
        "pavpu": np.mean([(right > 0.5) == (doubt <= limit) for limit in thresholds]),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@quick
@given(st.integers(0, 999), st.integers(8, 300), st.floats(0.05, 0.9))
def test_ranking_metrics_on_hidden_items(seed, items, density):
    random = np.random.default_rng(seed)
    x = random.random((6, items)) < density
    x[0], x[1, :2] = np.arange(items) == 0, True
    shown, hidden = hide_items(csr_array(x, dtype="float32"), seed)
    x = x[x.sum(axis=1) > 1]
    np.testing.assert_array_equal((shown + hidden).toarray(), x)
    np.testing.assert_array_equal(hidden.sum(axis=1), np.maximum(np.round(x.sum(1) / 5), 1))

    scores = random.random(x.shape)
    found = user_metrics(lambda _: scores, shown, hidden, probabilities=True)
    for user, (seen, wanted) in enumerate(zip(shown.toarray(), hidden.toarray(), strict=True)):
        left, wanted = scores[user, seen == 0], wanted[seen == 0]
        ndcg = metrics.ndcg_score([wanted], [left], k=100) if len(left) > 1 else 1
        assert found["ndcg_at_100"][user] == pytest.approx(ndcg)
        recall = wanted[np.argsort(-left)[:20]].sum() / min(20, wanted.sum())
        assert found["recall_at_20"][user] == pytest.approx(recall)
        assert found["nll"][user] == pytest.approx(-np.log(left[wanted > 0] / left.sum()).mean())


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(shape):
    random = np.random.default_rng(0)
    x, new = (random.random((2, *shape)) < 0.4).astype(float)
    scores = ease(csr_array(x))(3.0)(csr_array(new))
    for item in range(shape[1]):
        ridge = Ridge(3.0, fit_intercept=False).fit(np.delete(x, item, 1), x[:, item])
        unseen = new[:, item] == 0
        expected = ridge.predict(np.delete(new, item, 1))
        np.testing.assert_allclose(scores[unseen, item], expected[unseen], atol=1e-8)


def test_scores_that_overflow_are_counted_in_the_legend():
    scores = {"usual": np.arange(4.0), "other": np.array([np.inf, np.nan])}
    _, other = plots.anomalies(scores, None).axes[0].get_legend().texts
    assert other.get_text() == "other (100.0% further right)"
