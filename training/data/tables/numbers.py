"""Reads numbers as people write them: 1,234.5, 1.234,5, (12), 12 kg."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from keras_lbd.training.config.options import DECIMAL_MARKS
from keras_lbd.training.data.tables.cells import (
    SPELLINGS,
    Cells,
    apply_rules,
    as_labels,
    choose_reading,
)
from keras_lbd.training.data.tables.dates import durations
from keras_lbd.training.data.tables.schema import Column

_GROUP_MARKS = SPELLINGS["number"]["group_marks"]
_OTHER_MARK = {".": ",", ",": "."}
_PASS_A_MARK = "Pass --decimal . or --decimal ,"
_UNCLEAR_MARK = f"could have a decimal mark or a thousands mark. {_PASS_A_MARK}"
_WRONG_MARK = (
    "is not a number with the decimal mark {!r}. Write the whole column with one mark, and name "
    "it with --decimal."
)
_SIMPLE_NUMBER = r"^(-?\d+(\.\d+)?([eE][-+]?\d+)?)?$"
_CLEAR_POINT = r"^-?0\.|\.(\d\d?|\d{4,})$"  # one that cannot mark thousands
_INFINITY = r"(?i)[-+]?(inf|infinity|∞)"


def read_numbers(cells: Cells, column: Column) -> np.ndarray:
    """Returns each distinct value as a number, or NaN if missing. Anything else is refused."""
    numbers = simple_numbers(cells, column.decimal)
    if numbers is None:
        numbers = cells.stored_numbers
        numbers = np.where(np.isnan(numbers), _compound_numbers(cells, column), numbers)
        unread = np.isnan(numbers)
        numbers = np.where(unread, _parse_column(cells, column, unread), numbers)
    if cells.options.missing:
        numbers = np.where(np.isin(numbers, marked_numbers(cells.options.missing)), np.nan, numbers)
    cells.refuse(
        np.abs(numbers) > np.finfo(np.float32).max,
        "is infinite, or too large for a network. Correct it, or empty the cell.",
    )
    if column.unit == "%":
        cells.refuse(
            (np.abs(numbers) > 0) & ~cells.words.str.contains("%"),
            "could be a percentage or a fraction. Write it with a %, like the training values.",
        )
    elif column.unit in SPELLINGS["number"]["scale_units"]:
        cells.refuse(
            (np.abs(numbers) > 0) & ~cells.words.str.contains(column.unit),
            f"lacks the {column.unit!r} of the training values, so its scale is unclear. Add it.",
        )
    elif column.notation == "feet":
        cells.refuse(
            ~np.isnan(numbers) & np.isnan(_compound_numbers(cells, column)),
            "could be feet, inches or centimetres. Write it like 5'11\".",
        )
    return numbers


@cache
def marked_numbers(markers: tuple[str, ...]) -> list[float]:
    """Returns the numbers among the markers of a missing value, and what float32 makes of them."""
    numbers = pd.to_numeric(as_labels(markers), errors="coerce").to_numpy(float)
    numbers = numbers[np.isfinite(numbers)]
    narrow = numbers[np.abs(numbers) < 3.4028236e38].astype("float32")
    narrow = narrow[np.isin(narrow.astype(str).astype(float), numbers)]
    return np.union1d(numbers, narrow).tolist()


def with_decimal_mark(cells: Cells, column: Column) -> Column:
    """Adds the decimal mark of a training column, and whether it marks thousands."""
    origin, marks_thousands = cells.table.origin, False
    if simple_numbers(cells) is not None:
        mark = cells.options.decimal or _mark_of_column(cells)
    else:
        texts = _text_cells(cells, column).where(np.isnan(_compound_numbers(cells, column)), "")
        mark = cells.options.decimal or _training_mark(cells, _readings(texts))
        marks_thousands = bool(mark and texts.str.contains(_OTHER_MARK[mark], regex=False).any())
    if mark:
        origin.spellings[cells.name] = mark
    elif origin.separator:
        mark = _mark_of_file(cells, {})
    return replace(column, decimal=mark, marks_thousands=marks_thousands or None)


def simple_numbers(cells: Cells, usual_mark: str | None = None) -> np.ndarray | None:
    """Returns the numbers quickly if all are written as a program writes them, or else None."""
    if cells.is_numeric:
        return cells.stored_numbers
    if (texts := _simple_texts(cells)) is None:
        return None
    if _has_match(texts, r"\."):
        is_point = (_settled_mark(cells) or usual_mark or ".") == "."
        is_point &= (cells.name, ".") not in cells.evidence.ruled_out
        if not (is_point and _has_match(texts, _CLEAR_POINT)):
            return None
        cells.evidence.ruled_out.add((cells.name, ","))
    return np.array(pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64()))


def looks_like_number(cells: Cells, column: Column | None = None) -> np.ndarray:
    """Returns whether each distinct value is a number under either decimal mark."""
    texts = _without_unit(cells.texts, column)
    return (_fits(texts, ".") | _fits(texts, ",") | texts.str.fullmatch(_INFINITY)).to_numpy()


def _compound_numbers(cells: Cells, column: Column) -> np.ndarray:
    """Reads the values that have several parts, as 2h 50m and 1 1/2 do. The others are NaN."""
    if column.is_duration:
        return durations(cells)
    if column.notation not in ("feet", "fraction"):
        return np.full(len(cells.distinct), np.nan)
    texts = apply_rules(cells.texts.str.lower(), SPELLINGS["notation"][column.notation])
    parts = texts.str.extract(SPELLINGS["mixed_number"])
    whole, numerator, denominator = parts.iloc[:, 1:].astype(float).to_numpy().T
    return np.where(parts[0] == "-", -1, 1) * (whole + numerator / denominator)


def _parse_column(cells: Cells, column: Column, wanted: np.ndarray) -> np.ndarray:
    unit = column.unit
    texts = _text_cells(cells, column).where(wanted, "")
    readings = _readings(texts)
    cells.refuse(
        (texts != "") & readings.isna().all(axis=1),
        "is not a number. Correct it or empty the cell. When training, you can also pass it to "
        f"--missing, or use --type '{cells.name}=category' or --drop '{cells.name}'.",
    )
    if mark := _settled_mark(cells):
        numbers = readings[mark].to_numpy()
        cells.refuse(np.isnan(numbers) & (texts != ""), _WRONG_MARK.format(mark))
    else:
        usual = column.decimal or "."
        numbers = choose_reading(cells, readings, usual, _WRONG_MARK, _PASS_A_MARK).to_numpy()
        _check_usual_mark(cells, column, readings)
    if unit and (has_unit := cells.texts.str.contains(unit, regex=False)).any():
        # Among 1.2k and 3k, a bare 900 is on another scale.
        cells.refuse(
            ~has_unit & (np.abs(numbers) > 0), f"lacks the {unit!r} of the others. Add it."
        )
    return numbers


def _text_cells(cells: Cells, column: Column | None = None) -> pd.Series:
    """Returns the values that are stored as text, since a stored number shows no spelling."""
    return _without_unit(cells.texts.where(np.isnan(cells.stored_numbers), ""), column)


def _without_unit(texts: pd.Series, column: Column | None) -> pd.Series:
    """Takes off the unit, writes 1.2K as 1.2e3, and each kind of minus as a leading hyphen."""
    if column and (unit := column.unit):
        bare = texts.str.replace(unit, "", n=1).str.strip(SPELLINGS["padding"])
        texts = bare.mask(texts == unit, unit)
    if column and column.notation == "scaled":
        texts = apply_rules(texts.str.lower(), SPELLINGS["notation"]["scaled"])
    return apply_rules(texts, SPELLINGS["number"]["signs"])


def _fits(texts: pd.Series, mark: str) -> pd.Series:
    pattern = SPELLINGS["number"]["pattern"].replace("POINT", f"[{mark}]")
    return texts.str.fullmatch(pattern.replace("GROUP", f"[{_OTHER_MARK[mark]}{_GROUP_MARKS}]"))


def _parse(texts: pd.Series, mark: str) -> np.ndarray:
    digits = texts.where(_fits(texts, mark))
    digits = digits.str.replace(f"[{_OTHER_MARK[mark]}{_GROUP_MARKS}]", "", regex=True)
    numbers = digits.str.replace(mark, ".").astype("float64[pyarrow]")
    return np.where(
        texts.str.fullmatch(_INFINITY), np.inf, numbers.to_numpy(float, na_value=np.nan)
    )


def _readings(texts: pd.Series) -> pd.DataFrame:
    """Returns the values as numbers, or NaN, with a column for each decimal mark."""
    return pd.DataFrame({mark: _parse(texts, mark) for mark in DECIMAL_MARKS})


def _settled_mark(cells: Cells) -> str | None:
    """Returns the mark that the user named, or that this training file has shown."""
    return cells.options.decimal or cells.table.origin.spellings.get(cells.name)


def _is_ambiguous(readings: pd.DataFrame) -> np.ndarray:
    return (readings.min(axis=1) < readings.max(axis=1)).to_numpy()


def _training_mark(cells: Cells, readings: pd.DataFrame) -> str | None:
    """Returns the decimal mark that the column's cells show, or else the rest of its file."""
    ambiguous = _is_ambiguous(readings)
    if (mark := _mark_shown(readings)) or not ambiguous.any():
        return mark
    mark = _mark_of_file(cells, {})
    if mark == "," and _commas_start_at_a_thousand(readings["."], ambiguous, cells.texts):
        mark = None
    if not mark:
        _refuse_without_a_mark(cells, ambiguous)
    return mark or "."


