"""Finds a table's header, below any titles."""

import re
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
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import UserError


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
