"""Error and coverage among the rows that share a category, or a range of a number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_lbd.training.evaluation.advice import SUBSET_SIGNIFICANCE, falls_short
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.scores import Weights, average, effective_rows
from keras_lbd.training.explain.columns import Cells
from keras_lbd.training.explain.importance import Scored

_MOST_LEVELS, _QUANTILES, _MOST_NAMED = 12, 4, 3
_MIN_NAMED_ROWS = 3  # a rarer category may identify a person, and slices go on the card


@dataclass(frozen=True)
class Slice:
    """Some of the rows. `metrics` has their error, and the share that their intervals cover."""

    column: str
    value: str
    rows: int
    metrics: dict[str, float]


def slices_of(
    cells: Mapping[str, Cells],
    heads: Sequence[Head],
    targets: Sequence[Scored],
    predictions: Sequence[Any],
    weights: Weights,
) -> list[Slice]:
    """Scores each slice of each of the columns."""
    outcomes = []
    for head, target, prediction in zip(heads, targets, predictions, strict=True):
        means = prediction.mean.reshape(len(target.y), -1)
        losses = target.losses(np.arange(len(target.y)), means)
        covered = target.metrics.covered(target.y, prediction, head.calibration.level)
        outcomes.append((head, target.metrics, losses, covered))

    def scored(rows: np.ndarray) -> dict[str, float]:
        found, own = {}, None if weights is None else weights[rows]
        for head, metrics, losses, covered in outcomes:
            found[head.named(metrics.ERROR)] = float(metrics.error_of(average(losses[rows], own)))
            if covered is not None:
                found[head.named("coverage")] = average(covered[rows], own)
        return found

    return [
        Slice(name, value, int(rows.sum()), scored(rows))
        for name, column in cells.items()
        for value, rows in _groups(column)
        if rows.any()
    ]


def slice_warnings(slices: Sequence[Slice], heads: Sequence[Head], weights: Weights) -> list[str]:
    """Warns of the slices whose coverage is short by more than chance explains."""
    warnings, significance = [], SUBSET_SIGNIFICANCE / max(len(slices) * len(heads), 1)
    row_worth = 1 if weights is None else effective_rows(len(weights), weights) / len(weights)
    for head in heads:
        name, level = head.named("coverage"), head.calibration.level
        short = sorted(
            (each.metrics[name], each.column, each.value)
            for each in slices
            if falls_short(
                each.metrics.get(name, 1), row_worth * each.rows, head.calibration, significance
            )
        )
        if not short:
            continue
        where = ", ".join(f"{x:.0%} where {c} is {value}" for x, c, value in short[:_MOST_NAMED])
        what = "prediction sets" if head.class_names else "intervals"
        is_constant = head.likelihood.kind in ("gaussian", "student_t")
        fix = "Try --likelihood heteroscedastic." if is_constant else "Rely on them less there."
        of_target = f" for {head.name!r}" if head.name else ""
        warnings.append(f"The {level * 100:g}% {what}{of_target} cover only {where}. {fix}")
    return warnings


def _groups(cells: Cells) -> Iterator[tuple[str, np.ndarray]]:
    """Names each slice of a column, and says which rows are in it."""
    if cells.order is None:
        codes = cells.levels().factorize()[0]
        counts = np.bincount(codes)
        commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        named = commonest[counts[commonest] >= _MIN_NAMED_ROWS]
        for code in named:
            yield cells.text(int(np.argmax(codes == code))), codes == code
        yield "any other", ~np.isin(codes, named)
        return
    order, is_known = cells.order, ~np.isnan(cells.order)
    ends = np.unique(order[is_known])
    if len(ends) > _MOST_LEVELS:
        shares = np.arange(1, _QUANTILES + 1) / _QUANTILES
        ends = np.unique(np.quantile(order[is_known], shares, method="inverted_cdf"))
    for start, end in zip([-np.inf, *ends], ends, strict=False):
        rows = (start < order) & (order <= end)
        first, last = (cells.text(int(np.argmax(order == x))) for x in (order[rows].min(), end))
        yield first if first == last else f"{first} to {last}", rows
    yield "missing", ~is_known
