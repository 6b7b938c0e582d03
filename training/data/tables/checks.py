"""Finds rows that must stay together, and warns of data that would make a score misleading."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse  # which loads `csgraph` only when it is used

from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.splits import repeats_by_nature
from keras_lbd.training.data.tables.cells import Cells, is_missing, value_codes
from keras_lbd.training.data.tables.features import is_named_as_id
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS, Column, Schema
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.data.tables.values import (
    infer_column,
    read_values,
    reader_of,
    with_spelling,
)
from keras_lbd.training.errors import UserError

_SERIAL_OF_1950, _SERIAL_OF_2100 = 18_264, 73_051


@dataclass(frozen=True)
class Groups:
    """A group number for each row, whether the numbers rise with time, and notes for the user."""

    numbers: np.ndarray
    ordered: bool = False
    notes: tuple[str, ...] = ()


def row_patterns(x: dict[str, np.ndarray], columns: Sequence[Column]) -> np.ndarray:
    """Returns a number for each row, which only its duplicates share."""
    patterns = np.zeros(len(next(iter(x.values()))), np.int64)
    for column in columns:
        patterns = pd.factorize(patterns * len(patterns) + value_codes(x[column.name], column))[0]
    return patterns


def column_groups(cells: Cells, forced_kind: str | None) -> Groups:
    """Returns the groups of a --split-by column. Dates and numbers are ordered, unless ids."""
    is_id = is_named_as_id(cells.name)
    column = infer_column(cells, forced_kind or ("category" if is_id else None))
    # Groups that differ only in letter case stay together, which can do a split no harm.
    values = read_values(cells, with_spelling(cells, column))
    ordered = reader_of(column).is_ordered
    if ordered and (gaps := np.flatnonzero(is_missing(values))).size:
        raise UserError(
            f"{cells.table.origin.place(cells.table.lines[gaps[0]])} has no {cells.name!r}, which "
            f"--split-by needs. Fill in or remove such rows ({len(gaps):,} in all)."
        )
    numbers = pd.factorize(values, sort=True)[0] if ordered else value_codes(values, column)
    if not numbers.any():
        raise UserError(f"{cells.name!r} has only one value. Give --split-by another column.")
    return Groups(numbers, ordered)


def with_duplicates(
    groups: Groups | None, x: dict[str, np.ndarray], columns: Sequence[Column]
) -> Groups:
    """Joins duplicate rows, and the groups that they belong to."""
    patterns = row_patterns(x, columns)
    groups = groups or Groups(np.arange(len(patterns)))
    copies = len(patterns) - patterns.max() - 1
    # Rows alike at different times are separate events, and joining them would mix up time.
    if not copies or groups.ordered:
        return groups
    if repeats_by_nature(patterns):
        note = f"The inputs have only {patterns.max() + 1} combinations, so all splits share them."
        return Groups(groups.numbers, notes=(note,))
    joined = _join(groups.numbers, patterns)
    largest_before = max(np.bincount(groups.numbers).max(), np.bincount(patterns).max())
    if np.bincount(joined).max() > max(largest_before, 0.8 * len(joined)):
        note = "Duplicate rows link nearly all groups, so only the groups are kept together."
        return Groups(groups.numbers, notes=(note,))
    note = f"Duplicate rows ({copies:,}) stay in the same split as the rows that they repeat."
    return Groups(joined, notes=(note,))


def copy_warnings(
    train: dict[str, np.ndarray], test: dict[str, np.ndarray], schema: Schema
) -> list[str]:
    """Returns a warning if test rows repeat training rows."""
    both = {name: np.concatenate([train[name], test[name]]) for name in train}
    patterns = row_patterns(both, schema.features)
    in_train, in_test = np.split(patterns, [len(next(iter(train.values())))])
    copies = np.isin(in_test, in_train).sum()
    if not copies or repeats_by_nature(patterns):
        return []
    return [
        f"{copies:,} of the {len(in_test):,} test rows are copies of training rows, which flatters "
        "the score. Remove them from the --test file."
    ]


def spelling_warnings(x: dict[str, np.ndarray], schema: Schema) -> list[str]:
    """Returns a warning for each column in which two categories or classes look like one."""
    warnings = near_duplicate_warnings({part.target: part.class_names for part in schema.targets})
    for column in (each for each in schema.features if reader_of(each).is_categorical):
        rows = Counter(x[column.name])
        common = [level for level, count in rows.items() if count >= MIN_CATEGORY_ROWS]
        if found := near_duplicate_warnings({column.name: common}):
            warnings += found
        elif twins := _near_duplicates([*common, *rows], among=set(common)):
            # Warnings are stored with the run, so this one must not quote the rare spelling.
            warnings.append(
                f"Column {column.name!r} has {twins[0]!r} and a rare spelling of it with other "
                "spacing or punctuation. If they mean the same, spell them alike."
            )
    return warnings


def near_duplicate_warnings(columns: Mapping[str, Iterable[str]]) -> list[str]:
    """Returns a warning for each column in which two of the distinct values look like one."""
    return [
        f"Column {name!r} has both {twins[0]!r} and {twins[1]!r}, which count as different. If "
        "they mean the same, spell them alike."
        for name, values in columns.items()
        if (twins := _near_duplicates(values))
    ]


def serial_date_warnings(x: dict[str, np.ndarray]) -> list[str]:
    """Warns of each column that is named as a date and holds a spreadsheet's count of days."""
    return [
        f"Column {name!r} looks like dates saved as serial numbers, and is read as numbers. To "
        "use its months and weekdays, format it as dates and save the file again."
        for name, values in x.items()
        if "date" in name.lower()
        and values.dtype != object
        and _SERIAL_OF_1950 <= np.nanmin(values) <= np.nanmax(values) < _SERIAL_OF_2100
    ]


def class_warnings(train: Rows, schema: Schema) -> list[str]:
    """Returns a warning if the split left a class with no training rows."""
    unseen = [name for index, name in enumerate(schema.class_names) if index not in train.y]
    if not unseen:
        return []
    return [
        f"Only test rows have the class {', '.join(map(repr, unseen[:8]))}, so the model cannot "
        "learn it. Add rows, or choose another --split-by."
    ]


def total_warnings(y: np.ndarray, schema: Schema) -> list[str]:
    """Returns a warning if the last row looks like totals, though nothing in it says so."""
    above = y[:-1]
    is_total = y[-1] > above.max() > 0 and np.isclose(y[-1], above.sum(), rtol=1e-3)
    if schema.predicts_classes or not is_total:
        return []
    return [f"The last {schema.target!r} is the sum of those above. If it is a total, remove it."]


def _join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns groups that join any two rows which share a number in either array."""
    rows = len(first)
    links = scipy.sparse.coo_array(
        (np.ones(rows), (first, second + rows)), shape=(2 * rows, 2 * rows)
    )
    _, components = scipy.sparse.csgraph.connected_components(links, directed=False)
    return pd.factorize(components[first])[0]


def _near_duplicates(
    levels: Iterable[str], among: Container[str] | None = None
) -> tuple[str, str] | None:
    """Returns two levels that differ only in spacing, a final full stop or their letters' width.

    The first of the two must be `among` those given.
    """
    first_spellings: dict[str, str] = {}
    for level in filter(None, levels):
        first = first_spellings.setdefault(name_key(level).rstrip("."), level)
        if first.lower() != level.lower() and (among is None or first in among):
            return first, level
    return None
