"""A table's raw cells, and what is known about the file that they came from."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.errors import UserError, suggest

Source = str | PathLike[str] | pd.DataFrame


@dataclass
class Origin:
    """What is known of a file. Its chunks share one, so that all of them are read alike.

    Attributes:
        row_word: What messages call a row of this source.
        separator: A text file's separator.
        notes, warnings: What was skipped while reading, and what may have been misread.
        skipped: How many rows below the header were no data, by what they were.
        spellings: By column, the decimal mark or date order that its cells have settled.
        marks_shown: By column, the decimal mark that its cells show; None until looked for.
        schema: How a model's training file was read, if these rows are for that model.
        stray_words: Words in a first row that may be one of units, which count as missing.
        is_quoted: Whether a text file begins with a quote.
        is_sampled: Whether its table holds only some of the rows, with their lines counted from 1.
    """

    name: str
    row_word: str = "row"
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    spellings: dict[str, str] = field(default_factory=dict)
    marks_shown: dict[str, str] | None = None
    schema: Schema | None = None
    stray_words: list[str] = field(default_factory=list)
    is_quoted: bool = False
    is_sampled: bool = False

    def place(self, line: int) -> str:
        """Returns where a row is, for a message."""
        return f"{self.name}, {self.row_word} {line}"


@dataclass(frozen=True)
class Table:
    """Unchanged cells under their own headers, and the line that each row came from."""

    cells: pd.DataFrame
    lines: np.ndarray
    origin: Origin

    @classmethod
    def join(cls, chunks: Sequence["Table"]) -> "Table":
        """Concatenates several chunks of one source."""
        lines = np.concatenate([chunk.lines for chunk in chunks])
        return cls(pd.concat(chunk.cells for chunk in chunks), lines, chunks[0].origin)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: np.ndarray | slice) -> "Table":
        return replace(self, cells=self.cells.iloc[index], lines=self.lines[index])

    @cached_property
    def names(self) -> list[str]:
        """The headers, as text without the spaces around it."""
        return [unicodedata.normalize("NFC", str(name).strip()) for name in self.cells.columns]

    def position(self, name: str) -> int | None:
        """Returns a column's index, or None. Case and spacing count only to tell two apart."""
        alike = self._positions.get(name_key(name), [])
        matches = [index for index in alike if self.names[index] == name] or alike
        if len(matches) > 1:
            raise UserError(
                f"Columns {matches[0] + 1} and {matches[1] + 1} of {self.origin.name} are both "
                f"named {name!r}. Rename or remove one."
            )
        return matches[0] if matches else None

    def find(self, name: str, purpose: str) -> int:
        """Returns a column's index, or raises an error that says what it was wanted for."""
        position = self.position(name)
        if position is not None:
            return position
        hint = suggest(name, filter(None, self.names))
        if len(self.names) == 1:
            hint += " Columns must be separated by commas, semicolons, tabs or bars."
            hint += " In a .txt file, spaces will do too."
        raise UserError(f"{self.origin.name} has no column {name!r} {purpose}. {hint}")

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for index, name in enumerate(self.names):
            positions[name_key(name)].append(index)
        return positions


def name_key(name: object) -> str:
    """Returns the form that all spellings of a header share."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name))).casefold()
