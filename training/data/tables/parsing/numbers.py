"""Reads numbers as people write them: 1,234.5, 1.234,5, (12), 12 kg."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from keras_lbd.training.data.tables.parsing.cells import Cells, as_labels
from keras_lbd.training.settings.table_options import DECIMAL_MARKS

MOSTLY = 0.9  # a column is of a kind when this share of its values is

_FEW_UNITS = 3
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUP_MARKS = f"{_SPACES}'\N{RIGHT SINGLE QUOTATION MARK}"
_OTHER_MARK = {".": ",", ",": "."}
_SIMPLE_NUMBER = r"^(-?\d+(\.\d+)?([eE][-+]?\d+)?)?$"
_CLEAR_POINT = r"^-?0\.|\.(\d\d?|\d{4,})$"  # one that cannot mark thousands
_INFINITY = r"(?i)[-+]?(inf|infinity|∞)"
_CURRENCY_BEFORE = r"^[-(]?([A-Z]{0,2}[$€£¥₹]|[A-Z]{3} ) ?[-.,\d]"
_UNIT_AFTER = rf"^[-+(]?\d[\d.,{_GROUP_MARKS}]*([%$€£¥₹°µA-Za-z][^\s\d]{{0,11}}[23]?)$"


def read_numbers(cells: Cells, unit: str | None = None) -> np.ndarray:
    """Each distinct value as a number, or NaN if it is missing. Anything else is refused."""
    numbers = simple_numbers(cells)
    if numbers is None:
        stored = cells.stored_numbers
        numbers = np.where(np.isnan(stored), _parse_column(cells, unit), stored)
    if cells.options.missing:
        markers = pd.to_numeric(as_labels(cells.options.missing), errors="coerce").to_numpy(float)
        numbers = np.where(np.isin(numbers, markers), np.nan, numbers)
    cells.refuse(
        np.abs(numbers) > np.finfo(np.float32).max,
        "is infinite, or too large for a network. Correct it, or empty the cell.",
    )
    if unit == "%":
        cells.refuse(
            (np.abs(numbers) > 0) & ~cells.words.str.contains("%"),
            "could be a percentage or a fraction. Write it with a %, like the training values.",
        )
    return numbers


def simple_numbers(cells: Cells) -> np.ndarray | None:
    """The quick way for most columns: the values, if all are numbers as a program writes them."""
    if cells.is_numeric:
        return cells.stored_numbers
    if not isinstance(cells.distinct.dtype, pd.StringDtype):
        return None
    texts = pa.array(cells.distinct)
    if not pc.all(pc.match_substring_regex(texts, _SIMPLE_NUMBER)).as_py():
        return None
    if pc.any(pc.match_substring(texts, ".")).as_py():
        spellings = cells.table.origin.spellings
        if not pc.any(pc.match_substring_regex(texts, _CLEAR_POINT)).as_py():
            return None
        if (cells.options.decimal or spellings.setdefault(cells.name, ".")) != ".":
            return None
    return np.array(pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64()))


def looks_like_measurements(cells: Cells) -> bool:
    """Whether many values have fractions or a unit, so that text among them is a mistake."""
    texts = cells.texts[cells.texts != ""]
    units = texts.str.extract(_UNIT_AFTER, expand=False).dropna()
    with_unit = len(units) if units.nunique() <= _FEW_UNITS else 0
    numbers = texts[looks_like_number(cells)[cells.texts != ""]]
    with_fraction = numbers.str.contains(r"[.,]\d*[1-9]").sum()
    return bool(with_unit + with_fraction > len(texts) / 2)


def looks_like_number(cells: Cells, unit: str | None = None) -> np.ndarray:
    """Whether each distinct value is a number under either decimal mark."""
    texts = _plain(cells.texts, unit)
    return (_fits(texts, ".") | _fits(texts, ",") | texts.str.fullmatch(_INFINITY)).to_numpy()


def shared_unit(cells: Cells) -> str | None:
    """The unit or currency that is written beside nearly every value, if there is one."""
    texts = cells.texts[cells.texts != ""]
    for pattern in (_CURRENCY_BEFORE, _UNIT_AFTER):
        units = texts.str.extract(pattern, expand=False).value_counts()
        if len(units) and units.iloc[0] >= MOSTLY * len(texts):
            return units.index[0].strip()
    return None


def _parse_column(cells: Cells, unit: str | None) -> np.ndarray:
    texts = _written(cells, unit)
    readings = {mark: _parse(texts, mark) for mark in DECIMAL_MARKS}
    mark = cells.options.decimal or _decimal_mark(cells, readings)
    numbers = readings[mark]
    unread = np.isnan(numbers) & (texts != "")
    cells.refuse(
        unread & np.isnan(readings[_OTHER_MARK[mark]]),
        "is not a number. Correct it or empty the cell. When training, you can also pass it to "
        f"--missing, or use --type '{cells.name}=category' or --drop '{cells.name}'.",
    )
    cells.refuse(
        unread,
        f"is not a number with the decimal mark {mark!r}. Write the whole column with one mark, "
        "and name it with --decimal.",
    )
    if unit and (has_unit := cells.texts.str.contains(unit, regex=False)).any():
        # Among 1.2k and 3k, a bare 900 is on another scale.
        cells.refuse(
            ~has_unit & (np.abs(numbers) > 0), f"lacks the {unit!r} of the others. Add it."
        )
    return numbers


def _written(cells: Cells, unit: str | None = None) -> pd.Series:
    """The values that are stored as text; a stored number says nothing about spelling."""
    return _plain(cells.texts.where(np.isnan(cells.stored_numbers), ""), unit)


def _plain(texts: pd.Series, unit: str | None) -> pd.Series:
    """Takes off the unit, and writes each kind of minus as a leading hyphen."""
    if unit:
        texts = texts.str.replace(unit, "", n=1).str.strip(_SPACES).mask(texts == unit, unit)
    texts = texts.str.replace("\N{MINUS SIGN}", "-")
    return texts.str.replace(r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", r"-\1\2", regex=True)


def _fits(texts: pd.Series, mark: str) -> pd.Series:
    between = f"[{_OTHER_MARK[mark]}{_GROUP_MARKS}]"
    grouped = rf"[1-9]\d{{0,2}}({between}\d{{3}})+|[1-9]\d?({between}\d\d)+{between}\d{{3}}"
    number = rf"[-+]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    return texts.str.fullmatch(number.replace(r"\d", "[0-9]"))  # not the digits of other scripts


def _parse(texts: pd.Series, mark: str) -> np.ndarray:
    digits = texts.where(_fits(texts, mark))
    digits = digits.str.replace(f"[{_OTHER_MARK[mark]}{_GROUP_MARKS}]", "", regex=True)
    numbers = digits.str.replace(mark, ".").astype("float64[pyarrow]")
    return np.where(
        texts.str.fullmatch(_INFINITY), np.inf, numbers.to_numpy(float, na_value=np.nan)
    )


def _decimal_mark(cells: Cells, readings: dict[str, np.ndarray]) -> str:
    """The mark that the column shows, or else the one that the rest of its file shows."""
    origin = cells.table.origin
    mark = origin.spellings.get(cells.name) or _mark_shown(readings)
    ambiguous = np.abs(readings["."]) != np.abs(readings[","])
    ambiguous &= ~np.isnan(readings["."])
    if not mark and not ambiguous.any():
        return "."
    if not mark:
        mark = _mark_of_file(cells)
        if mark == "," and _commas_start_at_a_thousand(readings["."], ambiguous, cells.texts):
            mark = None
    if not mark:
        # Points between thousands come with semicolons or tabs between the cells.
        if origin.separator in (",", None):
            ambiguous &= cells.texts.str.contains(",").to_numpy()
        cells.refuse(
            ambiguous,
            "could have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,",
        )
    return origin.spellings.setdefault(cells.name, mark or ".")


def _commas_start_at_a_thousand(numbers: np.ndarray, marked: np.ndarray, texts: pd.Series) -> bool:
    """Whether the column is like 955 and 1,046, which is in doubt even among decimal commas."""
    return bool(texts[marked].str.contains(",").all() and (np.abs(numbers[~marked]) >= 100).any())


def _mark_shown(readings: dict[str, np.ndarray]) -> str | None:
    """The mark under which more of the values are numbers."""
    point, comma = (np.isfinite(readings[mark]).sum() for mark in ".,")
    return None if point == comma else "." if point > comma else ","


def _mark_of_file(cells: Cells) -> str | None:
    """The mark that the table's columns of numbers agree on."""
    origin = cells.table.origin
    if origin.decimal_mark is None:
        marks = set()
        for position in range(len(cells.table.names)):
            other = replace(cells, position=position).sample()
            if not other.is_numeric and looks_like_number(other)[other.texts != ""].all():
                texts = _written(other)
                marks.add(_mark_shown({mark: _parse(texts, mark) for mark in DECIMAL_MARKS}))
        shown = list(filter(None, marks))
        origin.decimal_mark = shown[0] if len(shown) == 1 else ""
    return origin.decimal_mark or None
