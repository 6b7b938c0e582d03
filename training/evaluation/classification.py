"""Metrics of a classifier's predictive distribution."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # a report reads this module, and need not wait for TensorFlow
    from keras_lbd.models.predictions import ClassPrediction

_RELIABILITY_BINS = 15
_PAVPU_THRESHOLDS = 21


def classification_metrics(y: np.ndarray, prediction: "ClassPrediction") -> dict[str, float]:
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


def prediction_sets(probabilities: np.ndarray, thresholds: tuple[float, ...]) -> np.ndarray:
    """Whether each class is in each row's conformal set; `(rows, classes)`."""
    return probabilities >= np.array(thresholds, "float32")
