"""Metrics of what a classifier would have you do: which rows it finds, and at what cost."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.training.evaluation.scores import Weights, average

_MOST_NAMED_CLASSES = 100
_MOST_DENSE_CLASSES = 30  # with more, a confusion matrix leaves out its zeros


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
        missed, decided = np.array(calibration.costs)[y], calibration.decisions(probabilities)
        metrics["cost"] = average(missed * (np.asarray(decided) != y), weights)
        metrics["cost_of_prediction"] = average(missed * (predicted != y), weights)
    return metrics


def confusion_matrix(
    y: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Counts, for each true class, the rows that were predicted as each class."""
    zeros = dict.fromkeys(names, 0) if len(names) <= _MOST_DENSE_CLASSES else {}
    matrix = {name: dict(zeros) for name in names}
    for (truth, guess), rows in sorted(Counter(zip(y, predicted, strict=True)).items()):
        matrix[names[truth]][names[guess]] = rows
    return matrix


def _ranking(y: np.ndarray, probabilities: np.ndarray, weights: Weights) -> dict[str, float]:
    """Of two classes the second is the positive one. More are each set against the rest."""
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
    """A class that is never predicted has a precision of 0, as in scikit-learn."""
    weights = np.ones(len(y)) if weights is None else weights
    right = np.bincount(y, weights * (y == predicted), len(names))
    true, claimed = (np.bincount(each, weights, len(names)) for each in (y, predicted))
    metrics = {}
    for index in np.flatnonzero(true)[:_MOST_NAMED_CLASSES]:
        metrics[f"precision/{names[index]}"] = float(right[index] / (claimed[index] or 1))
        metrics[f"recall/{names[index]}"] = float(right[index] / true[index])
    return metrics
