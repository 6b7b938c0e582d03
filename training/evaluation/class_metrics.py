"""Metrics of a classifier's predictive distribution."""

from collections.abc import Sequence

import numpy as np

from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.results import ClassPrediction
from keras_lbd.training.evaluation.scores import Curve, Scores, auroc, deferral_curve

_RELIABILITY_BINS = 15
_PAVPU_THRESHOLDS = 21


def uncertainty_metrics(y: np.ndarray, prediction: ClassPrediction) -> dict[str, float]:
    """`y` holds class indices."""
    return probability_metrics(y, prediction.mean) | {
        "pavpu": pavpu(prediction.mean.argmax(axis=1) == y, prediction.entropy),
        "entropy": float(prediction.entropy.mean()),
        "mutual_information": float(prediction.mutual_information.mean()),
    }


def probability_metrics(y: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """The metrics that need only class probabilities."""
    probabilities = probabilities.astype("float64")
    of_truth = probabilities[np.arange(len(y)), y]
    correct = probabilities.argmax(axis=1) == y
    confidence, accuracy, counts = reliability(y, probabilities)
    return {
        "accuracy": float(correct.mean()),
        "nll": float(-np.log(np.maximum(of_truth, 1e-30)).mean()),
        "brier": float((np.square(probabilities).sum(axis=1) - 2 * of_truth + 1).mean()),
        "ece": float(np.average(np.abs(confidence - accuracy), weights=counts)),
    }


def reliability(y: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, ...]:
    """Mean confidence, accuracy and row count of each equal-width confidence bin that has rows."""
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins = confidence_bins(confidence)
    counts = np.bincount(bins)
    used = counts > 0
    means = (np.bincount(bins, values)[used] / counts[used] for values in (confidence, correct))
    return *means, counts[used]


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Each value's bin, counted from 0. Bins include their upper edge."""
    return np.clip(
        np.ceil(confidence * _RELIABILITY_BINS).astype(int) - 1, 0, _RELIABILITY_BINS - 1
    )


def pavpu(correct: np.ndarray, entropy: np.ndarray) -> float:
    """The share of rows that are right and certain, or wrong and uncertain.

    It is averaged over thresholds for "uncertain" that span the entropy's range.
    """
    thresholds = np.linspace(entropy.min(), entropy.max(), _PAVPU_THRESHOLDS)
    return float(np.mean((entropy > thresholds[:, None]) != correct))


def score(
    y: np.ndarray, prediction: ClassPrediction, calibration: Calibration, names: Sequence[str]
) -> Scores:
    """Computes all test metrics."""
    metrics = uncertainty_metrics(y, prediction)
    if not calibration.set_thresholds:
        return Scores(metrics)
    sets = calibration.prediction_sets(prediction.mean, prediction.unfamiliar)
    covered = sets[np.arange(len(y)), y]
    metrics |= {"set_coverage": float(covered.mean()), "set_size": float(sets.sum(axis=1).mean())}
    by_class = {names[index]: covered[y == index] for index in np.unique(y)}
    coverage = {name: float(rows.mean()) for name, rows in by_class.items()}
    return Scores(metrics, coverage, {name: len(rows) for name, rows in by_class.items()})


def reliability_curve(y: np.ndarray, prediction: ClassPrediction) -> Curve:
    """Sets accuracy against confidence."""
    confidence, accuracy, counts = reliability(y, prediction.mean)
    return {"x": confidence.tolist(), "y": accuracy.tolist(), "rows": counts.tolist()}


def risk_coverage_curve(y: np.ndarray, prediction: ClassPrediction) -> Curve:
    """Gives the accuracy on the rows that are kept when the least certain are deferred."""
    return deferral_curve(prediction.mean.argmax(axis=1) == y, prediction.entropy)


def detection_metrics(usual: ClassPrediction, unusual: ClassPrediction) -> dict[str, float]:
    """Measures how well total and epistemic uncertainty tell out-of-distribution rows."""
    return {
        "ood_auroc": auroc(usual.entropy, unusual.entropy, 1e-6),
        "ood_auroc_epistemic": auroc(usual.mutual_information, unusual.mutual_information, 1e-6),
    }
