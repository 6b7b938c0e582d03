"""Finds the rows that must stay on one side of every split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_lbd.training.data.splits import repeats_by_nature
from keras_lbd.training.data.tables.kinds import infer_kind, is_named_as_id
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.parsing.values import (
    is_missing,
    read_values,
    value_codes,
    with_spelling,
)
from keras_lbd.training.data.tables.schema import Column
from keras_lbd.training.errors import UserError


@dataclass(frozen=True)
class Groups:
    """A group number for each row, whether the numbers rise with time, and notes for the user."""

    numbers: np.ndarray
    ordered: bool = False
    notes: tuple[str, ...] = ()


def row_patterns(x: dict[str, np.ndarray], columns: Sequence[Column]) -> np.ndarray:
    """A number for each row, which only its duplicates share."""
    patterns = np.zeros(len(next(iter(x.values()))), np.int64)
    for column in columns:
        patterns = pd.factorize(patterns * len(patterns) + value_codes(x[column.name], column))[0]
    return patterns


def column_groups(cells: Cells, forced_kind: str | None) -> Groups:
    """The groups of a --split-by column: ordered for dates and numbers, except numbered ids."""
    is_id = is_named_as_id(cells.name)
    column = infer_kind(cells, forced_kind or ("category" if is_id else None))
    # Groups that differ only in letter case stay together, which can do a split no harm.
    values = read_values(cells, with_spelling(cells, column))
    ordered = column.kind in ("date", "time", "number")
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


def _join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Groups in which any two rows that share a number in either array are together."""
    rows = len(first)
    links = coo_array((np.ones(rows), (first, second + rows)), shape=(2 * rows, 2 * rows))
    return pd.factorize(connected_components(links, directed=False)[1][first])[0]
