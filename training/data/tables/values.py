"""The readers of the built-in column types, and how a column is given its type and its values.

The parsers that they call are in `numbers.py`, `dates.py`, `measurements.py` and `categories.py`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data import limits
from keras_lbd.training.data.tables import categories, dates, measurements, numbers
from keras_lbd.training.data.tables.cells import SPELLINGS, Cells, SpellingEvidence, value_codes
from keras_lbd.training.data.tables.column_types import (
    FEW_LEVELS,
    ColumnReader,
    nearly_all,
    registered_types,
)
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS, Column, Schema
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.errors import UserError, check_limit, suggest

_BOOLEANS = {word: value for value, words in SPELLINGS["boolean"].items() for word in words}


class NumberReader(ColumnReader):
    """Numbers, which may have a unit, or be durations or in a notation such as 1.2K."""

    name = "number"
    is_numeric = True
    is_ordered = True

    def recognize(self, cells: Cells) -> bool:
        return _nearly_all_present(_are_numbers(cells), cells)

    def recognize_measurements(self, cells: Cells) -> bool:
        """Returns whether a column that has no other type holds measurements, and no categories."""
        if not cells.has_digits:
            return False
        if (cells.texts != "").sum() > FEW_LEVELS and measurements.looks_like_measurements(cells):
            return True
        return measurements.find_notation(cells, measurements.shared_unit(cells)) is not None

    def new_column(self, cells: Cells) -> Column:
        if numbers.simple_numbers(cells) is not None:
            return Column(cells.name, self.name)
        sample = _sample_with_text(cells)
        unit = measurements.shared_unit(sample)
        plain = Column(cells.name, self.name, unit=unit)
        return measurements.find_notation(sample, unit) or plain

    def with_spelling(self, cells: Cells, column: Column) -> Column:
        if column.is_duration and cells.texts.str.contains(r"(?i)^\d+ ?[hm]").any():
            cells.refuse(
                cells.texts.str.fullmatch(r"[\d.,]*[1-9][\d.,]*"),
                "has no unit, unlike the other durations. Write it like 2h 50m.",
            )
        return numbers.with_decimal_mark(cells, column)

    def read(self, cells: Cells, column: Column) -> np.ndarray:
        return numbers.read_numbers(cells, column)

    def missing_numbers(self, markers: tuple[str, ...]) -> list[float]:
        return numbers.marked_numbers(markers)

    def summary(self, column: Column, present: np.ndarray) -> str:
        unit = "seconds" if column.is_duration else "feet" if column.notation == "feet" else None
        return f"{present.min():.6g} to {present.max():.6g} {unit or column.unit or ''}".strip()


class BooleanReader(ColumnReader):
    """Booleans, which are read as `true` and `false`."""

    name = "boolean"

    def recognize(self, cells: Cells) -> bool:
        present = (cells.texts != "").to_numpy()
        words = set(cells.labels[present].str.lower())
        if not words.issubset(_BOOLEANS) or _are_numbers(cells)[present].all():
            return False
        # A lone letter is a boolean only beside its own family: T, Y and N are three codes.
        families = ({"true", "false", "t", "f"}, {"yes", "no", "y", "n"})
        is_one_family = any(words - {"0", "1"} <= family for family in families)
        return is_one_family or not words & {"t", "f", "y", "n"}

    def read(self, cells: Cells, column: Column) -> pd.Series:
        booleans = cells.labels.where(cells.texts != "", "").str.lower().map(_BOOLEANS | {"": ""})
        cells.refuse(
            booleans.isna(),
            "is neither true nor false. Correct it or empty the cell. When training, you can also "
            f"use --type '{cells.name}=category'.",
        )
        return booleans

    def summary(self, column: Column, present: np.ndarray) -> str:
        return f"{(present == 'true').mean():.0%} true"


class DateReader(ColumnReader):
    """Dates, which may have a time of day, and are read as ISO text."""

    name = "date"
    is_ordered = True
    can_be_target = False

    def recognize(self, cells: Cells) -> bool:
        if not cells.has_digits:
            return False
        is_date = dates.looks_like_date(cells)
        return bool(is_date.any()) and _nearly_all_present(is_date & ~_are_numbers(cells), cells)

    def with_spelling(self, cells: Cells, column: Column) -> Column:
        return replace(column, date_order=dates.find_date_order(cells))

    def read(self, cells: Cells, column: Column) -> pd.Series:
        return dates.read_dates(cells, column.date_order)

    def reason_to_drop(self, column: Column, values: np.ndarray, supervised: bool) -> str | None:
        return None if supervised else "a date: every later row would be an anomaly"

    def summary(self, column: Column, present: np.ndarray) -> str:
        return " to ".join(end if shared else end[:4] for end, shared in _extremes(present))


class TimeReader(ColumnReader):
    """Times of day, which are read as `HH:MM:SS`."""

    name = "time"
    is_ordered = True
    can_be_target = False

    def recognize(self, cells: Cells) -> bool:
        if not cells.has_digits:
            return False
        is_time = dates.looks_like_time(cells)
        if not _nearly_all_present(is_time, cells):
            return False
        # Among times, 25:30:00 is no slip: it shows that all are durations.
        return bool(np.isnan(dates.durations(cells)[~is_time]).all())

    def read(self, cells: Cells, column: Column) -> pd.Series:
        return dates.read_times(cells)

    def summary(self, column: Column, present: np.ndarray) -> str:
        return " to ".join(end if shared else f"{end[:2]} h" for end, shared in _extremes(present))


class CategoryReader(ColumnReader):
    """Categories, which is what a column is if it has no other type."""

    name = "category"
    is_verbatim = True
    is_categorical = True

    def with_levels(self, cells: Cells, column: Column, forced: str | None) -> Column:
        # This comes first, so that nobody is asked about the spellings of names or sentences.
        if not forced and (reason := categories.text_reason(column, read_values(cells, column))):
            return column.dropped(reason)
        return categories.with_levels(cells, column, forced, is_target=False)

    def read(self, cells: Cells, column: Column) -> pd.Series:
        return cells.levels(column)

    def reason_to_drop(self, column: Column, values: np.ndarray, supervised: bool) -> str | None:
        if reason := categories.text_reason(column, values):
            return reason
        most_rows = np.bincount(value_codes(values[values != ""], column)).max()
        return f"no value is in {MIN_CATEGORY_ROWS} rows" if most_rows < MIN_CATEGORY_ROWS else None

    def summary(self, column: Column, present: np.ndarray) -> str:
        levels = value_codes(present, column).max() + 1
        what, fix = f"categories in {column.name!r}", f"Use --drop '{column.name}'."
        check_limit(levels, limits.MAX_CATEGORIES, what, fix)
        return f"{levels:,} level{'s' if levels > 1 else ''}"


NUMBER, CATEGORY = NumberReader(), CategoryReader()

# By the names that `--type` takes, in the order in which they are asked to recognise a column.
_READERS: dict[str, ColumnReader] = {
    "boolean": BooleanReader(),
    "number": NUMBER,
    "date": DateReader(),
    "time": TimeReader(),
    **dict.fromkeys(("category", "exact", "caseless"), CATEGORY),
}


def reader_of(column: Column) -> ColumnReader:
    """Returns the reader of a column's type."""
    if reader := _READERS.get(column.kind) or registered_types().get(column.kind):
        return reader
    raise UserError(
        f"The column {column.name!r} has the type {column.kind!r}, which is not registered. "
        "Import the module that passes it to `keras_lbd.register_column_type` first."
    )


