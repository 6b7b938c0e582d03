"""Tells the rows of units, totals and footnotes from the data between them.

`typed` is None in training. In prediction it holds the places of the columns that cannot take just
any text, and a row that could be data is then data.
"""

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from keras_lbd.training.data.tables.formats.records import (
    EDGE_ROWS,
    Record,
    column_of,
    filled_cells,
    holds_numbers,
    is_blank,
    is_number,
    text_of,
)
from keras_lbd.training.data.tables.table import Origin

Typed = Collection[int] | None

_HAS_A_VALUE = re.compile(r"(?<![\w^])(?<!\w-)\d(?!/\D)")  # 12 or "about 12", unlike m2, s-1 or 1/s
_TOTAL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.IGNORECASE)
_RULE = re.compile(r"[-=_*~#]{3,}")
_NOTE = re.compile(r"[*#(].*|.*:(\s.*)?|(\S+\s+){4,}\S+", re.DOTALL)


def without_units(body: list[Record], origin: Origin, typed: Typed) -> list[Record]:
    """Leaves out a first row that has words above numbers, and nothing in common with the data."""
    if len(body) < 2:
        return body
    (line, row), below = body[0], body[1:]
    texts = {at: text for at, text in enumerate(map(text_of, row)) if not is_blank(text)}
    has_no_units = all(re.fullmatch(r"[\[(]?-+[\])]?", text) for text in filled_cells(row))
    if any(_HAS_A_VALUE.search(text) or text in column_of(below, at) for at, text in texts.items()):
        return body
    units = {at: text for at, text in texts.items() if holds_numbers(below, at)}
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


def without_footer(
    records: Iterable[Record], width: int, origin: Origin, typed: Typed
) -> Iterator[Record]:
    """Leaves out the footnotes and totals at the end, and the empty rows before them."""
    window: deque[Record] = deque()
    for record in records:
        window.append(record)
        if len(window) > EDGE_ROWS:
            yield window.popleft()
    tail = list(window)
    while len(tail) > 1 and (footer := _footer(tail, width, typed)):
        start, what = footer
        lines = (line for line, row in tail[start:] if filled_cells(row))
        origin.notes += [f"Skipped {what}: {origin.place(line)}." for line in lines]
        del tail[start:]
        while len(tail) > 1 and not filled_cells(tail[-1][1]):
            tail.pop()
    if typed is not None and len(tail) > 1 and _is_totals(tail[-1][1], tail[:-1]):
        origin.warnings.append(f"{origin.place(tail[-1][0])} may be a row of totals. It is kept.")
    yield from tail


def _footer(tail: list[Record], width: int, typed: Typed) -> tuple[int, str] | None:
    """Finds where the last part that is not data begins, and says what it is."""
    last = tail[-1][1]
    if _is_totals(last, tail[:-1]) and (typed is None or _first_filled(last) in typed):
        return len(tail) - 1, "a row of totals"
    # Only rows with no number can be notes. A note's own lines may be split like data.
    start = len(tail)
    while start > 1 and not any(map(is_number, filled_cells(tail[start - 1][1]))):
        start -= 1
    for first in range(len(tail) - 1, start - 1, -1):
        (_, row), above = tail[first], tail[:first]
        if width > 1 and _opens_notes(row, above, width, typed):
            return first, "a footnote"
        texts = [(at, text) for at, text in enumerate(map(text_of, row)) if not is_blank(text)]
        if texts[1:] and not any(holds_numbers(tail[:start], at) for at, _ in texts):
            break
    return None


def _opens_notes(row: list[Any], above: list[Record], width: int, typed: Typed) -> bool:
    texts = filled_cells(row)
    if texts and all(map(_RULE.fullmatch, texts)):
        return True
    if len(texts) != 1 or is_blank(texts[0]) or texts[0] in column_of(above, _first_filled(row)):
        return False
    if typed is None and (len(row) < width or holds_numbers(above, _first_filled(row))):
        return True
    return _NOTE.fullmatch(texts[0]) is not None


def _is_totals(row: list[Any], above: list[Record]) -> bool:
    label, *others = filled_cells(row) or [""]
    if not _TOTAL.fullmatch(label) or label in column_of(above, _first_filled(row)):
        return False
    return all(any(map(str.isdigit, text)) for text in others)


def _first_filled(row: list[Any]) -> int:
    return next(at for at, cell in enumerate(row) if text_of(cell))
