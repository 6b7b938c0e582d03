"""The rows of a Parquet file, or of a folder of parts."""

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
    """Gives at least one chunk. The keys of `key=value` folders become columns."""
    origin, first, names = Origin(path.name), 1, None
    rows, width, size = size_of(path)
    limits.check_width(width, path.name)
    most = max(min(chunk_cells // max(width, 1), _CHUNK_BYTES * rows // max(size, 1)), 1)
    for file, keys in _parts(path):
        with pq.ParquetFile(file, pre_buffer=False, buffer_size=_BUFFER_BYTES) as part:
            names = names or part.schema_arrow.names
            if set(part.schema_arrow.names) != set(names):
                raise UserError(f"{file} has other columns than the first part. Move it away.")
            for batch in part.iter_batches(most) if rows else [part.schema_arrow.empty_table()]:
                cells = _to_frame(batch if batch.schema.names == names else batch.select(names))
                yield Table(cells.assign(**keys), np.arange(first, first + len(cells)), origin)
                first += len(cells)


def _parts(path: Path) -> list[tuple[str, dict[str, Any]]]:
    if not path.is_dir():
        return [(str(path), {})]
    dataset = ds.dataset(path, format="parquet", partitioning="hive")
    # Padding the numbers puts part 2 before part 10.
    parts = sorted(
        dataset.get_fragments(),
        key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), part.path),
    )
    if not parts:
        raise UserError(f"{path} holds no Parquet files. Check the path.")
    return [(part.path, ds.get_partition_keys(part.partition_expression)) for part in parts]


def _to_frame(batch: pa.RecordBatch) -> pd.DataFrame:
    views = {
        "string_view": pa.large_string(),
        "binary_view": pa.large_binary(),
    }  # pandas lacks them
    plain = [each.with_type(views.get(str(each.type), each.type)) for each in batch.schema]
    return batch.cast(pa.schema(plain)).to_pandas(types_mapper=_pandas_type, ignore_metadata=True)


def _pandas_type(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    """Arrow's own types stay the same from chunk to chunk, with or without gaps."""
    return None if isinstance(arrow_type, pa.ExtensionType) else pd.ArrowDtype(arrow_type)
