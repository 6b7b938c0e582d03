"""Finds the table among a sheet's titles, units, totals and empty rows.

`typed` is None in training. In prediction it holds the places of the columns that cannot take just
any text, and a row that could be data is then data.
"""

import re
from collections import Counter, deque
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

_MIN_ROWS_TO_COMPARE = 10

Typed = Collection[int] | None

_HAS_A_VALUE = re.compile(r"(?<![\w^])(?<!\w-)\d(?!/\D)")  # 12 or "about 12", unlike m2, s-1 or 1/s
_TOTAL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.IGNORECASE)
_RULE = re.compile(r"[-=_*~#]{3,}")
_NOTE = re.compile(r"[*#(].*|.*:(\s.*)?|(\S+\s+){4,}\S+", re.DOTALL)


def find_table(
    records: Iterable[Record],
    origin: Origin,
    expected: Collection[str],
    chunk_cells: int,
    typed: Collection[str] | None = None,
) -> Iterator[Table]:
    """Yields the data rows, in at least one chunk.

    Args:
        expected: Column names that help to find the header.
        typed: Given when predicting, where every row that could be data is kept. It names the
            columns that the model reads as anything but a category.
    """
    records, top, head = iter(records), list[Record](), list[Record]()
    while len(head) < EDGE_ROWS and (record := next(records, None)):
        top.append(record)
        head += [record] if _filled_cells(record[1]) else []
    if not head:
        raise UserError(f"{origin.name} is empty. It needs a row of column names, then the data.")

    start = _header_index([row for _, row in head], expected)
    (header_line, header_row), body = head[start], head[start + 1 :]
    if start:
        origin.notes.append(f"{origin.place(header_line)} is the header; skipped what is above.")
    limits.check_width(len(_filled_cells(header_row)), origin.name)
    words = {name_key(text) for text in _filled_cells(header_row) if not is_number(text)}
    body = [record for record in body if not _is_repeated_header(record[1], header_row, words)]
    if start:
        _check_row_above(head[start - 1], head[start], body, origin, expected)
    header = _column_names(header_row, body, origin, expected)
    keys = set(map(name_key, typed or ()))
    places = None if typed is None else {at for at, x in enumerate(header) if name_key(x) in keys}

    units = {line for line, _ in body} - {line for line, _ in _without_units(body, origin, places)}
    if len(header) <= len(header_row):  # R's row names shift the cells under the header
        is_data = typed is None and not units
        _check_row_below(head[start], body, origin, is_data)
    skipped, body = units, body[len(units) :]
    has_levels = units or (start and _filled_cells(head[start - 1][1][1:]))
    if has_levels and body and (names := _index_names(header, body[0][1])):
        header = names + header[len(names) :]
        skipped = units | {body[0][0]}
    origin.skipped["Units or names below the header"] += len(skipped)
    data: Iterator[Record] = (
        each for each in chain(top, records) if each[0] > header_line and each[0] not in skipped
    )
    data = _without_repeats(data, header_row, words, origin)
    data = (
        _with_empty_rows(data, len(header), origin)
        if typed is not None
        else _without_empty_rows(data, origin)
    )
    data = _fit_to_width(_without_footer(data, len(header), origin, places), len(header), origin)
    chunk_rows = max(1, chunk_cells // len(header))
    yield _to_table(list(islice(data, chunk_rows)), header, origin)
    while chunk := list(islice(data, chunk_rows)):
        yield _to_table(chunk, header, origin)


def count_names(cells: Iterable[object], expected: Collection[str]) -> int:
    """Returns how many of the expected column names are among the cells."""
    return len(set(map(name_key, expected)).intersection(map(name_key, cells)))


def is_number(text: str) -> bool:
    """Returns whether the text is a number in any spelling."""
    return _NUMBER.fullmatch(text) is not None


def _header_index(rows: list[list[Any]], expected: Collection[str]) -> int:
    """Returns the first wide row's index, unless a later row has more of the expected names."""
    filled = [_filled_cells(row) for row in rows]
    widest = max(map(len, filled))
    first, *later = (index for index, texts in enumerate(filled) if len(texts) > widest / 2)
    candidates = [first, *(index for index in later if not any(map(is_number, filled[index])))]

    def score(index: int) -> tuple[int, int]:
        matches = count_names(filled[index], expected)
        return matches, len(filled[index]) if matches else 0

    return max(candidates, key=score)


def _check_row_above(
    above: Record, header: Record, body: list[Record], origin: Origin, expected: Collection[str]
) -> None:
    """Refuses a header that needs the row above it to name its columns."""
    upper, lower = _padded_texts(above[1], len(header[1])), _padded_texts(header[1], len(header[1]))
    if not any(upper[1:]):  # a title
        return
    has_other_names = count_names(upper + lower, expected) > count_names(lower, expected)
    ambiguous = _ambiguous_columns(lower, body)
    if not lower[0] and not all(map(str.isdecimal, filter(None, _column_of(body, 0)))):
        ambiguous.append(0)  # it is no mere row number
    if has_other_names or any(upper[at] for at in ambiguous):
        raise _two_rows_error(above, header, origin)


def _check_row_below(header: Record, body: list[Record], origin: Origin, is_data: bool) -> None:
    """Refuses a header that goes on in the next row.

    Args:
        is_data: Whether that row would otherwise be trained on, and not skipped as one of units.
    """
    if len(body) < 2:
        return
    upper, lower = (
        _padded_texts(header[1], len(header[1])),
        _padded_texts(body[0][1], len(header[1])),
    )
    # Some exports have a third row of labels, which must not count as data either.
    data = body[2:] if len(body) > _MIN_ROWS_TO_COMPARE else body[1:]
    named = [at for at, name in enumerate(upper) if name]
    columns = {at: _column_of(data, at) for at in named}
    labels = [at for at in named if _is_label(lower[at], upper[at], data, at)]
    gaps = [at for at in named if not lower[at] and all(columns[at])]
    common = [at for at in named if is_number(lower[at]) or lower[at] in columns[at]]
    completes_names = any(lower[at] for at in _ambiguous_columns(upper, data))
    if completes_names and (labels or len(gaps) >= len(named) / 2):
        raise _two_rows_error(header, body[0], origin)
    if is_data and len(data) >= _MIN_ROWS_TO_COMPARE and len(labels) > 1 and not common:
        raise _two_rows_error(header, body[0], origin)


def _column_names(
    header: list[Any], body: list[Record], origin: Origin, expected: Collection[str]
) -> list[Any]:
    """Returns the columns' names, and refuses a header that seems to be a row of data."""
    if count_names(header, expected) < 2 and _looks_like_data(header, body, expected):
        raise UserError(
            f"{origin.name} starts with data: its first row looks like data, and not like a header "
            f"({', '.join(map(repr, _filled_cells(header)[:4]))}). Add a first line that names the "
            "columns. If those are the names, begin one of them with a word."
        )
    if _has_row_names(header, body, origin):
        origin.notes.append(f"Each row of {origin.name} begins with its name, as R writes them.")
        return ["", *header]
    return header[: _width(header, body)]


def _index_names(header: list[Any], row: list[Any]) -> list[Any]:
    """Returns the names in a row that is filled only under the header's first, unnamed columns.

    pandas writes the names of its index in such a row, below a header of several levels.
    """
    names = _filled_cells(row)
    is_unnamed = not _filled_cells(header[: len(names)])
    is_leading = not _filled_cells(row[len(names) :])
    return names if is_unnamed and is_leading and not any(map(is_number, names)) else []


def _looks_like_data(header: list[Any], body: list[Record], expected: Collection[str]) -> bool:
    """Returns whether the header seems to be data. Years or evenly spaced numbers may be names."""
    names = list(map(_text_of, header))
    new = [name for at, name in enumerate(names) if name not in _column_of(body, at)]
    if count_names((name for name in new if not is_number(name)), expected):
        return False
    if new and names == ["0", "1"]:  # as pandas names two columns
        return False
    is_numeric = [_holds_numbers(body, index) for index in range(len(names))]
    above_numbers = [
        n for n, numeric in zip(names, is_numeric, strict=True) if numeric and not _is_blank(n)
    ]
    if not above_numbers:
        return len(names) > 1 and all(n in _column_of(body, at) for at, n in enumerate(names))
    if not all(map(is_number, above_numbers)):
        return False
    if all(re.fullmatch(r"(19|20)\d\d", name) for name in above_numbers):
        return all(
            n in _column_of(body, at) for at, n in enumerate(names) if not is_numeric[at]
        ) and not all(is_numeric)
    steps = np.diff(pd.to_numeric(above_numbers, errors="coerce"))
    return not (len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.05))


