"""Fits the encoder that turns raw inputs into features, and encodes the training rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from keras_lbd.models.encoders import ArrayEncoder, Encoder
from keras_lbd.models.tabular.columns import MAX_ONE_HOT_LEVELS, ColumnEncoding, FitOptions
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Rows, large_offsets, take
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS, Column, Schema
from keras_lbd.training.data.tables.values import reader_of
from keras_lbd.training.errors import check_limit
from keras_lbd.training.fit.level_effects import fit_effects, with_blank_effects

_MAX_ENCODED_CELLS = 2_000_000_000
_CHUNK_VALUES = 2**23


def encode_training_rows(dataset: Dataset, config: RunConfig) -> tuple[Encoder | None, Any]:
    """Returns the fitted encoder, and the training rows as the networks take them."""
    encoder = fit_encoder(
        dataset, config.bins or 0, config.pad_rare_categories, config.many_categories
    )
    if encoder is None:
        return None, dataset.train.x
    features = encode_rows(encoder, dataset.train)
    if isinstance(encoder, TableEncoder):
        encoder = fit_effects(encoder, dataset, features)
    return encoder, features


def fit_encoder(
    dataset: Dataset, bins: int, pad_rare: bool = False, all_levels: bool = False
) -> Encoder | None:
    """Returns an encoder fitted to the training inputs, or None if a network takes them raw.

    With `all_levels`, a column of many categories gets effects, which `fit_effects` fills in.
    """
    x = dataset.train.x
    if isinstance(x, dict):
        schema = Schema.from_json(dataset.schema or {})
        unfitted = TableEncoder([_unfitted(column, schema.missing) for column in schema.features])
        encoder = unfitted.fit(x, FitOptions(bins, MIN_CATEGORY_ROWS, pad_rare, all_levels))
        if many := [x.name for x in encoder.coded if len(x.levels) > MAX_ONE_HOT_LEVELS]:
            encoder = with_blank_effects(encoder, dataset, many)
        if schema.is_supervised:
            return encoder
        # With no feature of its own, a gap or a new category would look usual to a density model.
        flagged = [replace(each, flags_missing=True, flags_other=True) for each in encoder.columns]
        return TableEncoder(flagged)
    if isinstance(x, np.ndarray) and (offsets := large_offsets(x)).any():
        return ArrayEncoder(x.shape[1:], offsets)
    return None


def encode_rows(encoder: Encoder, rows: Rows) -> np.ndarray:
    """Returns the features of all rows, which are encoded in chunks to bound the memory."""
    shape = encoder.encode(take(rows.x, slice(1))).shape[1:]
    fix = "Use fewer --bins, --drop columns with many categories, or --stream a Parquet file."
    check_limit(len(rows) * math.prod(shape), _MAX_ENCODED_CELLS, "encoded values", fix)
    features, step = np.empty((len(rows), *shape), "float32"), _CHUNK_VALUES // math.prod(shape) + 1
    for start in range(0, len(rows), step):
        features[start : start + step] = encoder.encode(take(rows.x, slice(start, start + step)))
    return features


def _unfitted(column: Column, markers: tuple[str, ...]) -> ColumnEncoding:
    """Copies how the column is spelt, so that the model parses it as the file was parsed."""
    reader = reader_of(column)
    return ColumnEncoding(
        column.name,
        column.kind,
        missing_numbers=reader.missing_numbers(markers),
        missing_words=reader.missing_words(column, markers),
        date_order=column.date_order,
        unit=column.unit,
        decimal=column.decimal,
        is_duration=bool(column.is_duration),
        notation=column.notation,
        keeps_case=bool(column.keeps_case),
    )
