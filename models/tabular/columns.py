"""What a model remembers of each column of its training table."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class ColumnEncoding:
    """What the training rows said about one column. Dates count days, and times count hours.

    Attributes:
        kind: `number`, `category`, `boolean`, `date` or `time`.
        missing_numbers: Values that mean "missing" in a number column.
        missing_words: The same for cells that are text, in lower case.
        levels: For a category or boolean, the spellings of each value that has its own feature.
        centre, scale: Standardise the column.
        fill: Takes the place of a missing value.
        flags_missing: Whether a feature says that the value was missing.
        flags_other: Whether a feature says that a category was none of the `levels`.
        edges: Of the bins in which the value is encoded piecewise-linearly.
        date_order: How to read a date that does not begin with its year.
        periods: Of the cycles that get a sine and a cosine, such as 7 days.
        unit, decimal, is_duration, notation: How to read a number that arrives as text.
        keeps_case: Whether `levels` that differ only in letter case are different.
    """

    name: str
    kind: str
    missing_numbers: list[float] = field(default_factory=list)
    missing_words: list[str] = field(default_factory=list)
    levels: list[list[str]] = field(default_factory=list)
    centre: float = 0.0
    scale: float = 1.0
    fill: float = 0.0
    flags_missing: bool = False
    flags_other: bool = False
    edges: list[float] = field(default_factory=list)
    bin_weight: float = 1.0
    date_order: str | None = None
    periods: list[float] = field(default_factory=list)
    unit: str | None = None
    decimal: str | None = None
    is_duration: bool = False
    notation: str | None = None
    keeps_case: bool = False

    @property
    def spec(self) -> tf.TensorSpec:
        """Numbers come as float64 with NaN for missing, and all else as text."""
        return tf.TensorSpec((None,), "float64" if self.kind == "number" else "string")

    @property
    def indicators(self) -> list[bool]:
        """For each feature, whether it is only ever 0 or 1."""
        if self.levels:
            return [True] * (len(self.levels) + self.flags_other)
        others = max(len(self.edges) - 1, 0) + 2 * len(self.periods)
        return [False] + [True] * self.flags_missing + [False] * others

    @property
    def bins(self) -> np.ndarray:
        """For each feature, whether it is one of the bins."""
        after_flags = np.arange(len(self.indicators)) - 1 - self.flags_missing
        return (after_flags >= 0) & (after_flags < len(self.edges) - 1)

    def decode(self, features: np.ndarray) -> np.ndarray:
        """The likeliest cells for `(rows, features)`. Categories come back as in `levels`."""
        if self.levels:
            names = np.array([level[0] for level in self.levels], object)
            return names[features[:, : len(names)].argmax(axis=1)]
        values = self.centre + 3 * self.scale * np.sinh(features[:, 0].astype("float64") / 3)
        if self.kind == "number":
            return values
        seconds = values * (3600 if self.kind == "time" else 86_400)
        text = np.datetime_as_string(seconds.round().astype("int64").astype("datetime64[s]"))
        return np.array([cell[11:] if self.kind == "time" else cell for cell in text], object)
