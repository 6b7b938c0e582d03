"""Reads a Parquet file, or a folder of parts."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from keras_lbd.training.data import limits
from keras_lbd.training.data.formats.suffixes import table_format
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.errors import UserError

_BUFFER_BYTES = 2**16  # for each column; with none, Arrow reads a whole row group at once
_CHUNK_BYTES = 2**26

pa.array(pd.array([], "period[D]"))  # which makes pandas tell Arrow how its periods are stored


def size_of(path: Path) -> tuple[int, int, int]:
    """Reads the rows, columns and unpacked bytes from the files' footers."""
    footers = [pq.read_metadata(file) for file, _ in _parts(path)]
    groups = (each.row_group(i) for each in footers for i in range(each.num_row_groups))
    rows = sum(each.num_rows for each in footers)
    return rows, footers[0].num_columns, sum(group.total_byte_size for group in groups)


def read_chunks(path: Path, chunk_cells: int) -> Iterator[Table]:
    """Yields at least one chunk. The keys of `key=value` folders become columns."""
    origin, first, names = Origin(path.name), 1, None
    rows, width, size = size_of(path)
    limits.check_width(width, path.name)
    most = max(min(chunk_cells // max(width, 1), _CHUNK_BYTES * rows // max(size, 1)), 1)
    parts = _parts(path)
    categorical = _categorical_types([file for file, _ in parts])
    for file, keys in parts:
        with _open(file) as part:
            names = names or part.schema_arrow.names
            if set(part.schema_arrow.names) != set(names):
                raise UserError(f"{file} has other columns than the first part. Move it away.")
            empty = pa.RecordBatch.from_pylist([], part.schema_arrow)
            for batch in part.iter_batches(most) if rows else [empty]:
                cells = _to_frame(batch if batch.schema.names == names else batch.select(names))
                for name, dtype in categorical.items():
                    cells[name] = _as_categorical(batch.column(name), dtype)
                yield Table(cells.assign(**keys), np.arange(first, first + len(cells)), origin)
                first += len(cells)


def _open(file: str) -> pq.ParquetFile:
    return pq.ParquetFile(file, pre_buffer=False, buffer_size=_BUFFER_BYTES)


def _categorical_types(files: list[str]) -> dict[str, pd.CategoricalDtype]:
    """Finds the categorical columns with all their values, so that each chunk has the same type.

    Parquet stores a pandas Categorical of numbers as plain numbers, and only its metadata tells.
    """
    schema = pq.read_schema(files[0])
    declared = {
        column.get("field_name")
        for column in (schema.pandas_metadata or {}).get("columns", ())
        if column.get("pandas_type") == "categorical"
    }
    values: dict[str, dict[Any, None]] = {
        field.name: {}
        for field in schema
        if pa.types.is_dictionary(field.type)
        or (field.name in declared and pa.types.is_primitive(field.type))
        if len(schema.get_all_field_indices(field.name)) == 1
    }
    for file in files if values else ():
        with _open(file) as part:
            for batch in part.iter_batches(columns=list(values)):
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    values[name] |= dict.fromkeys(column.unique().drop_null().to_pylist())
    types = {}
    for name, found in values.items():
        stored = schema.field(name).type
        categories = pa.array(list(found), getattr(stored, "value_type", stored)).to_pandas()
        types[name] = pd.CategoricalDtype(categories.dropna().sort_values())
    return types


def _as_categorical(column: pa.Array, dtype: pd.CategoricalDtype) -> pd.Categorical:
    encoded = column.dictionary_encode()
    # The code -1, which is put last, stands for a missing value.
    codes = np.append(dtype.categories.get_indexer(encoded.dictionary.to_pandas()), -1)
    indices = encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    return pd.Categorical.from_codes(codes[indices], dtype=dtype)


def _parts(path: Path) -> list[tuple[str, dict[str, Any]]]:
    if not path.is_dir():
        return [(str(path), {})]
    _check_has_no_log(path)
    dataset = ds.dataset(path, format="parquet", partitioning="hive")
    # Padding the numbers puts part 2 before part 10.
    parts = sorted(
        dataset.get_fragments(),
        key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), part.path),
    )
    if not parts:
        raise UserError(f"{path} holds no Parquet files. Check the path.")
    return [(part.path, ds.get_partition_keys(part.partition_expression)) for part in parts]


def _check_has_no_log(path: Path) -> None:
    """Refuses a folder in which only a log says which files are still part of the table."""
    folders = [path.resolve()]
    while "=" in folders[-1].name or folders[-1].name == "data":  # a part of a larger table
        folders.append(folders[-1].parent)
    folders += (Path(folder) for folder, _, _ in os.walk(path))
    for folder in folders:
        if name := table_format(folder):
            raise UserError(
                f"{folder} is a table in the {name} format, whose Parquet files may hold rows "
                "that were deleted or replaced. Export the current table to a Parquet or CSV "
                "file, and give that."
            )


def _to_frame(batch: pa.RecordBatch) -> pd.DataFrame:
    views = {
        "string_view": pa.large_string(),
        "binary_view": pa.large_binary(),
    }  # pandas lacks them
    plain = [each.with_type(views.get(str(each.type), each.type)) for each in batch.schema]
    return batch.cast(pa.schema(plain)).to_pandas(types_mapper=_pandas_type, ignore_metadata=True)


def _pandas_type(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    """Keeps Arrow's own types, which are the same in each chunk with or without missing values."""
    return None if isinstance(arrow_type, pa.ExtensionType) else pd.ArrowDtype(arrow_type)
