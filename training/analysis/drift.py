"""Tests a batch of rows for drift from the training rows, and plots what changed most."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # which loads `stats` only when it is used

from keras_lbd.models.encoders import Encoder
from keras_lbd.models.posthoc.drift import (
    GAP,
    OTHER,
    Cells,
    Histogram,
    Levels,
    Reference,
    array_columns,
)
from keras_lbd.models.tabular.columns import ColumnEncoding
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.vocabulary import MISSING, gap_code
from keras_lbd.training.data.dataset import Inputs
from keras_lbd.training.evaluation.plots import Axes, Figure, blank_figure, plain

_MIN_ROWS, _MAX_SKEW = 20, 0.05  # for a sum of ranks to be normal far into its tails
_SHIFT_PART, _SPREAD_PART, _CELLS_PART = 0.5, 0.2, 0.3  # of a column's chance of a false alarm

# A model meets every batch with the same sample of training rows, which may be an unlucky one.
# At this level, false alarms stay under 5% for nearly every model, and not just on average.
FALSE_ALARMS = 0.01

_MIN_NOTED_SHIFT = 0.1  # in standard deviations

Columns = dict[str, np.ndarray | Levels]

_MAX_PANELS, _PANELS_ACROSS = 6, 3
_MAX_BARS = 9


@dataclass(frozen=True)
class Finding:
    """The result of one drift test. Its p-value is corrected for the number of tests."""

    name: str
    is_column: bool
    training: Histogram
    batch: Histogram
    p_value: float

    @property
    def drifted(self) -> bool:
        """Whether the change is more than chance."""
        return self.p_value < FALSE_ALARMS

    @property
    def effect(self) -> float:
        """The largest change in the share of rows in one bin, or below one value."""
        change = self.batch.shares - self.training.shares
        below = np.cumsum(change[1:]) if self.training.edges else np.empty(0)
        return float(np.abs([*change, *below]).max())

    @property
    def shift(self) -> float | None:
        """The change in the mean, in standard deviations of the training rows."""
        if self.training.mean is None or self.batch.mean is None or not self.training.spread:
            return None
        return (self.batch.mean - self.training.mean) / self.training.spread

    @property
    def change(self) -> str:
        """A few words on what changed most."""
        old, new = self.training.shares, self.batch.shares
        cell = int(np.abs(new - old).round(6).argmax())
        if cell and self.shift is not None and abs(self.shift) >= _MIN_NOTED_SHIFT:
            return f"mean {self.training.mean:.5g} -> {self.batch.mean:.5g} ({self.shift:+.1f} sd)"
        return f"{self.training.labels[cell]}: {old[cell]:.1%} -> {new[cell]:.1%}"

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that `--json` shows."""
        names = ("name", "is_column", "drifted", "p_value", "effect", "shift", "change")
        return {name: getattr(self, name) for name in names}


class Comparison:
    """Counts a batch into the reference's bins, in memory that does not grow with the batch."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._columns = {name: each.emptied() for name, each in reference.columns.items()}
        self._answers = {name: each.emptied() for name, each in reference.answers.items()}

    def add(self, columns: Mapping[str, Cells], answers: Mapping[str, Cells]) -> None:
        """Counts a chunk of rows."""
        self._columns = {name: each.plus(columns[name]) for name, each in self._columns.items()}
        self._answers = {name: each.plus(answers[name]) for name, each in self._answers.items()}

    def findings(self, rows: int, flagged: int, usual_share: float) -> list[Finding]:
        """Runs all tests, given how many rows were unfamiliar. The largest drifts come first."""
        reference = self.reference
        tests = [(name, True, old, self._columns[name]) for name, old in reference.columns.items()]
        tests += [
            (name, False, old, self._answers[name]) for name, old in reference.answers.items()
        ]
        p_values = [p_value(old, new) for _, _, old, new in tests]

        # The networks of an ensemble differ a little in their share, hence twice the usual one.
        judged = reference.judged_rows
        allowed = math.ceil(min(2 * usual_share, (1 + usual_share) / 2) * judged)
        p_values.append(more_often_p_value(allowed, judged, flagged, rows))
        usual = _flagged(round(usual_share * 10**6), 10**6)
        tests.append(("unfamiliar", False, usual, _flagged(flagged, rows)))

        corrected = holm(p_values).tolist()
        found = [Finding(*test, p) for test, p in zip(tests, corrected, strict=True)]
        return sorted(found, key=lambda each: (not each.drifted, -each.effect))


def columns_of(x: Inputs, encoder: Encoder | None, values: TableValues | None) -> Columns:
    """Returns a table's columns, an array's features, or images' brightness and contrast."""
    if isinstance(encoder, TableEncoder) and values is not None:
        numbers = zip(encoder.measured, np.asarray(values.numbers).T, strict=True)
        codes = zip(encoder.coded, np.asarray(values.codes).T, strict=True)
        columns: Columns = {column.name: cells for column, cells in numbers}
        return columns | {column.name: _levels(column, cells) for column, cells in codes}
    return dict(array_columns(np.asarray(x)))


