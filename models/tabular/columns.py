"""What a model stores about each column, and the encoder of each column type.

An encoder holds all that a model does with one type of column: it is fitted, parses cells, computes
features and describes values. It takes all columns of its type at once, so that a wide table needs
no more TensorFlow operations than a narrow one.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_lbd.models.backend.tensorflow import asinh
from keras_lbd.models.tabular import parsing
from keras_lbd.models.tabular.parsing import SPELLINGS, Parsed
from keras_lbd.models.tabular.vocabulary import MISSING, UNSEEN, Vocabulary

MAX_ONE_HOT_LEVELS = 256  # per column
_BIN_WEIGHT = 0.5  # below 1, so that the network prefers the smooth feature where that will do


@dataclass(frozen=True)
class ColumnEncoding:
    """The fitted state of one column, which is stored with the model as JSON.

    Dates count days since 1970, and times count hours since midnight.

    Attributes:
        kind: The name of its type: `number`, `category`, `boolean`, `date`, `time`, `text` or a
            custom one.
        missing_numbers: Values that mean "missing" in a number column.
        missing_words: The same for cells that are text, in lower case.
        levels: For a category or boolean, the spellings of each value that is told apart, the
            commonest first.
        one_hot_levels: How many of the `levels` have a feature of their own, if not all.
        effects: For a category with many `levels`, a few more features for each.
        explained_share: The share of a numeric target's variance that the `effects` explain.
        centre, scale: Standardise the column.
        fill: Takes the place of a missing value.
        flags_missing: Whether a feature says that the value was missing.
        flags_other: Whether a feature says that a category was none of the `levels`.
        edges: The edges of the bins in which the value is encoded piecewise-linearly.
        date_order: How to read a date that does not begin with its year.
        periods: The lengths of the cycles that get a sine and a cosine, such as 7 days.
        unit, decimal, is_duration, notation: How to read a number that arrives as text.
        keeps_case: Whether `levels` that differ only in letter case are different.
        state: What a custom type's `fit` returned.
        width: How many features a custom type's `encode` returns.
        latest: A later time is encoded as this one, except in its cycles.
        cross_fitted_width: How many of a text's first features were fitted to the targets.
        prototypes: A text's mean features in groups of training rows, as `as_text` writes them.
        embedding: The `centre` and `scale` of a backbone's embeddings, which end a text's `width`.
        embedder: That backbone. The model stores it once for all columns, and not in the JSON.
        note: What fitting decided about the column, with `{}` for its name.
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
    state: Any = None
    width: int = 0
    latest: float | None = None
    one_hot_levels: int | None = None
    effects: list[list[float]] = field(default_factory=list)
    explained_share: float = 0.0
    cross_fitted_width: int = 0
    prototypes: str = ""
    embedding: dict[str, Any] | None = None
    embedder: Any = None
    note: str = ""

    @property
    def one_hot_width(self) -> int:
        """How many levels have a feature of their own."""
        return len(self.levels) if self.one_hot_levels is None else self.one_hot_levels

    @property
    def effect_width(self) -> int:
        """How many effects each level has."""
        return len(self.effects[0]) if self.effects else 0

    @property
    def encoder(self) -> "ColumnEncoder":
        """The encoder of this column's type."""
        if self.kind not in ENCODERS:
            raise ValueError(
                f"The column {self.name!r} has the type {self.kind!r}, which is not registered. "
                "Import the module that passes it to `keras_lbd.register_column_type` first."
            )
        return ENCODERS[self.kind]


Columns = list[ColumnEncoding]
Block = tuple[tf.Tensor, Columns]  # `(rows, features)`, and the column that each feature belongs to


class FitOptions(NamedTuple):
    """The settings for fitting columns.

    Attributes:
        bins: The number of quantile bins for each number.
        min_rows: How many rows a category needs to be stored.
        pad_rare: Whether each rarer category still gets a feature, which is always 0.
        all_levels: Whether to store more than `MAX_ONE_HOT_LEVELS` categories.
    """

    bins: int
    min_rows: int
    pad_rare: bool = False
    all_levels: bool = False


