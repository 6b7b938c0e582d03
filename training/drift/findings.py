"""Counts a batch into the reference's histograms, and says what has changed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_lbd.training.drift import significance
from keras_lbd.training.drift.histograms import Cells, Histogram
from keras_lbd.training.drift.reference import Reference

# A model meets every batch with the same sample of training rows, which may be an unlucky one.
# At this level, false alarms stay under 5% for nearly every model, and not just on average.
FALSE_ALARMS = 0.01

_LEAST_NOTED_SHIFT = 0.1  # in standard deviations


@dataclass(frozen=True)
class Finding:
    """One test. Its p-value is corrected for the number of tests."""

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
        """Gives the largest change in the share of rows in one cell, or below one value."""
        change = self.batch.shares - self.training.shares
        below = np.cumsum(change[1:]) if self.training.edges else np.empty(0)
        return float(np.abs([*change, *below]).max())

    @property
    def shift(self) -> float | None:
        """Gives the change in the mean, in standard deviations of the training rows."""
        if self.training.mean is None or self.batch.mean is None or not self.training.spread:
            return None
        return (self.batch.mean - self.training.mean) / self.training.spread

    @property
    def change(self) -> str:
        """Says what changed most."""
        old, new = self.training.shares, self.batch.shares
        cell = int(np.abs(new - old).round(6).argmax())
        if cell and self.shift is not None and abs(self.shift) >= _LEAST_NOTED_SHIFT:
            return f"mean {self.training.mean:.5g} -> {self.batch.mean:.5g} ({self.shift:+.1f} sd)"
        return f"{self.training.labels[cell]}: {old[cell]:.1%} -> {new[cell]:.1%}"

    def to_json(self) -> dict[str, Any]:
        """Gives what `--json` shows of it."""
        names = ("name", "is_column", "drifted", "p_value", "effect", "shift", "change")
        return {name: getattr(self, name) for name in names}


class Comparison:
    """A batch beside the training rows. Its memory does not grow with the batch."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._columns = {name: each.emptied() for name, each in reference.columns.items()}
        self._answers = {name: each.emptied() for name, each in reference.answers.items()}

    def add(self, columns: Mapping[str, Cells], answers: Mapping[str, Cells]) -> None:
        """Counts a chunk of rows."""
        self._columns = {name: each.plus(columns[name]) for name, each in self._columns.items()}
        self._answers = {name: each.plus(answers[name]) for name, each in self._answers.items()}

    def findings(self, rows: int, flagged: int, usual_share: float) -> list[Finding]:
        """Tests everything, given how many rows were unfamiliar. Large drifts come first."""
        reference = self.reference
        tests = [(name, True, old, self._columns[name]) for name, old in reference.columns.items()]
        tests += [
            (name, False, old, self._answers[name]) for name, old in reference.answers.items()
        ]
        p_values = [significance.p_value(old, new) for _, _, old, new in tests]

        # The networks of an ensemble differ a little in their share, hence twice the usual one.
        judged = reference.judged_rows
        allowed = math.ceil(min(2 * usual_share, (1 + usual_share) / 2) * judged)
        p_values.append(significance.more_often_p_value(allowed, judged, flagged, rows))
        usual = _flagged(round(usual_share * 10**6), 10**6)
        tests.append(("unfamiliar", False, usual, _flagged(flagged, rows)))

        corrected = significance.holm(p_values).tolist()
        found = [Finding(*test, p) for test, p in zip(tests, corrected, strict=True)]
        return sorted(found, key=lambda each: (not each.drifted, -each.effect))


def _flagged(flagged: int, rows: int) -> Histogram:
    return Histogram([flagged, rows - flagged], levels=["flagged", "familiar"])
