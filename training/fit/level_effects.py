"""Target encoding, which gives a column of thousands of categories a few features.

A level's effect is how far its rows' targets lie from what the other columns suggest, shrunk
towards 0 the fewer rows it has, as in a model with random intercepts. A level that training never
saw has the effect 0. Each training row is encoded with effects that were estimated without it
(cross-fitting), so that the network trusts them only as far as they hold for new rows.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy  # which loads `stats` only when it is used

from keras_lbd.models.tabular.columns import MAX_ONE_HOT_LEVELS
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.data.dataset import Dataset, Rows

_MIN_ONE_HOT_ROWS = 100  # enough to learn how a level changes what the other columns mean
_MAX_CLASS_EFFECTS, _MAX_COMPONENTS = 32, 8
_FOLDS, _ROUNDS = 10, 3
_MAX_RIDGE_ROWS, _RIDGE_PENALTY = 30_000, 10.0
_MIN_BETWEEN = 1e-6  # keeps a known level's effect from being exactly 0, as an unseen one's is


def with_blank_effects(
    encoder: TableEncoder, dataset: Dataset, names: Collection[str]
) -> TableEncoder:
    """Returns an encoder in which the named columns have effects, which are all 0 for now."""
    width = _MAX_COMPONENTS if dataset.task == "density" else standard_targets(dataset).shape[1]
    blank = {}
    for column, codes in zip(encoder.coded, _codes(encoder, dataset.train).T, strict=True):
        if column.name in names:
            common = int(np.sum(np.bincount(codes[codes >= 0]) >= _MIN_ONE_HOT_ROWS))
            blank[column.name] = replace(
                column,
                one_hot_levels=min(common, MAX_ONE_HOT_LEVELS),
                effects=[[0.0] * width] * len(column.levels),
            )
    return TableEncoder([blank.get(column.name, column) for column in encoder.columns])


def fit_effects(encoder: TableEncoder, dataset: Dataset, features: np.ndarray) -> TableEncoder:
    """Returns the encoder with its effects fitted, and writes cross-fitted ones into `features`."""
    rows, owners = dataset.train, encoder.owners()
    chosen = [index for index, column in enumerate(encoder.coded) if column.effects]
    if not chosen:
        return encoder
    columns, codes = [encoder.coded[i] for i in chosen], _codes(encoder, rows).T[chosen]
    sizes = [len(column.levels) for column in columns]
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights / rows.weights.mean()
    is_other = ~np.isin(owners, np.add(chosen, len(encoder.measured))) & ~encoder.is_text()

    if dataset.task == "density":
        residuals = _components(features, is_other)
    else:
        ridge, targets = Ridge(features, is_other, weights), standard_targets(dataset)
        residuals = targets - ridge.fitted(targets)
        for _ in range(_ROUNDS):
            tables = _backfit(codes, sizes, residuals, weights)
            explained = sum(table[own] for table, own in zip(tables, codes, strict=True))
            residuals = targets - ridge.fitted(targets - explained)

    places = [encoder.effect_positions(column.name) for column in columns]
    folds = cross_fitting_folds(rows)
    for fold in np.unique(folds):
        held = np.flatnonzero(folds == fold)
        tables = _backfit(codes, sizes, residuals, weights * (folds != fold))
        for table, own, place in zip(tables, codes, places, strict=True):
            features[np.ix_(held, place)] = table[own[held]]
    is_numeric = dataset.task != "density" and not any(dataset.classes_by_target.values())
    fitted, tables = {}, _backfit(codes, sizes, residuals, weights)
    for column, table, own in zip(columns, tables, codes, strict=True):
        share = np.average(np.square(table[own]), axis=0, weights=weights).max()
        fitted[column.name] = replace(
            column,
            effects=[[float(f"{x:.4g}") for x in level] for level in table[:-1]],
            explained_share=float(share) if is_numeric else 0.0,
        )
    return TableEncoder([fitted.get(column.name, column) for column in encoder.columns])


def shrunk_means(codes: np.ndarray, levels: int, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each level's posterior mean of `y`, under a normal prior that is centred on 0.

    The variances within and between levels are estimated by the method of moments. Rows with a
    negative code or a weight of 0 are ignored.
    """
    used = (codes >= 0) & (weights > 0)
    codes, y, weights = codes[used], y[used], weights[used]
    totals = np.bincount(codes, weights, levels)
    seen = totals > 0
    if not seen.any():
        return np.zeros(levels)
    totals[~seen] = 1
    means = np.bincount(codes, weights * y, levels) / totals
    # The variance of each mean, as a multiple of one row's.
    shares = np.bincount(codes, weights**2, levels) / totals**2
    freedom = np.sum((totals * (1 - shares))[seen])
    if freedom < 1e-9:
        return np.zeros(levels)
    noise = shares * (weights @ np.square(y - means[codes])) / freedom
    between = np.average((means**2 - noise)[seen], weights=1 / shares[seen])
    between = max(between, _MIN_BETWEEN)
    return means * between / (between + noise)


