"""Splits lines into cells, and stops at stray quotes that would join several rows into one.

A ditto mark is valid CSV: it opens a quoted cell, which the next ditto or inch mark closes. Such a
cell differs from a real one with line breaks in that its lines are themselves rows of the table.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from keras_lbd.training.data.tables.formats.records import EDGE_ROWS, Record, is_number
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import UserError

_LINE_BREAK = re.compile(r"\r\n?|\n")
_MIN_ALIGNED_LINES = 8
_QUOTE_FIX = (
    'Remove the quote, or put its whole cell in quotes and double it: a ditto mark is """", and '
    '5 inches are "5""".'
)


def checked_records(
    lines: Iterable[str], separator: str, skips_spaces: bool, origin: Origin
) -> Iterator[Record]:
    """Gives each record's first line number and its cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    line, width, first_rows = 1, 0, list[list[str]]()
    try:
        for cells in reader:
            if reader.line_num > line and _holds_rows(cells, separator, first_rows):
                raise UserError(
                    f"{origin.place(line)}: a quote opens a cell that ends on line "
                    f"{reader.line_num}, but those lines look like separate rows. {_QUOTE_FIX} "
                    "If they are one cell, save the table as .xlsx, .parquet or .jsonl."
                )
            if len(cells) < width and _holds_cells(cells, separator, width):
                raise UserError(
                    f"{origin.place(line)}: two quotes join several cells into one. {_QUOTE_FIX}"
                )
            if cells and len(first_rows) < EDGE_ROWS:
                first_rows.append(cells)
                width = max(width, len(cells))
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{origin.place(line)}: a cell is too long, or its quotes do not match ({error}). "
            + _QUOTE_FIX
        ) from error


def _holds_cells(cells: list[str], separator: str, width: int) -> bool:
    """Says whether a short row is complete once a lone quote is taken as a cell of its own."""
    hidden = sum(cell.count(separator) for cell in cells if cell != cell.strip(separator))
    return len(cells) + hidden == width


def _holds_rows(cells: list[str], separator: str, known_rows: list[list[str]]) -> bool:
    """Says whether the lines of one record would be rows of the table without their quotes."""
    broken = [cell for cell in cells if _LINE_BREAK.search(cell)]
    if separator not in "".join(broken) and len(cells) > 1:
        return False
    text = separator.join(
        f'"{cell}"' if _LINE_BREAK.search(cell) else cell.replace(separator, "_") for cell in cells
    )
    lines = [line for line in _LINE_BREAK.split(text) if line.strip()]
    widths = {len(cells), *map(len, known_rows)}
    widths = {width for width in widths if width > max(widths) / 2}  # titles are narrower
    split = (line.split(None if separator == " " else separator) for line in lines)
    rows = [[cell.strip() for cell in row] for row in split if len(row) in widths]
    majority = max(len(lines) // 2 + 1, 2)
    if len(rows) < majority:
        return False
    if len(rows) == len(lines):
        has_ditto_marks = '"' in rows[0] and '"' in rows[-1]
        # Prose has few tabs or bars, and its commas do not line up for long.
        are_aligned = separator in "\t|" or len(rows) >= _MIN_ALIGNED_LINES
        if has_ditto_marks or (are_aligned and min(widths) > 1):
            return True
    # A few commas may fall right by chance, so some column must also have values like a table's.
    for column in range(min(widths)):
        values = [row[column].strip('"') for row in rows]
        counts = Counter(values + [row[column].strip() for row in known_rows if column < len(row)])
        repeated = sum(counts[value] > 1 for value in values if value)
        if max(repeated, sum(map(is_number, values))) >= majority:
            return True
    return False
