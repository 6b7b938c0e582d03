"""Learns from the training rows how to scale and encode the inputs."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_lbd.models.serving.table_encoder import ColumnEncoding, encode_table, normalised_text
from keras_lbd.training.data.tables import schema as words
from keras_lbd.training.data.tables.schema import Column, Schema
from keras_lbd.training.dataset import Rows, take
from keras_lbd.training.errors import check_limit

_MOST_ENCODED_CELLS = 2_000_000_000
_ENCODING_ROWS = 20_000
_MOST_LEVELS = 256  # per column; rarer categories count as unseen
_BIN_WEIGHT = 0.5  # below 1, so that the network prefers the smooth feature where that will do
_PERIODS = {"number": [], "time": [24.0, 12.0], "date": [1.0, 0.5, 7.0, 3.5, 365.2425]}


def fit_columns(schema: Schema, x: dict[str, np.ndarray], bins: int) -> list[ColumnEncoding]:
    """An encoding for each column that the model reads."""
    columns = [_fit_column(each, x[each.name], schema.missing, bins) for each in schema.features]
    if schema.is_supervised:
        return columns
    # Without a feature of its own, a gap or a new category would look like the most usual value.
    return [replace(each, flags_missing=True, flags_other=True) for each in columns]


def _fit_column(
    column: Column, cells: np.ndarray, markers: tuple[str, ...], bins: int
) -> ColumnEncoding:
    encoding = ColumnEncoding(column.name, column.kind, date_order=column.date_order)
    if column.kind == "number":
        encoding = replace(encoding, missing_numbers=_numbers_among(markers))
    else:
        placeholders = () if column.kind == "category" else words.PLACEHOLDER_WORDS
        missing = [*words.MISSING_WORDS, *placeholders, *(word.lower() for word in markers)]
        encoding = replace(encoding, missing_words=missing)
    if column.kind == "boolean":
        levels = [list(words.TRUE_WORDS), list(words.FALSE_WORDS)]
        return replace(encoding, levels=levels)
    if column.kind == "category":
        counts = Counter(normalised_text(tf.constant(cells, "string")).numpy())
        return replace(
            encoding, levels=[[text.decode()] for text, _ in counts.most_common(_MOST_LEVELS)]
        )
    return _fit_numbers(encoding, encoding.numbers(cells).numpy(), bins)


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


def _numbers_among(markers: tuple[str, ...]) -> list[float]:
    numbers = []
    for marker in markers:
        with suppress(ValueError):
            numbers.append(float(marker.replace(",", ".")))
    return [number for number in numbers if np.isfinite(number)]


def encode_rows(columns: list[ColumnEncoding], rows: Rows) -> np.ndarray:
    """Encodes a whole table, a part at a time."""

    def encode(index: slice) -> np.ndarray:
        return encode_table(columns, take(rows.x, index)).numpy()  # type: ignore[arg-type]

    width = encode(slice(1)).shape[1]
    fix = "Use fewer --bins, --drop columns with many categories, or --stream a Parquet file."
    check_limit(len(rows) * width, _MOST_ENCODED_CELLS, "encoded values", fix)
    features = np.empty((len(rows), width), "float32")
    for start in range(0, len(rows), _ENCODING_ROWS):
        features[start : start + _ENCODING_ROWS] = encode(slice(start, start + _ENCODING_ROWS))
    return features
