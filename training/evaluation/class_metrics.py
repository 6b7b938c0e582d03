"""Metrics of a classifier's predictive distribution."""

from collections.abc import Sequence

import numpy as np

from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.results import ClassPrediction
from keras_lbd.training.evaluation import decision_metrics
from keras_lbd.training.evaluation.scores import (
    Curve,
    Scores,
    Weights,
    auroc,
    average,
    deferral_curve,
)

ERROR = "nll"

_RELIABILITY_BINS = 15
_PAVPU_THRESHOLDS = 21


def uncertainty_metrics(
    y: np.ndarray, prediction: ClassPrediction, weights: Weights = None
) -> dict[str, float]:
    """`y` holds class indices."""
    return probability_metrics(y, prediction.mean, weights) | {
        "pavpu": pavpu(prediction.mean.argmax(axis=1) == y, prediction.entropy, weights),
        "entropy": average(prediction.entropy, weights),
        "mutual_information": average(prediction.mutual_information, weights),
    }


def probability_metrics(
    y: np.ndarray, probabilities: np.ndarray, weights: Weights = None
) -> dict[str, float]:
    """The metrics that need only class probabilities."""
    probabilities = probabilities.astype("float64")
    of_truth = probabilities[np.arange(len(y)), y]
    confidence, accuracy, counts = reliability(y, probabilities, weights)
    return {
        "accuracy": average(probabilities.argmax(axis=1) == y, weights),
        "nll": average(losses(y, probabilities), weights),
        "brier": average(np.square(probabilities).sum(axis=1) - 2 * of_truth + 1, weights),
        "ece": average(np.abs(confidence - accuracy), counts),
    }


def losses(y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Gives each row's log loss."""
    return -np.log(np.maximum(probabilities[np.arange(len(y)), y].astype("float64"), 1e-30))


def error_of(mean_loss: np.ndarray) -> np.ndarray:
    """Turns a mean of `losses` into the metric that `ERROR` names."""
    return mean_loss


def covered(y: np.ndarray, prediction: ClassPrediction, level: float) -> np.ndarray | None:
    """Says whether each row's set holds its class, or gives None for a model without sets."""
    if not prediction._calibration.set_thresholds:
        return None
    return prediction.sets(level)[np.arange(len(y)), y]


def reliability(
    y: np.ndarray, probabilities: np.ndarray, weights: Weights = None
) -> tuple[np.ndarray, ...]:
    """Mean confidence, accuracy and row count of each equal-width confidence bin that has rows."""
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins, each = confidence_bins(confidence), 1.0 if weights is None else weights
    counts = np.bincount(bins, weights)
    used = counts > 0
    sums = (np.bincount(bins, values * each)[used] for values in (confidence, correct))
    return *(total / counts[used] for total in sums), counts[used]


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Each value's bin, counted from 0. Bins include their upper edge."""
    return np.clip(
        np.ceil(confidence * _RELIABILITY_BINS).astype(int) - 1, 0, _RELIABILITY_BINS - 1
    )


def merged_bins(counts: np.ndarray, least: float) -> np.ndarray:
    """Numbers the bins anew, joining neighbours until each has `least` rows. None is dropped."""
    numbers, current, gathered = np.zeros(len(counts), int), 0, 0.0
    for index, count in enumerate(counts):
        numbers[index], gathered = current, gathered + count
        if gathered >= least:
            current, gathered = current + 1, 0.0
    return np.minimum(numbers, max(current - 1, 0))


def pavpu(correct: np.ndarray, entropy: np.ndarray, weights: Weights = None) -> float:
    """The share of rows that are right and certain, or wrong and uncertain.

    It is averaged over thresholds for "uncertain" that span the entropy's range.
    """
    thresholds = np.linspace(entropy.min(), entropy.max(), _PAVPU_THRESHOLDS)
    return average(np.mean((entropy > thresholds[:, None]) != correct, axis=0), weights)


def score(
    y: np.ndarray,
    prediction: ClassPrediction,
    calibration: Calibration,
    names: Sequence[str],
    weights: Weights = None,
) -> Scores:
    """Computes all test metrics."""
    probabilities, names = prediction.mean, list(map(str, names))
    metrics = uncertainty_metrics(y, prediction, weights)
    metrics |= decision_metrics.of_probabilities(y, probabilities, names, calibration, weights)
    confusion = decision_metrics.confusion_matrix(y, probabilities.argmax(axis=1), names)
    if not calibration.set_thresholds:
        return Scores(metrics, confusion_matrix=confusion)
    sets = np.asarray(calibration.prediction_sets(probabilities, prediction.unfamiliar))
    holds = sets[np.arange(len(y)), y]
    metrics["set_coverage"] = average(holds, weights)
    metrics["set_size"] = average(sets.sum(axis=1), weights)
    by_class = {names[index]: y == index for index in np.unique(y)}
    coverage = {
        name: average(holds[rows], None if weights is None else weights[rows])
        for name, rows in by_class.items()
    }
    counts = {name: int(rows.sum()) for name, rows in by_class.items()}
    return Scores(metrics, coverage, counts, confusion)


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
