"""Learns from the training rows how to scale and encode the inputs."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_lbd.models.encoders import ArrayEncoder, Encoder
from keras_lbd.models.tabular.columns import ColumnEncoding
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.data.dataset import Dataset, Rows, large_offsets, take
from keras_lbd.training.data.tables import schema as words
from keras_lbd.training.data.tables.numbers import marked_numbers
from keras_lbd.training.data.tables.schema import Column, Schema
from keras_lbd.training.errors import check_limit

_MAX_ENCODED_CELLS = 2_000_000_000
_PART_VALUES = 2**23
_MAX_LEVELS = 256  # per column; rarer categories count as unseen
_BIN_WEIGHT = 0.5  # below 1, so that the network prefers the smooth feature where that will do
_PERIODS = {"number": [], "time": [24.0, 12.0], "date": [1.0, 0.5, 7.0, 3.5, 365.2425]}


def fit_encoder(dataset: Dataset, bins: int, pad_rare: bool = False) -> Encoder | None:
    """Learns how to encode the raw rows, or gives None if a network can take them as they are."""
    x = dataset.train.x
    if isinstance(x, dict):
        return _fit_table(Schema.from_json(dataset.schema or {}), x, bins, pad_rare)
    if isinstance(x, np.ndarray) and (offsets := large_offsets(x)).any():
        return ArrayEncoder(x.shape[1:], offsets)
    return None


def _fit_table(schema: Schema, x: dict[str, np.ndarray], bins: int, pad_rare: bool) -> TableEncoder:
    columns = {
        each.name: _described(each, x[each.name], schema.missing, pad_rare)
        for each in schema.features
    }
    if measured := TableEncoder(list(columns.values())).measured:
        numbers = TableEncoder(measured).read(x).numbers.numpy()
        for column, values in zip(measured, numbers.T, strict=True):
            columns[column.name] = _fit_numbers(column, values, bins)
    # Without a feature of its own, a gap or a new category would look usual to a density model.
    flags = {} if schema.is_supervised else {"flags_missing": True, "flags_other": True}
    return TableEncoder([replace(column, **flags) for column in columns.values()])  # type: ignore[arg-type]


def _described(
    column: Column, cells: np.ndarray, markers: tuple[str, ...], pad_rare: bool
) -> ColumnEncoding:
    """Gives all that is needed to read the column's cells."""
    placeholders = () if column.kind == "category" else words.PLACEHOLDER_WORDS
    levels = []
    if column.kind == "boolean":
        levels = [list(words.TRUE_WORDS), list(words.FALSE_WORDS)]
    elif column.kind == "category":
        levels = _levels(column, cells, pad_rare)
    usual_markers = [w for w in words.MISSING_WORDS if w not in (column.literal_words or ())]
    return ColumnEncoding(
        column.name,
        column.kind,
        missing_numbers=marked_numbers(markers) if column.kind == "number" else [],
        missing_words=[*usual_markers, *placeholders, *(word.lower() for word in markers)],
        levels=levels,
        date_order=column.date_order,
        unit=column.unit,
        decimal=column.decimal,
        is_duration=bool(column.is_duration),
        notation=column.notation,
        keeps_case=bool(column.keeps_case),
    )


def _levels(column: Column, cells: np.ndarray, pad_rare: bool) -> list[list[str]]:
    """Gives the commonest categories. A rare one is not stored, and reads as an unseen one does."""
    keys = tf.constant(cells) if column.keeps_case else tf.strings.lower(cells, encoding="utf-8")
    counts = Counter(keys.numpy()).most_common(_MAX_LEVELS)
    levels = []
    for key, rows in counts:
        if rows >= words.MIN_CATEGORY_ROWS or not key:
            levels.append([key.decode()])
        elif pad_rare:  # checkpoints of formats 1 and 2 have a weight for each rare category
            levels.append([f"(rare category {len(levels)})"])
    return levels or [[""]]  # a column needs one feature at least


def _fit_numbers(encoding: ColumnEncoding, values: np.ndarray, bins: int) -> ColumnEncoding:
    present = values[~np.isnan(values)]
    known = present if len(present) else np.zeros(1)
    low, high = np.quantile(known, [0.005, 0.995])
    usual = np.clip(known, low, high) if high > low else known  # one typo must not set the scale
    return replace(
        encoding,
        centre=float(usual.mean()),
        scale=float(usual.std()) or 1.0,
        fill=float(np.median(known)),
        flags_missing=len(present) < len(values),
        edges=_edges(known, bins),
        bin_weight=_BIN_WEIGHT,
        periods=[
            period
            for period in _PERIODS[encoding.kind]
            if _shows_cycle(known, period, encoding.kind)
        ],
    )


def _edges(values: np.ndarray, bins: int) -> list[float]:
    if not bins:
        return []
    edges = np.unique(np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest"))
    if len(edges) <= bins // 2:  # one value fills most quantiles, so spread bins over the others
        others = np.quantile(np.unique(values), np.linspace(0, 1, bins + 1), method="nearest")
        edges = np.union1d(edges, others)
    return edges.tolist() if len(edges) > 2 else []


def _shows_cycle(values: np.ndarray, period: float, kind: str) -> bool:
    """Whether the training rows go round the cycle, so that new rows are on known ground."""
    return kind == "time" or (np.ptp(values) >= period and np.ptp(values % period) > period / 4)


def encode_rows(encoder: Encoder, rows: Rows) -> np.ndarray:
    """Encodes all the rows, a part at a time."""
    shape = encoder.encode(take(rows.x, slice(1))).shape[1:]
    fix = "Use fewer --bins, --drop columns with many categories, or --stream a Parquet file."
    check_limit(len(rows) * math.prod(shape), _MAX_ENCODED_CELLS, "encoded values", fix)
    features, step = np.empty((len(rows), *shape), "float32"), _PART_VALUES // math.prod(shape) + 1
    for start in range(0, len(rows), step):
        features[start : start + step] = encoder.encode(take(rows.x, slice(start, start + step)))
    return features