def _has_row_names(header: list[Any], body: list[Record], origin: Origin) -> bool:
    """Returns whether each row begins with its name, as R writes them.

    Only files with quotes or white space count, so that a stray comma in each row does not.
    """
    is_like_r = origin.is_quoted or origin.separator in (" ", "\t")
    body = [record for record in body if len(record[1]) > 1]  # a lone cell may be a footnote
    return (
        is_like_r
        and all(len(row) == len(header) + 1 for _, row in body)
        and any(_column_of(body, len(header)))
        and len(set(_column_of(body, 0))) == len(body)
    )


def _width(header: list[Any], body: list[Record]) -> int:
    """Returns the number of columns, without those at the end that have no name and no values."""
    width = len(header)
    while not _text_of(header[width - 1]) and not any(_column_of(body, width - 1)):
        width -= 1
    return width


def _ambiguous_columns(names: list[str], body: list[Record]) -> list[int]:
    """Finds the columns that share a name or have none, other than an index at the start."""
    counts = Counter(names)
    first = next(at for at, name in enumerate(names) if name)
    return [
        at
        for at, name in enumerate(names)
        if at > first and (counts[name] > 1 if name else any(_column_of(body, at)))
    ]


def _is_label(text: str, name: str, data: list[Record], at: int) -> bool:
    """Returns whether a cell describes its column, as a survey's question does, and is no value."""
    values = _column_of(data, at)
    if _is_blank(text) or text in values:
        return False
    if name_key(text) == name_key(name):  # as when a name is merged down over both rows
        return True
    if _holds_numbers(data, at):
        return not is_number(text)
    is_category = 0 < len(set(values)) <= len(values) / 2
    return is_category and len(text) > max(map(len, values))


