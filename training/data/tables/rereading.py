"""Reads new rows as a model's training table was read."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.formats.opening import check_has_rows, read_table, stream_table
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.parsing.values import read_features
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import Source, Table
from keras_lbd.training.data.tables.target import read_target, unlabelled_notes
from keras_lbd.training.data.tables.unlabelled import read_labels
from keras_lbd.training.dataset import Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.table_options import TableOptions

_log = logging.getLogger(__name__)


def read_chunks(
    source: Source, schema: Schema, options: TableOptions, chunk_rows: int = 20_000
) -> Iterator[tuple[pd.DataFrame, dict[str, np.ndarray]]]:
    """Every row in order, up to `chunk_rows` at a time: its own cells, and the model's inputs."""
    options = _with_markers(options, schema)
    typed = [column.name for column in schema.features if column.kind != "category"]
    for table in stream_table(source, _names(schema), options.encoding, typed):
        check_has_rows(table)
        # Parsing more rows than are asked for gives more evidence on how they are spelled.
        x = read_features(table, schema, options)
        for start in range(0, len(table), chunk_rows):
            rows = slice(start, start + chunk_rows)
            yield table.cells.iloc[rows], {name: values[rows] for name, values in x.items()}
    for line in (*table.origin.notes, *table.origin.warnings):
        _log.warning(line)


def read_inputs(source: Source, schema: Schema, options: TableOptions) -> dict[str, np.ndarray]:
    """The model's inputs for all rows."""
    table = read_table(source, _names(schema), options.encoding)
    return read_features(table, schema, _with_markers(options, schema))


def read_labelled(
    source: Source | Table, schema: Schema, options: TableOptions
) -> tuple[Rows, tuple[str, ...]]:
    """The rows that have a target, and notes on what was left out."""
    options = _with_markers(options, schema)
    table = read_table(source, _names(schema), options.encoding)
    labelled, y, notes = labelled_part(table, schema, options)
    if not len(y):
        raise UserError(f"No row of {table.origin.name} has a {schema.target!r}. Fill it in.")
    return Rows(read_features(labelled, schema, options), y), (
        *table.origin.notes,
        *table.origin.warnings,
        *notes,
    )


def labelled_part(
    table: Table, schema: Schema, options: TableOptions
) -> tuple[Table, np.ndarray, list[str]]:
    """The rows that have a target or need none, their targets, and a note on the others."""
    if not schema.is_supervised:
        return table, read_labels(table, schema, options), []
    target = Cells(table, table.find(schema.target, "to score against"), options)
    labelled, y = read_target(target, schema)
    return table[labelled], y, unlabelled_notes(target, labelled)


def _names(schema: Schema) -> list[str]:
    return list(filter(None, [schema.target, *(column.name for column in schema.columns)]))


def _with_markers(options: TableOptions, schema: Schema) -> TableOptions:
    return replace(options, missing=(*schema.missing, *options.missing))
