"""The records of a CSV, TSV or similar text file."""

import csv
import re
import tempfile
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import duckdb

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.records import Record, count_names
from keras_lbd.training.data.tables.formats.suffixes import SPACED_SUFFIXES, ends_in
from keras_lbd.training.data.tables.formats.text import read_lines
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import UserError

_SAMPLE_LINES = 100


def read_records(
    path: Path, encoding: str | None, origin: Origin, expected: Collection[str]
) -> Iterator[Record]:
    """Gives each record's first line number and its fields."""
    lines = read_lines(path, encoding, origin)
    head = list(islice(lines, _SAMPLE_LINES))
    lines = chain(head, lines)
    origin.is_quoted = "".join(head[:1]).startswith('"')
    if ends_in(path, SPACED_SUFFIXES) and _is_spaced(head, expected):
        if _header_is_a_comment(head):
            lines = chain([next(lines).removeprefix("# ")], lines)
        separator, lines = " ", (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        separator = _sniff_separator(_from_header(head, expected), origin)
    origin.separator = separator
    # Spaces belong to the cell, except where they would hide its opening quote.
    spaced_quotes = separator == " " or any(f'{separator} "' in line for line in head)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced_quotes, strict=True)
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


def _is_spaced(head: list[str], expected: Collection[str]) -> bool:
    """Says whether spaces, and none of the usual separators, stand between the cells."""
    if sum("\t" in line for line in head) < len(head) / 2:  # a stray tab is only more space
        head = [line.replace("\t", " ") for line in head]
    if any(count_names(_split_anyhow(line), expected) for line in head):
        return False
    # Quoted text is one cell, and a comma amid digits is a decimal mark.
    lines = [re.sub(r'"[^"]*"|\d,\d', "x", line.strip()) for line in head if line.strip()]
    has_spaces = [" " in line and not re.search("[,;|]", line) for line in lines]
    has_tabs = all("\t" in line for line in lines[:2])
    return sum(has_spaces) > len(lines) / 2 and not has_tabs


def _header_is_a_comment(head: list[str]) -> bool:
    """NumPy writes `# ` before the names, which then seem to be one more than the cells."""
    counts = [len(re.findall(r'"[^"]*"|\S+', line)) for line in head[:2]]
    return len(counts) == 2 and head[0].startswith("# ") and counts[0] == counts[1] + 1


def _split_anyhow(line: str) -> list[str]:
    return re.split(r"[,;\t|]", line.replace('"', ""))


def _from_header(head: list[str], expected: Collection[str]) -> list[str]:
    """The lines to sniff. Below a title or a lone name, decimal commas pass for separators."""
    rows = [_split_anyhow(line) for line in head]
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
