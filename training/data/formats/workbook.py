"""Reads an Excel or OpenDocument workbook."""

import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from keras_lbd.training.data import limits
from keras_lbd.training.data.formats.layout import EDGE_ROWS, Record, count_names
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import check_limit

_LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_ODS_CONTENT = "content.xml"
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_ODS_SPAN = re.compile(rb"-spanned\s*=\s*[\"'](?!1[\"'])")

Place = tuple[int, int]  # a row and a column, counted from 0
Area = tuple[Place, Place]  # the first and the last of some merged cells


def read_records(path: Path, origin: Origin, expected: Collection[str]) -> Iterator[Record]:
    """Yields each row's number and values, from the visible sheet with the most expected names."""

    def score(sheet: CalamineSheet) -> tuple[int, bool]:
        top = chain.from_iterable(sheet.to_python(nrows=EDGE_ROWS))
        return count_names(top, expected), sheet.start is not None

    is_ods = path.suffix.lower() == ".ods"
    if path.suffix.lower() != ".xls":  # which is no zip file, and holds 65,536 rows at most
        _check_size(path)
    with CalamineWorkbook.from_path(path) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        # python-calamine refuses to load the merged cells of an .ods file.
        load = partial(book.get_sheet_by_name, load_merged_cells=not is_ods)
        sheet = max(map(load, names or book.sheet_names), key=score)
        if len(names) > 1:
            origin.notes.append(f"Read only the sheet {sheet.name!r} of {origin.name}.")
        rows = sheet.to_python(skip_empty_area=False)
        areas = _ods_merged_areas(path, sheet) if is_ods else sheet.merged_cell_ranges
        _fill_merged(rows, areas)
        for number, row in enumerate(rows, start=1):
            yield number, [_whole_as_int(value) for value in row]


def with_column_types(cells: pd.DataFrame) -> pd.DataFrame:
    """Converts each column to the dtype that all its cells share, if they do."""
    return cells.mask(cells == "", None).convert_dtypes()


def _ods_merged_areas(path: Path, sheet: CalamineSheet) -> list[Area]:
    """Reads the merged areas of one sheet from the XML of an OpenDocument file."""
    ends: dict[Place, Place] = {}  # each area's last cell, by its first
    starts_by_column: dict[int, Place] = {}
    start: Place | None = None
    for (row, column), cell in _ods_filled_cells(path, sheet):
        # pandas writes spans that are too long, so an area ends at the next cell that is shown.
        if above := starts_by_column.pop(column, None):
            ends[above] = min(ends[above][0], row - 1), ends[above][1]
        if start and start[0] == row:
            ends[start] = ends[start][0], min(ends[start][1], column - 1)
        height, width = _ods_count(cell, "rows-spanned"), _ods_count(cell, "columns-spanned")
        if height * width > 1:
            start = starts_by_column[column] = row, column
            ends[start] = row + height - 1, column + width - 1
    return list(ends.items())


def _ods_filled_cells(
    path: Path, sheet: CalamineSheet
) -> Iterator[tuple[Place, ElementTree.Element]]:
    """Yields each cell that shows a value, or nothing if the file has no merged cells."""
    with zipfile.ZipFile(path) as archive:
        if sheet.end is None or not _ODS_SPAN.search(archive.read(_ODS_CONTENT)):
            return
        with archive.open(_ODS_CONTENT) as content:
            top = 0
            for row in _ods_rows(content, sheet.name):
                # Equal neighbours are stored once, with a count.
                bottom, left = top + _ods_count(row, "rows-repeated"), 0
                for cell in row:
                    right = left + _ods_count(cell, "columns-repeated")
                    if cell.tag == f"{_ODS}table-cell" and _ODS_VALUE_TYPE in cell.attrib:
                        rows = range(top, min(bottom, sheet.end[0] + 1))
                        columns = range(left, min(right, sheet.end[1] + 1))
                        yield from ((place, cell) for place in product(rows, columns))
                    left = right
                top = bottom


def _ods_rows(content: IO[bytes], sheet_name: str) -> Iterator[ElementTree.Element]:
    """Yields the row elements of one sheet, and frees each after it was used."""
    is_wanted = False
    for event, element in ElementTree.iterparse(content, ("start", "end")):
        if event == "start" and element.tag == f"{_ODS}table":
            is_wanted = element.get(f"{_ODS}name") == sheet_name
        elif event == "end" and element.tag == f"{_ODS}table-row":
            if is_wanted:
                yield element
            element.clear()


def _ods_count(element: ElementTree.Element, what: str) -> int:
    count = element.get(f"{_ODS}number-{what}", "")
    return max(int(count), 1) if count.isdecimal() else 1


def _fill_merged(rows: list[list[Any]], areas: Iterable[Area]) -> None:
    """Copies a merged cell's value to its area, but not across a row with no number (a title)."""
    for (top, left), (bottom, right) in areas:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        is_data = any(isinstance(value, int | float) for value in rows[top])
        for row in rows[top : bottom + 1]:
            for column in range(left, min(right if is_data else left, len(row) - 1) + 1):
                row[column] = rows[top][left]


def _whole_as_int(value: Any) -> Any:
    """Turns 12.0 into 12, since a workbook stores every number as a float."""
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
