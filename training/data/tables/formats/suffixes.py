"""Tells tables by their names. It imports nothing slow, as the command line loads it."""

from os import PathLike
from pathlib import Path

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")
TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".xlsx")


def is_table(path: str | PathLike[str]) -> bool:
    """Whether the file's name ends as a table's does."""
    return Path(path).name.lower().endswith(TABLE_SUFFIXES)


def is_parquet(path: str | PathLike[str]) -> bool:
    """Whether the file's name ends as a Parquet file's does."""
    return Path(path).suffix.lower() == ".parquet"
