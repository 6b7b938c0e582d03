"""Recognises columns of measurements and dates that are written in a notation of their own.

Such a column is read as numbers if we know the notation, and is refused if we do not.
It must not become a category, or be left out as a column of names.
"""

import re

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.cells import SPELLINGS, Cells, apply_rules
from keras_lbd.training.data.tables.column_types import FEW_LEVELS, MIN_TYPE_SHARE, nearly_all
from keras_lbd.training.data.tables.dates import durations
from keras_lbd.training.data.tables.numbers import looks_like_number
from keras_lbd.training.data.tables.schema import Column

_FEW_UNITS = 3
_MIN_UNIT_ROWS = 3  # the unit is stored with the model, so it must not be one row's text
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹]|[A-Z]{3} "
_CURRENCY_BEFORE = rf"^[-(]?({_CURRENCY}) ?[-.,\d]"
_NUMBER_FIRST = rf"^[-+(]?\d[\d.,{SPELLINGS['number']['group_marks']}]*"
_UNIT_AFTER = rf"{_NUMBER_FIRST}([%$€£¥₹°µA-Za-z][^\s\d]{{0,11}}[23]?)$"
_SCALE = r"\d ?([kK]|[mM]|MM|[mM]n|B|[bB]n|[tT]housand|[mMbB]illion)\b"
_UNITS = (
    "(?i:[kmµnc]?m[23²³]?|[kmµn]g|mcg|lbs?|oz|st|tons?|tonnes?|grams?|kilos?|pounds?|[mcd]l|cc|gal"
    "|lit(?:er|re)s?|met(?:er|re)s?|in|inch(?:es)?|ft|feet|foot|yds?|mi|miles?|sq|sqft|sqm|acres?"
    "|ha|[kmgt]i?b|bytes?|[kmg]bps|[kmg]?hz|[kmg]wh?|wh|hp|bhp|[mk]v|mah?|k?cal|kj|psi|bar|[hkm]?pa"
    "|mph|kph|kmh|kmpl|mpg|rpm|ppm|ppb|mmol|mol|mmhg|[mµn]s|secs?|seconds?|mins?|minutes?|hrs?"
    "|hours?|days?|wks?|weeks?|mos?|months?|yrs?|years?|thousand|million|billion|bn|mn|mio|lakhs?"
    "|lacs?|crores?|cr|usd|eur|gbp|chf|inr|jpy|cad|aud)|°[CFNSEW]?|[gshldwytkLVWKMB]"
)
_MONTHS = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_N = r"(?:\d+(?:[.,]\d+)*|[.,]\d+)"
_MONEY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|INR|JPY|CAD|AUD|Rs\.?)"
_AMOUNT = rf"[-+]?{_MONEY}? ?{_N}(?: \d+/\d+|/\d+| ?[¼½¾])?"
_UNIT = rf" ?(?:(?:{_UNITS})\.?(?:[ /](?:{_UNITS}))?|[%$€£¥₹'\"\u2032\u2033\u2019\u201d]+[NSEW]?)"
_WITH_UNIT = rf"(?:{_AMOUNT}{_UNIT},? ?(?:and )?){{1,4}}(?:{_N})?|[-+]?{_MONEY} ?{_N}"
_QUANTITY = (
    rf"{_WITH_UNIT}"  # 3 kg, 2 lb 4 oz
    rf"|(?:[<>]=?|[≤≥~≈]|(?i:about|approx\.?|ca?\.)) ?{_AMOUNT}(?:{_UNIT})?"  # <0.5
    rf"|{_AMOUNT} ?(?:±|\+/-) ?{_N}(?:{_UNIT})?"
    rf"|\d{{1,3}}(?: \d+)? ?/ ?\d{{1,3}}(?:{_UNIT})?"  # 120/80
    rf"|{_AMOUNT}(?:{_UNIT})?(?:\+| ?\({_AMOUNT}(?:{_UNIT})?\))"  # 10,000+ and 18 (70%)
    r"|\d+:\d\d[.,]\d+"  # 1:23.456
)
_RANGE = rf"(?:{_WITH_UNIT}|{_AMOUNT}) ?(?:[-\u2013x\u00d7]|to) ?(?:{_WITH_UNIT})"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rf"(?:[A-Za-z]{{3,9}},? )?(?:{_DAY}[-./ ]?(?:of )?{_MONTHS}|{_MONTHS}\.?[-./ ]?{_DAY})"
    r"(?:[-./, ']*\d{2,4})?(?:[ ,:T].*\d:\d\d.*)?"  # 24-Jan, 31JAN2024
    rf"|\d{{4}}[-./ ]?{_MONTHS}|{_MONTHS}\d{{4}}"
    r"|\d{4}[- ]?(?:W\d\d(?:-\d)?|H[12])|(?:H[12]|W(?:eek)? ?\d\d?)[-/, ]+\d{4}"
    r"|(?:Q[1-4]|[1-4]Q)[-/ ']*(?:FY ?)?\d\d(?:\d\d)?|FY ?\d\d(?:\d\d)?[-/ ]?Q[1-4]"
    r"|\d\d?\.? (?:de )?[^\W\d]{3,10}\.? (?:de )?(?:19|20)\d\d"  # a month in another language
    r"|(?:0[1-9]|1[0-2])/\d\d"
    r"|\d{4}年\d\d?月(?:\d\d?日)?"
    r"|(?:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-./]\d\d?[-./]\d{2,4})[ ,T_]+(?:at )?\d\d?[:h ].*"
    r"|(?:\d+|an?) (?:minute|hour|day|week|month|year)s? ago"
)


