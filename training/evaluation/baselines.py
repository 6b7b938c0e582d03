"""Two standard models on a table's own split, which show whether the network is worth it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV

from keras_lbd.models.serving.table_encoder import TableEncoder
from keras_lbd.training.dataset import Rows
from keras_lbd.training.evaluation.class_metrics import probability_metrics

_MOST_LEVELS = 255  # that boosting takes


def score_baselines(
    train: Rows, test: Rows, classes: int, encoder: TableEncoder
) -> dict[str, dict[str, float]]:
    """Scores a linear model and default HistGradientBoosting. With no classes, they regress."""
    is_category = [column.kind == "category" for column in encoder.columns]
    boosting = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(
        categorical_features=is_category, random_state=0
    )
    if classes and np.bincount(train.y).min() < 2:
        boosting.set_params(early_stopping=False)  # its own validation split could not be made
    linear = LogisticRegression(max_iter=300) if classes else RidgeCV()
    scores = {}
    rivals = {"linear": (linear, _without_bins), "boosting": (boosting, _as_numbers)}
    for name, (model, features) in rivals.items():
        try:
            scores[name] = _score(model, train, test, classes, partial(features, encoder))
        except ValueError as error:  # such as a single class; the trained network is still good
            warnings.warn(f"The {name} baseline could not be fitted: {error}", stacklevel=2)
    return scores


def _score(
    model: Any, train: Rows, test: Rows, classes: int, features: Callable[[Any], np.ndarray]
) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(features(train.x), train.y)
    x, y = features(test.x), test.y
    if not classes:
        errors = model.predict(x) - y
        return {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(np.abs(errors).mean())}
    probabilities = np.zeros((len(y), classes))
    probabilities[:, model.classes_] = model.predict_proba(x)
    return probability_metrics(y, probabilities)


def _without_bins(encoder: TableEncoder, x: Any) -> np.ndarray:
    return TableEncoder([replace(each, edges=[]) for each in encoder.columns]).encode(x).numpy()


def _as_numbers(encoder: TableEncoder, x: Any) -> np.ndarray:
    """Gives one number for each cell, with NaN for missing and unseen values."""
    numbers, codes = map(np.asarray, encoder.read(x))
    codes = np.where((codes >= 0) & (codes < _MOST_LEVELS), codes, np.nan)
    names = (column.name for column in (*encoder.measured, *encoder.coded))
    by_name = dict(zip(names, np.hstack([numbers, codes]).T, strict=True))
    return np.column_stack([by_name[column.name] for column in encoder.columns])