def _check_usual_mark(cells: Cells, column: Column, readings: pd.DataFrame) -> None:
    """Refuses an ambiguous value in new rows, if the rest of the file puts its mark in doubt."""
    usual, ambiguous = column.decimal or ".", _is_ambiguous(readings)
    if not ambiguous.any() or (cells.name, _OTHER_MARK[usual]) in cells.evidence.ruled_out:
        return
    if _remembered_mark(cells, column, ambiguous) or (shown := _mark_of_file(cells, {})) == usual:
        return
    if shown or column.decimal:
        cells.refuse(ambiguous, _UNCLEAR_MARK)
    _refuse_without_a_mark(cells, ambiguous)


def _refuse_without_a_mark(cells: Cells, ambiguous: np.ndarray) -> None:
    # Points between thousands come with semicolons or tabs between the cells.
    if cells.table.origin.separator in (",", " ", None):
        ambiguous = ambiguous & cells.texts.str.contains(",").to_numpy()
    cells.refuse(ambiguous, _UNCLEAR_MARK)


def _remembered_mark(cells: Cells, column: Column, ambiguous: np.ndarray) -> str | None:
    """Returns the training file's mark, unless this file may have been saved in another way."""
    origin, schema = cells.table.origin, cells.table.origin.schema
    if not (column.decimal and schema and origin.separator):
        return column.decimal
    other = _OTHER_MARK[column.decimal]
    usual = {each.name: each.decimal for each in schema.columns}
    if origin.separator == schema.separator:  # so columns that the model does not read have no say
        usual = dict.fromkeys(cells.table.names, other) | {
            c.name: c.decimal for c in schema.features
        }
    if _mark_of_file(cells, usual) == other:
        return None
    has_other = cells.texts[ambiguous].str.contains(other, regex=False).any()
    is_as_before = origin.separator == schema.separator or column.marks_thousands or not has_other
    return column.decimal if is_as_before else None


