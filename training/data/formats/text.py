"""Reads tables in text files: CSV, TSV and JSON Lines, which may be gzipped.

A ditto mark is valid CSV: it opens a quoted cell, which the next ditto or inch mark closes. Such a
cell differs from a real one with line breaks in that its lines are themselves rows of the table.
"""

import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from keras_lbd.training.data import limits
from keras_lbd.training.data.formats.layout import EDGE_ROWS, Record, count_names, is_number
from keras_lbd.training.data.formats.suffixes import SPACED_SUFFIXES, ends_in
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.errors import UserError, check_limit

_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
_SAMPLE_BYTES = 2**20
_BLOCK_BYTES = 2**24

_LINE_BREAK = re.compile(r"\r\n?|\n")
_MIN_ALIGNED_LINES = 8
_QUOTE_FIX = (
    'Remove the quote, or put its whole cell in quotes and double it: a ditto mark is """", and '
    '5 inches are "5""".'
)

_SAMPLE_LINES = 100
_QUOTED_CELL = re.compile(r'(?<![^,;|\s])"((?:[^"]|"")*+)"')
_SEPARATORS = "\t;|,"  # the comma loses a tie, since cells hold it most often


def read_records(
    path: Path, encoding: str | None, origin: Origin, expected: Collection[str]
) -> Iterator[Record]:
    """Yields each record's first line number and its fields."""
    lines = _read_lines(path, encoding, origin)
    head = list(islice(lines, _SAMPLE_LINES))
    lines = chain(head, lines)
    if "\0" in "".join(head[:1]):
        raise UserError(
            f"{origin.place(1)} has zero bytes, which text does not. Save it as CSV in UTF-8, or "
            "name its encoding, as in --encoding utf-16-le."
        )
    origin.is_quoted = "".join(head[:1]).startswith('"')
    if ends_in(path, SPACED_SUFFIXES) and _is_spaced(head, expected):
        if _header_is_a_comment(head):
            lines = chain([next(lines).removeprefix("# ")], lines)
        separator, lines = " ", (line.replace("\t", " ").strip() + "\n" for line in lines)
    else:
        separator = _find_separator(_from_header(head, expected), expected, origin)
    origin.separator = separator
    # Spaces belong to the cell, except where they would hide its opening quote.
    spaced_quotes = separator == " " or any(f'{separator} "' in line for line in head)
    yield from _parse_csv(lines, separator, spaced_quotes, origin)


