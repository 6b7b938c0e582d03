"""The records of a CSV, TSV or similar text file."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.quotes import checked_records
from keras_lbd.training.data.tables.formats.records import Record, count_names
from keras_lbd.training.data.tables.formats.suffixes import SPACED_SUFFIXES, ends_in
from keras_lbd.training.data.tables.formats.text import read_lines
from keras_lbd.training.data.tables.table import Origin
from keras_lbd.training.errors import UserError

_SAMPLE_LINES = 100
_QUOTED_CELL = re.compile(r'(?<![^,;|\s])"((?:[^"]|"")*+)"')
_SEPARATORS = "\t;|,"  # the comma loses a tie, since cells hold it most often


def read_records(
    path: Path, encoding: str | None, origin: Origin, expected: Collection[str]
) -> Iterator[Record]:
    """Gives each record's first line number and its fields."""
    lines = read_lines(path, encoding, origin)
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
    yield from checked_records(lines, separator, spaced_quotes, origin)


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
    """Gives the lines from the header on, or none if the header is a lone name."""
    rows = [_split_anyhow(line) for line in head]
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
