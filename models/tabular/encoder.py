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
from keras_lbd.models.posthoc.novelty import from_text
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
        texts: The columns of free text.
        embedder: The pretrained network that embeds them, if any.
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
        self.texts = [column for column in self.measured if column.encoder.is_free_text]
        self.embedder = next((x.embedder for x in self.texts if x.embedder is not None), None)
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

    def read(
        self, x: Mapping[str, Any], cell_features: bool = True, left_out: bool = False
    ) -> TableValues:
        """Parses the cells, and refuses one that its column cannot hold.

        Args:
            cell_features: Whether to compute those too, of which a text has thousands.
            left_out: Whether these are the training rows, to be measured as if each were new.
        """
        rows = tf.shape(x[self.columns[0].name])[0]
        numbers, codes, features = (
            [tf.zeros((rows, 0), dtype)] for dtype in ("float64", "int32", "float32")
        )
        coded = []
        for encoder, columns in self.by_type.items():
            cells = encoder.stack(x, columns)
            read = encoder.read_left_out if left_out else encoder.read
            (codes if encoder.has_levels else numbers).append(read(cells, columns))
            features += encoder.cell_features(cells, columns) if cell_features else []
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

    def positions(self, name: str) -> np.ndarray:
        """Returns the positions of a column's features."""
        index = [column.name for column in self.columns].index(name)
        return sum(self._sizes[:index]) + np.arange(self._sizes[index])

    def effect_positions(self, name: str) -> np.ndarray:
        """Returns the positions of those of a column's features that were fitted to the targets.

        They are a category's last, and a text's first.
        """
        column, own = next(x for x in self.columns if x.name == name), self.positions(name)
        return np.r_[own[: column.cross_fitted_width], own[len(own) - column.effect_width :]]

    def cell_positions(self) -> list[int]:
        """Returns the position among the features of each of `TableValues.cell_features`."""
        return [i for x in self.measured if x.width for i in self.positions(x.name)[: x.width]]

    def is_text(self) -> np.ndarray:
        """Returns, for each feature, whether it is one of the many that encode a text.

        A text's effects and its missing flag are not.
        """
        marks = np.zeros(len(self.indicators), bool)
        for column in self.texts:
            marks[self.positions(column.name)[column.cross_fitted_width : column.width]] = True
        return marks

    def with_prototypes(self, features: np.ndarray) -> np.ndarray:
        """Returns the encoded rows with a prototype in place of each text, so that none is real."""
        features, random = features.copy(), np.random.default_rng(0)
        for column in (each for each in self.texts if each.prototypes):
            means = from_text(column.prototypes)["arr_0"]
            chosen = np.resize(random.permutation(len(means)), len(features))
            features[:, self.positions(column.name)] = means[chosen]
        return features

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
