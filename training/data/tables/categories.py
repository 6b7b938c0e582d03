"""Decides whether a column of text holds categories, and which spellings are different ones.

`north` is usually `North` typed carelessly, but `aa` is not `AA`. `NA` usually marks a missing
value, but beside `EU` and `APAC` it is a region. Where the file cannot say, the user is asked.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.cells import Cells, is_missing, value_codes
from keras_lbd.training.data.tables.column_types import FEW_LEVELS
from keras_lbd.training.data.tables.schema import MISSING_WORDS, Column

_STRAY_SHARE = 0.02  # a spelling with fewer of its word's rows than this is a slip
_STRAY_ROWS = 2  # and so is one with this many rows at most
_MANY_CODES = 3
_GENOTYPE = re.compile(r"(([a-z])[/|]?\2 ?)+")  # in lower case: aa, a/a or aabb
_WORD = re.compile(r"([^\W\d_])(?!\1\1)[^\W\d_]{2}|^(no|ok|on|up|ja|si|mr|ms|dr)\.?$")
_INITIALS = ({"m", "f"}, {"y", "n"}, {"t", "f"}, {"x"})
_REGIONS = {"EU", "EMEA", "APAC", "APJ", "LATAM"}
_NORTH_AMERICA = {"US", "USA", "AM", "AMER", "AMS", "NAM", "NOAM", "NORTH AMERICA"}
_CONTINENTS = {"EUROPE", "ASIA"}
_LONGEST_CODE = 5
_WORDS_IN_A_SENTENCE = 5


def with_levels(cells: Cells, column: Column, forced: str | None, is_target: bool) -> Column:
    """Adds whether letter case counts, and which of the usual missing markers are categories."""
    markers = _marker_levels(cells, forced, is_target)
    column = replace(column, literal_words=tuple(sorted(set(markers.str.lower()))) or None)
    if forced in ("exact", "caseless"):
        return replace(column, keeps_case=forced == "exact" or None)
    return replace(column, keeps_case=_is_case_sensitive(cells, column) or None)


def text_reason(column: Column, values: np.ndarray) -> str | None:
    """Returns why a column of text is no category, if it holds sentences, names or ids."""
    present = values[~is_missing(values)]
    if not len(present):
        return None
    counts = np.bincount(value_codes(present, column))
    if _is_free_text(present, counts, len(values)):
        return "free text"
    if are_mostly_distinct(counts, len(values)):
        return f"an id or a name: {len(counts):,} different values"
    return None


def are_mostly_distinct(counts: np.ndarray, rows: int) -> bool:
    """Returns whether values with these counts repeat too rarely to be categories."""
    return len(counts) > counts.sum() / 2 and (len(counts) > FEW_LEVELS or len(counts) == rows)


def _is_free_text(present: np.ndarray, counts: np.ndarray, rows: int) -> bool:
    """Returns whether the values are sentences that many rows write anew, or occasional remarks."""
    words = np.mean([len(text.split()) for text in present[:1000]])
    once = np.count_nonzero(counts == 1)
    are_remarks = len(present) < rows / 2 and once >= len(counts) / 4
    is_often_new = once >= len(present) / 4 and len(counts) > FEW_LEVELS
    return bool(len(counts) > 3 and words >= _WORDS_IN_A_SENTENCE and (is_often_new or are_remarks))


def _is_case_sensitive(cells: Cells, column: Column) -> bool:
    """Returns whether values that differ only in letter case are different categories."""
    labels = cells.levels(column)
    rows = pd.Series(cells.counts).groupby(labels.to_numpy()).sum().drop("", errors="ignore")
    folded = rows.index.map(str.lower)
    if not folded.has_duplicates:
        return False
    if cells.is_categorical:
        return True
    is_common = (rows > _STRAY_ROWS) & (rows > _STRAY_SHARE * rows.groupby(folded).transform("sum"))
    common = rows.index[is_common].to_series()
    twins = common[common.map(str.lower).duplicated(keep=False)]
    words = set(twins.map(str.lower))
    if all(map(_GENOTYPE.fullmatch, folded)) and folded.nunique() == 1:
        return True
    # Careless typing gives dce, Dce and DCE, but not both DCe and DcE.
    odd = [x.lower() for x in twins if len(x) <= 3 and x not in (x.lower(), x.title(), x.upper())]
    if not words or (len(set(odd)) == len(odd) and _are_typed_carelessly(words, set(folded))):
        return False
    first = [twin for twin in twins if twin.lower() == min(words)]
    cells.refuse(
        labels == first[0],
        f"differs only in letter case from {first[1]!r}, and both are common. If they are "
        f"different, pass --type '{cells.name}=exact'. If they are the same, pass --type "
        f"'{cells.name}=caseless'.",
    )
    return False


def _are_typed_carelessly(twins: set[str], levels: set[str]) -> bool:
    """Returns whether these values, each common in several cases, are words or everyday codes."""
    plain = [twin for twin in twins if not _GENOTYPE.fullmatch(twin)]
    if any(map(_WORD.search, plain)) or any(levels <= initials for initials in _INITIALS):
        return True
    # Several pairs such as NY and ny are no coincidence. Single letters often do differ by case.
    return sum(len(twin) > 1 for twin in plain) >= _MANY_CODES


def _marker_levels(cells: Cells, forced: str | None, is_target: bool) -> pd.Series:
    """Returns the values such as NA that name a category here, and so are not missing."""
    written = cells.levels(Column(cells.name, "category", literal_words=MISSING_WORDS))
    is_marker = (written != "") & written.str.lower().isin(MISSING_WORDS)
    markers, others = written[is_marker], written[(written != "") & ~is_marker]
    if forced == "exact" or markers.empty:
        return markers
    if cells.has_own_gaps:
        are_numbers = pd.to_numeric(others, errors="coerce").notna().all()
        return markers[:0] if are_numbers and not cells.is_categorical else markers
    codes = set(others.str.upper())
    if "NA" in set(markers) and codes & _REGIONS and not codes & _NORTH_AMERICA:
        return markers[markers == "NA"]
    for marker in markers[markers.str.lower() == "na"]:
        # An input's gaps are a level too, so the answer matters only beside empty cells.
        matters = is_target or ((cells.words == "").any() and not _marks_gaps_elsewhere(cells))
        if _could_be_a_code(marker, others) and matters:
            cells.refuse(
                written == marker,
                "could be a category or a missing value. If it is a category, pass --type "
                f"'{cells.name}=exact'. If it is missing, pass --missing {marker}.",
            )
    return markers[:0]


def _could_be_a_code(marker: str, others: pd.Series) -> bool:
    """Returns whether the other values are like it: US for NA, Mg for Na, or continents."""
    codes = set(others.str.upper())
    if codes & _CONTINENTS and not codes & _NORTH_AMERICA:
        return True
    shape = "".join("[A-Z]" if letter.isupper() else "[a-z]" for letter in marker)
    is_alike = others.str.fullmatch(shape) & ~others.str.lower().isin(["no", "ok", "on", "up"])
    return bool(is_alike.any() and others.str.len().max() <= _LONGEST_CODE)


def _marks_gaps_elsewhere(cells: Cells) -> bool:
    """Returns whether NA stands among the numbers of another column."""
    for position in range(len(cells.table.names)):
        other = replace(cells, position=position).sample()
        if not other.is_numeric and (other.words.str.lower() == "na").any():
            filled = other.texts[other.texts != ""]
            if len(filled) and np.all(filled.str.fullmatch(r"[-+\d.,]+")):
                return True
    return False
