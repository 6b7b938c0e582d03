"""Decides what each column holds, and whether a model can use it."""

import re
from dataclasses import replace

import numpy as np

from keras_lbd.training.config.options import CATEGORY_KINDS
from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.cells import Cells
from keras_lbd.training.data.tables.dates import durations, looks_like_date, looks_like_time
from keras_lbd.training.data.tables.measurements import (
    FEW_LEVELS,
    MOSTLY,
    in_known_notation,
    looks_like_measurements,
    nearly_all,
    refuse_unknown_notation,
    shared_unit,
)
from keras_lbd.training.data.tables.numbers import looks_like_number, simple_numbers
from keras_lbd.training.data.tables.schema import FALSE_WORDS, MIN_CATEGORY_ROWS, TRUE_WORDS, Column
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.values import is_missing, value_codes
from keras_lbd.training.errors import check_limit

_WORDS_IN_A_SENTENCE = 5
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|idx|nr)\W*$|[\W_]no\W*$|^id[\W_])"
    r"|(?i:^(index|row|#|unnamed: \d+)$|^__index)"
    r"|[a-z](Id|ID)$"
)


def infer_kind(cells: Cells, forced: str | None, may_refuse: bool = True) -> Column:
    """The kind that nearly all values have. Reading the column then names any that do not.

    With `may_refuse`, measurements and dates that cannot be read do not pass for a category.
    """
    if forced in CATEGORY_KINDS:
        return Column(cells.name, "category")
    if cells.is_categorical and not forced:
        # Dates and booleans keep their meaning, but the numbers in a Categorical are codes.
        kind = _kind_of(cells.sample(), None)
        return Column(cells.name, "category" if kind == "number" else kind)
    if simple_numbers(cells) is not None:
        return Column(cells.name, forced or "number")
    sample = cells.sample()
    if not (sample.texts != "").any():
        sample = cells
    unit = shared_unit(sample) if forced in (None, "number") else None
    kind = forced or _kind_of(sample, unit)
    if kind in ("number", "category") and (column := in_known_notation(sample, unit)):
        return column
    if kind == "category" and may_refuse:
        refuse_unknown_notation(sample)
    return Column(cells.name, kind, unit=unit if kind == "number" else None)


def is_named_as_id(name: str) -> bool:
    """Whether a header is one such as `id`, `PassengerId` or `order_no`."""
    return _ID_NAME.search(name) is not None


def is_id_column(cells: Cells) -> bool:
    """Whether a column is named as an id, and holds codes or whole numbers that rarely repeat."""
    if not is_named_as_id(cells.name):
        return False
    filled = (cells.labels != "").to_numpy()
    has_fractions = cells.labels.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
    return _mostly_distinct(cells.counts[filled], len(cells.table)) and not has_fractions


def reason_to_drop(column: Column, values: np.ndarray, supervised: bool) -> str | None:
    """Why a model can learn nothing from the column, if that is so."""
    present = values[~is_missing(values)]
    if not len(present):
        return "empty"
    if column.kind == "date" and not supervised:
        return "a date: every later row would be an anomaly"
    counts = np.bincount(value_codes(present, column))
    # One value and some gaps, as in a column of ticks, still tell rows apart. To a model of what
    # is usual, so does a fault flag that was always off.
    if supervised and len(counts) == 1 and len(present) == len(values):
        return "constant"
    if column.kind != "category":
        return None
    if reason := reason_to_drop_text(column, values):
        return reason
    return f"no value is in {MIN_CATEGORY_ROWS} rows" if counts.max() < MIN_CATEGORY_ROWS else None


def reason_to_drop_text(column: Column, values: np.ndarray) -> str | None:
    """Why a column of text is no category, if it holds sentences, names or ids."""
    present = values[~is_missing(values)]
    if not len(present):
        return None
    counts = np.bincount(value_codes(present, column))
    if _is_free_text(present, counts, len(values)):
        return "free text"
    if _mostly_distinct(counts, len(values)):
        return f"an id or a name: {len(counts):,} different values"
    return None


