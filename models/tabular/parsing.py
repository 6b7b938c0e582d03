"""Parses numbers, dates and times from text, in TensorFlow operations that can be exported.

These are the graph's versions of the parsers in `training/data/tables/`, and both take their rules
from `spellings.toml`. Cells are `(rows, columns)`, and results are float64 with NaN for a cell that
cannot be read. A cell's value never depends on other rows, which can only show it to be ambiguous.
"""

import math
import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

SPELLINGS = tomllib.loads(Path(__file__).with_name("spellings.toml").read_text(encoding="utf-8"))

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATE_FIELDS = {"Y": r"\d{4}", "y": r"\d\d", "m": r"\d\d?", "b": "[a-z]{3}", "d": r"\d\d?"}
_FULL_WIDTH_SHIFT = 0xFEE0


class Parsed(NamedTuple):
    """The cells' values, and which cells could be read in another way and must be refused."""

    values: tf.Tensor
    is_ambiguous: tf.Tensor | bool = False


def parse_quantities(
    unit: str | None, decimal: str | None, is_duration: bool, notation: str | None, cells: tf.Tensor
) -> Parsed:
    """Parses number columns that are all written alike. The arguments are `ColumnEncoding`'s."""
    if notation == "feet":  # a plain number could be in any unit
        return Parsed(_parse_mixed_numbers(cells, "feet"))
    plain = _parse_numbers(cells, unit, decimal, notation == "scaled")
    if is_duration:
        compound = _parse_durations(cells)
    elif notation == "fraction":
        compound = _parse_mixed_numbers(cells, "fraction")
    else:
        return plain
    return plain._replace(values=tf.where(tf.math.is_nan(compound), plain.values, compound))


def parse_dates(cells: tf.Tensor, usual_orders: Sequence[str | None]) -> Parsed:
    """Reads dates as days since 1970. One such as 01/02/2024 is read in its column's order."""
    rules, text = SPELLINGS["date"], tf.strings.lower(cells)
    has_time = tf.strings.regex_full_match(text, rules["with_time"])
    times = tf.where(has_time, tf.strings.regex_replace(text, rules["with_time"], r"\2"), "0:00")
    text = apply_rules(text, [(rules["with_time"], r"\1"), *rules["rewrites"]])
    text = apply_rules(text, [_as_year_month_day(format_) for format_ in rules["formats"]])

    orders = rules["formats_by_order"]
    in_each = [apply_rules(text, [*map(_as_year_month_day, each)]) for each in orders.values()]
    days = _days_since_1970(tf.stack(in_each, axis=-1))
    is_usual = np.array([[order == usual for order in orders] for usual in usual_orders])
    days, is_ambiguous = _choose_reading(days, is_usual)
    return Parsed(days + parse_times(times) / 24, is_ambiguous)


def parse_times(cells: tf.Tensor) -> tf.Tensor:
    """Reads times of day as hours since midnight."""
    text = apply_rules(tf.strings.lower(cells), SPELLINGS["time"]["rewrites"])
    hour, minute, second = _capture_numbers(text, SPELLINGS["time"]["pattern"], (1, 2, 3))
    has_half, is_late = (tf.strings.regex_full_match(text, ending) for ending in (".*m", ".*pm"))
    wrong = tf.where(has_half, (hour < 1) | (hour > 12), hour > 23)
    hour = tf.where(has_half, hour % 12 + 12 * tf.cast(is_late, "float64"), hour)
    return nan_where(wrong, hour + minute / 60 + second / 3600)


def apply_rules(cells: tf.Tensor, rules: Sequence[Sequence[str]]) -> tf.Tensor:
    """Applies pairs of a pattern and its replacement, in order."""
    for pattern, replacement in rules:
        cells = tf.strings.regex_replace(cells, pattern, replacement)
    return cells


def strip(cells: tf.Tensor) -> tf.Tensor:
    """Removes every kind of space from both ends."""
    padding = "[" + "".join(rf"\x{{{ord(char):x}}}" for char in SPELLINGS["padding"]) + "]+"
    return tf.strings.regex_replace(cells, f"^{padding}|{padding}$", "")


def to_half_width(cells: tf.Tensor) -> tf.Tensor:
    """Turns full-width digits, letters and signs into ASCII, and so too no-break spaces."""
    codes = tf.strings.unicode_decode(
        apply_rules(tf.reshape(cells, [-1]), SPELLINGS["spaces"]), "UTF-8"
    )
    narrow = codes.values - _FULL_WIDTH_SHIFT
    narrow = tf.where((narrow >= ord("!")) & (narrow <= ord("~")), narrow, codes.values)
    return tf.reshape(
        tf.strings.unicode_encode(codes.with_values(narrow), "UTF-8"), tf.shape(cells)
    )


