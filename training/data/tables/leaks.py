"""Finds columns that give the target away, and so will not be known when the model is used.

Leaving out an honest column costs much, so a column is left out only on strong evidence: its gaps
follow the outcome, or its values are a copy of the target. One that merely predicts the target very
well is kept, with a warning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import scipy  # which loads `stats` only when it is used

from keras_lbd.training.data.tables.cells import is_missing, value_codes
from keras_lbd.training.data.tables.features import Feature, Roles, is_named_as_id
from keras_lbd.training.data.tables.schema import Column, Schema

_SAMPLE_ROWS = 5_000
_MIN_ROWS = 30
_MIN_OTHER_ROWS = 10  # outside the commonest class
_SIGNIFICANCE = 1e-7  # low enough for thousands of columns
_ROWS_PER_LEVEL = 5  # with fewer, levels match any target by chance
_FILLER_RATIO = 2
_MAX_LEVELS = 12  # more may be customers or products, each of which rightly has one class

# The shares of an outcome's rows that a column must mark, and of the marked rows that must have it.
_SOME, _NEARLY_ALL = 0.3, 0.9
_MAX_STRAY_RATE = 0.03  # how often other rows are marked, relative to the outcome's rows

# The shares of the target's variation that a column explains.
_SUSPECT_SHARE, _CLASS_COPY_SHARE, _NUMBER_COPY_SHARE = 0.98, 0.99, 0.9998


@dataclass(frozen=True)
class Leak:
    """How a column gives a target away, and whether that is sure enough to leave it out."""

    evidence: str
    is_sure: bool = True


def without_leaks(
    features: list[Feature],
    y: np.ndarray,
    training_rows: np.ndarray,
    schema: Schema,
    roles: Roles,
    drop: bool,
) -> tuple[list[Feature], list[str]]:
    """Returns the features with any leaks left out, and a warning for each suspect column.

    Only `training_rows` of the features and of `y` are read. A column is kept if the user gave its
    type, if no other column would be left, or if `drop` is false.
    """
    if not schema.is_supervised:
        return features, []
    targets = list(
        zip(schema.targets, y[training_rows].reshape(len(training_rows), -1).T, strict=True)
    )
    leaks: dict[int, Leak] = {}
    for feature, (part, target) in product(features, targets):
        earlier = leaks.get(feature.position)
        if feature.values is not None and not (earlier and earlier.is_sure):
            values = feature.values[training_rows]
            if leak := _find_leak(values, feature.column, target, part):
                leaks[feature.position] = leak

    dropped = {i for i, leak in leaks.items() if drop and leak.is_sure} - roles.forced_kinds.keys()
    if len(dropped) == sum(feature.values is not None for feature in features):
        dropped = set()
    warnings = [
        _warning(each.column, leaks[each.position], each.position in dropped)
        for each in features
        if each.position in leaks
    ]
    return [
        each.dropped(f"a leak: it {leaks[each.position].evidence}")
        if each.position in dropped
        else each
        for each in features
    ], warnings


def _warning(column: Column, leak: Leak, is_dropped: bool) -> str:
    found = f"Column {column.name!r} {leak.evidence}"
    if is_dropped:
        return (
            f"{found}, so it is left out as a leak. If it will be known when you predict, keep it "
            f"with --type '{column.name}={column.kind}'."
        )
    return (
        f"{found}. If it will not be known when you predict, leave it out with "
        f"--drop '{column.name}'."
    )


def _find_leak(values: np.ndarray, column: Column, y: np.ndarray, target: Schema) -> Leak | None:
    y, gaps = y.astype(int) if target.predicts_classes else y, is_missing(values)
    if gaps.any() and not gaps.all():
        for (marked, state), (outcomes, share) in product(
            ((~gaps, "filled in"), (gaps, "empty")), _outcomes(y, gaps, target)
        ):
            if _marks_an_outcome(marked, outcomes, share):
                return Leak(f"is {state} only for certain values of the target {target.target!r}")

    rows = np.random.default_rng(0).permutation(np.flatnonzero(~gaps))[:_SAMPLE_ROWS]
    if gaps.mean() > 0.5 or np.ptp(y[rows]) == 0:
        return None
    values, y, levels = values[rows], y[rows], value_codes(values[rows], column)
    if not levels.any():
        return None
    if target.predicts_classes:
        is_copy = not is_named_as_id(column.name) and _copies_classes(values, levels, y)
    else:
        is_copy = values.dtype != object and _copies_numbers(values, y)
    is_sure = is_copy and len(y) >= _MIN_ROWS
    if is_sure or _nearly_determines(values, levels, y, target.predicts_classes):
        return Leak(f"all but equals the target {target.target!r}", is_sure)
    return None


def _outcomes(
    y: np.ndarray, gaps: np.ndarray, target: Schema
) -> Iterator[tuple[np.ndarray, float]]:
    """Yields ways to divide the rows by outcome, each with the share that a leak must mark."""
    if target.predicts_classes:
        yield y, _SOME
        return
    # An amount is often 0 unless something happened.
    distinct, counts = np.unique(y, return_counts=True)
    yield (y == distinct[counts.argmax()]).astype(int), _NEARLY_ALL
    # A reason for a delay is given only past some limit.
    for share in (gaps.mean(), 1 - gaps.mean()):
        yield (y > np.quantile(y, share)).astype(int), _NEARLY_ALL


def _marks_an_outcome(marked: np.ndarray, outcomes: np.ndarray, share: float) -> bool:
    """Returns whether `share` of some outcomes' rows are marked, and hardly any other row."""
    rates = np.bincount(outcomes, marked) / np.maximum(np.bincount(outcomes), 1)
    inside = (rates >= share)[outcomes]
    if inside.all() or not inside.any():
        return False
    hits = np.count_nonzero(marked & inside)
    return bool(
        hits >= _NEARLY_ALL * marked.sum()
        and marked[~inside].mean() <= _MAX_STRAY_RATE * marked[inside].mean()
        # The outcomes were chosen by looking, so the test allows for every possible choice.
        and scipy.stats.hypergeom.logsf(hits - 1, len(marked), inside.sum(), marked.sum())
        < np.log(_SIGNIFICANCE) - (len(rates) - 2) * np.log(2)
    )