class Ridge:
    """A ridge regression on the features in a mask, which is fitted on a sample of the rows."""

    def __init__(self, features: np.ndarray, is_used: np.ndarray, weights: np.ndarray) -> None:
        self._features, self._is_used = features, is_used
        self._sample = np.random.default_rng(0).permutation(len(features))[:_MAX_RIDGE_ROWS]
        self._weights = weights[self._sample]
        x = features[np.ix_(self._sample, is_used)]
        self._centre = np.average(x, axis=0, weights=self._weights).astype("float32")
        self._x = (x - self._centre) * np.sqrt(self._weights, dtype="float32")[:, None]
        self._gram = self._x.T @ self._x + _RIDGE_PENALTY * np.eye(x.shape[1])

    def fitted(self, targets: np.ndarray) -> np.ndarray:
        """Fits `(rows, targets)`, and returns the predictions for all rows."""
        y = targets[self._sample]
        mean = np.average(y, axis=0, weights=self._weights)
        scaled = ((y - mean) * np.sqrt(self._weights)[:, None]).astype("float32")
        slopes = np.zeros((len(self._is_used), y.shape[1]), "float32")
        slopes[self._is_used] = np.linalg.solve(self._gram, self._x.T @ scaled)
        return self._features @ slopes + (mean - self._centre @ slopes[self._is_used])


def _backfit(
    codes: np.ndarray, sizes: list[int], y: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Returns each column's `(levels + 1, targets)` effects, whose last row is for no level.

    The columns take turns to explain what the others leave over.
    """
    tables, left = [np.zeros((size + 1, y.shape[1])) for size in sizes], y.copy()
    for _ in range(_ROUNDS if len(sizes) > 1 else 1):
        for table, own in zip(tables, codes, strict=True):
            left += table[own]
            means = [shrunk_means(own, len(table) - 1, each, weights) for each in left.T]
            table[:-1] = np.transpose(means)
            left -= table[own]
    return tables


def standard_targets(dataset: Dataset) -> np.ndarray:
    """Returns `(rows, targets)` of standardised numbers, whose means describe a level."""
    y, parts = dataset.train.y.reshape(len(dataset.train), -1), []
    for classes, values in zip(dataset.classes_by_target.values(), y.T, strict=True):
        if not classes:
            # Normal scores tell small values apart where the target is skewed, and resist outliers.
            scores = scipy.stats.norm.ppf(scipy.stats.rankdata(values) / (len(values) + 1))
            parts += [np.clip(values, *np.quantile(values, [0.001, 0.999])), scores]
        elif len(classes) <= _MAX_CLASS_EFFECTS:
            parts += [values == index for index in range(len(classes) == 2, len(classes))]
        else:
            random = np.random.default_rng(0).normal(size=(_MAX_CLASS_EFFECTS, len(classes)))
            parts += list(random[:, values.astype(int)])
    targets = np.column_stack(parts).astype("float64")
    spreads = targets.std(axis=0)
    return (targets - targets.mean(axis=0)) / np.where(spreads > 0, spreads, 1)


def _components(features: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Returns the other columns' principal components, which describe levels without a target."""
    sample = features[:: len(features) // _MAX_RIDGE_ROWS + 1, is_used]
    centre = sample.mean(axis=0)
    leading = np.linalg.eigh((sample - centre).T @ (sample - centre))[1][:, ::-1][
        :, :_MAX_COMPONENTS
    ]
    axes = np.zeros((len(is_used), _MAX_COMPONENTS), "float32")
    axes[is_used, : leading.shape[1]] = leading
    return (features @ axes - centre @ axes[is_used]).astype("float64")


def cross_fitting_folds(rows: Rows) -> np.ndarray:
    """Returns each row's fold. A group stays together, and rows in time form blocks."""
    groups = np.arange(len(rows)) if rows.groups is None else rows.groups
    if rows.ordered:
        return np.searchsorted(np.sort(groups), groups) * _FOLDS // len(rows)
    numbers = pd.factorize(groups)[0]
    return np.random.default_rng(0).permutation(numbers.max() + 1)[numbers] % _FOLDS


def _codes(encoder: TableEncoder, rows: Rows) -> np.ndarray:
    """Returns the levels' codes, with -1 for none, which picks a table of effects' last row."""
    assert isinstance(rows.x, dict)
    return np.maximum(TableEncoder(encoder.coded).read(rows.x).codes, -1)