def _commas_start_at_a_thousand(numbers: pd.Series, marked: np.ndarray, texts: pd.Series) -> bool:
    """Returns whether the column is like 955 and 1,046, whose comma may mark thousands."""
    return bool(texts[marked].str.contains(",").all() and (np.abs(numbers[~marked]) >= 100).any())


def _mark_shown(readings: pd.DataFrame) -> str | None:
    """Returns the mark under which more of the values are numbers."""
    point, comma = (np.isfinite(readings[mark]).sum() for mark in ".,")
    return None if point == comma else "." if point > comma else ","


def _mark_of_file(cells: Cells, usual: Mapping[str, str | None]) -> str | None:
    """Returns the mark that the columns agree on, leaving out those that show their `usual` one."""
    origin = cells.table.origin
    if origin.marks_shown is None:
        columns = (replace(cells, position=at).sample() for at in range(len(cells.table.names)))
        origin.marks_shown = {
            other.name: mark for other in columns if (mark := _mark_of_column(other))
        }
    shown = {mark for name, mark in origin.marks_shown.items() if mark != usual.get(name)}
    return shown.pop() if len(shown) == 1 else None


def _mark_of_column(cells: Cells) -> str | None:
    if cells.is_numeric:
        return None
    if (simple := _simple_texts(cells)) is not None:
        return "." if _has_match(simple, _CLEAR_POINT) else None
    if not looks_like_number(cells)[cells.texts != ""].all():
        return None
    return _mark_shown(_readings(_text_cells(cells)))


def _simple_texts(cells: Cells) -> pa.Array | None:
    """Returns the values if all are text, and numbers as a program writes them."""
    if not isinstance(cells.distinct.dtype, pd.StringDtype):
        return None
    texts = pa.array(cells.distinct)
    return texts if pc.all(pc.match_substring_regex(texts, _SIMPLE_NUMBER)).as_py() else None


def _has_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())