def is_row_number(column: Column, values: np.ndarray, table: Table, rows: np.ndarray) -> bool:
    """Whether the values count the rows from 0 or 1, with at most a few gaps.

    `rows` are the places of the table's rows in the whole source, which may have had others.
    """
    if column.kind != "number":
        return False
    if table.origin.is_sampled:
        return any((values == table.lines - offset).all() for offset in (0, 1))
    for counted in (rows, np.arange(len(rows))):
        gaps = np.diff(values - counted)
        if values[0] - counted[0] in (0, 1) and (gaps >= 0).all() and (gaps == 0).mean() >= MOSTLY:
            return True
    return False


def describe(column: Column, values: np.ndarray) -> Column:
    """Adds a few words on the values of a column that the model will read."""
    missing = is_missing(values)
    present = values[~missing]
    if not len(present):
        return Column(column.name, "dropped", "empty")
    if column.kind == "number":
        unit = "seconds" if column.is_duration else "feet" if column.notation == "feet" else None
        reason = f"{present.min():.6g} to {present.max():.6g} {unit or column.unit or ''}".strip()
    elif column.kind == "boolean":
        reason = f"{(present == 'true').mean():.0%} true"
    elif column.kind == "category":
        levels = value_codes(present, column).max() + 1
        what, fix = f"categories in {column.name!r}", f"Use --drop '{column.name}'."
        check_limit(levels, limits.MAX_CATEGORIES, what, fix)
        reason = f"{levels:,} level{'s' if levels > 1 else ''}"
    else:
        reason = " to ".join(_shown(end, present, column) for end in (present.min(), present.max()))
    if share := missing.mean():
        reason += f", {share:.0%} missing" if share >= 0.01 else ", under 1% missing"
    return replace(column, reason=reason)


def _shown(moment: str, present: np.ndarray, column: Column) -> str:
    """Gives a date's year or a time's hour alone, unless several rows share the whole of it."""
    if np.count_nonzero(present == moment) >= MIN_CATEGORY_ROWS:
        return moment
    return moment[:4] if column.kind == "date" else f"{moment[:2]} h"


def _kind_of(cells: Cells, unit: str | None) -> str:
    filled = (cells.texts != "").to_numpy()
    if not filled.any():
        return "category"
    is_number = looks_like_number(cells, Column(cells.name, "number", unit=unit))
    if is_number[filled].all():
        return "number"
    if _are_booleans(set(cells.labels[filled].str.lower())):
        return "boolean"
    counts = cells.counts[filled]
    if nearly_all(is_number[filled], counts):
        return "number"
    if nearly_all((looks_like_date(cells) & ~is_number)[filled], counts):
        return "date"
    is_time = looks_like_time(cells)
    # Among times, 25:30:00 is no slip: it shows that all are durations.
    if nearly_all(is_time[filled], counts) and np.isnan(durations(cells)[~is_time]).all():
        return "time"
    return "number" if len(counts) > FEW_LEVELS and looks_like_measurements(cells) else "category"


def _are_booleans(words: set[str]) -> bool:
    """A lone letter is a boolean only beside its own kind: T, Y and N are three codes."""
    letters = words & {"t", "f", "y", "n"}
    families = ({"true", "false", "t", "f"}, {"yes", "no", "y", "n"})
    is_one_family = any(words - {"0", "1"} <= family for family in families)
    return words <= {*TRUE_WORDS, *FALSE_WORDS} and (is_one_family or not letters)


def _mostly_distinct(counts: np.ndarray, rows: int) -> bool:
    return len(counts) > counts.sum() / 2 and (len(counts) > FEW_LEVELS or len(counts) == rows)


def _is_free_text(present: np.ndarray, counts: np.ndarray, rows: int) -> bool:
    """Says whether the values are sentences that many rows write anew, or occasional remarks."""
    words = np.mean([len(text.split()) for text in present[:1000]])
    once = np.count_nonzero(counts == 1)
    are_remarks = len(present) < rows / 2 and once >= len(counts) / 4
    is_often_new = once >= len(present) / 4 and len(counts) > FEW_LEVELS
    return bool(len(counts) > 3 and words >= _WORDS_IN_A_SENTENCE and (is_often_new or are_remarks))
