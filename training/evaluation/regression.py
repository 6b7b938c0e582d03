"""Metrics of a regressor's predictive distribution, in the target's own units."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import logsumexp, ndtr, ndtri

from keras_lbd.models.predictions import RegressionPrediction, components_of

_CRPS_POINTS = 2000
_CHUNK_ROWS = 1024


def regression_metrics(
    y: np.ndarray, prediction: RegressionPrediction, level: float
) -> dict[str, float]:
    """`coverage` and `interval_width` are those of the interval at `level`."""
    lower, upper = prediction.interval(level)
    return point_metrics(y, prediction) | {
        "crps": crps(y, prediction),
        "coverage": float(np.mean((lower <= y) & (y <= upper))),
        "interval_width": float(np.mean(upper - lower)),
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
