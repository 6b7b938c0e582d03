"""Finds the table among a sheet's titles, units, totals and empty rows."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.schema import MISSING_WORDS, PLACEHOLDER_WORDS
from keras_lbd.training.data.tables.table import Origin, Table, name_key
from keras_lbd.training.errors import UserError

Record = tuple[int, list[Any]]  # a line number, and the cells on that line

EDGE_ROWS = 100  # how far from the top and the bottom to look for rows that are not data
_NUMBER = re.compile(r"[-+\u2212($€£\s]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-)%$€£\s]*")
_HAS_A_VALUE = re.compile(r"(?<![\w^])(?<!\w-)\d(?!/\D)")  # 12 or "about 12", unlike m2, s-1 or 1/s
_TOTAL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.IGNORECASE)


def find_table(
    records: Iterable[Record], origin: Origin, expected: Collection[str], chunk_cells: int
) -> Iterator[Table]:
    """The data rows, in at least one chunk. Names in `expected` help to find the header."""
    filled = (record for record in records if any(map(_text, record[1])))
    head = list(islice(filled, EDGE_ROWS))
    if not head:
        raise UserError(f"{origin.name} is empty. It needs a row of column names, then the data.")

    start = _header_index([row for _, row in head], expected)
    if start:
        origin.notes.append(f"{origin.place(head[start][0])} is the header; skipped what is above.")
    header_row, body = head[start][1], head[start + 1 :]
    header = header_row[: _width(header_row, body)]
    limits.check_width(len(header), origin.name)
    if _starts_with_units(body):
        origin.notes.append(f"Skipped a row of units: {origin.place(body.pop(0)[0])}.")

    data = _without_footer(chain(body, filled), len(header), origin)
    chunk_rows = max(1, chunk_cells // len(header))
    yield _to_table(list(islice(data, chunk_rows)), header, origin)
    while chunk := list(islice(data, chunk_rows)):
        yield _to_table(chunk, header, origin)


def count_names(cells: Iterable[object], expected: Collection[str]) -> int:
    """How many of the expected column names are among the cells."""
    return len(set(map(name_key, expected)).intersection(map(name_key, cells)))


def _text(cell: object) -> str:
    return str(cell).strip()


def _filled(row: list[Any]) -> list[str]:
    return [text for text in map(_text, row) if text]


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _column(records: Iterable[Record], index: int) -> list[str]:
    return [_text(row[index]) for _, row in records if index < len(row)]


def _header_index(rows: list[list[Any]], expected: Collection[str]) -> int:
    """The first wide row, unless a later one made of words has more of the expected names."""
    filled = [_filled(row) for row in rows]
    widest = max(map(len, filled))
    first, *later = (index for index, texts in enumerate(filled) if len(texts) > widest / 2)
    candidates = [first, *(index for index in later if not any(map(_is_number, filled[index])))]

    def score(index: int) -> tuple[int, int]:
        matches = count_names(filled[index], expected)
        return matches, len(filled[index]) if matches else 0

    return max(candidates, key=score)


def _width(header: list[Any], body: list[Record]) -> int:
    """The number of columns, without those at the end that have neither a name nor values."""
    width = len(header)
    while not _text(header[width - 1]) and not any(_column(body, width - 1)):
        width -= 1
    return width


def _starts_with_units(body: list[Record]) -> bool:
    """Whether the first row has words above numbers, and nothing in common with the data."""
    if len(body) < 2:
        return False
    texts = [_text(cell) for cell in body[0][1]]
    if all(re.fullmatch(r"[\[(]?-+[\])]?", text) for text in _filled(texts)):
        return True  # "-" stands for "no unit"
    words_above_numbers = False
    for index, text in enumerate(texts):
        if text.lower() in MISSING_WORDS + PLACEHOLDER_WORDS:
            continue
        below = [cell for cell in _column(body[1:], index) if cell.lower() not in MISSING_WORDS]
        if _HAS_A_VALUE.search(text) or text in below:
            return False
        words_above_numbers |= bool(below) and all(map(_is_number, below))
    return words_above_numbers


def _without_footer(records: Iterable[Record], width: int, origin: Origin) -> Iterator[Record]:
    tail: deque[Record] = deque()
    for record in records:
        tail.append(record)
        if len(tail) > EDGE_ROWS:
            yield tail.popleft()
    while len(tail) > 1 and (what := _footer_kind(list(tail), width)):
        origin.notes.append(f"Skipped {what}: {origin.place(tail.pop()[0])}.")
    yield from tail


def _footer_kind(tail: list[Record], width: int) -> str | None:
    """What the last record is, if it is not data."""
    *above, (_, row) = tail
    label, *others = _filled(row)
    if len(row) == 1 < width and not _is_number(label):
        return "a footnote"
    is_a_category = label in _column(above, list(map(_text, row)).index(label))
    if _TOTAL.fullmatch(label) and not is_a_category and all(map(_has_digit, others)):
        return "a row of totals"
    return None


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _to_table(records: list[Record], header: list[Any], origin: Origin) -> Table:
    width = len(header)
    rows = [row if len(row) == width else _fit(line, row, width, origin) for line, row in records]
    cells = pd.DataFrame(rows, columns=header, dtype="str" if origin.separator else object)
    return Table(cells, np.array([line for line, _ in records], int), origin)


def _fit(line: int, row: list[Any], width: int, origin: Origin) -> list[Any]:
    """Drops empty cells past the last column. Any other misfit could shift values."""
    if len(row) > width and not _filled(row[width:]):
        return row[:width]
    fix = (
        f"Name the column of {_filled(row[width:])[0]!r}, or quote any cell that has a separator."
        if len(row) > width
        else f"The row starts with {_filled(row)[0]!r}; add a separator for each empty cell."
    )
    raise UserError(f"{origin.place(line)} has {len(row)} cells under {width} column names. {fix}")
