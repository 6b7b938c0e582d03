"""Turns a column's cells into the array that a model takes."""

from dataclasses import replace

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.tables.cells import Cells, Evidence
from keras_lbd.training.data.tables.dates import find_date_order, read_dates, read_times
from keras_lbd.training.data.tables.numbers import read_numbers, with_decimal_mark
from keras_lbd.training.data.tables.schema import FALSE_WORDS, TRUE_WORDS, Column, Schema
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.errors import UserError, suggest

_BOOLEANS = {"": ""} | dict.fromkeys(TRUE_WORDS, "true") | dict.fromkeys(FALSE_WORDS, "false")


def with_spelling(cells: Cells, column: Column) -> Column:
    """Adds how a training column is written, so that new rows are read in the same way."""
    if column.kind == "number":
        if column.is_duration and cells.texts.str.contains(r"(?i)^\d+ ?[hm]").any():
            cells.refuse(
                cells.texts.str.fullmatch(r"[\d.,]*[1-9][\d.,]*"),
                "has no unit, unlike the other durations. Write it like 2h 50m.",
            )
        return with_decimal_mark(cells, column)
    if column.kind == "date":
        return replace(column, date_order=find_date_order(cells))
    return column


def read_values(cells: Cells, column: Column) -> np.ndarray:
    """One value for each row: floats with NaN for missing, or else strings with "" for missing."""
    match column.kind:
        case "number":
            return cells.by_row(read_numbers(cells, column))
        case "date":
            return cells.by_row(read_dates(cells, column.date_order))
        case "time":
            return cells.by_row(read_times(cells))
        case "boolean":
            return cells.by_row(_read_booleans(cells))
        case _:
            return cells.by_row(cells.levels(column))


def read_features(
    table: Table, schema: Schema, options: TableOptions, evidence: Evidence | None = None
) -> dict[str, np.ndarray]:
    """The values of each column that the model reads, under its name in training.

    The chunks of one file share their `evidence`.
    """
    positions, evidence = _feature_positions(table, schema), evidence or Evidence()
    table.origin.schema = schema
    # A stray word among the first row's numbers may well be another row's category.
    with_strays = replace(options, missing=(*options.missing, *table.origin.stray_words))
    x = {}
    for column in schema.features:
        own = options if column.kind == "category" else with_strays
        cells = Cells(table, positions[column.name], own, evidence=evidence)
        x[column.name] = read_values(cells, column)
    return x


def is_missing(values: np.ndarray) -> np.ndarray:
    """Which of the values from `read_values` are missing."""
    return values == "" if values.dtype == object else np.isnan(values)


def value_codes(values: np.ndarray, column: Column) -> np.ndarray:
    """Numbers the column's different values in order of appearance. Missing is a value too."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    if values.dtype != object or column.keeps_case:
        return codes
    return pd.Series(distinct, dtype="str").str.lower().factorize()[0][codes]


def _read_booleans(cells: Cells) -> pd.Series:
    booleans = cells.labels.where(cells.texts != "", "").str.lower().map(_BOOLEANS)
    cells.refuse(
        booleans.isna(),
        "is neither true nor false. Correct it or empty the cell. When training, you can also "
        f"use --type '{cells.name}=category'.",
    )
    return booleans


def _feature_positions(table: Table, schema: Schema) -> dict[str, int]:
    # In a table that had both "T" and "t", neither stands in for the other.
    known = {*(x.target for x in schema.targets), *(column.name for column in schema.columns)}
    positions = {
        column.name: position
        for column in schema.features
        if (position := table.position(column.name)) is not None
        and (table.names[position] == column.name or table.names[position] not in known)
    }
    if absent := [column.name for column in schema.features if column.name not in positions]:
        others = [name for name in table.names if name and name not in known]
        hint = f" {suggest(absent[0], others)}" if others else ""
        raise UserError(
            f"{table.origin.name} is missing {len(absent)} of the columns that the model was "
            f"trained on: {', '.join(map(repr, absent[:12]))}. Add or rename them; their cells "
            f"may be empty.{hint}"
        )
    return positions
