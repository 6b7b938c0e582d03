"""The histograms that a model keeps of its training rows, to test later batches for drift."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

GAP, OTHER = "(missing)", "(other)"
_BINS = 20
_MAX_LEVELS = 200  # fewer than the encoder tells apart
MIN_CATEGORY_ROWS = 3  # a model stores no category that has fewer training rows
_MAX_FEATURES, _MAX_CHANNELS = 5000, 4


class Levels(NamedTuple):
    """A column of categories. The first two names are `GAP` and `OTHER`."""

    codes: np.ndarray
    names: Sequence[str]


Cells = np.ndarray | Levels  # numbers with NaN for missing, text, or coded categories


@dataclass(frozen=True)
class Histogram:
    """The counts of one column's values in bins. The first bin counts missing values.

    Attributes:
        edges: For numbers, where each later bin ends; the last bin is open.
        levels: For categories, the bins' names: `GAP`, `OTHER`, and then the commonest.
        ignored: Categories that are in no bin.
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
        """Chooses bins that suit these values, and counts them."""
        if isinstance(cells := _coded(cells), Levels):
            return cls._of_levels(cells)
        present = cells[np.isfinite(cells)]
        edges = _edges(present) if len(present) else [0.0]
        spread = float(present.std()) if len(present) else 0.0
        return cls([0] * (len(edges) + 2), edges, spread=spread).plus(cells)

    @classmethod
    def _of_levels(cls, cells: Levels) -> Self:
        """Counts categories, with the rare ones together in `OTHER`.

        A new row's category is rare if it has fewer than `min_rows` training rows. A training row
        is not counted towards its own category, so categories of exactly `min_rows` rows are rare
        in training but not in a batch. Without this, a long tail would always drift.
        """
        gaps, unseen, *counts = np.bincount(cells.codes, minlength=len(cells.names)).tolist()
        min_rows = 1 + (sorted(counts)[-_MAX_LEVELS] if len(counts) >= _MAX_LEVELS else 0)
        if unseen:  # the encoder has merged the categories that are too rare to store
            min_rows = max(min_rows, MIN_CATEGORY_ROWS)
        by_name = dict(zip(cells.names[2:], counts, strict=True))
        common = {name: count for name, count in by_name.items() if count > min_rows}
        rare = unseen + sum(counts) - sum(common.values())
        ignored = [name for name, count in by_name.items() if count == min_rows]
        return cls([gaps, rare, *common.values()], levels=[GAP, OTHER, *common], ignored=ignored)

    def emptied(self) -> Self:
        """Returns a histogram with the same bins and no counts."""
        return replace(self, counts=[0] * len(self.counts), total=0.0)

    def plus(self, cells: Cells) -> Self:
        """Returns the histogram with more values counted."""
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

    def merged(self, positions: np.ndarray) -> Self:
        """Returns a coarser histogram, with only the edges at those positions."""
        counts = np.add.reduceat(self.counts, [0, 1, *(positions + 2)])
        return replace(self, counts=counts.tolist(), edges=np.take(self.edges, positions).tolist())

    @property
    def shares(self) -> np.ndarray:
        """Each bin's share of the rows."""
        return np.divide(self.counts, max(sum(self.counts), 1))

    @property
    def mean(self) -> float | None:
        """The mean of the numbers, or None if there are none."""
        present = sum(self.counts[1:])
        return self.total / present if self.edges and present else None

    @property
    def labels(self) -> list[str]:
        """A label for each bin."""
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
    """Returns bin edges that lie between values, so that rounding moves no row to another bin."""
    distinct, counts = np.unique(values, return_counts=True)
    tolerance = 1e-5 * (np.abs(distinct).max() or 1)
    steps = np.diff(distinct) if len(distinct) > 1 else [2 * tolerance]
    cuts = np.concatenate([distinct[:1] - steps[0], distinct, distinct[-1:] + steps[-1]])
    cuts = (cuts[:-1] + cuts[1:]) / 2  # the one before each value, and one after the last
    quantiles = np.quantile(values, np.linspace(0, 1, _BINS + 1)[1:], method="lower")
    after_quantiles = np.searchsorted(distinct, quantiles) + 1
    before_common = np.flatnonzero(counts > max(len(values) / _BINS, 1))
    return np.unique(cuts[[0, *after_quantiles, *before_common]]).tolist()


@dataclass(frozen=True)
class Reference:
    """The histograms that later batches are compared with, by name.

    Attributes:
        columns: Those of the inputs, over the training rows.
        answers: Those of the predictions and of novelty, over the first network's held-out rows.
        judged_rows: How many held-out rows set the novelty threshold.
        untested: The date and time columns, which always drift.
        class_names: The names that `answers` gives each output's classes. Older files have none.
    """

    columns: dict[str, Histogram]
    answers: dict[str, Histogram]
    judged_rows: int
    untested: list[str]
    class_names: dict[str, list[str]] | None = None

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Cells],
        outputs: Mapping[str, Cells],
        judged_rows: int,
        untested: list[str],
        class_names: dict[str, list[str]] | None = None,
    ) -> Self:
        """Builds the histograms of the inputs and of the outputs."""
        of_columns = {name: Histogram.of(cells) for name, cells in columns.items()}
        of_outputs = {name: Histogram.of(cells) for name, cells in outputs.items()}
        return cls(of_columns, of_outputs, judged_rows, untested, class_names)

    def to_text(self) -> str:
        """Returns the reference as JSON."""
        return json.dumps({name: x for name, x in asdict(self).items() if x is not None})

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Restores a reference from the output of `to_text`."""
        stored = json.loads(text)
        for part in ("columns", "answers"):
            stored[part] = {name: Histogram(**each) for name, each in stored[part].items()}
        return cls(**stored)


def array_columns(x: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a flat array's features, or each image's brightness and contrast."""
    if x.ndim <= 2 and x[0].size <= _MAX_FEATURES:
        return {f"feature {index}": cells for index, cells in enumerate(x.reshape(len(x), -1).T)}
    flat = x.reshape(len(x), -1)
    # Row by row, so that a large batch of bytes is never all turned into floats.
    columns = {"brightness": flat.mean(1, "float64"), "contrast": np.array(list(map(np.std, flat)))}
    if x.ndim > 2 and 1 < x.shape[-1] <= _MAX_CHANNELS:
        means = x.reshape(len(x), -1, x.shape[-1]).mean(1, "float64")
        columns |= {f"channel {index}": cells for index, cells in enumerate(means.T)}
    return columns
