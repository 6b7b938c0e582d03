"""Finds slices of the rows on which a model's error is high, or on which it misses a class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import scipy  # which loads `stats` only when it is used

from keras_lbd.training.evaluation.diagnostics import SUBSET_SIGNIFICANCE
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.metrics import Weights, average

MAX_NAMED = 3  # slices in one warning

_MIN_ROWS = 5
_MIN_LOSS_RATIO, _MIN_RECALL_GAP = 2, 0.25  # between a weak slice and the other rows
_MIN_LOG_LOSS_GAP = 0.2  # in nats; twice a tiny log loss is still tiny
_MAX_CLASSES = 100


@dataclass(frozen=True)
class Outcomes:
    """How one output fared on each row.

    Attributes:
        metrics: The module that scores it.
        covered: Whether the interval or set holds the truth, if the model has any.
        correct: Whether the likeliest class is the true one, if the target is a class.
    """

    head: Head
    metrics: ModuleType
    y: np.ndarray
    losses: np.ndarray
    covered: np.ndarray | None
    correct: np.ndarray | None

    def error(self, rows: np.ndarray, weights: Weights) -> float:
        """Returns the RMSE or the log loss of the rows in a mask."""
        return float(self.metrics.error_of(mean_of(self.losses, rows, weights)))

    def classes(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the name and a mask of each class, the commonest first."""
        if self.correct is not None:
            counts = np.bincount(self.y)
            for index in np.argsort(-counts, kind="stable")[:_MAX_CLASSES]:
                yield str(self.head.class_names[index]), self.y == index

    def recalls(self, rows: np.ndarray, weights: Weights) -> dict[str, float]:
        """Returns the recall of each class that the rows in a mask have."""
        return {
            self.head.named(name): mean_of(np.asarray(self.correct), rows & members, weights)
            for name, members in self.classes()
            if (rows & members).any()
        }


@dataclass(frozen=True)
class _Test:
    """A slice set against the other rows. `finding` is empty if they barely differ."""

    column: str
    opening: str
    finding: str
    p_value: float


def mean_of(values: np.ndarray, rows: np.ndarray, weights: Weights) -> float:
    """Returns the weighted mean of the values in a mask."""
    return average(values[rows], None if weights is None else weights[rows])


def weak_slices(
    masks: Sequence[tuple[str, str, np.ndarray]], outcomes: Sequence[Outcomes], weights: Weights
) -> tuple[list[str], list[str]]:
    """Returns warnings of high errors and low recalls, and the columns that the warnings name.

    `masks` has each slice's column, name and rows. All tests share one significance level, by
    Bonferroni's correction.
    """
    tests = [
        test
        for each in outcomes
        for tests_of in (_error_tests, _recall_tests)
        for test in tests_of(masks, each, weights)
    ]
    by_opening: dict[str, list[_Test]] = {}
    for test in sorted(tests, key=lambda test: test.p_value):
        if test.finding and test.p_value < SUBSET_SIGNIFICANCE / len(tests):
            by_opening.setdefault(test.opening, []).append(test)
    warnings = [
        f"{opening} {'; '.join(test.finding for test in found[:MAX_NAMED])}. Rely on it less "
        "there, or add rows or columns that tell such cases apart."
        for opening, found in by_opening.items()
    ]
    return warnings, [test.column for found in by_opening.values() for test in found[:MAX_NAMED]]


def _error_tests(
    masks: Sequence[tuple[str, str, np.ndarray]], outcomes: Outcomes, weights: Weights
) -> Iterator[_Test]:
    """Uses the Mann-Whitney test, because a few large losses would mislead a test of means."""
    losses, count = outcomes.losses, len(outcomes.losses)
    ranks = scipy.stats.rankdata(losses)
    opening = f"The model's {outcomes.head.named(outcomes.metrics.ERROR)} is"
    for column, value, rows in masks:
        size = int(rows.sum())
        if min(size, count - size) < _MIN_ROWS:
            continue
        loss, other_loss = mean_of(losses, rows, weights), mean_of(losses, ~rows, weights)
        is_slight = outcomes.correct is not None and loss < other_loss + _MIN_LOG_LOSS_GAP
        if is_slight or loss <= _MIN_LOSS_RATIO * other_loss:
            yield _Test(column, opening, "", 1.0)
            continue
        spread = np.sqrt(ranks.var() * (count - size) / (size * (count - 1)))
        p_value = scipy.stats.norm.sf((ranks[rows].mean() - ranks.mean()) / spread)
        here, elsewhere = outcomes.error(rows, weights), outcomes.error(~rows, weights)
        finding = f"{here:.4g} where {column} is {value}, against {elsewhere:.4g} elsewhere"
        yield _Test(column, opening, finding, p_value)


def _recall_tests(
    masks: Sequence[tuple[str, str, np.ndarray]], outcomes: Outcomes, weights: Weights
) -> Iterator[_Test]:
    """Uses Fisher's exact test on the rows of each class."""
    of_target = f"For {outcomes.head.name!r}, the" if outcomes.head.name else "The"
    opening = f"{of_target} model finds only"
    for name, members in outcomes.classes():
        correct = np.asarray(outcomes.correct)[members]
        own = None if weights is None else weights[members]
        for column, value, mask in masks:
            rows = mask[members]
            size = int(rows.sum())
            if min(size, len(rows) - size) < _MIN_ROWS:
                continue
            here, elsewhere = mean_of(correct, rows, own), mean_of(correct, ~rows, own)
            if here > elsewhere - _MIN_RECALL_GAP:
                yield _Test(column, opening, "", 1.0)
                continue
            p_value = scipy.stats.hypergeom.cdf(correct[rows].sum(), len(rows), correct.sum(), size)
            finding = (
                f"{here:.0%} of the class {name!r} where {column} is {value}, against "
                f"{elsewhere:.0%} elsewhere"
            )
            yield _Test(column, opening, finding, p_value)
