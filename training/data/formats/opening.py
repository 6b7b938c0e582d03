"""Opens any kind of table, whole or in chunks."""

import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import ParseError

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from keras_lbd.training.data import limits
from keras_lbd.training.data.formats import parquet, text, workbook
from keras_lbd.training.data.formats.layout import find_table
from keras_lbd.training.data.formats.suffixes import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ends_in,
    is_parquet,
    is_table,
)
from keras_lbd.training.data.tables.table import Origin, Source, Table
from keras_lbd.training.errors import UserError

_CHUNK_CELLS = 1_000_000
_FILE_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    zipfile.BadZipFile,
    ParseError,
    CalamineError,
    pa.ArrowException,
)


def stream_table(
    source: Source,
    expected: Collection[str],
    encoding: str | None,
    typed: Collection[str] | None = None,
) -> Iterator[Table]:
    """Yields at least one chunk of rows. `expected` and `typed` are as in `find_table`."""
    if isinstance(source, pd.DataFrame):
        limits.check_width(source.shape[1], "the DataFrame")
        yield Table(source, np.arange(1, len(source) + 1), Origin("the DataFrame"))
        return
    with _reading(source) as path:
        if is_parquet(path):
            yield from parquet.read_chunks(path, _CHUNK_CELLS)
        elif ends_in(path, WORKBOOK_SUFFIXES):
            yield _read_workbook(path, expected, typed)
        elif ends_in(path, JSON_SUFFIXES):
            yield from text.read_json_chunks(path, encoding, _CHUNK_CELLS)
        else:
            origin = Origin(path.name, "line")
            records = text.read_records(path, encoding, origin, expected)
            yield from find_table(records, origin, expected, _CHUNK_CELLS, typed)


def read_table(source: Source | Table, expected: Collection[str], encoding: str | None) -> Table:
    """Reads all rows, and refuses a table that has none."""
    if isinstance(source, Table):
        check_has_rows(source)
        return source
    chunks, cells = list[Table](), 0
    for chunk in stream_table(source, expected, encoding):
        if not (chunks or isinstance(source, pd.DataFrame)):
            _check_size(source, chunk)
        chunks.append(chunk)
        cells += chunk.cells.size
        limits.check_size(chunk.origin.name, cells)
    check_has_rows(chunks[0])
    return Table.join(chunks)


def parquet_size(source: Source) -> tuple[int, int, int]:
    """Returns a Parquet file's rows, columns and unpacked bytes, from its footer."""
    with _reading(source) as path:
        return parquet.size_of(path)


def check_has_rows(table: Table) -> None:
    """Refuses a table that is only a header."""
    if not len(table):
        raise UserError(f"{table.origin.name} has no rows of data. Add some below the header.")


@contextmanager
def _reading(source: Source) -> Iterator[Path]:
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"There is no file {str(path)!r}. Check the path.")
    if not is_table(path):
        raise UserError(f"{path.name} is not a table. Save it as {', '.join(TABLE_SUFFIXES)}.")
    try:
        yield path
    except _FILE_ERRORS as error:
        raise UserError(
            f"{path.name} cannot be read ({error}). Check that it is complete, and that its "
            "format is the one its name says."
        ) from error


def _check_size(source: Source, first: Table) -> None:
    with _reading(source) as path:
        if is_parquet(path):
            rows, columns, size = parquet_size(path)
            limits.check_size(path.name, rows * columns, size)
        elif ends_in(path, TEXT_SUFFIXES):
            text.check_size(path, first)


def _read_workbook(path: Path, expected: Collection[str], typed: Collection[str] | None) -> Table:
    origin = Origin(path.name)
    records = workbook.read_records(path, origin, expected)
    [table] = find_table(records, origin, expected, limits.MAX_CELLS, typed)
    return Table(workbook.with_column_types(table.cells), table.lines, origin)