def shared_unit(cells: Cells) -> str | None:
    """Returns the unit or currency that is written beside nearly every value, if there is one."""
    if "unit" not in cells.cache:
        cells.cache["unit"] = _find_unit(cells)
    return cells.cache["unit"]


def find_notation(cells: Cells, unit: str | None) -> Column | None:
    """Returns a number column if the cells are durations, or are like 1.2K, 5'11" or 1 1/2."""
    filled = (cells.texts != "").to_numpy()
    texts, counts = cells.texts[filled], cells.counts[filled]
    if _may_be_durations(texts, unit) and nearly_all(~np.isnan(durations(cells))[filled], counts):
        return Column(cells.name, "number", is_duration=True)
    if _may_be_scaled(texts, unit):
        currency = texts.str.extract(r"([A-Z]{0,2}[$€£¥₹]|^[A-Z]{3} )", expand=False).mode()
        unit = currency[0].strip() if len(currency) else None
        column = Column(cells.name, "number", unit=unit, notation="scaled")
        if nearly_all(looks_like_number(cells, column)[filled], counts):
            return column
    # Without a limit on the letters, the search of a long text would take quadratic time.
    signs = {"feet": r"(?i)['\u2032\u2019f]\D{0,20}\d", "fraction": r"\d \d+/|[¼½¾]"}
    for notation, sign in signs.items():
        if texts.str.contains(sign).any():
            rules = SPELLINGS["notation"][notation]
            fits = apply_rules(texts.str.lower(), rules).str.match(SPELLINGS["mixed_number"])
            is_plain = looks_like_number(cells)[filled]
            # 1'000 is a plain number, with a mark between its thousands.
            if (fits & ~is_plain).any() and nearly_all(fits.to_numpy() | is_plain, counts):
                return Column(cells.name, "number", notation=notation)
    return None


def looks_like_measurements(cells: Cells) -> bool:
    """Returns whether most values have a fraction or a unit, so that other text is a mistake."""
    texts = cells.texts[cells.texts != ""]
    units = _units_after(texts[~texts.str.fullmatch(r"\d+[A-Z]")]).dropna()
    is_word = texts[units.index].str.contains(r" [a-z]{2,}$").to_numpy()
    units = units[is_word | _matches(rf"{_UNITS}|.*\W.*", units)]
    with_unit = len(units) if units.nunique() <= _FEW_UNITS else 0
    numbers = texts[looks_like_number(cells)[cells.texts != ""]]
    with_fraction = numbers.str.contains(r"[.,]\d*[1-9]").sum()
    return bool(with_unit + with_fraction > len(texts) / 2)


