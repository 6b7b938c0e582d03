"""Metrics of a regressor's predictive distribution, in the target's own units."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.results import RegressionPrediction, components_of
from keras_lbd.training.evaluation.scores import Curve, Scores, auroc, deferral_curve

_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_CRPS_POINTS = 2000
_CHUNK_ROWS = 1024


def score(
    y: np.ndarray, prediction: RegressionPrediction, calibration: Calibration, names: Sequence[str]
) -> Scores:
    """Computes all test metrics. Those of the intervals are at the calibration's level."""
    lower, upper = prediction.interval(calibration.level)
    of_distribution = {
        "crps": crps(y, prediction),
        "coverage": float(np.mean((lower <= y) & (y <= upper))),
        "interval_width": float(np.mean(upper - lower)),
    }
    return Scores(point_metrics(y, prediction) | of_distribution)


def uncertainty_metrics(y: np.ndarray, prediction: RegressionPrediction) -> dict[str, float]:
    """Computes the test metrics that need no calibration."""
    within = np.abs(probability_below(y, prediction) - 0.5) <= 0.45
    return point_metrics(y, prediction) | {"coverage": float(within.mean())}


def reliability_curve(y: np.ndarray, prediction: RegressionPrediction) -> Curve:
    """Sets the intervals' coverage against their level."""
    intervals = map(prediction.interval, _LEVELS)
    coverage = [float(np.mean((lower <= y) & (y <= upper))) for lower, upper in intervals]
    return {"x": list(_LEVELS), "y": coverage}


def risk_coverage_curve(y: np.ndarray, prediction: RegressionPrediction) -> Curve:
    """Gives the RMSE on the rows that are kept when the least certain are deferred."""
    curve = deferral_curve(np.square(prediction.mean - y), prediction.std)
    return curve | {"y": np.sqrt(curve["y"]).tolist()}


def detection_metrics(usual: RegressionPrediction, other: RegressionPrediction) -> dict[str, float]:
    """Measures how well total and epistemic uncertainty tell out-of-distribution rows."""
    floor = 1e-6 * float(np.median(usual.std))
    return {
        "ood_auroc": auroc(usual.std, other.std, floor),
        "ood_auroc_epistemic": auroc(usual.epistemic_std, other.epistemic_std, floor),
    }


def point_metrics(y: np.ndarray, prediction: RegressionPrediction) -> dict[str, float]:
    """The metrics that are cheap enough for every epoch."""
    means, stds, target = components_of(prediction)
    stretch = math.log(target.scale) + (np.log(y).mean() if target.log else 0.0)
    errors = prediction.mean.astype("float64") - y
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mae": float(np.mean(np.abs(errors))),
        "nll": float(mixture_nll(target.standardise_array(y), means, stds) + stretch),
        "std": float(prediction.std.mean()),
        "epistemic_std": float(prediction.epistemic_std.mean()),
    }


def mixture_nll(y: np.ndarray, means: np.ndarray, stds: np.ndarray) -> float:
    """The mean `-log` density of `y` under equal mixtures of Gaussians; components last."""
    densities = -np.square((y[..., None] - means) / stds) / 2 - np.log(stds)
    constant = math.log(means.shape[-1]) + math.log(2 * math.pi) / 2
    return float(constant - logsumexp(densities, axis=-1).mean())


def probability_below(y: np.ndarray, prediction: RegressionPrediction) -> np.ndarray:
    """The mixture's CDF at each target. It is uniform if the model is calibrated."""
    means, stds, target = components_of(prediction)
    return ndtr((target.standardise_array(y)[..., None] - means) / stds).mean(axis=-1)


def crps(y: np.ndarray, prediction: RegressionPrediction) -> float:
    """`E|X - y| - E|X - X'| / 2`, over evenly spread quantiles of the mixture's components.

    The closed form takes time quadratic in the components, and has none for a log target.
    """
    total = 0.0
    for rows, points in _quantile_points(prediction):
        count = points.shape[-1]
        half_spread = points @ ((2 * np.arange(count) + 1 - count) / count**2)
        total += (np.abs(points - y[rows, None]).mean(axis=-1) - half_spread).sum()
    return float(total / len(y))


def _quantile_points(prediction: RegressionPrediction) -> Iterator[tuple[slice, np.ndarray]]:
    means, stds, target = components_of(prediction)
    components = means.shape[-1]
    count = components * max(math.ceil(_CRPS_POINTS / components), 16)
    normal = ndtri((np.arange(count) + 0.5) / count).reshape(-1, components)
    normal[1::2] = normal[1::2, ::-1]  # so that no component gets only the lower of neighbours
    for start in range(0, len(means), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        points = means[rows, None] + stds[rows, None] * normal
        points = np.sort(points.reshape(len(points), -1)) * target.scale + target.shift
        yield rows, np.exp(points) if target.log else points
