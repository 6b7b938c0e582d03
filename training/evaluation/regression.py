"""Metrics of a regressor's predictive distribution, in the target's own units."""

import math
from collections.abc import Sequence

import numpy as np

from keras_lbd.models.likelihoods.distributions import mixture_nlls
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictions import RegressionPrediction, components_of
from keras_lbd.training.evaluation.metrics import (
    Curve,
    Scores,
    Weights,
    auroc,
    average,
    mean_by_coverage,
)

ERROR = "rmse"

_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_CRPS_POINTS = 2000
_CHUNK_ROWS = 1024


def score(
    y: np.ndarray,
    prediction: RegressionPrediction,
    calibration: Calibration,
    names: Sequence[str],
    weights: Weights = None,
) -> Scores:
    """Computes all test metrics. Those of the intervals are at the calibration's level."""
    lower, upper = prediction.interval(calibration.level)
    of_distribution = {
        "crps": crps(y, prediction, weights),
        "coverage": average((lower <= y) & (y <= upper), weights),
        "interval_width": average(upper - lower, weights),
    }
    return Scores(point_metrics(y, prediction, weights) | of_distribution)


def uncertainty_metrics(y: np.ndarray, prediction: RegressionPrediction) -> dict[str, float]:
    """Computes the test metrics that need no calibration."""
    short_of = probability_below(y - components_of(prediction).family.step, prediction)
    within = (probability_below(y, prediction) >= 0.05) & (short_of <= 0.95)
    return point_metrics(y, prediction) | {"coverage": float(within.mean())}


def losses(y: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Returns each row's squared error."""
    return np.square(means.astype("float64").reshape(y.shape) - y)


def error_of(mean_loss: np.ndarray) -> np.ndarray:
    """Turns a mean of `losses` into the metric that `ERROR` names."""
    return np.sqrt(mean_loss)


def covered(y: np.ndarray, prediction: RegressionPrediction, level: float) -> np.ndarray:
    """Returns whether each row's interval holds its target."""
    lower, upper = prediction.interval(level)
    return (lower <= y) & (y <= upper)


def reliability_curve(y: np.ndarray, prediction: RegressionPrediction) -> Curve:
    """Sets the intervals' coverage against their level."""
    coverage = [float(covered(y, prediction, level).mean()) for level in _LEVELS]
    return {"x": list(_LEVELS), "y": coverage, "out_of": [len(y)] * len(_LEVELS)}


def risk_coverage_curve(y: np.ndarray, prediction: RegressionPrediction) -> Curve:
    """Returns the RMSE on the rows that are kept when the least certain are deferred."""
    curve = mean_by_coverage(np.square(prediction.mean - y), prediction.std)
    return curve | {"y": np.sqrt(curve["y"]).tolist()}


def detection_metrics(usual: RegressionPrediction, other: RegressionPrediction) -> dict[str, float]:
    """Measures how well total and epistemic uncertainty tell out-of-distribution rows."""
    floor = 1e-6 * float(np.median(usual.std))
    return {
        "ood_auroc": auroc(usual.std, other.std, floor),
        "ood_auroc_epistemic": auroc(usual.epistemic_std, other.epistemic_std, floor),
    }


def point_metrics(
    y: np.ndarray, prediction: RegressionPrediction, weights: Weights = None
) -> dict[str, float]:
    """Returns the metrics that are cheap enough for every epoch."""
    mixture = components_of(prediction)
    standardised = mixture.target.standardise_array(y)
    nlls = mixture_nlls(mixture.family, standardised, mixture.locations, mixture.scales)
    return error_metrics(y, prediction.mean, weights) | {
        "nll": average(nlls + mixture.target.log_jacobian_array(y), weights),
        "std": average(prediction.std, weights),
        "epistemic_std": average(prediction.epistemic_std, weights),
    }


def error_metrics(y: np.ndarray, means: np.ndarray, weights: Weights) -> dict[str, float]:
    """Computes the metrics that need only a predicted value."""
    squares = losses(y, means)
    return {"rmse": math.sqrt(average(squares, weights)), "mae": average(np.sqrt(squares), weights)}


def probability_below(y: np.ndarray, prediction: RegressionPrediction) -> np.ndarray:
    """Returns the mixture's CDF at each target. It is uniform if the model is calibrated."""
    mixture = components_of(prediction)
    standardised = mixture.target.standardise_array(y)[..., None]
    return mixture.family.cdf(standardised, mixture.locations, mixture.scales).mean(axis=-1)


def crps(y: np.ndarray, prediction: RegressionPrediction, weights: Weights = None) -> float:
    """Estimates the CRPS, `E|X - y| - E|X - X'| / 2`, from points in each mixture component.

    The closed form takes time quadratic in the components, and has none for a log target.
    """
    mixture, scores = components_of(prediction), []
    each = max(math.ceil(_CRPS_POINTS / mixture.locations.shape[-1]), 16)
    for start in range(0, len(y), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        points = mixture.family.points(mixture.locations[rows], mixture.scales[rows], each)
        points = mixture.target.restore_array(np.sort(points.reshape(len(points), -1)))
        count = points.shape[-1]
        half_spread = points @ ((2 * np.arange(count) + 1 - count) / count**2)
        scores.append(np.abs(points - y[rows, None]).mean(axis=-1) - half_spread)
    return average(np.concatenate(scores), weights)
