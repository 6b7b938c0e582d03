"""Fits a linear model and gradient boosting on a table's own split, to compare the network with."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from threadpoolctl import threadpool_limits

from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.data.dataset import Inputs, Rows, count_rows

_MAX_LEVELS = 255  # that boosting takes


def predict_baselines(
    train: Rows, x: Inputs, classes: int, encoder: TableEncoder, encoded: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Returns the probabilities of a linear model and of default HistGradientBoosting for `x`.

    With no classes, they predict values. `encoded` are the training rows' features, from which
    both take the cross-fitted effects of any text, or column with many categories. Boosting is left
    out if a text has no effects, since trees cannot use its thousands of features.
    """
    with_effects = (x for x in encoder.read_order if x.effects or x.cross_fitted_width)
    places = [i for each in with_effects for i in encoder.effect_positions(each.name)]
    effects = [np.empty((count_rows(each), 0), "float32") for each in (train.x, x)]
    if places and encoded is not None:
        effects = [encoded[:, places], encoder.encode(x).numpy()[:, places]]
    is_category = [column.encoder.allows_unseen for column in encoder.columns]
    is_category += [False] * effects[0].shape[1]
    boosting = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(
        categorical_features=is_category, random_state=0
    )
    if classes and np.bincount(train.y).min() < 2:
        boosting.set_params(early_stopping=False)  # its own validation split could not be made
    linear = LogisticRegression(max_iter=300) if classes else RidgeCV()
    predictions = {}
    baselines = {"linear": (linear, _without_bins), "boosting": (boosting, _as_numbers)}
    if any(each.width > 1 and not each.cross_fitted_width for each in encoder.texts):
        del baselines["boosting"]
    for name, (model, features) in baselines.items():
        known, new = (
            np.hstack([features(encoder, rows), own])
            for rows, own in zip((train.x, x), effects, strict=True)
        )
        try:
            predictions[name] = _predict(model, replace(train, x=known), new, classes)
        except ValueError as error:  # such as a single class; the trained network is still good
            warnings.warn(f"The {name} baseline could not be fitted: {error}", stacklevel=2)
    return predictions


# OpenMP's threads wait for each other by spinning, which on a busy machine takes many minutes.
@threadpool_limits.wrap(limits=1, user_api="openmp")
def _predict(model: Any, train: Rows, x: np.ndarray, classes: int) -> np.ndarray:
    weights = None if train.weights is None else train.weights / train.weights.mean()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(train.x, train.y, sample_weight=weights)
    if not classes:
        return model.predict(x)
    probabilities = np.zeros((len(x), classes))
    probabilities[:, model.classes_] = model.predict_proba(x)
    return probabilities


def _without_bins(encoder: TableEncoder, x: Any) -> np.ndarray:
    plain = TableEncoder([replace(each, edges=[], effects=[]) for each in encoder.columns])
    # A text's effects are a linear model of it already, and are added in their cross-fitted form.
    unused = [plain.positions(x.name)[: x.width] for x in plain.texts if x.cross_fitted_width]
    return np.delete(plain.encode(x).numpy(), np.concatenate([np.arange(0), *unused]), axis=1)


def _as_numbers(encoder: TableEncoder, x: Any) -> np.ndarray:
    """Returns one number for each cell, with NaN for missing and unseen values."""
    numbers, codes, _ = map(np.asarray, encoder.read(x, cell_features=False))
    limits = [min(column.one_hot_width, _MAX_LEVELS) for column in encoder.coded]
    codes = np.where((codes >= 0) & (codes < limits), codes, np.nan)
    names = (column.name for column in encoder.read_order)
    by_name = dict(zip(names, np.hstack([numbers, codes]).T, strict=True))
    return np.column_stack([by_name[column.name] for column in encoder.columns])
