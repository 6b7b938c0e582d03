"""Writes rows with their predictions."""

import gzip
import logging
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pandas.api.types import is_numeric_dtype

from keras_lbd.training.data.formats.suffixes import is_parquet
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import check_replaceable, replacing_output

_log = logging.getLogger(__name__)
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
_FORMULA_START = r"\s*[-+=@]"
_SIGNED_NUMBER = r"\s*[-+][$€£]?[\d.,' \xa0]*([eE][-+]?\d+)?[%$€£]?\s*"


def join_outputs(cells: pd.DataFrame, outputs: dict[str, np.ndarray]) -> pd.DataFrame:
    """Returns the cells and then the outputs, with `lbd_` before a name that is taken."""
    taken = {name_key(name) for name in cells.columns}
    added = {}
    for name, values in outputs.items():
        while name_key(name) in taken or name in added:
            name = f"lbd_{name}"
        added[name] = np.asarray(values)
    return pd.concat([cells, pd.DataFrame(added, index=cells.index)], axis=1)


def check_output(path: Path, source: Path, kind: str = "predictions") -> None:
    """Refuses a file that cannot be written, is part of the input, or holds the user's work."""
    path = path.expanduser()
    _check_writable(path)
    if path.exists() and path.samefile(source.expanduser()):
        raise UserError(f"--output {str(path)!r} is the input file. Choose another name.")
    if path.resolve().is_relative_to(source.expanduser().resolve()) and is_parquet(source):
        raise UserError(
            f"--output {str(path)!r} would become a part of the input. Put it elsewhere."
        )
    check_replaceable(path, kind)


def write_table(
    chunks: Iterable[pd.DataFrame], path: str | PathLike[str], kind: str = "predictions"
) -> int:
    """Writes the chunks as one file, which appears only when complete. Returns the rows written."""
    path = Path(path).expanduser()
    _check_writable(path)
    name = path.name.lower()
    with replacing_output(path, kind) as draft:
        if name.endswith(".parquet"):
            return _write_parquet(iter(chunks), draft)
        separator = _SEPARATORS[name.removesuffix(".gz")[-4:]]
        return _write_text(chunks, draft, separator, compress=name.endswith(".gz"))


def _check_writable(path: Path) -> None:
    if not path.name.lower().endswith(_SUFFIXES):
        raise UserError(f"Cannot write {path.name!r}. End its name in {', '.join(_SUFFIXES)}.")
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise UserError(f"Cannot write {str(path)!r}. Name a file in a folder that exists.")


def _write_text(chunks: Iterable[pd.DataFrame], path: Path, separator: str, compress: bool) -> int:
    rows, changed = 0, 0
    with gzip.open(path, "wb", compresslevel=6) if compress else path.open("wb") as file:
        for index, chunk in enumerate(chunks):
            header = (
                list(_escape_formulas(pd.Series(chunk.columns.map(str)))[0])
                if index == 0
                else False
            )
            columns, counts = zip(*map(_escape_formulas, _columns(chunk)), strict=True)
            # With this line end, a cell that holds either of its characters is quoted.
            text = pd.concat(columns, axis=1).to_csv(
                sep=separator, header=header, index=False, lineterminator="\r\n"
            )
            file.write(text.encode())
            rows, changed = rows + len(chunk), changed + sum(counts)
    if changed:
        _log.warning(
            f"Cells that a spreadsheet would run as a formula got an apostrophe in front: "
            f"{changed:,}. To keep them as they are, write a .parquet file."
        )
    return rows


def _escape_formulas(column: pd.Series) -> tuple[pd.Series, int]:
    """Puts an apostrophe before text that a spreadsheet would run as a formula, and counts it."""
    if is_numeric_dtype(column):
        return column, 0
    texts = _as_text(column)
    is_formula = texts.str.match(_FORMULA_START) & ~texts.str.fullmatch(_SIGNED_NUMBER)
    return texts.mask(is_formula, "'" + texts), int(is_formula.sum())


def _write_parquet(chunks: Iterator[pd.DataFrame], path: Path) -> int:
    first = _to_arrow(next(chunks, pd.DataFrame()))
    rows = len(first)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for chunk in chunks:
            writer.write_table(_to_arrow(chunk).cast(first.schema))
            rows += len(chunk)
    return rows


def _to_arrow(chunk: pd.DataFrame) -> pa.Table:
    # Python objects may be of any type in the next chunk, and text can hold them all.
    columns = [_as_text(column) if column.dtype == object else column for column in _columns(chunk)]
    return pa.table([pa.array(column) for column in columns], names=list(map(str, chunk.columns)))


def _columns(chunk: pd.DataFrame) -> list[pd.Series]:
    return [column for _, column in chunk.reset_index(drop=True).items()]


def _as_text(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.StringDtype):
        return column.astype("str")
    return column.astype(object).map(str, na_action="ignore").astype("str")
