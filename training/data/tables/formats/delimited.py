"""The records of a CSV, TSV or similar text file."""

import csv
import gzip
import io
import re
import tempfile
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import duckdb

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.layout import Record, count_names
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import UserError, check_limit

_SAMPLE_BYTES = 2**20
_SAMPLE_LINES = 100
_BLOCK_BYTES = 2**24


def read_records(
    path: Path, encoding: str | None, origin: Origin, expected: Collection[str]
) -> Iterator[Record]:
    """Each record's first line number and its fields."""
    try:
        with io.TextIOWrapper(_open(path), encoding or _guess_encoding(path), newline="") as file:
            yield from _parse(_lines(file, origin), origin, expected)
    except UnicodeError as error:
        raise _encoding_error(path) from error
    except LookupError as error:
        raise UserError(f"--encoding {encoding!r} is unknown. Try utf-8 or cp1252.") from error


def check_unpacked_size(path: Path) -> None:
    """Refuses a file that is too large to read whole, without holding it in memory."""
    limits.check_size(path.name, unpacked_bytes=path.stat().st_size)
    with _open(path) as file:
        while file.read(_BLOCK_BYTES):
            limits.check_size(path.name, unpacked_bytes=file.tell())


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _guess_encoding(path: Path) -> str:
    with _open(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:
        # An even length at a line's end cuts no character of UTF-8 or UTF-16 in two.
        sample = sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1 & ~1]
    match = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise _encoding_error(path)
    return match.encoding


def _encoding_error(path: Path) -> UserError:
    return UserError(
        f"{path.name} cannot be read as text. Save it as CSV in UTF-8, or name its encoding, as "
        "in --encoding cp1252."
    )


def _lines(file: TextIO, origin: Origin) -> Iterator[str]:
    what = f"characters on a line of {origin.name}"
    while line := file.readline(limits.MAX_LINE_CHARACTERS + 1):
        check_limit(len(line), limits.MAX_LINE_CHARACTERS, what, "Is it a table?")
        yield line.removeprefix("\ufeff")


def _parse(lines: Iterator[str], origin: Origin, expected: Collection[str]) -> Iterator[Record]:
    head = list(islice(lines, _SAMPLE_LINES))
    origin.separator = separator = _sniff_separator(_from_header(head, expected), origin)
    # Spaces belong to the cell, except where they would hide its opening quote.
    spaced_quotes = any(f'{separator} "' in line for line in head)
    reader = csv.reader(
        chain(head, lines), delimiter=separator, skipinitialspace=spaced_quotes, strict=True
    )
    line = 1
    try:
        for fields in reader:
            yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{origin.place(line)}: a cell is too long, or its quotes do not match ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from error


def _from_header(head: list[str], expected: Collection[str]) -> list[str]:
    """The lines to sniff. Below a title or a lone name, decimal commas pass for separators."""
    rows = [re.split(r"[,;\t|]", line.replace('"', "")) for line in head]
    scores = [(count_names(row, expected), len(row) > 1) for row in rows]
    names, has_separator = best = max(scores, default=(0, False))
    if not names:
        return head
    return head[scores.index(best) :] if has_separator else []


def _sniff_separator(head: list[str], origin: Origin) -> str:
    # Only separators matter here, so quoted text, blank lines and line ends are evened out.
    unquoted = re.sub(r'"[^"]*"', "x", "".join(head)).replace('"', "")
    lines = [line for line in re.split(r"[\r\n]+", unquoted) if line.strip()]
    if not lines:
        return "\t"  # one column, whose cells may hold commas
    widest = max(line.count(separator) for line in lines for separator in ",;\t|")
    limits.check_width(widest + 1, origin.name)
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=settings) as database:
        sample = Path(folder, "sample.csv")
        sample.write_text("\n".join(lines) + "\n", encoding="utf-8")
        query = (
            "SELECT Delimiter FROM sniff_csv(?, all_varchar=true, ignore_errors=true, "
            "quote='', comment='')"
        )
        return database.execute(query, [str(sample)]).fetchall()[0][0]
