"""Metrics against scikit-learn, SciPy and figures worked out by hand."""

import numpy as np
import pytest
from scipy import integrate, stats
from sklearn import metrics

from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictions import ClassPrediction, Mixture, RegressionPrediction
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.evaluation import classification, diagnostics, regression
from keras_lbd.training.evaluation.classification import pavpu, probability_metrics


def classes(probabilities, information=0.0):
    probabilities = np.array(probabilities, "float32")
    entropy = stats.entropy(probabilities, axis=1)
    return ClassPrediction(probabilities, entropy, information * entropy)


def test_probability_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    probabilities, y = random.dirichlet([1, 1, 1], 200), random.integers(0, 3, 200)
    found = probability_metrics(y, probabilities)
    assert found["accuracy"] == metrics.accuracy_score(y, probabilities.argmax(axis=1))
    assert found["nll"] == pytest.approx(metrics.log_loss(y, probabilities))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, probabilities))


def test_ece_weights_each_bin_by_its_rows():
    probabilities = np.array([[0.9, 0.1]] * 3 + [[0.45, 0.55]])
    ece = probability_metrics(np.array([0, 0, 1, 1]), probabilities)["ece"]
    assert ece == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * 0.45)


def test_pavpu():
    # Of 21 thresholds, the last calls every row certain, and the others all but the first two.
    correct, entropy = np.array([True, False, False, False]), np.array([0.0, 0.0, 1.0, 1.0])
    assert pavpu(correct, entropy) == pytest.approx((20 * 3 / 4 + 1 / 4) / 21)


@pytest.mark.parametrize("log", [False, True])
def test_regression_metrics_match_numerical_integration(log):
    target = TargetScale(2.0, 0.5, log)
    means, stds = (
        np.array([[-1.0], [0.5], [1.0]], "float32"),
        np.array([[0.5], [1.0], [0.3]], "float32"),
    )
    centres, spreads = 2 + 0.5 * means[:, 0], 0.5 * stds[:, 0]
    parts = stats.lognorm(spreads, scale=np.exp(centres)) if log else stats.norm(centres, spreads)
    moments = {
        name: np.asarray(value) for name, value in Mixture(means, stds, target).moments().items()
    }
    prediction = RegressionPrediction(
        **moments, locations=means.T, scales=stds.T, target=target, calibration=Calibration()
    )
    y = 9.0 if log else 2.2
    found = regression.score(np.array([y]), prediction, Calibration(), ()).metrics

    below = integrate.quad(lambda t: parts.cdf(t).mean() ** 2, -5, y)[0]
    above = integrate.quad(lambda t: parts.sf(t).mean() ** 2, y, 200, limit=200)[0]
    assert found["crps"] == pytest.approx(below + above, rel=0.005)
    assert found["nll"] == pytest.approx(-np.log(parts.pdf(y).mean()), rel=1e-5)
    assert found["rmse"] == pytest.approx(abs(parts.mean().mean() - y), rel=1e-4)
    assert found["std"] == pytest.approx(np.sqrt(parts.var().mean() + parts.mean().var()), rel=1e-5)
    lower, upper = np.ravel(prediction.interval(0.9))
    assert [parts.cdf(lower).mean(), parts.cdf(upper).mean()] == pytest.approx(
        [0.05, 0.95], abs=1e-5
    )
    assert (found["coverage"], found["interval_width"]) == (1, pytest.approx(upper - lower))


def test_deferring_and_detecting():
    usual = classes([[0.99, 0.01], [0.9, 0.1], [0.8, 0.2], [0.6, 0.4]])
    curve = classification.risk_coverage_curve(np.array([0, 0, 1, 0]), usual)
    assert curve == {"x": [0.25, 0.5, 0.75, 1], "y": pytest.approx([1, 1, 2 / 3, 3 / 4])}
    unusual = classes([[0.5, 0.5], [0.7, 0.3]])
    assert classification.detection_metrics(usual, unusual) == {
        "ood_auroc": 7 / 8,
        "ood_auroc_epistemic": 0.5,
    }


@pytest.mark.parametrize(
    ("final", "expected"),
    [(0.2, "never moved"), (1e-4, "--entropy-weight 16"), (0.99, "towards 1"), (0.3, None)],
)
def test_rates_that_did_not_learn_are_warned_of(final, expected):
    found = diagnostics.rate_warnings(
        {"a": 0.2}, {"a": np.full(3, final)}, RunConfig(entropy_weight=4)
    )
    assert [expected in warning for warning in found] == ([True] if expected else [])
