"""Reads new rows as a model's training table was read."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.formats.opening import check_has_rows, read_table, stream_table
from keras_lbd.training.data.tables.cells import Cells, SpellingEvidence
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import Source, Table
from keras_lbd.training.data.tables.target import (
    read_labels,
    read_target,
    read_weights,
    unlabelled_notes,
)
from keras_lbd.training.data.tables.values import read_features, reader_of
from keras_lbd.training.errors import UserError

NO_TARGET = "No target"

_MAX_SAMPLE_CELLS = 10_000_000
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples spread evenly, with no period
_log = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """The rows to learn from or score, their targets and weights, and notes on the others."""

    table: Table
    y: np.ndarray
    weights: np.ndarray | None
    notes: list[str]


def read_chunks(
    source: Source, schema: Schema, options: TableOptions, chunk_rows: int = 20_000
) -> Iterator[tuple[pd.DataFrame, dict[str, np.ndarray]]]:
    """Yields the cells and the model's inputs of all rows, up to `chunk_rows` at a time."""
    options, evidence = _with_markers(options, schema), SpellingEvidence()
    for table in stream_table(
        source, _column_names(schema), options.encoding, _parsed_names(schema)
    ):
        check_has_rows(table)
        x = read_features(table, schema, options, evidence)
        for start in range(0, len(table), chunk_rows):
            rows = slice(start, start + chunk_rows)
            yield table.cells.iloc[rows], {name: values[rows] for name, values in x.items()}
    for line in (*table.origin.notes, *table.origin.warnings):
        _log.warning(line)


def read_inputs(source: Source, schema: Schema, options: TableOptions) -> dict[str, np.ndarray]:
    """Returns the model's inputs for all rows."""
    return read_features(read_like(source, schema, options), schema, _with_markers(options, schema))


def read_like(source: Source | Table, schema: Schema, options: TableOptions) -> Table:
    """Returns the cells of a table that has the schema's columns."""
    return read_table(source, _column_names(schema), options.encoding)


def left_out_rows(table: Table, schema: Schema, kept: int) -> dict[str, int]:
    """Counts the rows of a table's source that are not among the `kept` ones, by the reason."""
    reason = "No target, or a weight of 0" if schema.weight else NO_TARGET
    return {**table.origin.skipped, reason: len(table) - kept}


def read_labelled(
    source: Source | Table, schema: Schema, options: TableOptions
) -> tuple[Rows, tuple[str, ...]]:
    """Returns the rows that have a target, and notes on what was left out."""
    options = _with_markers(options, schema)
    table = read_like(source, schema, options)
    labelled = labelled_part(table, schema, options)
    if not len(labelled.y):
        names = " and ".join(repr(part.target) for part in schema.targets)
        raise UserError(f"No row of {table.origin.name} has a {names}. Fill it in.")
    x = read_features(labelled.table, schema, options)
    notes = (*table.origin.notes, *table.origin.warnings, *labelled.notes)
    return Rows(x, labelled.y, weights=labelled.weights), notes


def read_labelled_sample(
    source: Source, schema: Schema, options: TableOptions, max_rows: int
) -> tuple[Rows, tuple[str, ...]]:
    """Does what `read_labelled` does, but keeps at most `max_rows`, from all over the source."""
    marked, kept, total = _with_markers(options, schema), list[Table](), 0
    for chunk in stream_table(source, _column_names(schema), options.encoding):
        check_has_rows(chunk)
        max_rows = min(max_rows, _MAX_SAMPLE_CELLS // chunk.cells.shape[1])
        table, total = Table.join([*kept, chunk]), total + len(chunk)
        if total > max_rows:
            table = labelled_part(table, schema, marked).table
            table = table[spread_sample(table.lines, max_rows)] if len(table) else chunk[:1]
        kept = [table]
    rows, notes = read_labelled(kept[0], schema, options)
    return rows, (*notes, *sample_notes(len(rows), total, max_rows))


def spread_sample(numbers: np.ndarray, count: int) -> np.ndarray:
    """Returns the positions of `count` of the rows with those numbers, in order.

    A row's rank depends only on its number, so a sample of a sample is a sample of the whole.
    """
    return np.sort(np.argsort(numbers * _GOLDEN_RATIO % 1)[:count])


def sample_notes(used: int, total: int, max_rows: int) -> list[str]:
    """Returns a note that only some of the rows are used, if there were too many."""
    return [f"Using {used:,} labelled rows from among the {total:,}."] if total > max_rows else []


def read_labelled_chunks(
    source: Source, schema: Schema, options: TableOptions
) -> Iterator[tuple[pd.DataFrame, np.ndarray, Rows]]:
    """Yields the labelled rows in chunks, each with its cells and its positions among all rows."""
    options, start, evidence = _with_markers(options, schema), 0, SpellingEvidence()
    for table in stream_table(
        source, _column_names(schema), options.encoding, _parsed_names(schema)
    ):
        check_has_rows(table)
        own, y, *_ = labelled_part(table, replace(schema, weight=None), options, evidence)
        if len(y):
            places = start + np.searchsorted(table.lines, own.lines)
            yield own.cells, places, Rows(read_features(own, schema, options, evidence), y)
        start += len(table)


def labelled_part(
    table: Table, schema: Schema, options: TableOptions, evidence: SpellingEvidence | None = None
) -> Labelled:
    """Keeps the rows that have every target, or need none, and whose weight is not 0."""
    if not schema.is_supervised:
        return Labelled(table, read_labels(table, schema, options), None, [])
    found, notes = [], []
    for part in schema.targets:
        position = table.find(part.target, "to score against")
        cells = Cells(
            table, position, options.for_targets(), evidence=evidence or SpellingEvidence()
        )
        as_if_alone = replace(part, separator=schema.separator, columns=schema.columns)
        found.append(read_target(cells, as_if_alone))
        notes += unlabelled_notes(cells, found[-1][0], bool(schema.parts))
    rows = reduce(np.intersect1d, (labelled for labelled, _ in found))
    columns = [y[np.isin(labelled, rows)] for labelled, y in found]
    table, y = table[rows], np.column_stack(columns).astype(float) if schema.parts else columns[0]
    weights, more_notes = read_weights(table, schema, options)
    if weights is not None:
        counted = np.flatnonzero(weights)
        table, y, weights = table[counted], y[counted], weights[counted]
    return Labelled(table, y, weights, notes + more_notes)


def _column_names(schema: Schema) -> list[str]:
    names = (*(part.target for part in schema.targets), *(x.name for x in schema.columns))
    return list(filter(None, names))


def _parsed_names(schema: Schema) -> list[str]:
    return [column.name for column in schema.features if not reader_of(column).is_verbatim]


def _with_markers(options: TableOptions, schema: Schema) -> TableOptions:
    return replace(options, missing=(*schema.missing, *options.missing))
