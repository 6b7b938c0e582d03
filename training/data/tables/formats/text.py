"""The lines of a text file, which may be gzipped."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.errors import UserError, check_limit

_SAMPLE_BYTES = 2**20
_BLOCK_BYTES = 2**24


def read_lines(path: Path, encoding: str | None, origin: Origin) -> Iterator[str]:
    """Gives each line with its ending."""
    what = f"characters on a line of {origin.name}"
    try:
        with io.TextIOWrapper(_open(path), encoding or _guess_encoding(path), newline="") as file:
            while line := file.readline(limits.MAX_LINE_CHARACTERS + 1):
                check_limit(len(line), limits.MAX_LINE_CHARACTERS, what, "Is it a table?")
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise _encoding_error(path, getattr(error, "object", b"")) from error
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


def _guess_encoding(path: Path) -> str:
    with _open(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:
        # An even length at a line's end cuts no character of UTF-8 or UTF-16 in two.
        sample = sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1 & ~1]
    match = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise _encoding_error(path, sample)
    return match.encoding


def _encoding_error(path: Path, sample: bytes) -> UserError:
    fits_windows = "\N{REPLACEMENT CHARACTER}" not in sample.decode("cp1252", errors="replace")
    return UserError(
        f"{path.name} cannot be read as text. Save it as CSV in UTF-8, or name its encoding, as "
        f"in --encoding {'cp1252' if fits_windows else 'latin-1'}."
    )
