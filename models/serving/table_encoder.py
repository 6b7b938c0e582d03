"""Turns a table's raw columns into features, in TensorFlow operations that can be exported.

Training, `lbd predict` and the SavedModel all run this one implementation.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

_CLOCK = r"(\d{1,2})[:.](\d{2})(?:[:.](\d{2}))?(?:\.\d+)?"
_DATE = rf"(\d{{1,4}})[-/.](\d{{1,2}})[-/.](\d{{1,4}})(?:[ t]+{_CLOCK})?(?:z|[-+]\d\d:?\d\d)?"


@dataclass(frozen=True)
class ColumnEncoding:
    """What the training rows said about one column. Dates count days, and times count hours.

    Attributes:
        kind: `number`, `category`, `boolean`, `date` or `time`.
        missing_numbers: Values that mean "missing" in a number column.
        missing_words: The same for the other kinds, in lower case.
        levels: For a category or boolean, the spellings of each value that has its own feature.
        centre, scale: Standardise the column.
        fill: Takes the place of a missing value.
        flags_missing: Whether a feature says that the value was missing.
        flags_other: Whether a feature says that a category was none of the `levels`.
        edges: Of the bins in which the value is encoded piecewise-linearly.
        date_order: How to read a date that does not begin with its year.
        periods: Of the cycles that get a sine and a cosine, such as 7 days.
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

    @property
    def spec(self) -> tf.TensorSpec:
        """Numbers come as float64 with NaN for missing, and all else as text."""
        return tf.TensorSpec((None,), "float64" if self.kind == "number" else "string")

    def encode(self, cells: tf.Tensor) -> tf.Tensor:
        """`(rows,)` raw cells as `(rows, features)` in float32."""
        if self.kind in ("category", "boolean"):
            known = self._one_hot(normalised_text(cells))
            other = 1 - tf.reduce_max(known, axis=1, keepdims=True)
            return tf.concat([known, other], axis=1) if self.flags_other else known
        values = self.numbers(cells)[:, None]
        missing = tf.math.is_nan(values)
        values = tf.where(missing, tf.constant(self.fill, "float64"), values)
        # Linear within a few standard deviations, so that an outlier cannot swamp the network.
        parts = [3 * tf.asinh((values - self.centre) / (3 * self.scale))]
        if self.flags_missing:
            parts.append(tf.cast(missing, "float64"))
        if self.edges:
            edges = np.array(self.edges)
            filled = tf.clip_by_value((values - edges[:-1]) / np.diff(edges), 0, 1)
            parts.append(self.bin_weight * (filled - np.linspace(1, 0, len(edges) + 1)[1:-1]))
        if self.periods:
            angles = values * (2 * math.pi / np.array(self.periods))
            parts += [tf.sin(angles), tf.cos(angles)]
        return tf.cast(tf.concat(parts, axis=1), "float32")

    @property
    def indicators(self) -> list[bool]:
        """For each feature, whether it is only ever 0 or 1."""
        if self.levels:
            return [True] * (len(self.levels) + self.flags_other)
        others = max(len(self.edges) - 1, 0) + 2 * len(self.periods)
        return [False] + [True] * self.flags_missing + [False] * others

    def decode(self, features: np.ndarray) -> np.ndarray:
        """The likeliest cells for `(rows, features)`. Categories come back in lower case."""
        if self.levels:
            names = np.array([level[0] for level in self.levels], object)
            return names[features[:, : len(names)].argmax(axis=1)]
        values = self.centre + 3 * self.scale * np.sinh(features[:, 0].astype("float64") / 3)
        if self.kind == "number":
            return values
        seconds = values * (3600 if self.kind == "time" else 86_400)
        text = np.datetime_as_string(seconds.round().astype("int64").astype("datetime64[s]"))
        return np.array([cell[11:] if self.kind == "time" else cell for cell in text], object)

    def numbers(self, cells: tf.Tensor) -> tf.Tensor:
        """A number, date or time column as float64, with NaN for missing."""
        if self.kind == "number":
            cells = tf.convert_to_tensor(cells, "float64")
            with tf.control_dependencies([self._expect(~tf.math.is_inf(cells), "finite numbers")]):
                return _unless(_is_in(cells, self.missing_numbers), cells)
        text = normalised_text(cells)
        missing = _is_in(text, self.missing_words)
        if self.kind == "time":
            hour, minute, second = self._fields(text, missing, _CLOCK, 3, "times such as 18:30")
            return _unless(missing, hour + minute / 60 + second / 3600)
        fields = self._fields(text, missing, _DATE, 6, "dates such as 2024-01-31")
        return _unless(
            missing, self._days(fields, tf.strings.regex_full_match(text, r"\d{4}.*"), missing)
        )

    def _one_hot(self, text: tf.Tensor) -> tf.Tensor:
        """Unseen and rare values are all zeros. Missing has its own level if training saw it."""
        text = tf.strings.regex_replace(text, r"^(-?\d+)[.,]00?$", r"\1")
        text = tf.where(_is_in(text, self.missing_words), "", text)
        spellings = [spelling for level in self.levels for spelling in level]
        matches = tf.cast(tf.equal(text[:, None], tf.constant(spellings, "string")), "float32")
        sizes = [len(level) for level in self.levels]
        return matches @ np.repeat(np.eye(len(sizes), dtype="float32"), sizes, axis=0)

    def _fields(
        self, text: tf.Tensor, missing: tf.Tensor, pattern: str, count: int, expected: str
    ) -> list[tf.Tensor]:
        """The numbers that the pattern's groups capture; 0 for a group that is absent."""
        readable = missing | tf.strings.regex_full_match(text, pattern)
        with tf.control_dependencies([self._expect(readable, expected)]):
            groups = [
                tf.strings.regex_replace(text, f"^{pattern}$", rf"0\{group}")
                for group in range(1, count + 1)
            ]
        return [tf.strings.to_number(tf.where(missing, "1", group), "float64") for group in groups]

    def _days(
        self, fields: list[tf.Tensor], year_first: tf.Tensor, missing: tf.Tensor
    ) -> tf.Tensor:
        first, second, third, hour, minute, seconds = fields
        day, month = (second, first) if self.date_order == "mdy" else (first, second)
        year = tf.where(year_first, first, third)
        month, day = tf.where(year_first, second, month), tf.where(year_first, third, day)
        certain = year_first | ((year > 99) & (self.date_order in ("dmy", "mdy")))
        valid = certain & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
        with tf.control_dependencies([self._expect(missing | valid, "dates such as 2024-01-31")]):
            # With years that begin in March, the leap day comes last and the months are regular.
            year -= tf.cast(month < 3, "float64")
        leap_days = year // 4 - year // 100 + year // 400
        days = 365 * year + leap_days + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469
        return days + (hour + minute / 60 + seconds / 3600) / 24

    def _expect(self, holds: tf.Tensor, expected: str) -> Any:
        return tf.debugging.Assert(tf.reduce_all(holds), [f"{self.name!r} must hold {expected}."])