def refuse_unknown_notation(cells: Cells) -> None:
    """Refuses a column of many measurements or dates that cannot be read."""
    filled = (cells.texts != "").to_numpy()
    texts = cells.texts.str.slice(0, 60)
    if filled.sum() <= FEW_LEVELS or texts[filled].str.contains(r"\d").mean() < MIN_TYPE_SHARE:
        return
    is_number = looks_like_number(cells)
    quantities = _matches(_QUANTITY, texts)
    # Bands such as 10-20 kg make sound categories, as long as they repeat.
    if filled.sum() > cells.counts[filled].sum() / 2:
        quantities |= _matches(_RANGE, texts)
    for fits, what, example in (
        (_matches(_DATE, texts), "a date", "like 2024-01-31"),
        (quantities, "a measurement", "as plain numbers in one unit"),
    ):
        if (fits | is_number)[filled].mean() >= MIN_TYPE_SHARE:
            cells.refuse(
                fits
                & ~is_number
                & ~texts.str.fullmatch(r"\d+[A-Z]"),  # which may be a seat or a flat
                f"looks like {what}, in a spelling that cannot be read. Write the column "
                f"{example}, or use --type '{cells.name}=category' or --drop '{cells.name}'.",
            )


def _find_unit(cells: Cells) -> str | None:
    texts = cells.texts[cells.texts != ""]
    for found in (texts.str.extract(_CURRENCY_BEFORE, expand=False), _units_after(texts)):
        units = found.value_counts()
        if len(units) and units.iloc[0] >= MIN_TYPE_SHARE * len(texts):
            rows = cells.counts[found.index[found == units.index[0]]].sum()
            return units.index[0].strip() if rows >= _MIN_UNIT_ROWS else None
    return None


def _matches(pattern: str, texts: pd.Series) -> np.ndarray:
    compiled = re.compile(pattern)  # not at import, since that is slow and predicting needs none
    return np.array([compiled.fullmatch(text) is not None for text in texts], bool)


def _units_after(texts: pd.Series) -> pd.Series:
    """Returns the word after each number, unless the two are a code such as 2004SPRING or 3rd."""
    units = texts.str.extract(_UNIT_AFTER, expand=False)
    is_code = texts.str.contains(r"\d(?:[A-Z][A-Za-z]{3,}|st|nd|rd|th)$")
    is_code &= ~_matches(_UNITS, units.fillna("")) | texts.str.endswith("1st")
    is_code |= texts.str.contains(r"(?i)^\d{4} ?(?:spring|summer|autumn|fall|winter)$")
    return units.mask(is_code)


def _may_be_durations(texts: pd.Series, unit: str | None) -> bool:
    """Returns whether some value is clearly a duration. 5m may be metres, and 2D or 3H a code."""
    if texts.str.contains(r"(?i)\d:\d|\d day|^pt?-?\d+[dhms]").any():
        return True
    if texts.str.contains(r"(?i)\d ?[dhm][a-z]*,? ?(?:and )?\d+ ?[hms]|^\d+h ?\d\d$").any():
        return True
    if unit:  # the numbers then stay in that unit
        return False
    has_word = texts.str.contains(r"(?i)\d ?(?:hr|hour|min|sec)").any()
    return bool(has_word or (len(texts) > FEW_LEVELS and texts.str.contains(r"\d ?[hs]$").any()))


def _may_be_scaled(texts: pd.Series, unit: str | None) -> bool:
    """Returns whether letters mean thousands and millions, unlike in 12 m, 300 K or flat 12B."""
    suffixes = set(texts.str.extract(_SCALE, expand=False).dropna())
    if not suffixes or texts.str.contains("[$€£¥₹]|^[A-Z]{3} ").any():
        return bool(suffixes)
    if (len(suffixes) == 1 and unit and texts.str.endswith(unit).all()) or suffixes == {"m"}:
        return False
    has_fractions = texts.str.contains(r"[.,]\d+ ?[A-Za-z]").any()
    is_many = len(texts) > FEW_LEVELS and suffixes != {"B"}
    return bool(has_fractions or is_many or ("M" in suffixes and suffixes & {"k", "K"}))
