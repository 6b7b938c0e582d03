"""Recognises tables by their file names. The command line loads it, so it imports nothing slow."""

import os
from os import PathLike
from pathlib import Path

SPACED_SUFFIXES = (".txt", ".dat", ".data")  # whose cells may be separated by spaces
JSON_SUFFIXES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".csv", ".tsv", *SPACED_SUFFIXES, *JSON_SUFFIXES)  # each may also end in .gz
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".parquet", *WORKBOOK_SUFFIXES)
# Formats that keep replaced and deleted rows in their Parquet files, by the pattern of their log.
_TABLE_FORMATS = {
    "_delta_log": "Delta Lake",
    "metadata/*.metadata.json*": "Apache Iceberg",
    ".hoodie": "Apache Hudi",
    "snapshot/snapshot-*": "Apache Paimon",
    "_spark_metadata": "Spark Structured Streaming",
}


def ends_in(path: str | PathLike[str], suffixes: tuple[str, ...]) -> bool:
    """Returns whether the name has one of the suffixes, perhaps before `.gz`."""
    return Path(path).name.lower().removesuffix(".gz").endswith(suffixes)


def is_table(path: str | PathLike[str]) -> bool:
    """Returns whether the path is named as a table is, or is a folder of Parquet parts."""
    is_workbook = Path(path).suffix.lower() in WORKBOOK_SUFFIXES
    is_file = not Path(path).expanduser().is_dir()
    return (is_file and (ends_in(path, TEXT_SUFFIXES) or is_workbook)) or is_parquet(path)


def is_parquet(path: str | PathLike[str]) -> bool:
    """Returns whether the path is a Parquet file, or a folder of such or of `key=value` parts."""
    folder = Path(path).expanduser()
    if folder.suffix.lower() == ".parquet":
        return True
    if not (str(path) and folder.is_dir() and os.access(folder, os.R_OK)):
        return False
    if table_format(folder):  # so that the reader can say why it refuses the folder
        return True
    parts = (part for part in folder.iterdir() if not part.name.startswith(("_", ".")))
    fits = ((part.suffix == ".parquet" or "=" in part.name) and is_parquet(part) for part in parts)
    return next(fits, False) and all(fits)


def table_format(folder: Path) -> str | None:
    """Names the table format, such as Delta Lake, whose log is in this folder."""
    return next((name for log, name in _TABLE_FORMATS.items() if any(folder.glob(log))), None)
