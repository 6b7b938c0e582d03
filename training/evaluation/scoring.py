"""Scores a model on labelled rows, whatever its task."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_lbd.models.calibration import Calibration
from keras_lbd.models.predictions import ClassPrediction, Prediction
from keras_lbd.training.evaluation.classification import (
    classification_metrics,
    prediction_sets,
    reliability,
)
from keras_lbd.training.evaluation.regression import regression_metrics

Curve = dict[str, list[float]]  # "x" and "y"

_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_KEPT_SHARES = np.linspace(0.05, 1, 96)


@dataclass(frozen=True)
class Scores:
    """Metrics, and for prediction sets each class's coverage and number of rows."""

    metrics: dict[str, float]
    class_coverage: dict[str, float] = field(default_factory=dict)
    class_rows: dict[str, int] = field(default_factory=dict)


def score(
    y: np.ndarray, prediction: Prediction, calibration: Calibration, class_names: Sequence[str]
) -> Scores:
    """All test metrics."""
    if not isinstance(prediction, ClassPrediction):
        return Scores(regression_metrics(y, prediction, calibration.level))
    metrics = classification_metrics(y, prediction)
    if not calibration.set_thresholds:
        return Scores(metrics)
    sets = prediction_sets(prediction.mean, calibration.set_thresholds)
    covered = sets[np.arange(len(y)), y]
    metrics |= {"set_coverage": float(covered.mean()), "set_size": float(sets.sum(axis=1).mean())}
    by_class = {class_names[index]: covered[y == index] for index in np.unique(y)}
    coverage = {name: float(rows.mean()) for name, rows in by_class.items()}
    return Scores(metrics, coverage, {name: len(rows) for name, rows in by_class.items()})


def reliability_curve(y: np.ndarray, prediction: Prediction) -> Curve:
    """Accuracy against confidence, or intervals' coverage against their level."""
    if isinstance(prediction, ClassPrediction):
        confidence, accuracy, counts = reliability(y, prediction.mean)
        return {"x": confidence.tolist(), "y": accuracy.tolist(), "rows": counts.tolist()}
    intervals = map(prediction.interval, _LEVELS)
    coverage = [float(np.mean((lower <= y) & (y <= upper))) for lower, upper in intervals]
    return {"x": list(_LEVELS), "y": coverage}


def risk_coverage_curve(y: np.ndarray, prediction: Prediction) -> Curve:
    """Accuracy or RMSE on the rows that are kept when the least certain are deferred."""
    if isinstance(prediction, ClassPrediction):
        outcomes = (prediction.mean.argmax(axis=1) == y)[np.argsort(prediction.entropy)]
    else:
        outcomes = np.square(prediction.mean - y)[np.argsort(prediction.std)]
    kept = np.unique(np.ceil(_KEPT_SHARES * len(y)).astype(int))
    means = np.cumsum(outcomes)[kept - 1] / kept
    quality = means if isinstance(prediction, ClassPrediction) else np.sqrt(means)
    return {"x": (kept / len(y)).tolist(), "y": quality.tolist()}


def detection_metrics(usual: Prediction, unusual: Prediction) -> dict[str, float]:
    """How well total and epistemic uncertainty tell out-of-distribution rows; 0.5 is chance."""
    is_classifier = isinstance(usual, ClassPrediction)
    total, epistemic = (
        ("entropy", "mutual_information") if is_classifier else ("std", "epistemic_std")
    )
    is_unusual = np.repeat([0, 1], [len(usual.mean), len(unusual.mean)])

    def auroc(name: str) -> float:
        scores = np.concatenate([getattr(usual, name), getattr(unusual, name)])
        # Rounding error is no uncertainty, and a log target's can overflow far from the data.
        floor = 1e-6 * np.median(getattr(usual, total)) if not is_classifier else 1e-6
        return float(
            roc_auc_score(
                is_unusual, np.nan_to_num(np.maximum(scores, floor), nan=np.inf).clip(max=1e38)
            )
        )

    return {"ood_auroc": auroc(total), "ood_auroc_epistemic": auroc(epistemic)}