def _two_rows_error(upper: Record, lower: Record, origin: Origin) -> UserError:
    examples = (", ".join(map(repr, _filled_cells(row)[:3])) for _, row in (upper, lower))
    return UserError(
        f"{origin.name} has two header rows: {origin.row_word} {upper[0]} ({next(examples)}) and "
        f"{origin.row_word} {lower[0]} ({next(examples)}). Keep one header row, which gives each "
        "column a name of its own."
    )


def _without_units(body: list[Record], origin: Origin, typed: Typed) -> list[Record]:
    """Leaves out a first row that has words above numbers, and nothing in common with the data."""
    if len(body) < 2:
        return body
    (line, row), below = body[0], body[1:]
    texts = {at: text for at, text in enumerate(map(_text_of, row)) if not _is_blank(text)}
    has_no_units = all(re.fullmatch(r"[\[(]?-+[\])]?", text) for text in _filled_cells(row))
    if any(
        _HAS_A_VALUE.search(text) or text in _column_of(below, at) for at, text in texts.items()
    ):
        return body
    units = {at: text for at, text in texts.items() if _holds_numbers(below, at)}
    if not (units or has_no_units):
        return body
    if typed is not None and not (strays := [units[at] for at in units if at in typed]):
        return body
    if (
        typed is not None
        and texts != units
        and not any(_RULE.match(text) for text in texts.values())
    ):
        origin.stray_words += strays
        origin.warnings.append(
            f"{origin.place(line)} may be a row of units. It is kept, and "
            f"{', '.join(map(repr, strays[:8]))} is read as missing."
        )
        return body
    origin.notes.append(f"Skipped a row of units: {origin.place(line)}.")
    return below


def _without_footer(
    records: Iterable[Record], width: int, origin: Origin, typed: Typed
) -> Iterator[Record]:
    """Leaves out the footnotes and totals at the end, and the empty rows before them."""
    window: deque[Record] = deque()
    for record in records:
        window.append(record)
        if len(window) > EDGE_ROWS:
            yield window.popleft()
    tail = list(window)
    while len(tail) > 1 and (footer := _find_footer(tail, width, typed)):
        start, what = footer
        lines = [line for line, row in tail[start:] if _filled_cells(row)]
        origin.skipped["Totals or footnotes"] += len(lines)
        origin.notes += [f"Skipped {what}: {origin.place(line)}." for line in lines]
        del tail[start:]
        while len(tail) > 1 and not _filled_cells(tail[-1][1]):
            tail.pop()
    if typed is not None and len(tail) > 1 and _is_totals(tail[-1][1], tail[:-1]):
        origin.warnings.append(f"{origin.place(tail[-1][0])} may be a row of totals. It is kept.")
    yield from tail


def _find_footer(tail: list[Record], width: int, typed: Typed) -> tuple[int, str] | None:
    """Finds where the last part that is not data begins, and says what it is."""
    last = tail[-1][1]
    if _is_totals(last, tail[:-1]) and (typed is None or _first_filled(last) in typed):
        return len(tail) - 1, "a row of totals"
    # Only rows with no number can be notes. A note's own lines may be split like data.
    start = len(tail)
    while start > 1 and not any(map(is_number, _filled_cells(tail[start - 1][1]))):
        start -= 1
    for first in range(len(tail) - 1, start - 1, -1):
        (_, row), above = tail[first], tail[:first]
        if width > 1 and _starts_footnotes(row, above, width, typed):
            return first, "a footnote"
        texts = [(at, text) for at, text in enumerate(map(_text_of, row)) if not _is_blank(text)]
        if len(texts) > 1 and not any(_holds_numbers(tail[:start], at) for at, _ in texts):
            break
    return None


