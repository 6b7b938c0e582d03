"""Summaries of one column that batches can be counted into, a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS

GAP, OTHER = "(missing)", "(other)"

_BINS = 20
_MOST_LEVELS = 200  # fewer than the encoder tells apart


class Levels(NamedTuple):
    """A column of categories. The first two names are `GAP` and `OTHER`."""

    codes: np.ndarray
    names: Sequence[str]


Cells = np.ndarray | Levels  # numbers with NaN for missing, text, or coded categories


@dataclass(frozen=True)
class Histogram:
    """Its first cell counts missing values.

    Attributes:
        edges: For numbers, where each later cell ends; the last cell is open.
        levels: For categories, the cells' names: `GAP`, `OTHER`, and then the commonest.
        ignored: Categories that are in no cell.
        total, spread: For numbers, their sum, and the standard deviation in training.
    """

    counts: Sequence[int]
    edges: Sequence[float] = ()
    levels: Sequence[str] = ()
    ignored: Sequence[str] = ()
    total: float = 0.0
    spread: float = 0.0

    @classmethod
    def of(cls, cells: Cells) -> Self:
        """Chooses cells that suit these values, and counts them."""
        if isinstance(cells := _coded(cells), Levels):
            return cls._of_levels(cells)
        present = cells[np.isfinite(cells)]
        edges = _edges(present) if len(present) else [0.0]
        spread = float(present.std()) if len(present) else 0.0
        return cls([0] * (len(edges) + 2), edges, spread=spread).plus(cells)

    @classmethod
    def _of_levels(cls, cells: Levels) -> Self:
        """A new row's category is rare if it has under `least` training rows.

        A training row's own does not count towards that, so categories of exactly `least` rows
        are rare in training and not in a batch. Without this, a long tail would always drift.
        """
        gaps, unseen, *counts = np.bincount(cells.codes, minlength=len(cells.names)).tolist()
        least = 1 + (sorted(counts)[-_MOST_LEVELS] if len(counts) >= _MOST_LEVELS else 0)
        if unseen:  # the encoder has merged the categories that are too rare to store
            least = max(least, MIN_CATEGORY_ROWS)
        by_name = dict(zip(cells.names[2:], counts, strict=True))
        common = {name: count for name, count in by_name.items() if count > least}
        rare = unseen + sum(counts) - sum(common.values())
        ignored = [name for name, count in by_name.items() if count == least]
        return cls([gaps, rare, *common.values()], levels=[GAP, OTHER, *common], ignored=ignored)

    def emptied(self) -> Self:
        """Gives the same cells with nothing in them."""
        return replace(self, counts=[0] * len(self.counts), total=0.0)

    def plus(self, cells: Cells) -> Self:
        """Counts more values."""
        total = self.total
        if isinstance(cells := _coded(cells), Levels):
            places = dict.fromkeys(self.ignored, len(self.counts))
            places |= {name: place for place, name in enumerate(self.levels) if place > 1}
            found = np.array([0, 1, *(places.get(name, 1) for name in cells.names[2:])])[
                cells.codes
            ]
        else:
            found = np.where(np.isnan(cells), 0, 1 + np.searchsorted(self.edges, cells))
            total += float(cells[np.isfinite(cells)].sum())
        counts = np.bincount(found, minlength=len(self.counts))[: len(self.counts)]
        return replace(self, counts=(counts + self.counts).tolist(), total=total)

    def merged(self, kept: np.ndarray) -> Self:
        """Keeps only the edges at those places."""
        counts = np.add.reduceat(self.counts, [0, 1, *(kept + 2)])
        return replace(self, counts=counts.tolist(), edges=np.take(self.edges, kept).tolist())

    @property
    def shares(self) -> np.ndarray:
        """Gives each cell's share of the rows."""
        return np.divide(self.counts, max(sum(self.counts), 1))

    @property
    def mean(self) -> float | None:
        """Gives the mean of the numbers, if there are any."""
        present = sum(self.counts[1:])
        return self.total / present if self.edges and present else None

    @property
    def labels(self) -> list[str]:
        """Names each cell."""
        if self.levels:
            return list(self.levels)
        inner = (f"{low:.4g} to {high:.4g}" for low, high in pairwise(self.edges))
        return [GAP, f"below {self.edges[0]:.4g}", *inner, f"above {self.edges[-1]:.4g}"]


def _coded(cells: Cells) -> Cells:
    if isinstance(cells, Levels):
        return cells
    if cells.dtype.kind != "U":
        return cells.astype("float64")
    names, codes = np.unique(cells, return_inverse=True)
    return Levels(codes + 2, [GAP, OTHER, *names.tolist()])


def _edges(values: np.ndarray) -> list[float]:
    """Cuts between values, never at one, so that rounding moves no row to another cell."""
    distinct, counts = np.unique(values, return_counts=True)
    tolerance = 1e-5 * (np.abs(distinct).max() or 1)
    steps = np.diff(distinct) if len(distinct) > 1 else [2 * tolerance]
    cuts = np.concatenate([distinct[:1] - steps[0], distinct, distinct[-1:] + steps[-1]])
    cuts = (cuts[:-1] + cuts[1:]) / 2  # the one before each value, and one after the last
    quantiles = np.quantile(values, np.linspace(0, 1, _BINS + 1)[1:], method="lower")
    after_quantiles = np.searchsorted(distinct, quantiles) + 1
    before_common = np.flatnonzero(counts > max(len(values) / _BINS, 1))
    return np.unique(cuts[[0, *after_quantiles, *before_common]]).tolist()
