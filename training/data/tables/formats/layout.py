"""Finds the table among a sheet's titles, units, totals and empty rows."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.header import (
    check_row_above,
    check_row_below,
    column_names,
    header_index,
    index_names,
)
from keras_lbd.training.data.tables.formats.margins import without_footer, without_units
from keras_lbd.training.data.tables.formats.records import (
    EDGE_ROWS,
    Record,
    filled_cells,
    is_number,
    text_of,
)
from keras_lbd.training.data.tables.table import Origin, Table, name_key
from keras_lbd.training.errors import UserError


def find_table(
    records: Iterable[Record],
    origin: Origin,
    expected: Collection[str],
    chunk_cells: int,
    typed: Collection[str] | None = None,
) -> Iterator[Table]:
    """Gives the data rows, in at least one chunk.

    Args:
        expected: Column names that help to find the header.
        typed: Given when predicting, where every row that could be data is kept. It names the
            columns that the model reads as anything but a category.
    """
    records, top, head = iter(records), list[Record](), list[Record]()
    while len(head) < EDGE_ROWS and (record := next(records, None)):
        top.append(record)
        head += [record] if filled_cells(record[1]) else []
    if not head:
        raise UserError(f"{origin.name} is empty. It needs a row of column names, then the data.")

    start = header_index([row for _, row in head], expected)
    (header_line, header_row), body = head[start], head[start + 1 :]
    if start:
        origin.notes.append(f"{origin.place(header_line)} is the header; skipped what is above.")
    limits.check_width(len(filled_cells(header_row)), origin.name)
    words = {name_key(text) for text in filled_cells(header_row) if not is_number(text)}
    body = [record for record in body if not _repeats(record[1], header_row, words)]
    if start:
        check_row_above(head[start - 1], head[start], body, origin, expected)
    header = column_names(header_row, body, origin, expected)
    keys = set(map(name_key, typed or ()))
    places = None if typed is None else {at for at, x in enumerate(header) if name_key(x) in keys}

    units = {line for line, _ in body} - {line for line, _ in without_units(body, origin, places)}
    if len(header) <= len(header_row):  # R's row names shift the cells under the header
        is_data = typed is None and not units
        check_row_below(head[start], body, origin, is_data)
    skipped, body = units, body[len(units) :]
    has_levels = units or (start and filled_cells(head[start - 1][1][1:]))
    if has_levels and body and (names := index_names(header, body[0][1])):
        header = names + header[len(names) :]
        skipped = units | {body[0][0]}
    data: Iterator[Record] = (
        each for each in chain(top, records) if each[0] > header_line and each[0] not in skipped
    )
    data = _without_repeats(data, header_row, words, origin)
    data = (
        _with_empty_rows(data, len(header), origin)
        if typed is not None
        else (record for record in data if any(map(text_of, record[1])))
    )
    data = _fitted(without_footer(data, len(header), origin, places), len(header), origin)
    chunk_rows = max(1, chunk_cells // len(header))
    yield _to_table(list(islice(data, chunk_rows)), header, origin)
    while chunk := list(islice(data, chunk_rows)):
        yield _to_table(chunk, header, origin)


def _without_repeats(
    records: Iterable[Record], header: list[Any], words: set[str], origin: Origin
) -> Iterator[Record]:
    """Files that were joined end to end have their header once for each."""
    lines = []
    for line, row in records:
        if len(header) == 1 or not _repeats(row, header, words):
            yield line, row
        elif list(map(name_key, row)) == list(map(name_key, header)):
            lines.append(line)
        else:
            raise UserError(
                f"{origin.place(line)} repeats the header in another order. Put the columns below "
                "it in the order of the first header."
            )
    if lines:
        origin.notes.append(f"Skipped the header where it is repeated: {_some(lines, origin)}.")


def _repeats(row: list[Any], header: list[Any], words: set[str]) -> bool:
    """Says whether the row is the header again, perhaps with its `words` respelt or reordered."""
    may_be = len(row) == len(header) > 1 and name_key(row[-1]) in words  # which is quick to tell
    return row == header or (may_be and set(map(name_key, row)) == set(map(name_key, header)))


def _with_empty_rows(records: Iterable[Record], width: int, origin: Origin) -> Iterator[Record]:
    """A row of empty cells is data. A blank line is one only amid the rows of a single column."""
    blank: list[int] = []
    for line, row in records:
        if not row or (len(row) == 1 < width and not text_of(row[0])):
            blank.append(line)
            continue
        if width == 1:
            yield from ((each, [""]) for each in blank)
            blank.clear()
        yield line, row
    if blank:
        origin.notes.append(f"Skipped blank lines: {_some(blank, origin)}.")


def _fitted(records: Iterable[Record], width: int, origin: Origin) -> Iterator[Record]:
    """Drops empty cells past the last column, and takes omitted last cells as empty."""
    short = []
    for line, row in records:
        if len(row) > width and (extra := filled_cells(row[width:])):
            fix = f"Name the column of {extra[0]!r}, or quote any cell that has a separator."
            fix += " If each row begins with its own name, name that column first."
        elif len(row) < width and origin.separator == " ":
            fix = "Spaces do not show which cell is empty, so write NA in it."
        else:
            short += [line] if len(row) < width else []
            yield line, row if len(row) == width else (row + [""] * width)[:width]
            continue
        raise UserError(
            f"{origin.place(line)} has {len(row)} cells under {width} column names. {fix}"
        )
    if short:
        origin.warnings.append(
            f"Some rows have fewer cells than the header, so their last cells count as empty: "
            f"{_some(short, origin)}. If a cell is missing elsewhere, add its separator."
        )


def _some(lines: list[int], origin: Origin) -> str:
    return origin.place(lines[0]) + (f" and {len(lines) - 1:,} more" if lines[1:] else "")


def _to_table(records: list[Record], header: list[Any], origin: Origin) -> Table:
    rows = [row for _, row in records]
    cells = pd.DataFrame(rows, columns=header, dtype="str" if origin.separator else object)
    return Table(cells, np.array([line for line, _ in records], int), origin)