def _starts_footnotes(row: list[Any], above: list[Record], width: int, typed: Typed) -> bool:
    texts = _filled_cells(row)
    if texts and all(map(_RULE.fullmatch, texts)):
        return True
    if len(texts) != 1 or _is_blank(texts[0]) or texts[0] in _column_of(above, _first_filled(row)):
        return False
    if typed is None and (len(row) < width or _holds_numbers(above, _first_filled(row))):
        return True
    return _NOTE.fullmatch(texts[0]) is not None


def _is_totals(row: list[Any], above: list[Record]) -> bool:
    label, *others = _filled_cells(row) or [""]
    if not _TOTAL.fullmatch(label) or label in _column_of(above, _first_filled(row)):
        return False
    return all(any(map(str.isdigit, text)) for text in others)


def _without_repeats(
    records: Iterable[Record], header: list[Any], words: set[str], origin: Origin
) -> Iterator[Record]:
    """Skips repeats of the header, which files that were joined end to end have."""
    lines = []
    for line, row in records:
        if len(header) == 1 or not _is_repeated_header(row, header, words):
            yield line, row
        elif list(map(name_key, row)) == list(map(name_key, header)):
            lines.append(line)
        else:
            raise UserError(
                f"{origin.place(line)} repeats the header in another order. Put the columns below "
                "it in the order of the first header."
            )
    if lines:
        origin.skipped["Repeats of the header"] += len(lines)
        origin.notes.append(
            f"Skipped the header where it is repeated: {_describe_lines(lines, origin)}."
        )


def _is_repeated_header(row: list[Any], header: list[Any], words: set[str]) -> bool:
    """Returns whether the row is the header again, perhaps respelt or in another order."""
    may_be = len(row) == len(header) > 1 and name_key(row[-1]) in words  # which is quick to tell
    return row == header or (may_be and set(map(name_key, row)) == set(map(name_key, header)))


def _without_empty_rows(records: Iterable[Record], origin: Origin) -> Iterator[Record]:
    """Skips rows of empty cells, and blank lines, which do not count as rows."""
    for line, row in records:
        if any(map(_text_of, row)):
            yield line, row
        elif len(row) > 1:
            origin.skipped["Empty"] += 1


def _with_empty_rows(records: Iterable[Record], width: int, origin: Origin) -> Iterator[Record]:
    """Keeps rows of empty cells, and skips blank lines unless the table has a single column."""
    blank: list[int] = []
    for line, row in records:
        if not row or (len(row) == 1 < width and not _text_of(row[0])):
            blank.append(line)
            continue
        if width == 1:
            yield from ((each, [""]) for each in blank)
            blank.clear()
        yield line, row
    if blank:
        origin.notes.append(f"Skipped blank lines: {_describe_lines(blank, origin)}.")


def _fit_to_width(records: Iterable[Record], width: int, origin: Origin) -> Iterator[Record]:
    """Drops empty cells past the last column, and takes omitted last cells as empty."""
    short = []
    for line, row in records:
        if len(row) > width and (extra := _filled_cells(row[width:])):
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
            f"{_describe_lines(short, origin)}. If a cell is missing elsewhere, add its separator."
        )


def _to_table(records: list[Record], header: list[Any], origin: Origin) -> Table:
    rows = [row for _, row in records]
    cells = pd.DataFrame(rows, columns=header, dtype="str" if origin.separator else object)
    return Table(cells, np.array([line for line, _ in records], int), origin)


def _text_of(cell: object) -> str:
    """Returns a cell as text without padding."""
    return str(cell).strip()


def _filled_cells(row: list[Any]) -> list[str]:
    """Returns the cells that are not empty."""
    return [text for text in map(_text_of, row) if text]


def _column_of(records: Iterable[Record], index: int) -> list[str]:
    """Returns the cells at one place of each record."""
    return [_text_of(row[index]) for _, row in records if index < len(row)]


def _holds_numbers(records: Iterable[Record], index: int) -> bool:
    """Returns whether a column has values, and all of them are numbers."""
    values = [cell for cell in _column_of(records, index) if not _is_blank(cell)]
    return bool(values) and all(map(is_number, values))


def _is_blank(text: str) -> bool:
    """Returns whether the text stands for a missing value."""
    return text.lower() in MISSING_WORDS + PLACEHOLDER_WORDS


def _padded_texts(row: list[Any], width: int) -> list[str]:
    return [_text_of(cell) for cell in row[:width]] + [""] * (width - len(row))


def _first_filled(row: list[Any]) -> int:
    return next(at for at, cell in enumerate(row) if _text_of(cell))


def _describe_lines(lines: list[int], origin: Origin) -> str:
    return origin.place(lines[0]) + (f" and {len(lines) - 1:,} more" if len(lines) > 1 else "")
