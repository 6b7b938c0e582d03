"""The records of an Excel workbook."""

import re
import zipfile
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.layout import EDGE_ROWS, Record, count_names
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import check_limit

_LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')


def read_records(path: Path, origin: Origin, expected: Collection[str]) -> Iterator[Record]:
    """Each row's number and values, from the first visible sheet with the most expected names."""

    def promise(sheet: CalamineSheet) -> tuple[int, bool]:
        top = chain.from_iterable(sheet.to_python(nrows=EDGE_ROWS))
        return count_names(top, expected), sheet.start is not None

    _check_size(path)
    with CalamineWorkbook.from_path(path) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheet = max(map(book.get_sheet_by_name, names or book.sheet_names), key=promise)
        if len(names) > 1:
            origin.notes.append(f"Read only the sheet {sheet.name!r} of {origin.name}.")
        for number, row in enumerate(sheet.to_python(skip_empty_area=False), start=1):
            yield number, [_as_shown(value) for value in row]


def with_column_types(cells: pd.DataFrame) -> pd.DataFrame:
    """Gives each column the type that all its cells share, if they do."""
    return cells.mask(cells == "", None).convert_dtypes()


def _as_shown(value: Any) -> Any:
    """A workbook stores 12 as 12.0."""
    return (
        int(value) if isinstance(value, float) and value % 1 == 0 and abs(value) < 1e15 else value
    )


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        limits.check_size(path.name, unpacked_bytes=sum(part.file_size for part in parts))
        # A sheet is loaded as a full rectangle, which one stray far cell can make enormous.
        for part in parts:
            with archive.open(part) as file:
                if last_cell := _LAST_CELL.search(file.read(4096)):
                    letters, rows = last_cell.groups()
                    check_limit(
                        _column_number(letters) * int(rows),
                        limits.MAX_CELLS,
                        f"cells in a sheet of {path.name}",
                        "Delete the rows and columns beyond the table, or save it as CSV.",
                    )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
