"""Uncertainty on a capped sample of the validation data, cheap enough for every epoch."""

from typing import Any

import numpy as np
from keras import tree
from scipy.sparse import issparse

from keras_lbd.models.batches import read_stream
from keras_lbd.models.fit_data import is_arrays
from keras_lbd.models.predictions import ClassPrediction, Prediction
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.evaluation.classification import classification_metrics
from keras_lbd.training.evaluation.regression import point_metrics, probability_below


def subsample(data: Any, most_rows: int) -> tuple[Any, Any] | None:
    """Evenly spaced rows of arrays, or a stream's first rows. None if looking would use it up."""
    if isinstance(data, tuple | list) and is_arrays(data[0]):
        count = tree.flatten(data[0])[0].shape[0]
        rows = np.linspace(0, count - 1, min(most_rows, count)).astype(int)
        return tree.map_structure(lambda values: _rows_of(values, rows), (*data, None)[:2])
    if data is None or hasattr(data, "__next__"):
        return None
    batches, shapes, rows_read = [], [], 0
    for x, y, _ in read_stream(data):
        shapes.append([np.shape(part)[1:] for part in tree.flatten((x, y))])
        if shapes[-1] == shapes[0]:  # batches padded to other lengths cannot be joined
            batches.append((x, y))
        if (rows_read := rows_read + len(tree.flatten(x)[0])) >= most_rows:
            break
    return tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts)[:most_rows], *batches
    )


def _rows_of(values: Any, rows: np.ndarray) -> np.ndarray | None:
    if issparse(values):
        return values.tocsr()[rows].toarray()
    return None if values is None else np.asarray(values)[rows]


def predict_flat(
    model: Predictor, x: Any, y: np.ndarray, samples: int
) -> tuple[np.ndarray, Prediction] | None:
    """Targets and finite predictions, with each position or yes-or-no output as a row."""
    prediction = model.predict_distribution(x, samples=samples)
    if not np.isfinite(prediction.mean).all():
        return None
    if not isinstance(prediction, ClassPrediction):
        return y.reshape(prediction.mean.shape), prediction
    mean, entropy, information = vars(prediction).values()
    if model.likelihood.kind == "bernoulli":
        labels = mean.shape[-1]
        entropy, information = (np.repeat(part, labels) / labels for part in (entropy, information))
        mean, y = np.stack([1 - mean, mean], axis=-1), y > 0.5
    elif y.shape == mean.shape:
        y = y.argmax(axis=-1)
    flat = ClassPrediction(mean.reshape(-1, mean.shape[-1]), entropy.ravel(), information.ravel())
    return y.ravel().astype(int), flat


def uncertainty_metrics(y: np.ndarray, prediction: Prediction) -> dict[str, float]:
    """Those of a test set that need no calibration."""
    if isinstance(prediction, ClassPrediction):
        return classification_metrics(y, prediction)
    within = np.abs(probability_below(y, prediction) - 0.5) <= 0.45
    return point_metrics(y, prediction) | {"coverage": float(within.mean())}