def normalised_text(cells: tf.Tensor) -> tf.Tensor:
    """Without outer spaces, and in lower case."""
    return tf.strings.lower(tf.strings.strip(cells), encoding="utf-8")


def encode_table(columns: list[ColumnEncoding], x: dict[str, Any]) -> tf.Tensor:
    """All columns' features side by side."""
    return tf.concat([column.encode(x[column.name]) for column in columns], axis=1)


def decode_table(columns: list[ColumnEncoding], features: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of `encode_table`."""
    ends = np.cumsum([len(column.indicators) for column in columns])
    parts = np.split(features, ends[:-1], axis=1)
    return {column.name: column.decode(part) for column, part in zip(columns, parts, strict=True)}


def columns_to_json(columns: list[ColumnEncoding]) -> str:
    """As text, so that Keras builds nothing from the user's names."""
    return json.dumps([asdict(column) for column in columns])


def columns_from_json(text: str) -> list[ColumnEncoding]:
    """The inverse of `columns_to_json`."""
    return [ColumnEncoding(**column) for column in json.loads(text)]


def _is_in(values: tf.Tensor, options: list[Any]) -> tf.Tensor:
    return tf.reduce_any(tf.equal(values[:, None], tf.constant(options, values.dtype)), axis=1)


def _unless(missing: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(missing, tf.constant(math.nan, "float64"), values)