def worst_columns(findings: Sequence[Finding]) -> Figure:
    """Plots the batch beside the training rows, for the first few findings."""
    shown = sorted(findings, key=lambda each: (not each.drifted, not each.is_column))[:_MAX_PANELS]
    down, across = math.ceil(len(shown) / _PANELS_ACROSS), min(len(shown), _PANELS_ACROSS)
    figure = blank_figure(figsize=(4.2 * across, 3.2 * down + 0.5), dpi=110, layout="constrained")
    for number, finding in enumerate(shown, start=1):
        _draw(figure.add_subplot(down, across, number), finding)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def p_value(training: Histogram, batch: Histogram) -> float:
    """Tests for a change in any one bin and, for numbers, in their location and their spread."""
    old, new = np.array(training.counts), np.array(batch.counts)
    if training.levels:
        return exact_p_value(old, old.sum(), new, new.sum())
    pooled = (old + new)[1:]
    ranks = (np.cumsum(pooled) - pooled / 2) / max(pooled.sum(), 1)
    return min(
        _rank_p_value(old[1:], new[1:], ranks) / _SHIFT_PART,
        _rank_p_value(old[1:], new[1:], np.abs(ranks - 0.5)) / _SPREAD_PART,
        exact_p_value(_with_tails(old), old.sum(), _with_tails(new), new.sum()) / _CELLS_PART,
        1.0,
    )


def exact_p_value(old: np.ndarray, old_rows: int, new: np.ndarray, new_rows: int) -> float:
    """Runs Fisher's test on each count, both ways, with Bonferroni's correction."""
    drawn = old_rows + new_rows, old + new, old_rows
    tails = np.minimum(
        scipy.stats.hypergeom.cdf(old, *drawn), scipy.stats.hypergeom.sf(old - 1, *drawn)
    )
    return float(np.minimum(2 * len(old) * np.nan_to_num(tails, nan=1).min(), 1))


def more_often_p_value(old: int, old_rows: int, new: int, new_rows: int) -> float:
    """Runs Fisher's one-sided test of whether a count has become a larger share of the rows."""
    return float(scipy.stats.hypergeom.cdf(old, old_rows + new_rows, old + new, old_rows))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Corrects p-values for multiple testing by Holm's method, which allows any dependence."""
    order = np.argsort(p_values)
    stepped = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(stepped), 1)[np.argsort(order)]


def _with_tails(counts: np.ndarray) -> np.ndarray:
    """Returns the bins' counts, followed by the cumulative count up to each edge."""
    return np.concatenate([counts, np.cumsum(counts[1:])[1:-2]])


def _rank_p_value(old: np.ndarray, new: np.ndarray, scores: np.ndarray) -> float:
    """Compares the two mean scores. With ranks as scores, this is the Mann-Whitney test."""
    fewer, rows = min(old.sum(), new.sum()), old.sum() + new.sum()
    if fewer < _MIN_ROWS:
        return 1.0
    scores = scores - np.average(scores, weights=old + new)
    variance, third = (np.average(scores**power, weights=old + new) for power in (2, 3))
    if variance < 1e-12 or abs(third) / variance**1.5 > _MAX_SKEW * math.sqrt(fewer):
        return 1.0
    error = math.sqrt(variance * old.sum() * new.sum() / (rows - 1))
    return float(2 * scipy.stats.norm.sf(abs(new @ scores) / error))


def _flagged(flagged: int, rows: int) -> Histogram:
    return Histogram([flagged, rows - flagged], levels=["flagged", "familiar"])


def _levels(column: ColumnEncoding, codes: np.ndarray) -> Levels:
    names = [GAP, OTHER, *(level[0] for level in column.levels)]
    return Levels(np.where(codes == gap_code(column), 0, codes - MISSING), names)


def _draw(axes: Axes, finding: Finding) -> None:
    from matplotlib.ticker import PercentFormatter

    labels, old, new = _bars(finding)
    places = np.arange(len(labels))
    axes.barh(places - 0.2, old, 0.4, color="darkgrey", label="training rows")
    axes.barh(places + 0.2, new, 0.4, color="tab:blue", label="this batch")
    axes.set_yticks(places, [plain(label[:24]) for label in labels], fontsize="small")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    verdict, colour = ("drifted", "tab:red") if finding.drifted else ("within chance", "black")
    axes.set_title(f"{plain(finding.name[:28])}: {verdict}", color=colour, fontsize="medium")
    axes.set_xlabel("share of rows")
    axes.spines[["top", "right"]].set_visible(False)


def _bars(finding: Finding) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Picks the categories that changed most, or merges a number's bins into fewer."""
    training, batch = finding.training, finding.batch
    if training.edges:
        kept = np.unique(np.linspace(0, len(training.edges) - 1, _MAX_BARS - 3).round().astype(int))
        training, batch = training.merged(kept), batch.merged(kept)
    old, new = training.shares, batch.shares
    cells = np.sort(np.argsort(-np.abs(new - old), kind="stable")[:_MAX_BARS])
    cells = cells[(old + new)[cells] > 0]
    return [training.labels[cell] for cell in cells], old[cells], new[cells]
