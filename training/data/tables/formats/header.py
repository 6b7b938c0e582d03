"""Finds a table's header, below any titles, and refuses one that takes two rows."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.formats.records import (
    Record,
    column_of,
    count_names,
    filled_cells,
    holds_numbers,
    is_blank,
    is_number,
    text_of,
)
from keras_lbd.training.data.tables.table import Origin, name_key
from keras_lbd.training.errors import UserError

_MIN_ROWS_TO_COMPARE = 10


def header_index(rows: list[list[Any]], expected: Collection[str]) -> int:
    """The first wide row, unless a later one made of words has more of the expected names."""
    filled = [filled_cells(row) for row in rows]
    widest = max(map(len, filled))
    first, *later = (index for index, texts in enumerate(filled) if len(texts) > widest / 2)
    candidates = [first, *(index for index in later if not any(map(is_number, filled[index])))]

    def score(index: int) -> tuple[int, int]:
        matches = count_names(filled[index], expected)
        return matches, len(filled[index]) if matches else 0

    return max(candidates, key=score)


def check_row_above(
    above: Record, header: Record, body: list[Record], origin: Origin, expected: Collection[str]
) -> None:
    """Refuses a header that needs the row above it to name its columns."""
    upper, lower = _texts(above[1], len(header[1])), _texts(header[1], len(header[1]))
    if not any(upper[1:]):  # a title
        return
    has_other_names = count_names(upper + lower, expected) > count_names(lower, expected)
    unclear = _unclear_columns(lower, body)
    if not lower[0] and not all(map(str.isdecimal, filter(None, column_of(body, 0)))):
        unclear.append(0)  # it is no mere row number
    if has_other_names or any(upper[at] for at in unclear):
        raise _two_rows_error(above, header, origin)


def check_row_below(header: Record, body: list[Record], origin: Origin, is_data: bool) -> None:
    """Refuses a header that goes on in the next row.

    Args:
        is_data: Whether that row would otherwise be trained on, and not skipped as one of units.
    """
    if len(body) < 2:
        return
    upper, lower = _texts(header[1], len(header[1])), _texts(body[0][1], len(header[1]))
    # Some exports have a third row of labels, which must not count as data either.
    data = body[2:] if len(body) > _MIN_ROWS_TO_COMPARE else body[1:]
    named = [at for at, name in enumerate(upper) if name]
    columns = {at: column_of(data, at) for at in named}
    labels = [at for at in named if _is_label(lower[at], upper[at], data, at)]
    gaps = [at for at in named if not lower[at] and all(columns[at])]
    common = [at for at in named if is_number(lower[at]) or lower[at] in columns[at]]
    completes_names = any(lower[at] for at in _unclear_columns(upper, data))
    if completes_names and (labels or len(gaps) >= len(named) / 2):
        raise _two_rows_error(header, body[0], origin)
    if is_data and len(data) >= _MIN_ROWS_TO_COMPARE and len(labels) > 1 and not common:
        raise _two_rows_error(header, body[0], origin)


def index_names(header: list[Any], row: list[Any]) -> list[Any]:
    """Gives the names in a row that is filled only under the header's first, unnamed columns.

    pandas writes the names of its index in such a row, below a header of several levels.
    """
    names = filled_cells(row)
    is_unnamed = not filled_cells(header[: len(names)])
    is_leading = not filled_cells(row[len(names) :])
    return names if is_unnamed and is_leading and not any(map(is_number, names)) else []


def _texts(row: list[Any], width: int) -> list[str]:
    return [text_of(cell) for cell in row[:width]] + [""] * (width - len(row))


def _unclear_columns(names: list[str], body: list[Record]) -> list[int]:
    """Finds the columns that share a name or have none, other than an index at the start."""
    counts = Counter(names)
    first = next(at for at, name in enumerate(names) if name)
    return [
        at
        for at, name in enumerate(names)
        if at > first and (counts[name] > 1 if name else any(column_of(body, at)))
    ]


def _is_label(text: str, name: str, data: list[Record], at: int) -> bool:
    """Says whether a cell describes its column, as a survey's question does, and is no value."""
    values = column_of(data, at)
    if is_blank(text) or text in values:
        return False
    if name_key(text) == name_key(name):  # as when a name is merged down over both rows
        return True
    if holds_numbers(data, at):
        return not is_number(text)
    is_category = 0 < len(set(values)) <= len(values) / 2
    return is_category and len(text) > max(map(len, values))


def _two_rows_error(upper: Record, lower: Record, origin: Origin) -> UserError:
    examples = (", ".join(map(repr, filled_cells(row)[:3])) for _, row in (upper, lower))
    return UserError(
        f"{origin.name} has two header rows: {origin.row_word} {upper[0]} ({next(examples)}) and "
        f"{origin.row_word} {lower[0]} ({next(examples)}). Keep one header row, which gives each "
        "column a name of its own."
    )


def _width(header: list[Any], body: list[Record]) -> int:
    """The number of columns, without those at the end that have neither a name nor values."""
    width = len(header)
    while not text_of(header[width - 1]) and not any(column_of(body, width - 1)):
        width -= 1
    return width


def column_names(
    header: list[Any], body: list[Record], origin: Origin, expected: Collection[str]
) -> list[Any]:
    """Gives a name to each column, and refuses a header that seems to be a row of data."""
    if count_names(header, expected) < 2 and _looks_like_data(header, body, expected):
        raise UserError(
            f"{origin.name} starts with data: its first row looks like data, and not like a header "
            f"({', '.join(map(repr, filled_cells(header)[:4]))}). Add a first line that names the "
            "columns. If those are the names, begin one of them with a word."
        )
    if _has_row_names(header, body, origin):
        origin.notes.append(f"Each row of {origin.name} begins with its name, as R writes them.")
        return ["", *header]
    return header[: _width(header, body)]


def _looks_like_data(header: list[Any], body: list[Record], expected: Collection[str]) -> bool:
    """Numbers may be names too, if they are years or run evenly, as 0, 1, 2 do."""
    names = list(map(text_of, header))
    new = [name for at, name in enumerate(names) if name not in column_of(body, at)]
    if count_names((name for name in new if not is_number(name)), expected):
        return False
    if new and names == ["0", "1"]:  # as pandas names two columns
        return False
    is_numeric = [holds_numbers(body, index) for index in range(len(names))]
    above_numbers = [
        n for n, numeric in zip(names, is_numeric, strict=True) if numeric and not is_blank(n)
    ]
    if not above_numbers:
        return len(names) > 1 and all(n in column_of(body, at) for at, n in enumerate(names))
    if not all(map(is_number, above_numbers)):
        return False
    if all(re.fullmatch(r"(19|20)\d\d", name) for name in above_numbers):
        return all(
            n in column_of(body, at) for at, n in enumerate(names) if not is_numeric[at]
        ) and not all(is_numeric)
    steps = np.diff(pd.to_numeric(above_numbers, errors="coerce"))
    return not (len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.05))


def _has_row_names(header: list[Any], body: list[Record], origin: Origin) -> bool:
    """R uses quotes or white space, so that a stray comma in each row does not pass for this."""
    is_like_r = origin.is_quoted or origin.separator in (" ", "\t")
    body = [record for record in body if record[1][1:]]  # a lone cell may be a footnote
    return (
        is_like_r
        and all(len(row) == len(header) + 1 for _, row in body)
        and any(column_of(body, len(header)))
        and len(set(column_of(body, 0))) == len(body)
    )
