"""The lines of a text file, which may be gzipped."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.errors import UserError, check_limit

_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
_SAMPLE_BYTES = 2**20
_BLOCK_BYTES = 2**24


def read_lines(path: Path, encoding: str | None, origin: Origin) -> Iterator[str]:
    """Gives each line with its ending."""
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


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    return gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _detect_encoding(path: Path, origin: Origin) -> str:
    """Gives the first of UTF-16 with its byte order mark, UTF-8 and Windows-1252 that decodes."""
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