def _copies_classes(values: np.ndarray, levels: np.ndarray, y: np.ndarray) -> bool:
    """Returns whether the values are the classes under other names, or finer ones."""
    counts = np.bincount(y)
    others, classes = len(y) - counts.max(), np.count_nonzero(counts)
    if others < _MIN_OTHER_ROWS:
        return False
    if levels.max() < min(max(_MAX_LEVELS, 2 * classes), len(y) / _ROWS_PER_LEVEL):
        # Finer values of like frequency may be a true rule, as when a product's type sets its tax
        # class. A leak has a value for "nothing happened", which is far commoner than the rest.
        second, first = np.sort(np.bincount(levels))[-2:]
        is_like_outcome = levels.max() < classes or first >= _FILLER_RATIO * second
        return is_like_outcome and _errors(levels, y) <= 2 * (1 - _CLASS_COPY_SHARE) * others
    # A value such as 0 or "none" may stand where another table would have a gap.
    is_filler = levels == np.bincount(levels).argmax()
    if all(_marks_an_outcome(each, y, _NEARLY_ALL) for each in (is_filler, ~is_filler)):
        return True
    return values.dtype != object and _explained_share(y, values) >= _CLASS_COPY_SHARE


def _copies_numbers(values: np.ndarray, y: np.ndarray) -> bool:
    """Returns whether the values are the target in other units, or one is the other's logarithm."""
    # Ranks come first, because a few huge values can make any two columns correlate.
    if _squared_correlation(*scipy.stats.rankdata([values, y], axis=1)) < _SUSPECT_SHARE:
        return False
    pairs = [(values, y)]
    for first, second in ((values, y), (y, values)):
        pairs += [(np.log(first + shift), second) for shift in (0, 1) if first.min() + shift > 0]
    return any(_squared_correlation(*pair) >= _NUMBER_COPY_SHARE for pair in pairs)


def _nearly_determines(
    values: np.ndarray, levels: np.ndarray, y: np.ndarray, are_classes: bool
) -> bool:
    has_few_levels, is_number = levels.max() < len(y) / _ROWS_PER_LEVEL, values.dtype != object
    if not are_classes:
        shares = [_explained_share(levels, y)] if has_few_levels else []
        if is_number:
            ranks = scipy.stats.rankdata([values, y], axis=1)
            shares += [_squared_correlation(values, y), _squared_correlation(*ranks)]
        return max(shares, default=0) >= _SUSPECT_SHARE
    if not (has_few_levels or is_number):
        return False
    # Against always guessing the commonest class, which is already right often.
    allowed = 2 * (1 - _SUSPECT_SHARE) * (len(y) - np.bincount(y).max())
    if has_few_levels:
        return _errors(levels, y) <= allowed
    # In order of the number, each change of class needs a cut or half an error. That rules out
    # most columns, without fitting a tree.
    changes = np.count_nonzero(np.diff(y[np.argsort(values)])) - len(np.unique(y))
    return changes / 2 <= allowed and _errors(_best_ranges(values, y), y) <= allowed


def _errors(levels: np.ndarray, y: np.ndarray) -> int:
    """Counts the rows that are not of their level's commonest class."""
    counts = pd.DataFrame({"level": levels, "y": y}).value_counts()
    return len(y) - int(counts.groupby("level").max().sum())


def _explained_share(levels: np.ndarray, numbers: np.ndarray) -> float:
    """Returns the share of the numbers' variance that lies between the levels' means."""
    means = np.bincount(levels, numbers) / np.maximum(np.bincount(levels), 1)
    return float(1 - np.var(numbers - means[levels]) / np.var(numbers))


def _squared_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1] ** 2)


def _best_ranges(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Cuts the numbers into as many ranges as there are classes, and gives each row's range."""
    from sklearn.tree import DecisionTreeClassifier  # slow to import, and only for training

    column = values.reshape(-1, 1)
    ranges = max(2, min(len(np.unique(y)), len(y) // _ROWS_PER_LEVEL))
    tree = DecisionTreeClassifier(max_leaf_nodes=ranges, random_state=0)
    return tree.fit(column, y).apply(column)
