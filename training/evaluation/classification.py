"""Metrics of a classifier or a segmenter: its predictive distribution and its decisions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.training.evaluation.metrics import (
    Curve,
    Scores,
    Weights,
    auroc,
    average,
    mean_by_coverage,
)

_MAX_NAMED_CLASSES = 100
_MAX_DENSE_CLASSES = 30  # with more, a confusion matrix leaves out its zeros

ERROR = "nll"

_RELIABILITY_BINS = 15
_PAVPU_THRESHOLDS = 21

_PATCH = 4


def of_probabilities(
    y: np.ndarray,
    probabilities: np.ndarray,
    names: Sequence[str],
    calibration: Calibration,
    weights: Weights,
) -> dict[str, float]:
    """Computes the ranking metrics, each class's precision and recall, and any costs."""
    predicted = probabilities.argmax(axis=1)
    metrics = _ranking(y, probabilities, weights) | _by_class(y, predicted, names, weights)
    if calibration.costs:
        missed, decided = np.array(calibration.costs)[y], probabilities * calibration.costs
        metrics["cost"] = average(missed * (decided.argmax(axis=1) != y), weights)
        metrics["cost_of_prediction"] = average(missed * (predicted != y), weights)
    return metrics


def confusion_matrix(
    y: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Counts, for each true class, the rows that were predicted as each class."""
    zeros = dict.fromkeys(names, 0) if len(names) <= _MAX_DENSE_CLASSES else {}
    matrix = {name: dict(zeros) for name in names}
    for (truth, guess), rows in sorted(Counter(zip(y, predicted, strict=True)).items()):
        matrix[names[truth]][names[guess]] = rows
    return matrix


def _ranking(y: np.ndarray, probabilities: np.ndarray, weights: Weights) -> dict[str, float]:
    """Computes ROC AUC and average precision: of the second of two classes, or else one-vs-rest."""
    from sklearn.metrics import average_precision_score, roc_auc_score  # slow to import

    if len(present := np.unique(y)) < 2:
        return {}
    positives = [1] if probabilities.shape[1] == 2 else present
    scorers = {"roc_auc": roc_auc_score, "average_precision": average_precision_score}
    return {
        name: float(
            np.mean([scorer(y == i, probabilities[:, i], sample_weight=weights) for i in positives])
        )
        for name, scorer in scorers.items()
    }


def _by_class(
    y: np.ndarray, predicted: np.ndarray, names: Sequence[str], weights: Weights
) -> dict[str, float]:
    """Computes precision and recall. A class that is never predicted has a precision of 0."""
    weights = np.ones(len(y)) if weights is None else weights
    right = np.bincount(y, weights * (y == predicted), len(names))
    true, claimed = (np.bincount(each, weights, len(names)) for each in (y, predicted))
    metrics = {}
    for index in np.flatnonzero(true)[:_MAX_NAMED_CLASSES]:
        metrics[f"precision/{names[index]}"] = float(right[index] / (claimed[index] or 1))
        metrics[f"recall/{names[index]}"] = float(right[index] / true[index])
    return metrics


def uncertainty_metrics(
    y: np.ndarray, prediction: ClassPrediction, weights: Weights = None
) -> dict[str, float]:
    """Computes the metrics that need no calibration. `y` holds class indices."""
    return probability_metrics(y, prediction.mean, weights) | {
        "pavpu": pavpu(prediction.mean.argmax(axis=1) == y, prediction.entropy, weights),
        "entropy": average(prediction.entropy, weights),
        "mutual_information": average(prediction.mutual_information, weights),
    }


def probability_metrics(
    y: np.ndarray, probabilities: np.ndarray, weights: Weights = None
) -> dict[str, float]:
    """Returns the metrics that need only class probabilities."""
    probabilities = probabilities.astype("float64")
    of_truth = probabilities[np.arange(len(y)), y]
    confidence, accuracy, counts = reliability(y, probabilities, weights)
    return {
        "accuracy": average(probabilities.argmax(axis=1) == y, weights),
        "nll": average(losses(y, probabilities), weights),
        "brier": average(np.square(probabilities).sum(axis=1) - 2 * of_truth + 1, weights),
        # Rounded, since a constant's is 0 on stratified rows, but for rounding error.
        "ece": round(average(np.abs(confidence - accuracy), counts), 11),
    }


def losses(y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Returns each row's log loss."""
    return -np.log(np.maximum(probabilities[np.arange(len(y)), y].astype("float64"), 1e-30))


def error_of(mean_loss: np.ndarray) -> np.ndarray:
    """Turns a mean of `losses` into the metric that `ERROR` names."""
    return mean_loss


def covered(y: np.ndarray, prediction: ClassPrediction, level: float) -> np.ndarray | None:
    """Returns whether each row's set holds its class, or returns None for a model without sets."""
    if not prediction.calibration.set_thresholds:
        return None
    return prediction.sets(level)[np.arange(len(y)), y]


def reliability(
    y: np.ndarray, probabilities: np.ndarray, weights: Weights = None
) -> tuple[np.ndarray, ...]:
    """Returns the mean confidence, accuracy and row count of each non-empty confidence bin."""
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == y
    bins, each = confidence_bins(confidence), 1.0 if weights is None else weights
    counts = np.bincount(bins, weights)
    used = counts > 0
    sums = (np.bincount(bins, values * each)[used] for values in (confidence, correct))
    return *(total / counts[used] for total in sums), counts[used]


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Returns each value's bin, counted from 0. Bins include their upper edge."""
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
    """Returns the share of rows that are right and certain, or wrong and uncertain.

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
    metrics |= of_probabilities(y, probabilities, names, calibration, weights)
    confusion = confusion_matrix(y, probabilities.argmax(axis=1), names)
    if not calibration.set_thresholds:
        return Scores(metrics, confusion_matrix=confusion)
    sets = replace(prediction, calibration=calibration, has_labels=False).sets()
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
    """Returns the accuracy on the rows that are kept when the least certain are deferred."""
    return mean_by_coverage(prediction.mean.argmax(axis=1) == y, prediction.entropy)


def detection_metrics(usual: ClassPrediction, unusual: ClassPrediction) -> dict[str, float]:
    """Measures how well total and epistemic uncertainty tell out-of-distribution rows."""
    return {
        "ood_auroc": auroc(usual.entropy, unusual.entropy, 1e-6),
        "ood_auroc_epistemic": auroc(usual.mutual_information, unusual.mutual_information, 1e-6),
    }


@dataclass(frozen=True)
class PixelMaps:
    """A prediction without its class axis, which is most of its size; `(rows, height, width)`."""

    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray

    @classmethod
    def of(cls, prediction: ClassPrediction) -> Self:
        """Keeps the likeliest class and its probability."""
        best = prediction.mean.argmax(axis=-1).astype("int16"), prediction.mean.max(axis=-1)
        return cls(*best, prediction.entropy, prediction.mutual_information)

    @classmethod
    def join(cls, parts: Iterable["PixelMaps"]) -> Self:
        """Concatenates the parts' images, in order."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def pixel_losses(y: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
    """Returns each labelled pixel's negative log-likelihood and Brier score; `(pixels, 2)`."""
    mean = prediction.mean[y >= 0]
    of_truth = mean[np.arange(len(mean)), y[y >= 0]]
    brier = np.square(mean).sum(axis=-1) - 2 * of_truth + 1
    return np.column_stack([-np.log(np.maximum(of_truth, 1e-30)), brier])


def segmentation_metrics(y: np.ndarray, maps: PixelMaps, losses: np.ndarray) -> dict[str, float]:
    """Computes a segmenter's metrics.

    All but `mean_iou` and `pavpu` are means over labelled pixels.
    """
    labelled = y >= 0
    correct, confidence = (maps.prediction == y)[labelled], maps.confidence[labelled]
    gaps = np.bincount(confidence_bins(confidence), confidence - correct)
    nll, brier = losses.mean(axis=0, dtype="float64").tolist()
    return {
        "accuracy": float(correct.mean()),
        "mean_iou": mean_iou(y[labelled], maps.prediction[labelled]),
        "nll": nll,
        "brier": brier,
        "ece": float(np.abs(gaps).sum() / len(correct)),
        "pavpu": _patch_pavpu(y, maps.prediction, maps.entropy),
        "entropy": float(maps.entropy[labelled].mean()),
        "mutual_information": float(maps.mutual_information[labelled].mean()),
    }


def mean_iou(y: np.ndarray, predicted: np.ndarray) -> float:
    """Returns the intersection over union, averaged over the true and predicted classes."""
    classes = int(max(y.max(), predicted.max())) + 1
    both, true, guessed = (
        np.bincount(x, minlength=classes) for x in (y[y == predicted], y, predicted)
    )
    union = true + guessed - both
    return float(np.mean(both[union > 0] / union[union > 0]))


def _patch_pavpu(y: np.ndarray, predicted: np.ndarray, entropy: np.ndarray) -> float:
    """Computes PAvPU over 4x4 patches, from their labelled pixels. A patch with none is left out.

    A patch is accurate if over half of them are, and uncertain by their mean entropy.
    """
    labelled = y >= 0
    counts, correct, total_entropy = (
        _patch_sums(values * labelled) for values in (np.ones(1), y == predicted, entropy)
    )
    used = counts > 0
    return pavpu(2 * correct[used] > counts[used], total_entropy[used] / counts[used])


def _patch_sums(maps: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        maps = np.add.reduceat(maps, range(0, maps.shape[axis], _PATCH), axis, dtype="float64")
    return maps