class ColumnEncoder:
    """What a model does with the columns of one type.

    `read` reduces each cell to one value, which is a number or the code of a level. Limits, drift
    tests and explanations work on those values, so they need to know nothing more of the type.

    Attributes:
        order: Where its columns stand among the values. Stored limits depend on it.
        dtype: The dtype in which the model takes its cells.
        expected: What a cell must hold, for error messages.
        display: The format in which reasons show a cell; see `shapley.format_cell`.
        has_levels: Whether `read` returns the codes of levels, and not numbers.
        allows_unseen: Whether a cell may hold a level that training did not.
        is_timeline: Whether new rows are expected to lie beyond the training rows.
        is_summary: Whether the number only measures a cell, and is not its value.
        is_free_text: Whether the cells are prose, whose number says how unusual each is.
        year: The length of a year in the column's unit, should it tell the time.
    """

    order = 0
    dtype = "string"
    expected = ""
    display = "text"
    has_levels = False
    allows_unseen = False
    is_timeline = False
    is_summary = False
    is_free_text = False
    year = 1

    def fit(self, x: Mapping[str, Any], columns: Columns, options: FitOptions) -> Columns:
        """Returns the columns with what the training cells `x` show about them."""
        raise NotImplementedError

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        """Parses `(rows, columns)` cells to float64 numbers or int32 codes, or refuses one."""
        raise NotImplementedError

    def read_left_out(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        """Returns what `read` would for each training cell, had `fit` not seen it."""
        return self.read(cells, columns)

    def features(self, values: tf.Tensor, columns: Columns) -> list[Block]:
        """Returns the features for what `read` returned."""
        raise NotImplementedError

    def cell_features(self, cells: tf.Tensor, columns: Columns) -> list[tf.Tensor]:
        """Returns the `width` features of each column that need more of a cell than its value."""
        return []

    def indicators(self, column: ColumnEncoding) -> list[bool]:
        """Returns, for each of the column's features, whether it is only ever 0 or 1."""
        raise NotImplementedError

    def bins(self, column: ColumnEncoding) -> np.ndarray:
        """Returns, for each of the column's features, whether it is a quantile bin."""
        return np.zeros(len(self.indicators(column)), bool)

    def decode(self, features: np.ndarray, column: ColumnEncoding) -> np.ndarray:
        """Returns the likeliest cell for each row of the column's features."""
        raise NotImplementedError

    def show(self, values: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
        """Returns cells as `unfamiliar_because` shows them, from their values and their text."""
        return texts

    def limit_note(self, low: float, high: float) -> str:
        """Returns the words for a value outside the training range, which is `low` to `high`."""
        return "out of range"

    def stack(self, x: Mapping[str, Any], columns: Columns) -> tf.Tensor:
        """Returns the columns' cells as one `(rows, columns)` tensor."""
        return tf.stack([tf.convert_to_tensor(x[c.name], self.dtype) for c in columns], axis=1)


class ContinuousEncoder(ColumnEncoder):
    """Encodes a number as its standardised value, a missing flag, quantile bins and cycles.

    Attributes:
        unambiguous: What a cell must hold if it could be read in two ways, for error messages.
    """

    unambiguous = ""

    def fit(self, x: Mapping[str, Any], columns: Columns, options: FitOptions) -> Columns:
        numbers = self.read(self.stack(x, columns), columns).numpy()
        return [self._fit(*pair, options.bins) for pair in zip(columns, numbers.T, strict=True)]

    def periods(self, values: np.ndarray) -> list[float]:
        """Returns the cycles to encode for a column with these training values."""
        return []

    def features(self, values: tf.Tensor, columns: Columns) -> list[Block]:
        def of_each(name: str) -> np.ndarray:
            return np.array([getattr(column, name) for column in columns], "float64")

        missing = tf.math.is_nan(values)
        values = tf.where(missing, of_each("fill"), values)
        held = tf.minimum(values, np.nan_to_num(of_each("latest"), nan=np.inf))
        # Linear within a few standard deviations, so that an outlier cannot swamp the network.
        standard = 3 * asinh((held - of_each("centre")) / (3 * of_each("scale")))
        flags = _repeat(missing, columns, [column.flags_missing for column in columns])

        edges = [np.array(column.edges, "float64") for column in columns]
        binned, of_bins = _repeat(held, columns, [len(each[1:]) for each in edges])
        filled = (binned - _join(each[:-1] for each in edges)) / _join(map(np.diff, edges))
        usual = _join(np.linspace(1, 0, len(each) + 1)[1:-1] for each in edges)
        weights = np.array([column.bin_weight for column in of_bins], "float64")
        bins = weights * (tf.clip_by_value(filled, 0, 1) - usual)

        cyclic, of_cycles = _repeat(values, columns, [len(column.periods) for column in columns])
        angles = cyclic * (2 * math.pi / _join(column.periods for column in columns))
        cycles = [(tf.sin(angles), of_cycles), (tf.cos(angles), of_cycles)]
        return [(standard, columns), flags, (bins, of_bins), *cycles]

    def indicators(self, column: ColumnEncoding) -> list[bool]:
        others = max(len(column.edges) - 1, 0) + 2 * len(column.periods)
        return [False] + [True] * column.flags_missing + [False] * others

    def bins(self, column: ColumnEncoding) -> np.ndarray:
        after_flags = np.arange(len(self.indicators(column))) - 1 - column.flags_missing
        return (after_flags >= 0) & (after_flags < len(column.edges) - 1)

    def decode(self, features: np.ndarray, column: ColumnEncoding) -> np.ndarray:
        return column.centre + 3 * column.scale * np.sinh(features[:, 0].astype("float64") / 3)

    def _parse(
        self, cells: tf.Tensor, columns: Columns, parser: Callable[[tf.Tensor], Parsed]
    ) -> tf.Tensor:
        """Runs a parser on the cells that are not missing, and refuses any that it cannot read."""
        cells = parsing.strip(cells)
        missing = Vocabulary(columns).codes(cells) == MISSING
        values, is_ambiguous = parser(tf.where(missing, "", parsing.to_half_width(cells)))
        values = _check(values, ~missing & is_ambiguous, cells, columns, self.unambiguous)
        return _check(values, tf.math.is_nan(values) & ~missing, cells, columns, self.expected)

    def _fit(self, column: ColumnEncoding, values: np.ndarray, bins: int) -> ColumnEncoding:
        present = values[~np.isnan(values)]
        known = present if len(present) else np.zeros(1)
        low, high = np.quantile(known, [0.005, 0.995])
        # One typo must not set the scale.
        usual = np.clip(known, low, high) if high > low else known
        return replace(
            column,
            centre=float(usual.mean()),
            scale=float(usual.std()) or 1.0,
            fill=float(np.median(known)),
            flags_missing=len(present) < len(values),
            edges=_bin_edges(known, bins),
            bin_weight=_BIN_WEIGHT,
            periods=self.periods(known),
        )


class NumberEncoder(ContinuousEncoder):
    """Numbers, which the model takes as float64 with NaN for missing."""

    dtype = "float64"
    display = "number"
    expected = "finite numbers"
    unambiguous = (
        "numbers with the decimal mark of the training file, unless they are sent as numbers or "
        "read by lbd predict with --decimal"
    )

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        markers = np.full((len(columns), max(len(c.missing_numbers) for c in columns)), np.nan)
        for row, column in zip(markers, columns, strict=True):
            row[: len(column.missing_numbers)] = column.missing_numbers
        numbers = parsing.nan_where(tf.reduce_any(cells[..., None] == markers, axis=-1), cells)
        too_large = tf.abs(numbers) > float(np.finfo("float32").max)
        return _check(numbers, too_large, numbers, columns, self.expected)

    def read_text(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        """Parses `(rows, columns)` of text, in the notation of each training column."""
        by_notation: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, c in enumerate(columns):
            by_notation[c.unit, c.decimal, c.is_duration, c.notation].append(index)
        parts = []
        for notation, indices in by_notation.items():
            own = [columns[index] for index in indices]
            parser = partial(parsing.parse_quantities, *notation)
            parts.append(self._parse(tf.gather(cells, indices, axis=1), own, parser))
        order = np.argsort(np.concatenate(list(by_notation.values())))
        return tf.gather(tf.concat(parts, axis=1), order, axis=1)

    def show(self, values: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.as_string(values, shortest=True)

    def limit_note(self, low: float, high: float) -> str:
        return f"training had {low:.6g} to {high:.6g}"


class DateEncoder(ContinuousEncoder):
    """Dates, as days since 1970, with daily, weekly and yearly cycles."""

    order = 1
    display = "date"
    is_timeline = True
    year = 365
    expected = "dates such as 2024-01-31"
    unambiguous = (
        "dates in the order of the training file, unless they are written like 2024-01-31 or "
        "read by lbd predict with --date-order"
    )

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        orders = [column.date_order for column in columns]
        return self._parse(cells, columns, partial(parsing.parse_dates, usual_orders=orders))

    def periods(self, values: np.ndarray) -> list[float]:
        # Only cycles that the training rows go round, so that new rows are on known ground.
        return [
            period
            for period in (1.0, 0.5, 7.0, 3.5, 365.2425)
            if np.ptp(values) >= period and np.ptp(values % period) > period / 4
        ]

    def decode(self, features: np.ndarray, column: ColumnEncoding) -> np.ndarray:
        return np.array(_timestamps(super().decode(features, column) * 86_400), object)


class TimeEncoder(ContinuousEncoder):
    """Times of day, as hours since midnight, with cycles of 24 and 12 hours."""

    order = 2
    display = "time"
    expected = "times such as 18:30"

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        return self._parse(cells, columns, lambda text: Parsed(parsing.parse_times(text)))

    def periods(self, values: np.ndarray) -> list[float]:
        return [24.0, 12.0]

    def decode(self, features: np.ndarray, column: ColumnEncoding) -> np.ndarray:
        timestamps = _timestamps(super().decode(features, column) * 3600)
        return np.array([timestamp[11:] for timestamp in timestamps], object)


class CategoryEncoder(ColumnEncoder):
    """Categories, as one-hot features and then any effects.

    Unseen and rare ones are all zeros, or set `flags_other`.
    """

    has_levels = True
    allows_unseen = True

    def fit(self, x: Mapping[str, Any], columns: Columns, options: FitOptions) -> Columns:
        return [replace(c, levels=self._levels(x[c.name], c, options)) for c in columns]

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        return Vocabulary(columns).codes(parsing.strip(cells))

    def features(self, values: tf.Tensor, columns: Columns) -> list[Block]:
        sizes = [column.one_hot_width for column in columns]
        repeated, of_levels = _repeat(values, columns, sizes)
        one_hot = tf.equal(repeated, _join(map(range, sizes)).astype("int32"))
        others = _repeat(values < 0, columns, [column.flags_other for column in columns])
        blocks = [(one_hot, of_levels), others]
        for index, column in enumerate(columns):
            if column.effects:
                table = np.array([[0.0] * column.effect_width, *column.effects], "float32")
                effects = tf.gather(table, tf.maximum(values[:, index] + 1, 0))
                blocks.append((effects, [column] * column.effect_width))
        return blocks

    def indicators(self, column: ColumnEncoding) -> list[bool]:
        return [True] * (column.one_hot_width + column.flags_other) + [False] * column.effect_width

    def decode(self, features: np.ndarray, column: ColumnEncoding) -> np.ndarray:
        names = np.array([level[0] for level in column.levels], object)
        if not column.effects:
            return names[features[:, : len(names)].argmax(axis=1)]
        # The nearest level in squared distance, less the terms that all levels share.
        effects, common = np.array(column.effects, "float32"), column.one_hot_width
        lengths = np.square(effects).sum(axis=1) + (np.arange(len(names)) < common)
        nearest = []
        for row in features:
            distances = lengths - 2 * effects @ row[-column.effect_width :]
            distances[:common] -= 2 * row[:common]
            nearest.append(distances.argmin())
        return names[nearest]

    def _levels(self, cells: Any, column: ColumnEncoding, options: FitOptions) -> list[list[str]]:
        """Returns the commonest categories. A rare one is not stored, and is read as unseen."""
        keys = tf.constant(cells) if column.keeps_case else tf.strings.lower(cells, "utf-8")
        levels = []
        for rank, (key, rows) in enumerate(Counter(keys.numpy()).most_common()):
            if rank >= MAX_ONE_HOT_LEVELS and not (options.all_levels and rows >= options.min_rows):
                break
            if rows >= options.min_rows or not key:
                levels.append([key.decode()])
            elif options.pad_rare:  # checkpoints of formats 1 and 2 have a weight for each one
                levels.append([f"(rare category {len(levels)})"])
        return levels or [[""]]  # a column needs one feature at least


class BooleanEncoder(CategoryEncoder):
    """Booleans, as a category with the two levels true and false, in that order."""

    display = "boolean"
    allows_unseen = False
    expected = "true or false"

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        codes = super().read(cells, columns)
        return _check(codes, codes == UNSEEN, parsing.strip(cells), columns, self.expected)

    def show(self, values: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
        return tf.where(values == 0, "true", "false")

    def _levels(self, cells: Any, column: ColumnEncoding, options: FitOptions) -> list[list[str]]:
        return [list(SPELLINGS["boolean"][value]) for value in ("true", "false")]


class CustomEncoder(ContinuousEncoder):
    """Runs a `keras_lbd.ColumnType`, which sees only the cells that are present and valid.

    A column's value is the type's `measure`. Its features are the type's `encode`, with zeros for
    a missing cell, then any embedding of a free text, and then a missing flag.
    """

    order = 3
    is_summary = True

    def __init__(self, column_type: Any) -> None:
        self.type, self.expected = column_type, column_type.expected
        self.is_free_text = column_type.is_free_text
        self.display = "words" if self.is_free_text else "text"

    def fit(self, x: Mapping[str, Any], columns: Columns, options: FitOptions) -> Columns:
        fitted = []
        for column in columns:
            texts = self.present_texts(x, column)[1]
            fitted.append(self.with_state(column, self.type.fit(texts), texts[:1]))
        return super().fit(x, fitted, options._replace(bins=0))

    def with_state(
        self, column: ColumnEncoding, state: Any, examples: Sequence[str] = ()
    ) -> ColumnEncoding:
        """Returns the column with that state, and with the width that follows from it."""
        state = json.loads(json.dumps(state))  # so that it is the same after saving and loading
        shape = self.type.encode(tf.constant(examples, "string"), state).shape
        if len(shape) != 2 or not shape[1]:
            raise ValueError(
                f"`encode` of the column type {column.kind!r} must return the shape "
                f"(rows, features). Received for one row: {tuple(shape)}"
            )
        embedded = len(column.embedding["centre"]) if column.embedding else 0
        return replace(column, state=state, width=shape[1] + embedded)

    def present_texts(self, x: Any, column: ColumnEncoding) -> tuple[np.ndarray, list[str]]:
        """Returns the rows of `x` in which the column's cell is not missing, and those cells."""
        ((_, rows, texts),) = self._present(self.stack(x, [column]), [column])
        return rows.numpy()[:, 0], [text.decode() for text in texts.numpy()]

    def read(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        return self._measured(cells, columns, self.type.measure)

    def read_left_out(self, cells: tf.Tensor, columns: Columns) -> tf.Tensor:
        return self._measured(cells, columns, self.type.measure_left_out)

    def cell_features(self, cells: tf.Tensor, columns: Columns) -> list[tf.Tensor]:
        features = []
        for column, rows, texts in self._present(cells, columns):
            present = tf.cast(self.type.encode(texts, column.state), "float32")
            if scaling := column.embedding:
                embedded = (column.embedder.embed(texts) - scaling["centre"]) * scaling["scale"]
                present = tf.concat([present, embedded], axis=1)
            zeros = tf.zeros((tf.shape(cells)[0], column.width))
            features.append(tf.tensor_scatter_nd_update(zeros, rows, present))
        return features

    def features(self, values: tf.Tensor, columns: Columns) -> list[Block]:
        return [_repeat(tf.math.is_nan(values), columns, [c.flags_missing for c in columns])]

    def indicators(self, column: ColumnEncoding) -> list[bool]:
        return [False] * column.width + [True] * column.flags_missing

    def decode(self, features: np.ndarray, column: ColumnEncoding) -> np.ndarray:
        return np.full(len(features), "", object)  # features cannot be turned back into text

    def limit_note(self, low: float, high: float) -> str:
        return f"unlike the training {'texts' if self.is_free_text else 'values'}"

    def _measured(self, cells: tf.Tensor, columns: Columns, measure: Callable[..., Any]) -> Any:
        missing, measures = tf.fill(tf.shape(cells)[:1], np.float64("nan")), []
        for column, rows, texts in self._present(cells, columns):
            present = tf.cast(measure(texts, column.state), "float64")
            measures.append(tf.tensor_scatter_nd_update(missing, rows, present))
        return tf.stack(measures, axis=1)

    def _present(
        self, cells: tf.Tensor, columns: Columns
    ) -> Iterable[tuple[ColumnEncoding, tf.Tensor, tf.Tensor]]:
        """Yields each column, the indices of its cells that are not missing, and their text."""
        cells = parsing.strip(cells)
        is_present = Vocabulary(columns).codes(cells) != MISSING
        if self.type.pattern:
            wrong = is_present & ~tf.strings.regex_full_match(cells, self.type.pattern)
            cells = _check(cells, wrong, cells, columns, self.expected)
        for index, column in enumerate(columns):
            rows = tf.where(is_present[:, index])
            yield column, rows, tf.gather_nd(cells[:, index], rows)


NUMBER = NumberEncoder()

# `keras_lbd.register_column_type` adds a `CustomEncoder` for each custom type.
ENCODERS: dict[str, ColumnEncoder] = {
    "number": NUMBER,
    "date": DateEncoder(),
    "time": TimeEncoder(),
    "category": CategoryEncoder(),
    "boolean": BooleanEncoder(),
}


def _bin_edges(values: np.ndarray, bins: int) -> list[float]:
    if not bins:
        return []
    edges = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
    if len(edges) <= bins // 2:  # one value fills most quantiles, so spread bins over the others
        others = np.quantile(np.unique(values), np.linspace(0, 1, bins + 1), method="nearest")
        edges = np.union1d(edges, others)
    return edges.tolist() if len(edges) > 2 else []


def _timestamps(seconds: np.ndarray) -> list[str]:
    return np.datetime_as_string(seconds.round().astype("int64").astype("datetime64[s]")).tolist()


def _repeat(values: tf.Tensor, columns: Columns, counts: Sequence[int]) -> Block:
    """Repeats each column of `values` as often as `counts` says, which may be 0 times."""
    indices = np.repeat(np.arange(len(columns)), np.array(counts, int))
    return tf.gather(values, indices, axis=1), [columns[index] for index in indices]


def _join(parts: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.empty(0), *parts])


def _check(
    values: tf.Tensor, wrong: tf.Tensor, cells: tf.Tensor, columns: Columns, expected: str
) -> tf.Tensor:
    """Returns `values`, or raises an error that quotes the first cell that is `wrong`."""
    first = tf.where(wrong)[:1]
    sentences = [f"{column.name!r} must hold {expected}. It has" for column in columns]
    message = [tf.gather(sentences, first[:, 1]), tf.gather_nd(cells, first)]
    with tf.control_dependencies([tf.debugging.Assert(tf.size(first) == 0, message)]):
        return tf.identity(values)
