"""Turns a table's raw columns into features, in TensorFlow operations that can be exported.

Training, `lbd predict` and the exports all run this one implementation. It hands the columns of
each type to that type's encoder, and puts the results in order.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_lbd.models.encoders import Endpoints
from keras_lbd.models.tabular.columns import NUMBER, ColumnEncoder, ColumnEncoding, FitOptions


class TableValues(NamedTuple):
    """A table's parsed cells.

    Attributes:
        numbers: `(rows, measured columns)` of numbers, days, hours and custom types' measures, in
            float64 with NaN for missing.
        codes: `(rows, coded columns)` with the index of each level, or `UNSEEN` or `MISSING`.
        cell_features: `(rows, features)` that custom types computed from the cells' text.
    """

    numbers: tf.Tensor
    codes: tf.Tensor
    cell_features: tf.Tensor = np.empty((0, 0), "float32")


class TableEncoder:
    """Encodes a dict with a vector for each column: float64 for numbers, and text for all else.

    Attributes:
        columns: The columns in the table's order, which is also that of the features.
        measured: The columns whose values are numbers, grouped by type.
        coded: The columns whose values are the codes of levels.
        read_order: `measured` and then `coded`. Limits and explanations number columns like this.
        by_type: The columns that each type's encoder handles.
        specs: The input signature.
        indicators: For each feature, whether it is only ever 0 or 1.
    """

    def __init__(self, columns: Sequence[ColumnEncoding]) -> None:
        self.columns = list(columns)
        measured = [column for column in columns if not column.encoder.has_levels]
        self.measured = sorted(measured, key=lambda column: (column.encoder.order, column.kind))
        self.coded = [column for column in columns if column.encoder.has_levels]
        self.read_order = [*self.measured, *self.coded]
        by_type: dict[ColumnEncoder, list[ColumnEncoding]] = defaultdict(list)
        for column in self.read_order:
            by_type[column.encoder].append(column)
        self.by_type = dict(by_type)
        self.specs = {c.name: tf.TensorSpec((None,), c.encoder.dtype) for c in columns}
        indicators = [column.encoder.indicators(column) for column in columns]
        self.indicators = [flag for flags in indicators for flag in flags]
        self._sizes = list(map(len, indicators))

    def fit(self, x: Mapping[str, Any], options: FitOptions) -> "TableEncoder":
        """Returns an encoder whose columns are fitted to the training cells `x`."""
        fitted = {
            column.name: column
            for encoder, columns in self.by_type.items()
            for column in encoder.fit(x, columns, options)
        }
        return TableEncoder([fitted[column.name] for column in self.columns])

    def encode(self, x: Any) -> tf.Tensor:
        """Returns `(rows, features)` in float32. Rows that are encoded already stay as they are."""
        return self.features(self.read(x)) if isinstance(x, dict) else tf.cast(x, "float32")

    def read(self, x: Mapping[str, Any]) -> TableValues:
        """Parses the cells, and refuses one that its column cannot hold."""
        rows = tf.shape(x[self.columns[0].name])[0]
        numbers, codes, features = (
            [tf.zeros((rows, 0), dtype)] for dtype in ("float64", "int32", "float32")
        )
        coded = []
        for encoder, columns in self.by_type.items():
            cells = encoder.stack(x, columns)
            (codes if encoder.has_levels else numbers).append(encoder.read(cells, columns))
            features += encoder.cell_features(cells, columns)
            coded += columns if encoder.has_levels else []
        in_order = _select(tf.concat(codes, axis=1), coded, self.coded)
        return TableValues(tf.concat(numbers, axis=1), in_order, tf.concat(features, axis=1))

    def features(self, values: TableValues) -> tf.Tensor:
        """Returns `(rows, features)` in float32, with each column's features side by side."""
        owners = [column for column in self.measured for _ in range(column.width)]
        blocks = [values.cell_features] if owners else []
        for encoder, columns in self.by_type.items():
            if encoder.has_levels:
                own = _select(values.codes, self.coded, columns)
            else:
                own = _select(values.numbers, self.measured, columns)
            for block, block_owners in encoder.features(own, columns):
                blocks.append(tf.cast(block, "float32"))
                owners += block_owners
        order = np.argsort(_positions(self.columns, owners), kind="stable")
        ordered = tf.gather(tf.concat(blocks, axis=1), order, axis=1)
        return tf.ensure_shape(ordered, (None, len(owners)))

    def decode(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each column's likeliest cells for `(rows, features)`."""
        parts = np.split(features, np.cumsum(self._sizes)[:-1], axis=1)
        return {c.name: c.encoder.decode(x, c) for c, x in zip(self.columns, parts, strict=True)}

    def owners(self) -> np.ndarray:
        """Returns, for each feature, the position of its column in `read_order`."""
        return np.repeat(_positions(self.read_order, self.columns), self._sizes)

    def effect_positions(self, name: str) -> np.ndarray:
        """Returns the positions among the features of a column's effects, which are its last."""
        index = [column.name for column in self.columns].index(name)
        end = sum(self._sizes[: index + 1])
        return np.arange(end - self.columns[index].effect_width, end)

    def gate_owners(self) -> list[int]:
        """Returns each feature's gate. Bins have their own, since a column may need no detail."""
        is_bin = np.concatenate([column.encoder.bins(column) for column in self.columns])
        return np.unique(2 * self.owners() + is_bin, return_inverse=True)[1].tolist()

    def endpoints(self) -> Endpoints:
        """Returns the export's `read_numbers`, for number columns whose cells arrive as text."""
        if NUMBER not in self.by_type:
            return {}
        spec = tf.TensorSpec((None, len(self.by_type[NUMBER])), "string", "cells")
        return {"read_numbers": (self.read_numbers, spec)}

    def read_numbers(self, cells: tf.Tensor) -> dict[str, tf.Tensor]:
        """Parses `(rows, number columns)` of text, spelt as the training file may have spelt it."""
        return {"numbers": NUMBER.read_text(cells, self.by_type[NUMBER])}


def _positions(columns: list[ColumnEncoding], wanted: list[ColumnEncoding]) -> list[int]:
    position = {column.name: index for index, column in enumerate(columns)}
    return [position[column.name] for column in wanted]


def _select(
    values: tf.Tensor, columns: list[ColumnEncoding], wanted: list[ColumnEncoding]
) -> tf.Tensor:
    """Picks the `wanted` columns from `values`, which has one column for each of `columns`."""
    indices = _positions(columns, wanted)
    return values if indices == list(range(len(columns))) else tf.gather(values, indices, axis=1)
