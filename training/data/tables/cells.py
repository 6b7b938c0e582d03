"""One column's cells, held as its distinct values so that each is parsed once.

A cell has one possible value, which depends on the training file and on no other row. The other
rows can only show that this value is ambiguous, and the cell is then refused.
`models/tabular/parsing.py` applies the same rule inside an export.
"""

import tomllib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from importlib import resources
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_bool_dtype, is_float_dtype, is_integer_dtype

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.tables.schema import MISSING_WORDS, PLACEHOLDER_WORDS, Column
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.errors import UserError

_FILE = resources.files("keras_lbd") / "models/tabular/spellings.toml"
SPELLINGS = tomllib.loads(_FILE.read_text(encoding="utf-8"))

_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_SAMPLE_ROWS = 2_000


def apply_rules(texts: pd.Series, rules: Sequence[Sequence[str]]) -> pd.Series:
    """Applies pairs of a pattern and its replacement, in order."""
    for pattern, replacement in rules:
        texts = texts.str.replace(pattern, replacement, regex=True)
    return texts


@dataclass
class SpellingEvidence:
    """What the chunks of a file have shown so far, for each column name and spelling.

    Attributes:
        ruled_out: The decimal marks and date orders that some cell does not fit.
        conflicts: The error for the first cell that would have another value in that spelling.
    """

    ruled_out: set[tuple[str, str]] = field(default_factory=set)
    conflicts: dict[tuple[str, str], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Cells:
    """A column of a table. Its properties have one entry for each distinct value."""

    table: Table
    position: int
    options: TableOptions
    rows: np.ndarray | None = None  # a subset of the table's rows
    evidence: SpellingEvidence = field(default_factory=SpellingEvidence)

    @property
    def name(self) -> str:
        """The column's header."""
        return self.table.names[self.position]

    @property
    def distinct(self) -> pd.Series:
        """The values as the source has them."""
        return self._factorized[1]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the source itself stores the column as numbers."""
        return is_float_dtype(self._series) or is_integer_dtype(self._series)

    @property
    def is_categorical(self) -> bool:
        """Whether the source itself stores the column as categories."""
        dtype = self.table.cells.iloc[:, self.position].dtype
        if isinstance(dtype, pd.ArrowDtype):
            return bool(pa.types.is_dictionary(dtype.pyarrow_dtype))
        return isinstance(dtype, pd.CategoricalDtype)

    @property
    def has_own_gaps(self) -> bool:
        """Whether it is from a DataFrame or Parquet, which need no word for a missing value."""
        is_parquet = isinstance(self._series.dtype, pd.ArrowDtype)
        return is_parquet or self.table.origin.name == "the DataFrame"

    @cached_property
    def stored_numbers(self) -> np.ndarray:
        """The values that the source stores as numbers, and NaN for the others."""
        if self.is_numeric:
            return self.distinct.to_numpy(float, na_value=np.nan)
        if isinstance(self.distinct.dtype, pd.StringDtype) or is_bool_dtype(self._series):
            return np.full(len(self.distinct), np.nan)
        return np.array([float(v) if _is_number(v) else np.nan for v in self.distinct], float)

    @cached_property
    def stripped(self) -> pd.Series:
        """Each value as text, without the spaces around it."""
        values = self.distinct
        if self.is_numeric and values.dtype.kind == "f" and values.dtype.itemsize < 8:
            # As it was typed: 0.1, where widening would give 0.10000000149011612.
            values = pd.Series(values.to_numpy("float32", na_value=np.nan).astype(str), dtype="str")
        if not isinstance(values.dtype, pd.StringDtype):
            values = values.astype(object).map(_to_text, na_action="ignore")
        return values.astype("str").fillna("").str.strip(SPELLINGS["padding"])

    @cached_property
    def words(self) -> pd.Series:
        """The same in Unicode's composed form (NFC), so that equal-looking values are equal."""
        words = self.stripped.copy()
        accented = ~words.str.isascii()
        if accented.any():
            words[accented] = [unicodedata.normalize("NFC", word) for word in words[accented]]
        return words

    @cached_property
    def labels(self) -> pd.Series:
        """Each value as a name, before anything is decided about the column; "" if missing."""
        return self._without(() if self.has_own_gaps else MISSING_WORDS)

    def levels(self, column: Column) -> pd.Series:
        """Returns each value as the name of one of the column's categories, or "" if missing."""
        return self._without(set(MISSING_WORDS).difference(column.literal_words or ()))

    @cached_property
    def texts(self) -> pd.Series:
        """Each value as text to parse; "" if it is missing or only holds the place of a value."""
        texts = self.words.mask(self._without((*MISSING_WORDS, *PLACEHOLDER_WORDS)) == "", "")
        if texts.str.isascii().all():
            return texts
        return apply_rules(texts, SPELLINGS["spaces"]).str.translate(_FULL_WIDTH_TO_ASCII)

    @cached_property
    def has_digits(self) -> bool:
        """Whether any value has one. Without, the column needs no search for dates or units."""
        return bool(self.texts.str.contains(r"\d").any())

    @cached_property
    def counts(self) -> np.ndarray:
        """How many rows hold each value."""
        return np.bincount(self._codes, minlength=len(self.distinct))

    @cached_property
    def cache(self) -> dict[str, Any]:
        """Results that several column types ask for, so that each is computed once."""
        return {}

    def sample(self) -> "Cells":
        """Returns the same column with just enough rows to judge it by."""
        return self if len(self._rows) <= _SAMPLE_ROWS else self._sample

    def by_row(self, values: pd.Series | np.ndarray) -> np.ndarray:
        """Expands one result for each distinct value into one for each row."""
        return np.asarray(values)[self._codes]

    def refuse(self, wrong: pd.Series | np.ndarray, problem: str) -> None:
        """Raises an error that names the first row whose value is `wrong`, if there is one."""
        if wrong.any():
            raise UserError(self.describe(wrong, problem))

    def describe(self, wrong: pd.Series | np.ndarray, problem: str) -> str:
        """Returns a message with the line, the column and the value of the first `wrong` row."""
        row = self.by_row(wrong).argmax()
        place = self.table.origin.place(self.table.lines[self._rows[row]])
        return f"{place}, column {self.name!r}: {self.words[self._codes[row]][:80]!r} {problem}"

    def _without(self, missing_words: Iterable[str]) -> pd.Series:
        words = sorted(missing_words)
        if (key := f"names without {words}") not in self.cache:
            is_gap = self._names.str.lower().isin([*words, *_markers(tuple(self.options.missing))])
            self.cache[key] = self._names.mask(is_gap, "")
        return self.cache[key]

    @cached_property
    def _names(self) -> pd.Series:
        return as_labels(self.words)

    @cached_property
    def _sample(self) -> "Cells":
        rows = np.random.default_rng(0).choice(self._rows, _SAMPLE_ROWS, replace=False)
        return replace(self, rows=rows)

    @property
    def _rows(self) -> np.ndarray:
        return np.arange(len(self.table)) if self.rows is None else self.rows

    @cached_property
    def _series(self) -> pd.Series:
        series = self.table.cells.iloc[:, self.position]
        if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.dtype == "f4":
            series = series.astype("float32")
        if series.dtype == object and infer_dtype(series).startswith(("mixed", "datetime")):
            # True equals 1, and 12:00 UTC equals 13:00+01:00, so the first would stand for both.
            kept = [v if _is_number(v) else _to_text(v) for v in series]
            series = pd.Series(kept, series.index, object).mask(series.isna().to_numpy())
        return series if self.rows is None else series.iloc[self.rows]

    @cached_property
    def _factorized(self) -> tuple[np.ndarray, pd.Series]:
        try:
            codes, distinct = self._series.factorize(use_na_sentinel=False)
        except (TypeError, NotImplementedError):  # lists and the like have no hash
            codes, distinct = self._series.map(str).factorize(use_na_sentinel=False)
        return codes, pd.Series(distinct)

    @property
    def _codes(self) -> np.ndarray:
        return self._factorized[0]


def as_labels(words: Iterable[str]) -> pd.Series:
    """Normalises spaces, and gives 1, 1.0 and 1,0 one spelling, and likewise 1.5 and 1,5."""
    rules = [*SPELLINGS["spaces"], *SPELLINGS["label"]]
    return apply_rules(pd.Series(words, dtype="str").str.strip(), rules)


@lru_cache(maxsize=4)
def _markers(missing: tuple[str, ...]) -> list[str]:
    return list(as_labels(missing).str.lower())


def is_missing(values: np.ndarray) -> np.ndarray:
    """Returns which of the values from `read_values` are missing."""
    return values == "" if values.dtype == object else np.isnan(values)


def value_codes(values: np.ndarray, column: Column) -> np.ndarray:
    """Numbers the distinct values in order of appearance. Missing counts as a value."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    if values.dtype != object or column.keeps_case:
        return codes
    return pd.Series(distinct, dtype="str").str.lower().factorize()[0][codes]


def choose_reading(
    cells: Cells, readings: pd.DataFrame, usual: str | None, problem: str, fix: str
) -> pd.Series:
    """Reads each distinct value in the `usual` spelling, or else in the only one that fits it.

    Args:
        readings: A column for each spelling, with a gap where a value does not fit it.
        usual: The spelling of the training file, if it showed one.
        problem: What to say of a value that does not fit the spelling `{}` of the others.
        fix: The sentence that names the flag.
    """
    is_read = readings.notna().any(axis=1)
    lowest = readings.min(axis=1)
    values = lowest.where(lowest == readings.max(axis=1))
    if usual:
        values = readings[usual].fillna(values)
    cells.refuse(is_read & values.isna(), f"can be read in more than one way. {fix}")

    seen = cells.evidence
    before = [each for each in readings if (cells.name, each) not in seen.ruled_out]
    fitting = [each for each in before if readings[each][is_read].notna().all()]
    if not fitting:
        likeliest = max(before, key=lambda each: (readings[each].count(), each == usual))
        cells.refuse(is_read & readings[likeliest].isna(), problem.format(likeliest))
    seen.ruled_out.update((cells.name, each) for each in readings if each not in fitting)

    # A later chunk of the file may be the first to rule out the usual spelling.
    for each in fitting:
        if (differs := is_read & (readings[each] != values)).any():
            doubt = "can be read in more than one way, and other rows are not written as this "
            message = cells.describe(np.asarray(differs), f"{doubt}model expects. {fix}")
            seen.conflicts.setdefault((cells.name, each), message)
    if usual not in fitting:
        for each in fitting:
            if (cells.name, each) in seen.conflicts:
                raise UserError(seen.conflicts[cells.name, each])
    return values


def _is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def _to_text(value: object) -> str:
    if isinstance(value, pd.Period):
        return str(value.start_time)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
