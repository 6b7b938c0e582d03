"""Turns a table's raw columns into features, in TensorFlow operations that can be exported.

Training, `lbd predict` and the exports all run this one implementation. It handles the columns of
a kind together, so a wide table needs no more operations than a narrow one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_lbd.models.backend.arithmetic import asinh
from keras_lbd.models.export.saved_model import Endpoints
from keras_lbd.models.tabular import cell_text
from keras_lbd.models.tabular.cell_text import Reading
from keras_lbd.models.tabular.columns import ColumnEncoding
from keras_lbd.models.tabular.vocabulary import MISSING, UNSEEN, Vocabulary

_EXPECTED = {
    "number": "finite numbers",
    "boolean": "true or false",
    "date": "dates such as 2024-01-31",
    "time": "times such as 18:30",
}
_UNAMBIGUOUS = {
    "number": "numbers with the decimal mark of the training file, unless they are sent as "
    "numbers or read by lbd predict with --decimal",
    "date": "dates in the order of the training file, unless they are written like 2024-01-31 or "
    "read by lbd predict with --date-order",
}


class TableValues(NamedTuple):
    """What a table's cells hold, in the order of the encoder's `measured` and `coded` columns.

    Attributes:
        numbers: Numbers, days and hours, in float64 with NaN for missing.
        codes: The index of each category's or boolean's level, or `UNSEEN` or `MISSING`.
    """

    numbers: tf.Tensor
    codes: tf.Tensor


class TableEncoder:
    """Takes a dict with a vector for each column: float64 for numbers, and text for all else."""

    def __init__(self, columns: Sequence[ColumnEncoding]) -> None:
        self.columns = list(columns)
        self.specs = {column.name: column.spec for column in columns}
        self.indicators = [flag for column in columns for flag in column.indicators]
        self._kinds = {kind: [c for c in columns if c.kind == kind] for kind in _EXPECTED}
        self.measured = [*self._kinds["number"], *self._kinds["date"], *self._kinds["time"]]
        self.coded = [column for column in columns if column.kind in ("category", "boolean")]
        self.read_order = [*self.measured, *self.coded]

    def owners(self) -> np.ndarray:
        """Gives, for each feature, its column's place in `read_order`."""
        place = {column.name: index for index, column in enumerate(self.read_order)}
        sizes = [len(column.indicators) for column in self.columns]
        return np.repeat([place[column.name] for column in self.columns], sizes)

    def gate_owners(self) -> list[int]:
        """Numbers each feature's gate. Bins have their own, since a column may need no detail."""
        is_bin = np.concatenate([column.bins for column in self.columns])
        return np.unique(2 * self.owners() + is_bin, return_inverse=True)[1].tolist()

    def encode(self, x: Any) -> tf.Tensor:
        """Gives `(rows, features)` in float32. Rows that are encoded already stay as they are."""
        return self.features(self.read(x)) if isinstance(x, dict) else tf.cast(x, "float32")

    def decode(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Gives the likeliest cells for these features."""
        ends = np.cumsum([len(column.indicators) for column in self.columns])
        parts = zip(self.columns, np.split(features, ends[:-1], axis=1), strict=True)
        return {column.name: column.decode(part) for column, part in parts}

    def read(self, x: Mapping[str, Any]) -> TableValues:
        """Reads the cells, and refuses one that its column cannot hold."""
        rows = tf.shape(x[self.columns[0].name])[0]
        numbers, codes = [tf.zeros((rows, 0), "float64")], tf.zeros((rows, 0), "int32")
        if columns := self._kinds["number"]:
            numbers.append(_without_markers(_stacked(x, columns), columns))
        if columns := self._kinds["date"]:
            read = partial(cell_text.read_dates, usual_orders=[c.date_order for c in columns])
            numbers.append(_parsed(_stacked(x, columns), columns, read))
        if columns := self._kinds["time"]:
            numbers.append(_parsed(_stacked(x, columns), columns, _read_times))
        if self.coded:
            cells = cell_text.unpadded(_stacked(x, self.coded))
            codes = Vocabulary(self.coded).codes(cells)
            is_boolean = [column.kind == "boolean" for column in self.coded]
            codes = _checked(codes, (codes == UNSEEN) & is_boolean, cells, self.coded)
        return TableValues(tf.concat(numbers, axis=1), codes)

    def features(self, values: TableValues) -> tf.Tensor:
        """Computes each kind of feature for all columns, and then puts a column's side by side."""
        blocks = _number_features(values.numbers, self.measured)
        blocks += _category_features(values.codes, self.coded)
        place = {column.name: index for index, column in enumerate(self.columns)}
        owners = [place[column.name] for _, columns in blocks for column in columns]
        joined = tf.concat([tf.cast(block, "float32") for block, _ in blocks], axis=1)
        ordered = tf.gather(joined, np.argsort(owners, kind="stable"), axis=1)
        return tf.ensure_shape(ordered, (None, len(owners)))

    def endpoints(self) -> Endpoints:
        """Gives the export's `read_numbers`, for number columns whose cells arrive as text."""
        spec = tf.TensorSpec((None, len(self._kinds["number"])), "string", "cells")
        return {"read_numbers": (self.read_numbers, spec)} if self._kinds["number"] else {}

    def read_numbers(self, cells: tf.Tensor) -> dict[str, tf.Tensor]:
        """Reads `(rows, number columns)` of text, spelt as the training file may have spelt it."""
        alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, column in enumerate(self._kinds["number"]):
            alike[column.unit, column.decimal, column.is_duration, column.notation].append(index)
        parts = []
        for indices in alike.values():
            columns = [self._kinds["number"][index] for index in indices]
            read = partial(_read_quantities, like=columns[0])
            parts.append(_parsed(tf.gather(cells, indices, axis=1), columns, read))
        order = np.argsort(np.concatenate(list(alike.values())))
        return {"numbers": tf.gather(tf.concat(parts, axis=1), order, axis=1)}


Block = tuple[tf.Tensor, list[ColumnEncoding]]  # features, and the column that each belongs to


def _number_features(numbers: tf.Tensor, columns: list[ColumnEncoding]) -> list[Block]:
    def of_each(name: str) -> np.ndarray:
        return np.array([getattr(column, name) for column in columns], "float64")

    missing = tf.math.is_nan(numbers)
    values = tf.where(missing, of_each("fill"), numbers)
    # Linear within a few standard deviations, so that an outlier cannot swamp the network.
    standard = 3 * asinh((values - of_each("centre")) / (3 * of_each("scale")))
    flags = _repeated(missing, columns, [column.flags_missing for column in columns])

    edges = [np.array(column.edges, "float64") for column in columns]
    binned, of_bins = _repeated(values, columns, [len(each[1:]) for each in edges])
    filled = (binned - _joined(each[:-1] for each in edges)) / _joined(map(np.diff, edges))
    usual = _joined(np.linspace(1, 0, len(each) + 1)[1:-1] for each in edges)
    weights = np.array([column.bin_weight for column in of_bins], "float64")
    bins = weights * (tf.clip_by_value(filled, 0, 1) - usual)

    cyclic, of_cycles = _repeated(values, columns, [len(column.periods) for column in columns])
    angles = cyclic * (2 * math.pi / _joined(column.periods for column in columns))
    cycles = [(tf.sin(angles), of_cycles), (tf.cos(angles), of_cycles)]
    return [(standard, columns), flags, (bins, of_bins), *cycles]


def _category_features(codes: tf.Tensor, columns: list[ColumnEncoding]) -> list[Block]:
    """Unseen and rare values are all zeros, unless the column has a flag for them."""
    sizes = [len(column.levels) for column in columns]
    repeated, of_levels = _repeated(codes, columns, sizes)
    one_hot = tf.equal(repeated, _joined(map(range, sizes)).astype("int32"))
    return [(one_hot, of_levels), _repeated(codes < 0, columns, [c.flags_other for c in columns])]


def _repeated(values: tf.Tensor, columns: list[ColumnEncoding], counts: Sequence[int]) -> Block:
    indices = np.repeat(np.arange(len(columns)), np.array(counts, int))
    return tf.gather(values, indices, axis=1), [columns[index] for index in indices]


def _joined(parts: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.empty(0), *parts])


