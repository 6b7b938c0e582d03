"""Decides what each column holds, and whether a model can use it."""

import re
from dataclasses import replace

import numpy as np

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.parsing.dates import looks_like_date, looks_like_time
from keras_lbd.training.data.tables.parsing.numbers import (
    MOSTLY,
    looks_like_measurements,
    looks_like_number,
    shared_unit,
    simple_numbers,
)
from keras_lbd.training.data.tables.parsing.values import is_missing, value_codes
from keras_lbd.training.data.tables.schema import FALSE_WORDS, TRUE_WORDS, Column
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.errors import check_limit

_FEW_LEVELS = 12
_WORDS_IN_A_SENTENCE = 5
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|idx|nr)\W*$|[\W_]no\W*$|^id[\W_])"
    r"|(?i:^(index|row|#|unnamed: \d+)$|^__index)"
    r"|[a-z](Id|ID)$"
)


def infer_kind(cells: Cells, forced: str | None) -> Column:
    """The kind that nearly all values have. Reading the column then names any that do not."""
    if simple_numbers(cells) is not None:
        return Column(cells.name, forced or "number")
    sample = cells.sample()
    if not (sample.texts != "").any():
        sample = cells
    unit = shared_unit(sample) if forced in (None, "number") else None
    kind = forced or _kind_of(sample, unit)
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
    counts = np.bincount(value_codes(present))
    # One value and some gaps, as in a column of ticks, still tell rows apart. To a model of what
    # is usual, so does a fault flag that was always off.
    if supervised and len(counts) == 1 and len(present) == len(values):
        return "constant"
    if column.kind != "category":
        return None
    if _is_free_text(present, counts):
        return "free text"
    if _mostly_distinct(counts, len(values)):
        return f"an id or a name: {len(counts):,} different values"
    return None


def is_row_number(column: Column, values: np.ndarray, table: Table) -> bool:
    """Whether the values count the rows from 0 or 1, with at most a few gaps."""
    if column.kind != "number":
        return False
    if table.origin.is_sampled:
        return any((values == table.lines - offset).all() for offset in (0, 1))
    steps = np.diff(values)
    return bool(values[0] in (0, 1) and (steps >= 1).all() and (steps == 1).mean() >= MOSTLY)


def describe(column: Column, values: np.ndarray) -> Column:
    """Adds a few words on the values of a column that the model will read."""
    missing = is_missing(values)
    present = values[~missing]
    if not len(present):
        return Column(column.name, "dropped", "empty")
    if column.kind == "number":
        reason = f"{present.min():.6g} to {present.max():.6g} {column.unit or ''}".strip()
    elif column.kind == "boolean":
        reason = f"{(present == 'true').mean():.0%} true"
    elif column.kind == "category":
        levels = value_codes(present).max() + 1
        what, fix = f"categories in {column.name!r}", f"Use --drop '{column.name}'."
        check_limit(levels, limits.MAX_CATEGORIES, what, fix)
        reason = f"{levels:,} level{'s' if levels > 1 else ''}"
    else:
        reason = f"{present.min()} to {present.max()}"
    if share := missing.mean():
        reason += f", {share:.0%} missing" if share >= 0.01 else ", under 1% missing"
    return replace(column, reason=reason)


def _kind_of(cells: Cells, unit: str | None) -> str:
    filled = (cells.texts != "").to_numpy()
    if not filled.any():
        return "category"
    is_number = looks_like_number(cells, unit)
    if is_number[filled].all():
        return "number"
    if cells.labels[filled].str.lower().isin(TRUE_WORDS + FALSE_WORDS).all():
        return "boolean"
    counts = cells.counts[filled]
    if _nearly_all(is_number[filled], counts):
        return "number"
    if _nearly_all((looks_like_date(cells) & ~is_number)[filled], counts):
        return "date"
    if _nearly_all(looks_like_time(cells)[filled], counts):
        return "time"
    return "number" if len(counts) > _FEW_LEVELS and looks_like_measurements(cells) else "category"


def _nearly_all(fits: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the values that do not fit are slips, unlike the "3+" among 0, 1, 2 and 3+."""
    if len(counts) <= _FEW_LEVELS and (counts[~fits] > 1).any():
        return False
    return max(fits.mean(), np.average(fits, weights=counts)) >= MOSTLY


def _mostly_distinct(counts: np.ndarray, rows: int) -> bool:
    return len(counts) > counts.sum() / 2 and (len(counts) > _FEW_LEVELS or len(counts) == rows)


def _is_free_text(present: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the values are sentences, many of them written only once."""
    words = np.mean([len(text.split()) for text in present[:1000]])
    return bool(len(counts) > 3 and words >= _WORDS_IN_A_SENTENCE and (counts == 1).mean() >= 0.25)
