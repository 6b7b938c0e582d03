"""The records of an Excel or OpenDocument workbook."""

import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.records import EDGE_ROWS, Record, count_names
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import check_limit

_LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_SPANNED = re.compile(rb'number-rows-spanned="(?!1")')


def read_records(path: Path, origin: Origin, expected: Collection[str]) -> Iterator[Record]:
    """Each row's number and values, from the first visible sheet with the most expected names."""

    def promise(sheet: CalamineSheet) -> tuple[int, bool]:
        top = chain.from_iterable(sheet.to_python(nrows=EDGE_ROWS))
        return count_names(top, expected), sheet.start is not None

    if path.suffix.lower() != ".xls":  # which is no zip file, and holds 65,536 rows at most
        _check_size(path, origin)
    with CalamineWorkbook.from_path(path) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheet = max(map(book.get_sheet_by_name, names or book.sheet_names), key=promise)
        if len(names) > 1:
            origin.notes.append(f"Read only the sheet {sheet.name!r} of {origin.name}.")
        rows = sheet.to_python(skip_empty_area=False)
        _fill_merged(rows, sheet.merged_cell_ranges or [])
        for number, row in enumerate(rows, start=1):
            yield number, [_as_shown(value) for value in row]


def with_column_types(cells: pd.DataFrame) -> pd.DataFrame:
    """Gives each column the type that all its cells share, if they do."""
    return cells.mask(cells == "", None).convert_dtypes()


def _fill_merged(rows: list[list[Any]], ranges: Iterable[Any]) -> None:
    """Gives merged cells their value. Across a row with no number, they are a title or a note."""
    for (top, left), (bottom, right) in ranges:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        is_data = any(isinstance(value, int | float) for value in rows[top])
        for row in rows[top : bottom + 1]:
            for column in range(left, min(right if is_data else left, len(row) - 1) + 1):
                row[column] = rows[top][left]


def _as_shown(value: Any) -> Any:
    """A workbook stores 12 as 12.0."""
    return (
        int(value) if isinstance(value, float) and value % 1 == 0 and abs(value) < 1e15 else value
    )


def _check_size(path: Path, origin: Origin) -> None:
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        limits.check_size(path.name, unpacked_bytes=sum(part.file_size for part in parts))
        if "content.xml" in archive.namelist() and _SPANNED.search(archive.read("content.xml")):
            origin.warnings.append(
                f"{path.name} has cells that are merged down a column, and all but the first of "
                "each count as empty. To give them their value, save it as .xlsx."
            )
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