def infer_column(cells: Cells, forced: str | None, may_refuse: bool = True) -> Column:
    """Describes a training column by the type that nearly all its values have.

    Reading the column then refuses any value that does not have it.

    Args:
        forced: The name of the type that the user asked for, if any.
        may_refuse: Whether to refuse measurements and dates in a notation that cannot be read,
            which would otherwise pass for categories.
    """
    if forced:
        return reader_of(Column(cells.name, forced)).new_column(cells)
    if not cells.is_categorical and numbers.simple_numbers(cells) is not None:
        return Column(cells.name, NUMBER.name)
    sample = cells.sample() if cells.is_categorical else _sample_with_text(cells)
    custom = (each for each in registered_types().values() if not each.is_free_text)
    readers = (*custom, *_READERS.values())
    reader = next((each for each in readers if each.recognize(sample)), CATEGORY)
    if cells.is_categorical:
        # Dates and booleans keep their meaning, but the numbers in a Categorical are codes.
        reader = CATEGORY if reader is NUMBER else reader
    elif reader is CATEGORY and NUMBER.recognize_measurements(sample):
        reader = NUMBER
    elif reader is CATEGORY and may_refuse:
        measurements.refuse_unknown_notation(sample)
    return reader.new_column(cells)


def as_free_text(cells: Cells, column: Column) -> Column:
    """Returns a column of categories as one of free text, if such a type recognises it."""
    types = (each for each in reversed(registered_types().values()) if each.is_free_text)
    if column.kind == CATEGORY.name and (
        found := next((x for x in types if x.recognize(cells)), None)
    ):
        return found.new_column(cells)
    return column


def with_spelling(cells: Cells, column: Column) -> Column:
    """Adds how a training column is written, so that new rows are read in the same way."""
    return reader_of(column).with_spelling(cells, column)


def read_values(cells: Cells, column: Column) -> np.ndarray:
    """Returns each row's value: floats with NaN for missing, or strings with "" for missing."""
    return cells.by_row(reader_of(column).read(cells, column))


def read_features(
    table: Table, schema: Schema, options: TableOptions, evidence: SpellingEvidence | None = None
) -> dict[str, np.ndarray]:
    """Returns the values of each column that the model reads, under its name in training.

    The chunks of one file share their `evidence`.
    """
    positions, evidence = _feature_positions(table, schema), evidence or SpellingEvidence()
    table.origin.schema = schema
    # A stray word among the first row's numbers may well be another row's category.
    with_strays = replace(options, missing=(*options.missing, *table.origin.stray_words))
    x = {}
    for column in schema.features:
        own = options if reader_of(column).is_verbatim else with_strays
        cells = Cells(table, positions[column.name], own, evidence=evidence)
        x[column.name] = read_values(cells, column)
    return x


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


def _sample_with_text(cells: Cells) -> Cells:
    """Returns a sample of the column, or all of it if the sample has only missing values."""
    sample = cells.sample()
    return sample if (sample.texts != "").any() else cells


def _are_numbers(cells: Cells) -> np.ndarray:
    """Returns whether each distinct value is a number, with or without the column's unit."""
    unit = None if cells.is_categorical else measurements.shared_unit(cells)
    return numbers.looks_like_number(cells, Column(cells.name, NUMBER.name, unit=unit))


def _nearly_all_present(fits: np.ndarray, cells: Cells) -> bool:
    present = (cells.texts != "").to_numpy()
    return nearly_all(fits[present], cells.counts[present])


def _extremes(present: np.ndarray) -> list[tuple[str, bool]]:
    """Returns the first and last value, and whether enough rows share each to show it in full."""
    ends = (present.min(), present.max())
    return [(end, int((present == end).sum()) >= MIN_CATEGORY_ROWS) for end in ends]