def read_json_chunks(path: Path, encoding: str | None, chunk_cells: int) -> Iterator[Table]:
    """Yields chunks of JSON Lines. A first pass finds the columns, since a row may omit some."""
    origin, names = Origin(path.name, "line"), dict[str, Any]()
    for _, row in _json_objects(path, encoding, origin):
        names |= row
        limits.check_width(len(names), path.name)
    if not names:
        raise UserError(f"{path.name} is empty. It needs a JSON object on each line.")
    objects = _json_objects(path, encoding, origin)
    while chunk := list(islice(objects, chunk_cells // len(names) + 1)):
        lines, rows = zip(*chunk, strict=True)
        yield Table(
            pd.DataFrame(list(rows), columns=list(names), dtype=object), np.array(lines), origin
        )


def check_size(path: Path, first: Table) -> None:
    """Refuses a file that is too large to read whole, by counting its lines and separators."""
    width, separator = first.cells.shape[1], (first.origin.separator or "\n").encode()
    lines = separators = 0
    with _open(path) as file:
        while block := file.read(_BLOCK_BYTES):
            lines += max(block.count(b"\n"), block.count(b"\r"))
            separators += block.count(separator)
            # Either count alone could be too high, through blank lines or quoted text.
            cells = min(lines * width, separators + lines)
            limits.check_size(path.name, cells, file.tell())


def _read_lines(path: Path, encoding: str | None, origin: Origin) -> Iterator[str]:
    """Yields each line with its ending."""
    what = f"characters on a line of {origin.name}"
    try:
        encoding = encoding or _detect_encoding(path, origin)
        with io.TextIOWrapper(_open(path), encoding, newline="") as file:
            while line := file.readline(limits.MAX_LINE_CHARACTERS + 1):
                check_limit(len(line), limits.MAX_LINE_CHARACTERS, what, "Is it a table?")
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise _encoding_error(path) from error
    except LookupError as error:
        raise UserError(f"--encoding {encoding!r} is unknown. Try utf-8 or cp1252.") from error


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _detect_encoding(path: Path, origin: Origin) -> str:
    """Returns the first of UTF-16 with its byte order mark, UTF-8 and Windows-1252 that decodes."""
    with _open(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:
        # An even length at a line's end cuts no character of UTF-8 or UTF-16 in two.
        sample = sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1 & ~1]
    # With a chunk size of 0, the library does not rank encodings by how odd their text looks.
    # That ranking prefers Windows-1252 to valid UTF-8 for a column of ticks or arrows.
    match = charset_normalizer.from_bytes(
        sample, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise _encoding_error(path)
    note = (
        f"{path.name} is not UTF-8, so it is read as Windows-1252. If it has another encoding, "
        "name it, as in --encoding cp1251."
    )
    if match.encoding == "cp1252" and note not in origin.notes:  # JSON Lines are read twice
        origin.notes.append(note)
    return match.encoding


def _encoding_error(path: Path) -> UserError:
    return UserError(
        f"{path.name} cannot be read as text. Save it as CSV in UTF-8, or name its encoding, as "
        "in --encoding cp1252, --encoding utf-16-le or --encoding latin-1."
    )


def _parse_csv(
    lines: Iterable[str], separator: str, skips_spaces: bool, origin: Origin
) -> Iterator[Record]:
    """Yields each record's first line number and its cells, and refuses stray quotes.

    A ditto mark is valid CSV: it opens a quoted cell, which the next ditto or inch mark closes.
    Unlike in a real cell with line breaks, its lines are themselves rows of the table.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    line, width, first_rows = 1, 0, list[list[str]]()
    try:
        for cells in reader:
            if reader.line_num > line and _quotes_join_rows(cells, separator, first_rows):
                raise UserError(
                    f"{origin.place(line)}: a quote opens a cell that ends on line "
                    f"{reader.line_num}, but those lines look like separate rows. {_QUOTE_FIX} "
                    "If they are one cell, save the table as .xlsx, .parquet or .jsonl."
                )
            if len(cells) < width and _quotes_join_cells(cells, separator, width):
                raise UserError(
                    f"{origin.place(line)}: two quotes join several cells into one. {_QUOTE_FIX}"
                )
            if cells and len(first_rows) < EDGE_ROWS:
                first_rows.append(cells)
                width = max(width, len(cells))
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{origin.place(line)}: a cell is too long, or its quotes do not match ({error}). "
            + _QUOTE_FIX
        ) from error


def _quotes_join_cells(cells: list[str], separator: str, width: int) -> bool:
    """Returns whether a short row is complete once a lone quote is taken as a cell of its own."""
    hidden = sum(cell.count(separator) for cell in cells if cell != cell.strip(separator))
    return len(cells) + hidden == width


def _quotes_join_rows(cells: list[str], separator: str, known_rows: list[list[str]]) -> bool:
    """Returns whether the lines of one record would be rows of the table without their quotes."""
    broken = [cell for cell in cells if _LINE_BREAK.search(cell)]
    if separator not in "".join(broken) and len(cells) > 1:
        return False
    text = separator.join(
        f'"{cell}"' if _LINE_BREAK.search(cell) else cell.replace(separator, "_") for cell in cells
    )
    lines = [line for line in _LINE_BREAK.split(text) if line.strip()]
    widths = {len(cells), *map(len, known_rows)}
    widths = {width for width in widths if width > max(widths) / 2}  # titles are narrower
    split = (line.split(None if separator == " " else separator) for line in lines)
    rows = [[cell.strip() for cell in row] for row in split if len(row) in widths]
    majority = max(len(lines) // 2 + 1, 2)
    if len(rows) < majority:
        return False
    if len(rows) == len(lines):
        has_ditto_marks = '"' in rows[0] and '"' in rows[-1]
        # Prose has few tabs or bars, and its commas do not line up for long.
        are_aligned = separator in "\t|" or len(rows) >= _MIN_ALIGNED_LINES
        if has_ditto_marks or (are_aligned and min(widths) > 1):
            return True
    # A few commas may fall right by chance, so some column must also have values like a table's.
    for column in range(min(widths)):
        values = [row[column].strip('"') for row in rows]
        counts = Counter(values + [row[column].strip() for row in known_rows if column < len(row)])
        repeated = sum(counts[value] > 1 for value in values if value)
        if max(repeated, sum(map(is_number, values))) >= majority:
            return True
    return False


def _is_spaced(head: list[str], expected: Collection[str]) -> bool:
    """Returns whether spaces, and none of the usual separators, stand between the cells."""
    if sum("\t" in line for line in head) < len(head) / 2:  # a stray tab is only more space
        head = [line.replace("\t", " ") for line in head]
    if any(count_names(_split_at_any_separator(line), expected) for line in head):
        return False
    # Quoted text is one cell, and a comma amid digits is a decimal mark.
    lines = [re.sub(r'"[^"]*"|\d,\d', "x", line.strip()) for line in head if line.strip()]
    has_spaces = [" " in line and not re.search("[,;|]", line) for line in lines]
    has_tabs = all("\t" in line for line in lines[:2])
    return sum(has_spaces) > len(lines) / 2 and not has_tabs


def _header_is_a_comment(head: list[str]) -> bool:
    """Returns whether the header begins with `# `, as NumPy writes it."""
    counts = [len(re.findall(r'"[^"]*"|\S+', line)) for line in head[:2]]
    return len(counts) == 2 and head[0].startswith("# ") and counts[0] == counts[1] + 1


def _split_at_any_separator(line: str) -> list[str]:
    return re.split(r"[,;\t|]", line.replace('"', ""))


def _from_header(head: list[str], expected: Collection[str]) -> list[str]:
    """Returns the lines from the header on, or none if the header is a lone name."""
    rows = [_split_at_any_separator(line) for line in head]
    scores = [(count_names(row, expected), len(row) > 1) for row in rows]
    names, has_separator = best = max(scores, default=(0, False))
    if not names:
        return head
    return head[scores.index(best) :] if has_separator else []


def _find_separator(head: list[str], expected: Collection[str], origin: Origin) -> str:
    """Picks the separator that shows the expected names, and else splits the most lines evenly."""
    if not head:
        return "\t"  # one column, whose cells may hold commas
    # Separators inside a quoted cell do not count.
    unquoted = _QUOTED_CELL.sub(lambda cell: re.sub(r"[,;|\s]", " ", cell[1]), "".join(head))
    lines = [line for line in re.split(r"[\r\n]+", unquoted) if line.strip()]
    present = [each for each in _SEPARATORS if any(each in line for line in lines)]
    if not present:
        return ","
    widest = max(line.count(separator) for line in lines for separator in present)
    limits.check_width(widest + 1, origin.name)
    # A comma between digits may be a decimal mark, so it is weaker evidence.
    without_decimals = [re.sub(r"(?<=\d),(?=\d)", "", line) for line in lines]

    def score(separator: str) -> tuple[int, int, int, int]:
        names = count_names(lines[0].split(separator), expected)
        split_lines = sum(separator in line for line in without_decimals)
        counts = Counter(line.count(separator) for line in lines if separator in line)
        [(_, even_lines)] = counts.most_common(1)
        return names, split_lines, even_lines, lines[0].count(separator)

    return max(present, key=score)


def _json_objects(path: Path, encoding: str | None, origin: Origin) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(_read_lines(path, encoding, origin), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f'{origin.place(number)} is no JSON object. Write a row like {{"a": 1}}.'
            )
        yield number, row