def nan_where(missing: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Puts NaN wherever a value is `missing`."""
    return tf.where(missing, tf.constant(math.nan, "float64"), values)


def _parse_numbers(
    cells: tf.Tensor, unit: str | None, decimal: str | None, is_scaled: bool = False
) -> Parsed:
    """Reads numbers. One such as 1,500 is read under `decimal`, the training file's mark.

    With `is_scaled`, 1.2K is 1200.
    """
    bare = strip(tf.strings.regex_replace(cells, re.escape(unit), "", False)) if unit else cells
    if is_scaled:
        bare = apply_rules(tf.strings.lower(bare), SPELLINGS["notation"]["scaled"])
    bare = apply_rules(bare, SPELLINGS["number"]["signs"])
    point, comma = _parse_with_mark(bare, ".", ","), _parse_with_mark(bare, ",", ".")
    is_usual = np.array([decimal != ",", decimal == ","])
    numbers, is_ambiguous = _choose_reading(tf.stack([point, comma], axis=-1), is_usual)
    if decimal is None:  # then 1,500 needs another cell to confirm that the mark is a point
        is_confirmed = tf.reduce_any(tf.math.is_nan(comma) & ~tf.math.is_nan(point), axis=0)
        has_comma = tf.strings.regex_full_match(bare, ".*,.*")
        is_ambiguous |= has_comma & (tf.abs(point - comma) > 0) & ~is_confirmed
    if unit:  # among 1.2k and 3k, a bare 900 is on another scale
        has_unit = tf.strings.regex_full_match(cells, f".*{re.escape(unit)}.*")
        needs_unit = tf.reduce_any(has_unit, axis=0) | (unit in SPELLINGS["number"]["scale_units"])
        numbers = nan_where(needs_unit & ~has_unit & (numbers != 0), numbers)
    return Parsed(numbers, is_ambiguous)


def _parse_mixed_numbers(cells: tf.Tensor, notation: str) -> tf.Tensor:
    """Reads `feet` such as 5'11", or a `fraction` such as 1 1/2."""
    text = apply_rules(tf.strings.lower(cells), SPELLINGS["notation"][notation])
    whole, numerator, denominator = _capture_numbers(text, SPELLINGS["mixed_number"], (2, 3, 4))
    size = whole + numerator / denominator
    return tf.where(tf.strings.regex_full_match(text, "=-.*"), -size, size)


def _parse_durations(cells: tf.Tensor) -> tf.Tensor:
    """Reads durations such as `1 days 02:30:00` as seconds."""
    rules = SPELLINGS["duration"]
    text = apply_rules(tf.strings.lower(cells), rules["rewrites"])
    parts = _capture_numbers(text, rules["pattern"], range(2, 6))
    seconds = sum(part * size for part, size in zip(parts, rules["seconds"], strict=True))
    return tf.where(tf.strings.regex_full_match(text, "=-.*"), -seconds, seconds)


def _choose_reading(readings: tf.Tensor, is_usual: np.ndarray) -> Parsed:
    """Reads each cell in its column's usual spelling, or else in the only one that fits it.

    `readings` are `(rows, columns, spellings)`, with NaN where a cell does not fit a spelling.
    """
    fits = ~tf.math.is_nan(readings)
    is_read = tf.reduce_any(fits, axis=-1, keepdims=True)
    counts = fits & (is_usual | ~tf.reduce_any(fits & is_usual, axis=-1, keepdims=True))
    lowest = tf.reduce_min(tf.where(counts, readings, np.float64(math.inf)), axis=-1)
    highest = tf.reduce_max(tf.where(counts, readings, np.float64(-math.inf)), axis=-1)
    values = nan_where(lowest != highest, lowest)

    fits_all = tf.reduce_all(fits | ~is_read, axis=0)
    is_contradicted = ~tf.reduce_any(fits_all & is_usual, axis=-1)
    differs = tf.reduce_any(fits_all & (readings != values[..., None]), axis=-1)
    is_mixed = ~tf.reduce_any(fits_all, axis=-1) & ~tf.reduce_all(fits, axis=-1)
    is_ambiguous = tf.math.is_nan(values) | (is_contradicted & differs) | is_mixed
    return Parsed(values, is_ambiguous & is_read[..., 0])


def _parse_with_mark(cells: tf.Tensor, mark: str, other: str) -> tf.Tensor:
    """Parses numbers whose decimal mark is `mark`, and whose thousands mark may be `other`."""
    group = f"[{other}{SPELLINGS['number']['group_marks']}]"
    pattern = SPELLINGS["number"]["pattern"].replace("GROUP", group).replace("POINT", f"[{mark}]")
    digits = apply_rules(cells, [(group, ""), (f"[{mark}]", ".")])
    fits = tf.strings.regex_full_match(cells, pattern)
    return tf.strings.to_number(tf.where(fits, digits, "nan"), "float64")


def _capture_numbers(cells: tf.Tensor, pattern: str, groups: Iterable[int]) -> list[tf.Tensor]:
    """Returns the numbers that the pattern's groups capture, or NaN where it does not match."""
    fits = tf.strings.regex_full_match(cells, pattern)
    captured = (tf.strings.regex_replace(cells, pattern, rf"\{group}") for group in groups)
    return [tf.strings.to_number(tf.where(fits, text, "nan"), "float64") for text in captured]


def _as_year_month_day(format_: str) -> tuple[str, str]:
    """Returns the rule that rewrites a date of that format, so that no later format matches it."""
    codes = format_.replace("%", "").split("-")
    pattern = "-".join(f"({_DATE_FIELDS[code]})" for code in codes)
    group = {code.lower().replace("b", "m"): rf"\{at}" for at, code in enumerate(codes, start=1)}
    return f"^{pattern}$", f"={group['y']} {group['m']} {group.get('d', 1)}"


def _days_since_1970(cells: tf.Tensor) -> tf.Tensor:
    rules = [(f" {name} ", f" {number} ") for number, name in enumerate(_MONTHS, start=1)]
    rules += [(r"^=(69|[7-9]\d) ", r"=19\1 "), (r"^=(\d\d) ", r"=20\1 ")]  # as strptime does
    year, month, day = _capture_numbers(
        apply_rules(cells, rules), r"^=(\d+) (\d+) (\d+)$", (1, 2, 3)
    )
    first, following = _first_of_month(year, month), _first_of_month(year, month + 1)
    exists = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return nan_where(~exists, first + day - 1)


def _first_of_month(year: tf.Tensor, month: tf.Tensor) -> tf.Tensor:
    # With years that begin in March, the leap day comes last and the months are regular.
    year -= tf.cast(month < 3, "float64")
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * ((month + 9) % 12) + 2) // 5 - 719_468
