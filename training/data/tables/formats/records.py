"""What the rows of a sheet look like, before it is known which of them are data."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from keras_lbd.training.data.tables.schema import MISSING_WORDS, PLACEHOLDER_WORDS
from keras_lbd.training.data.tables.table import name_key

Record = tuple[int, list[Any]]  # a line number, and the cells on that line
EDGE_ROWS = 100  # how far from the top and the bottom to look for rows that are not data
_NUMBER = re.compile(r"[-+\u2212($€£\s]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-)%$€£\s]*")


def count_names(cells: Iterable[object], expected: Collection[str]) -> int:
    """How many of the expected column names are among the cells."""
    return len(set(map(name_key, expected)).intersection(map(name_key, cells)))


def text_of(cell: object) -> str:
    """Gives a cell as text without padding."""
    return str(cell).strip()


def filled_cells(row: list[Any]) -> list[str]:
    """Gives the cells that are not empty."""
    return [text for text in map(text_of, row) if text]


def is_number(text: str) -> bool:
    """Says whether the text is a number in any spelling."""
    return _NUMBER.fullmatch(text) is not None


def column_of(records: Iterable[Record], index: int) -> list[str]:
    """Gives the cells at one place of each record."""
    return [text_of(row[index]) for _, row in records if index < len(row)]


def holds_numbers(records: Iterable[Record], index: int) -> bool:
    """Says whether a column has values, and all of them are numbers."""
    values = [cell for cell in column_of(records, index) if not is_blank(cell)]
    return bool(values) and all(map(is_number, values))


def is_blank(text: str) -> bool:
    """Says whether the text stands for a missing value."""
    return text.lower() in MISSING_WORDS + PLACEHOLDER_WORDS
