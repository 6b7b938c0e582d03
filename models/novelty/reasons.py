"""Says in words which cells make a row unfamiliar, in operations that can be exported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_lbd.models.novelty.limits import ColumnLimits
from keras_lbd.models.serving import cell_text
from keras_lbd.models.serving.table_encoder import TableEncoder, TableValues

_MOST_NAMED, _MOST_TOGETHER = 8, 3
_MOST_CHARACTERS = 60


def rarities(encoder: TableEncoder, limits: ColumnLimits, values: TableValues) -> tf.Tensor:
    """Says how unusual each cell is by itself, in squared standard deviations."""
    centres = np.array([column.centre for column in encoder.measured])
    scales = np.array([column.scale for column in encoder.measured])
    standard = tf.cast((values.numbers - centres) / scales, "float32")
    standard = tf.where(tf.math.is_nan(standard), 2.0, standard)
    return tf.square(tf.concat([standard, limits.rarities(values)], axis=1))


def blamed_cells(distances: tf.Tensor, oddness: tf.Tensor, unfamiliar: tf.Tensor) -> tf.Tensor:
    """Picks the cells that break their limits or, in a row with none, its few oddest."""
    broken = distances > 1
    top = tf.math.top_k(oddness, min(_MOST_TOGETHER, oddness.shape[1])).values
    oddest = oddness >= tf.maximum(top[:, -1:], top[:, :1] / 3)
    return tf.where(tf.reduce_any(broken, 1, keepdims=True), broken, oddest & unfamiliar[:, None])


def in_words(
    encoder: TableEncoder,
    limits: ColumnLimits,
    cells: Mapping[str, Any],
    values: TableValues,
    distances: tf.Tensor,
    blamed: tf.Tensor,
) -> tf.Tensor:
    """Gives a text for each row that names its blamed cells, the farthest first."""
    rank = tf.where(blamed, distances, -1.0)
    ranks, columns = tf.math.top_k(rank, min(_MOST_NAMED, rank.shape[1]))
    rows, places = tf.unstack(tf.where(ranks >= 0), axis=1)
    columns = tf.gather_nd(columns, tf.stack([rows, places], axis=1))
    chosen = tf.stack([tf.cast(rows, "int32"), columns], axis=1)

    names = tf.gather([column.name for column in encoder.read_order], columns)
    notes = tf.gather(_notes(encoder, limits), columns)
    is_broken = tf.gather_nd(distances, chosen) > 1
    held = " = " + _shown(encoder, cells, values, chosen) + tf.where(is_broken, notes, "")
    phrases = names + tf.where(tf.gather_nd(limits.gaps(values), chosen), " is missing", held)
    by_row = tf.RaggedTensor.from_value_rowids(phrases, rows, tf.shape(rank, "int64")[0])
    text = tf.strings.reduce_join(by_row, axis=1, separator="; ")

    others = tf.math.count_nonzero(blamed, axis=1) - _MOST_NAMED
    text += tf.where(others > 0, "; and " + tf.strings.as_string(others) + " more", "")
    is_mix = (ranks[:, 0] >= 0) & (ranks[:, 0] <= 1)
    return tf.where(is_mix, "an unusual row, above all: " + text, text)


def _notes(encoder: TableEncoder, limits: ColumnLimits) -> list[str]:
    """Gives the words for a value that breaks each column's limits."""
    ranges = zip(encoder.measured, limits.low, limits.high, strict=True)
    of_measured = [
        f" (training had {low:.6g} to {high:.6g})" if column.kind == "number" else " (out of range)"
        for column, low, high in ranges
    ]
    return of_measured + [" (never seen)"] * len(encoder.coded)


def _shown(
    encoder: TableEncoder, cells: Mapping[str, Any], values: TableValues, chosen: tf.Tensor
) -> tf.Tensor:
    """Spells the cells at the `chosen` pairs of row and column."""
    kinds = np.array([column.kind for column in encoder.read_order])
    numbers = tf.concat([values.numbers, tf.cast(values.codes, "float64")], axis=1)
    numbers, kind = tf.gather_nd(numbers, chosen), tf.gather(kinds, chosen[:, 1])
    shown = tf.strings.as_string(numbers, shortest=True)
    if texts := [cells[c.name] for c in encoder.read_order if c.kind != "number"]:
        # The number columns come first, and have no text.
        among_texts = tf.maximum(chosen - [0, np.sum(kinds == "number")], 0)
        text = cell_text.unpadded(tf.gather_nd(tf.stack(texts, axis=1), among_texts))
        text = tf.strings.unicode_transcode(text, "UTF-8", "UTF-8")
        text = tf.strings.substr(text, 0, _MOST_CHARACTERS, unit="UTF8_CHAR")
        shown = tf.where(kind == "number", shown, text)
    return tf.where(kind == "boolean", tf.where(numbers == 0, "true", "false"), shown)
