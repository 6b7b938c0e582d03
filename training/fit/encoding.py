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
from keras_lbd.training.fit.text_features import learn_texts, with_prototypes

_MAX_ENCODED_CELLS = 2_000_000_000
_CHUNK_VALUES = 2**23
_MAX_TIME_BINS = 8


def encode_training_rows(dataset: Dataset, config: RunConfig) -> tuple[Encoder | None, Any]:
    """Returns the fitted encoder, and the training rows as the networks take them."""
    encoder = fit_encoder(
        dataset, config.bins or 0, config.pad_rare_categories, config.many_categories
    )
    if encoder is None:
        return None, dataset.train.x
    if not isinstance(encoder, TableEncoder):
        return encoder, encode_rows(encoder, dataset.train)
    if config.time_and_groups and dataset.task != "density":
        encoder = with_latest_times(encoder, dataset.train.x, dataset.split.time_column)
    encoder, cross_fitted = learn_texts(encoder, dataset, config.screen_columns)
    features = encode_rows(encoder, dataset.train)
    for name, (rows, values) in cross_fitted.items():
        features[np.ix_(rows, encoder.effect_positions(name))] = values
    encoder = fit_effects(encoder, dataset, features)
    return with_prototypes(encoder, dataset.train, features), features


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
        encoder = TableEncoder([_without_gap(x, dataset.split.id_column) for x in encoder.columns])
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


def with_latest_times(encoder: TableEncoder, x: Any, time_column: str | None) -> TableEncoder:
    """Returns an encoder that holds each date, and the time column, at its latest value in `x`.

    A network would carry a slope on without bound, and take the last few days for the future.
    """
    names = {x.name for x in encoder.measured if x.encoder.is_timeline or x.name == time_column}
    if not names:
        return encoder
    times = TableEncoder([each for each in encoder.columns if each.name in names])
    latest = np.fmax.reduce(np.asarray(times.read(x).numbers), axis=0)
    changed = {}
    for column, last in zip(times.measured, latest, strict=True):
        step = math.ceil((len(column.edges) - 1) / _MAX_TIME_BINS) if time_column else 1
        edges = column.edges[:: -max(step, 1)][::-1]  # so that the last bin is a long period
        held_at = None if np.isnan(last) else float(last)
        changed[column.name] = replace(column, latest=held_at, edges=edges)
    return TableEncoder([changed.get(each.name, each) for each in encoder.columns])


def encode_rows(encoder: Encoder, rows: Rows) -> np.ndarray:
    """Returns the features of all rows, which are encoded in chunks to bound the memory."""
    shape = encoder.encode(take(rows.x, slice(1))).shape[1:]
    fix = "Use fewer --bins, --drop columns with many categories, or --stream a Parquet file."
    check_limit(len(rows) * math.prod(shape), _MAX_ENCODED_CELLS, "encoded values", fix)
    features, step = np.empty((len(rows), *shape), "float32"), _CHUNK_VALUES // math.prod(shape) + 1
    for start in range(0, len(rows), step):
        features[start : start + step] = encoder.encode(take(rows.x, slice(start, start + step)))
    return features


def _without_gap(column: ColumnEncoding, id_column: str | None) -> ColumnEncoding:
    """Keeps the rows that have no id from being learned as one group."""
    if column.name != id_column:
        return column
    return replace(column, levels=[each for each in column.levels if each != [""]] or [[""]])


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
