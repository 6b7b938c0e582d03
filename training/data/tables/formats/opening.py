"""Opens any kind of table, whole or in chunks."""

import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats import delimited, workbook
from keras_lbd.training.data.tables.formats.layout import find_table
from keras_lbd.training.data.tables.formats.suffixes import TABLE_SUFFIXES, is_parquet, is_table
from keras_lbd.training.data.tables.table import Origin, Source, Table
from keras_lbd.training.errors import UserError

_CHUNK_CELLS, _CHUNK_BYTES = 1_000_000, 2**26
_BUFFER_BYTES = 2**16  # for each column; with none, Arrow reads a whole row group at once
_FILE_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, CalamineError, pa.ArrowException)


def stream_table(
    source: Source, expected: Collection[str], encoding: str | None
) -> Iterator[Table]:
    """At least one chunk of rows. Names in `expected` help to find the header."""
    if isinstance(source, pd.DataFrame):
        limits.check_width(source.shape[1], "the DataFrame")
        yield Table(source, np.arange(1, len(source) + 1), Origin("the DataFrame"))
        return
    with _reading(source) as path:
        if is_parquet(path):
            yield from _stream_parquet(path)
        elif path.suffix.lower() == ".xlsx":
            yield _read_workbook(path, expected)
        else:
            origin = Origin(path.name, "line")
            records = delimited.read_records(path, encoding, origin, expected)
            yield from find_table(records, origin, expected, _CHUNK_CELLS)


def read_table(source: Source | Table, expected: Collection[str], encoding: str | None) -> Table:
    """All the rows, of which there must be some."""
    if isinstance(source, Table):
        check_has_rows(source)
        return source
    if not isinstance(source, pd.DataFrame):
        _check_size(source)
    chunks, cells = [], 0
    for chunk in stream_table(source, expected, encoding):
        chunks.append(chunk)
        cells += chunk.cells.size
        limits.check_size(chunk.origin.name, cells)
    check_has_rows(chunks[0])
    return Table.join(chunks)


def parquet_size(source: Source) -> tuple[int, int, int]:
    """A Parquet file's rows, columns and unpacked bytes, from its footer."""
    with _reading(source) as path:
        about = pq.read_metadata(path)
    size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    return about.num_rows, about.num_columns, size


def check_has_rows(table: Table) -> None:
    """Refuses a table that is only a header."""
    if not len(table):
        raise UserError(f"{table.origin.name} has no rows of data. Add some below the header.")


@contextmanager
def _reading(source: Source) -> Iterator[Path]:
    path = Path(source).expanduser()
    if not path.is_file():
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


def _check_size(source: Source) -> None:
    with _reading(source) as path:
        if is_parquet(path):
            rows, columns, size = parquet_size(path)
            limits.check_size(path.name, rows * columns, size)
        else:
            delimited.check_unpacked_size(path)


def _read_workbook(path: Path, expected: Collection[str]) -> Table:
    origin = Origin(path.name)
    records = workbook.read_records(path, origin, expected)
    [table] = find_table(records, origin, expected, limits.MAX_CELLS)
    return Table(workbook.with_column_types(table.cells), table.lines, origin)


def _stream_parquet(path: Path) -> Iterator[Table]:
    origin, first = Origin(path.name), 1
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
        width = len(file.schema_arrow)
        limits.check_width(width, path.name)
        rows, _, size = parquet_size(path)
        most = min(_CHUNK_CELLS // max(width, 1), _CHUNK_BYTES * rows // max(size, 1))
        batches = file.iter_batches(max(most, 1))
        for batch in batches if rows else [file.schema_arrow.empty_table()]:
            # Arrow's own types stay the same from chunk to chunk, with or without gaps.
            cells = batch.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
            yield Table(cells, np.arange(first, first + len(cells)), origin)
            first += len(cells)
