"""Finds the columns of a table that show no relation to its targets.

Bins let a network memorise its training rows by such a column, before the gates have learned to
close it. So these columns get no bins, and their gates start nearly closed. They are not left out,
since the tests can miss a column that matters, and the held-out rows can still open its gate.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc, ndtri

from keras_lbd.models.posthoc.attribution import features_by_column
from keras_lbd.models.tabular.columns import NUMBER
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.data.splits import TrainingRows

# Few useless columns pass by luck, so the choice hardly flatters the rows that calibrate the model.
_FALSE_DISCOVERY_RATE = 0.1
_MAX_ROWS, _MAX_CLASSES, _RANGES, _ROUNDS = 20_000, 20, 8, 3
_MIN_UNRELATED = 8  # fewer do little harm, and are more likely to have a weak effect than none
_JOINT_SIGNIFICANCE = 0.001
_MAX_PAIR_PRODUCTS = 4e9
_MAX_EXPLAINING = 16  # columns whose effects a round takes out of the targets


def screened(rows: TrainingRows) -> TrainingRows:
    """Returns the rows with their unrelated columns named, and without those columns' bins."""
    encoder = rows.encoder
    assert isinstance(encoder, TableEncoder)
    sample = np.arange(len(rows.raw))[:: len(rows.raw) // _MAX_ROWS + 1]
    levels, is_bin = {}, np.concatenate([each.encoder.bins(each) for each in encoder.columns])
    for column, own in zip(encoder.read_order, features_by_column(encoder.owners()), strict=True):
        x = rows.features[np.ix_(sample, own[~is_bin[own]])]
        if column.encoder is NUMBER:  # its value, and a flag if it has gaps
            ranges = np.searchsorted(np.quantile(x[:, 0], np.arange(1, _RANGES) / _RANGES), x[:, 0])
            levels[column.name] = np.where(x[:, 1:].any(axis=1), _RANGES, ranges), x[:, 0]
        elif column.encoder.has_levels and x.size and not column.effects:
            levels[column.name] = np.where(x.any(axis=1), x.argmax(axis=1) + 1, 0), x[:, 0]
    if len(levels) < _MIN_UNRELATED:
        return rows
    targets = _targets(rows.raw.y[sample], list(rows.classes_by_target.values()))
    is_related = are_related(list(levels.values()), targets)
    unrelated = {name for name, related in zip(levels, is_related, strict=True) if not related}
    if not _MIN_UNRELATED <= len(unrelated) < len(encoder.columns):
        return rows
    columns = [replace(x, edges=[]) if x.name in unrelated else x for x in encoder.columns]
    is_unrelated = np.array([x.name in unrelated for x in encoder.read_order])[encoder.owners()]
    features = rows.features[:, ~(is_bin & is_unrelated)]
    return replace(rows, encoder=TableEncoder(columns), features=features, unrelated=unrelated)


def are_related(
    columns: Sequence[tuple[np.ndarray, np.ndarray]], targets: np.ndarray
) -> np.ndarray:
    """Tests each column against what the related ones leave unexplained, over a few rounds.

    Args:
        columns: Each one's level for every row, and its number, or 1 for its first category.
        targets: `(rows, targets)`.
    """
    residuals, is_related = targets - targets.mean(axis=0), np.zeros(len(columns), bool)
    is_explained, p_values = is_related.copy(), np.ones(len(columns))
    values = _standardised(np.column_stack([x for _, x in columns]))
    for number in range(1, _ROUNDS + 1):
        # A column may change the size of the errors, and not their mean.
        sizes = np.apply_along_axis(_normal_scores, 0, np.abs(residuals))
        tested = _standardised(np.hstack([_clipped(residuals), sizes]))
        for index in np.flatnonzero(~is_related).tolist():
            found = _p_value(columns[index][0], values[:, index], tested)
            p_values[index] = min(p_values[index], found)
        if number == _ROUNDS:
            p_values = np.minimum(p_values, _pair_p_values(values, _clipped(residuals)))
        order = np.argsort(p_values)
        # The procedure of Benjamini and Hochberg (1995).
        bounds = _FALSE_DISCOVERY_RATE * np.arange(1, len(order) + 1) / len(order)
        is_related[order[: np.flatnonzero(p_values[order] <= bounds).max(initial=-1) + 1]] = True
        is_explained[order[(is_related & ~is_explained)[order]][:_MAX_EXPLAINING]] = True
        for index in order[is_explained[order]].tolist() * 2:  # as in backfitting
            residuals = _unexplained(residuals, columns[index][0], values[:, [index]])
    return is_related | _matter_together(values[:, ~is_related], targets)


def _matter_together(values: np.ndarray, targets: np.ndarray) -> bool:
    """Returns whether the columns' trends, each too weak to show by itself, add up to a signal."""
    squares = np.square(values.T @ _standardised(_clipped(targets))).sum(axis=0) / len(values)
    p_value = chdtrc(max(values.shape[1], 1), squares.max()) * len(squares)
    return bool(p_value < _JOINT_SIGNIFICANCE)


def _p_value(levels: np.ndarray, values: np.ndarray, targets: np.ndarray) -> float:
    """Returns the smallest p-value of a trend or of unequal means, times the number of tests."""
    means, counts = _level_means(levels, targets)
    p_values = chdtrc(max(np.count_nonzero(counts) - 1, 1), counts @ np.square(means))
    p_values = np.append(p_values, chdtrc(1, np.square(values @ targets) / len(values)))
    return float(p_values.min() * len(p_values))


def _pair_p_values(values: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Tests each column's product with every other, for those that matter only together."""
    count, tests = values.shape[1], min(residuals.shape[1], 3)
    step = int(len(values) * count**2 * tests / _MAX_PAIR_PRODUCTS) + 1
    values, scores = values[::step].astype("float32"), np.zeros(count)
    for residual in residuals[::step, :tests].T.astype("float32"):
        weighted = values * residual[:, None]
        squares = np.square(weighted.T @ values) / (np.square(weighted).T @ values**2 + 1e-12)
        np.fill_diagonal(squares, 0)
        scores = np.maximum(scores, squares.max(axis=1))
    return chdtrc(1, scores) * max(count - 1, 1) * tests


def _unexplained(targets: np.ndarray, levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns what is left of the targets after a straight line in `values` within each level."""
    targets, values = (x - _level_means(levels, x)[0][levels] for x in (targets, values))
    products, squares = (_level_means(levels, values * x)[0] for x in (targets, values))
    return targets - values * (products / (squares + 1e-9))[levels]


def _clipped(x: np.ndarray) -> np.ndarray:
    """Keeps a few outliers from drowning the rest."""
    low, high = np.quantile(x, [0.005, 0.995], axis=0)
    return np.where(high > low, np.clip(x, low, high), x)


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-12)


def _level_means(levels: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = np.bincount(levels)
    sums = np.column_stack([np.bincount(levels, target) for target in targets.T])
    return sums / np.maximum(counts, 1)[:, None], counts


def _targets(y: np.ndarray, classes: Sequence[Sequence[str]]) -> np.ndarray:
    """Returns a column for each number, and one of 0 and 1 for each class or group of classes."""
    parts = []
    for names, values in zip(classes, y.reshape(len(y), -1).T, strict=True):
        if names:
            ranks = np.argsort(-np.bincount(values.astype(int)), kind="stable").argsort()
            groups = ranks[values.astype(int), None] % _MAX_CLASSES
            parts.append(groups == np.unique(groups)[: None if len(names) > 2 else 1])
        else:
            parts.append(values[:, None])
    return np.hstack(parts, dtype="float64")


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Returns values of the same order that are normally distributed, so that no outlier counts."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ndtri((np.cumsum(counts) - counts / 2) / len(values))[inverse]