def _stacked(x: Mapping[str, Any], columns: list[ColumnEncoding]) -> tf.Tensor:
    dtype = columns[0].spec.dtype
    return tf.stack([tf.convert_to_tensor(x[column.name], dtype) for column in columns], axis=1)


def _without_markers(numbers: tf.Tensor, columns: list[ColumnEncoding]) -> tf.Tensor:
    markers = np.full((len(columns), max(len(c.missing_numbers) for c in columns)), np.nan)
    for row, column in zip(markers, columns, strict=True):
        row[: len(column.missing_numbers)] = column.missing_numbers
    numbers = cell_text.unless(tf.reduce_any(numbers[..., None] == markers, axis=-1), numbers)
    return _checked(numbers, tf.abs(numbers) > float(np.finfo("float32").max), numbers, columns)


def _parsed(
    cells: tf.Tensor, columns: list[ColumnEncoding], read: Callable[[tf.Tensor], Reading]
) -> tf.Tensor:
    cells = cell_text.unpadded(cells)
    missing = Vocabulary(columns).codes(cells) == MISSING
    values, is_unclear = read(tf.where(missing, "", cell_text.narrowed(cells)))
    values = _checked(values, ~missing & is_unclear, cells, columns, _UNAMBIGUOUS)
    return _checked(values, tf.math.is_nan(values) & ~missing, cells, columns)


def _read_times(cells: tf.Tensor) -> Reading:
    return Reading(cell_text.read_times(cells))


def _read_quantities(cells: tf.Tensor, like: ColumnEncoding) -> Reading:
    """Reads columns whose numbers are all written as those of `like` are."""
    if like.notation == "feet":  # a plain number could be in any unit
        return Reading(cell_text.read_mixed_numbers(cells, "feet"))
    plain = cell_text.read_numbers(cells, like.unit, like.decimal, like.notation == "scaled")
    if like.is_duration:
        compound = cell_text.read_durations(cells)
    elif like.notation == "fraction":
        compound = cell_text.read_mixed_numbers(cells, "fraction")
    else:
        return plain
    return plain._replace(values=tf.where(tf.math.is_nan(compound), plain.values, compound))


def _checked(
    values: tf.Tensor,
    wrong: tf.Tensor,
    cells: tf.Tensor,
    columns: list[ColumnEncoding],
    expected: Mapping[str, str] = _EXPECTED,
) -> tf.Tensor:
    """Passes `values` on, unless a cell is `wrong`: then it names the first such cell."""
    first = tf.where(wrong)[:1]
    sentences = [f"{c.name!r} must hold {expected.get(c.kind)}. It has" for c in columns]
    message = [tf.gather(sentences, first[:, 1]), tf.gather_nd(cells, first)]
    with tf.control_dependencies([tf.debugging.Assert(tf.size(first) == 0, message)]):
        return tf.identity(values)
