"""Finds the column that says when each row happened, and the id that groups the rows.

Names, the rows' order and the values each count as evidence. Where it is weak, rows are taken to
be independent.
"""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.categories import (
    PEOPLE,
    PERSON,
    THING,
    THINGS,
    are_mostly_distinct,
    header_words,
)
from keras_lbd.training.data.tables.cells import Cells, is_missing
from keras_lbd.training.data.tables.features import Feature, Roles
from keras_lbd.training.data.tables.schema import MIN_CATEGORY_ROWS, Column
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.values import CATEGORY, infer_column, read_values, with_spelling
from keras_lbd.training.errors import UserError

_MIN_ROWS, _MIN_TIMES, _MAX_UNDATED_SHARE = 30, 8, 0.05
_SORTED_SHARE = 0.9  # of the steps from one row to the next, in one direction
_MAX_SHUFFLED_YEARS = 30  # unsorted dates that span more are those of lives, not of a record
_MIN_Z_SCORE, _MIN_F_RATIO = 4.0, 3.0
MIN_GROUPS, _MIN_UNNAMED_GROUPS, _MIN_REPEATED_SHARE = 10, 20, 0.2
CONSTANT_SHARE = 0.98  # of the rows, that repeat their group's value

_CALENDARS = ((1950, 2100), (1950_01, 2100_12), (1950_01_01, 2100_12_31))
_UNIX_TIMES, _MIN_UNIX_SPAN = ((9e8, 4e9), (9e11, 4e12)), 5e-5  # seconds or milliseconds; a day

# These match a name's words, in lower case and with one space between them.
_LIFE_DATE = re.compile(r"birth|\b(dob|born|bday|built|founded|expir\w*|due|maturity|deadline)\b")
_ATTRIBUTE_DATE = re.compile(r"hire|sign ?up|join|since|regist|enrol|releas|\b(first|last|open)")
_TIME_WORDS = "date|datetime|time|timestamp|ts|dt|ds|day|week|month|quarter|year|yr|period|datum"
_TIME_WORD = re.compile(rf"\b({_TIME_WORDS}|yearmonth|yyyymm(dd)?|epoch|at|on)\b")
_EVENT_DATE = re.compile(
    r"((order|sale|transaction|trans|event|invoice|purchase|created|visit|record|recorded|report|"
    rf"observation|measurement|reading|trade|pickup|booking) )?({_TIME_WORDS}|at|on)( time| utc)?"
)
_PERIOD = re.compile(
    r"(time ?)?(period|step)|(time|date|day|week|month|quarter|year)( no| number| index| id)?"
)
_ID = re.compile(rf"(.* )?(id|uuid|guid)|id .*|({PEOPLE}|{THINGS})id")
_CLOSED_SET = re.compile(r"categor|type|class|status|country|region|state|level|gender|currency")
_CODE = r"([A-Za-z]{1,12}[-_ #]?)?\d+|[0-9a-fA-F-]{8,}"


@dataclass(frozen=True)
class Timeline:
    """A column that says when each row happened.

    Attributes:
        ranks: For each row, the rank of its time among the distinct ones.
        evidence: Why it was taken for that, as the end of a sentence.
    """

    name: str
    ranks: np.ndarray
    evidence: str


@dataclass(frozen=True)
class RepeatedId:
    """A column that says whom or what each row is about.

    Attributes:
        codes: Each row's group. A row without an id is a group of its own.
        is_learned: Whether the model reads the id, and its groups have rows enough to be learned.
        expects_new: Whether new ids are usual, as with patients, and unlike the shops of a chain.
    """

    name: str
    codes: np.ndarray
    is_learned: bool
    expects_new: bool


def tell_the_time(numbers: np.ndarray) -> bool:
    """Returns whether they are all years, months or days such as 20240131, or Unix times."""
    low, high = numbers.min(initial=np.inf), numbers.max(initial=0)
    if any(first <= low <= high <= last for first, last in _UNIX_TIMES):
        return bool(high - low > _MIN_UNIX_SPAN * low)
    fits = any(first <= low <= high <= last for first, last in _CALENDARS)
    return fits and not np.any(numbers % 1)


def find_timeline(
    table: Table, features: list[Feature], roles: Roles, options: TableOptions, y: np.ndarray
) -> Timeline | None:
    """Returns the column that best says when each row happened, if any does."""
    found = []
    for feature in features if len(y) >= _MIN_ROWS else ():
        # The rows still come in time, though a stream can be cut only by a column that it holds.
        if feature.position in roles.dropped and not table.origin.is_sampled:
            feature = _read_dropped(Cells(table, feature.position, options))
        if candidate := _as_timeline(feature, y):
            found.append(candidate)
    return max(found, key=lambda each: each[0])[1] if found else None


def _read_dropped(cells: Cells) -> Feature:
    """Reads a column that --drop left out, if its name speaks of time and it can be read."""
    unread = Feature(cells.position, Column(cells.name, "dropped"))
    if not _TIME_WORD.search(header_words(cells.name)):
        return unread
    try:
        column = with_spelling(cells, infer_column(cells, None))
        return Feature(cells.position, column, read_values(cells, column))
    except UserError:
        return unread


def _as_timeline(feature: Feature, y: np.ndarray) -> tuple[tuple[bool, ...], Timeline] | None:
    """Returns the strength of the evidence and the timeline, unless the column is none."""
    column, values, words = feature.column, feature.values, header_words(feature.column.name)
    is_date = column.kind == "date"
    if values is None or _LIFE_DATE.search(words):
        return None
    if not (is_date or (column.kind == "number" and _TIME_WORD.search(words))):
        return None
    missing = is_missing(values)
    present = values[~missing]
    ranks, distinct = pd.factorize(present, sort=True)
    if missing.mean() > _MAX_UNDATED_SHARE or len(distinct) < _MIN_TIMES:
        return None

    steps = np.sign(np.diff(ranks))
    one_way = max((steps > 0).sum(), (steps < 0).sum()) / np.count_nonzero(steps)
    is_sorted = one_way >= _SORTED_SHARE or _is_sorted_in_runs(steps)
    is_event = bool(_EVENT_DATE.fullmatch(words))
    if is_date:
        years = int(distinct[-1][:4]) - int(distinct[0][:4])
        may_be_event = years <= _MAX_SHUFFLED_YEARS and not _ATTRIBUTE_DATE.search(words)
        is_time = is_sorted or is_event or (may_be_event and _moves_with(ranks, y[~missing]))
    elif tell_the_time(present):
        # A shuffled year is as often that of a car or a film as that of the row.
        is_time = (is_sorted or (is_event and present.min() > _CALENDARS[0][1])) and not (
            _ATTRIBUTE_DATE.search(words) or "model" in words
        )
    else:  # months and weekdays go round, so only a count that never starts again is a time
        is_time = bool(_PERIOD.fullmatch(words)) and (one_way == 1 or "period" in words)
        is_time = is_time and is_sorted and not np.any(present % 1)
    if not is_time:
        return None

    # A row without a time goes with its neighbour, or else among the oldest.
    filled = pd.Series(np.nan, range(len(values)))
    filled[~missing] = ranks
    filled = filled.ffill().bfill() if is_sorted else filled.fillna(0)
    evidence = "the rows are in its order" if is_sorted else "it says when each row happened"
    timeline = Timeline(column.name, filled.to_numpy(int), evidence)
    return (one_way == 1, is_event, is_sorted, is_date), timeline


def _is_sorted_in_runs(steps: np.ndarray) -> bool:
    """Returns whether times rise through short series, far more often than shuffled ones would."""
    moves = steps[steps != 0]
    return bool(moves.mean() > max(1 / 3, 2 * _MIN_Z_SCORE / np.sqrt(len(moves))))


def _moves_with(ranks: np.ndarray, y: np.ndarray) -> bool:
    """Returns whether a target is more alike at times that are close than chance allows."""
    # Each time counts once, since copies of a row, or one person's rows, share a date and a target.
    in_order = pd.DataFrame(y).groupby(ranks).mean().rank().to_numpy()
    times = len(in_order)
    centred = in_order - in_order.mean(axis=0)
    standard = centred / np.maximum(centred.std(axis=0), 1e-12)
    neighbours = (standard[1:] * standard[:-1]).mean(axis=0)
    trend = standard.T @ np.linspace(-1, 1, times) * np.sqrt(3) / times
    return bool(max(neighbours.max(), np.abs(trend).max()) * np.sqrt(times) > _MIN_Z_SCORE)


def with_ids_as_categories(
    table: Table, features: list[Feature], roles: Roles, options: TableOptions, y: np.ndarray
) -> list[Feature]:
    """Reads each column of whole numbers that is an id as a category, and not as a quantity."""

    def reread(feature: Feature) -> Feature:
        values, words = feature.values, header_words(feature.column.name)
        is_free = feature.position not in (*roles.forced_kinds, roles.split_by)
        if values is None or feature.column.kind != "number" or not is_free:
            return feature
        present = values[~np.isnan(values)]
        is_measured = np.any(present % 1) or feature.column.unit or feature.column.is_duration
        if is_measured or _TIME_WORD.search(words):
            return feature
        levels = len(np.unique(present))
        is_named = levels >= MIN_GROUPS and any(x.fullmatch(words) for x in (PERSON, THING))
        # A bare noun may be a quantity, such as years of `school` or the size of a `household`.
        is_named = is_named and (" " in words or _labels_things(feature, features, y))
        if not (_ID.fullmatch(words) or is_named or _acts_as_id(feature, features, y)):
            return feature
        cells = Cells(table, feature.position, options)
        column = CATEGORY.with_levels(cells, CATEGORY.new_column(cells), None)
        if column.is_dropped or levels > limits.MAX_CATEGORIES:
            return feature.dropped("an id")
        return Feature(feature.position, column, read_values(cells, column))

    return list(map(reread, features))


def _labels_things(feature: Feature, features: list[Feature], y: np.ndarray) -> bool:
    """Returns whether equal numbers stand together, share other columns, or share a target."""
    assert feature.values is not None
    codes, distinct = pd.factorize(feature.values, sort=True, use_na_sentinel=False)
    is_in_runs = np.count_nonzero(np.diff(codes)) < 2 * len(distinct)
    return bool(is_in_runs or _jumps(codes, y) or _constant_columns(codes, feature, features))


def _jumps(codes: np.ndarray, y: np.ndarray) -> bool:
    """Returns whether a target differs between the codes, and with no regard to their order."""
    targets = pd.DataFrame(y)
    means = targets.groupby(codes).mean().to_numpy()
    # Means that differ only by chance explain as many rows' worth of variance as there are means.
    explained = means[codes].var(axis=0) * len(codes) / np.maximum(targets.var().to_numpy(), 1e-30)
    differ = explained > _MIN_F_RATIO * len(means)
    return any(not _is_smooth(each) for each in means.T[differ])


def _acts_as_id(feature: Feature, features: list[Feature], y: np.ndarray) -> bool:
    """Returns whether whole numbers stand for things whose other columns ignore their order.

    A band of ages is constant for each age too, but it seldom changes from one age to the next.
    """
    assert feature.values is not None
    codes, distinct = pd.factorize(feature.values, sort=True, use_na_sentinel=False)
    if not _MIN_UNNAMED_GROUPS <= len(distinct) <= len(codes) / MIN_CATEGORY_ROWS:
        return False
    if np.median(np.bincount(codes)) < MIN_CATEGORY_ROWS or tell_the_time(distinct):
        return False
    if not _jumps(codes, y):  # before the search for constant columns, which a wide table slows
        return False
    first_rows = np.unique(codes, return_index=True)[1]
    for other in _constant_columns(codes, feature, features):
        assert other.values is not None
        in_order = pd.factorize(other.values, sort=True)[0][first_rows]
        if np.mean(np.diff(in_order) != 0) > 1 / 4 and not _is_smooth(in_order):
            return True
    return False


def _is_smooth(values: np.ndarray) -> bool:
    """Returns whether successive values are much closer than random pairs of them."""
    return bool(np.mean(np.diff(values) ** 2) < np.var(values))


def _constant_columns(codes: np.ndarray, own: Feature, features: list[Feature]) -> list[Feature]:
    """Returns the other columns that hold one value in each group, and differ between groups."""
    first_rows = np.unique(codes, return_index=True)[1]
    later = np.setdiff1d(np.arange(len(codes)), first_rows)[:: len(codes) // 2000 + 1]
    constant = []
    for other in features:
        if other.values is not None and other.position != own.position:
            pair = np.concatenate([other.values[later], other.values[first_rows[codes[later]]]])
            levels, of_first = np.split(pd.factorize(pair, use_na_sentinel=False)[0], 2)
            by_chance = np.square(np.bincount(levels) / len(levels)).sum()
            if np.mean(levels != of_first) < (1 - CONSTANT_SHARE) * (1 - by_chance):
                constant.append(other)
    return constant


def find_repeated_id(
    table: Table, features: list[Feature], roles: Roles, options: TableOptions
) -> RepeatedId | None:
    """Returns the id that best groups the rows: that of people if there is one, else the finest."""
    found = []
    for feature in features if len(table) >= _MIN_ROWS else ():
        if feature.position not in (roles.weight, roles.split_by):
            cells = Cells(table, feature.position, options)
            found.append(_as_repeated_id(cells, feature, features))

    def strength(each: RepeatedId) -> tuple[bool, bool, bool, int]:
        is_person = bool(re.search(PEOPLE, header_words(each.name)))
        return is_person, each.is_learned, each.expects_new, int(each.codes.max())

    return max(filter(None, found), key=strength, default=None)


def _as_repeated_id(cells: Cells, feature: Feature, features: list[Feature]) -> RepeatedId | None:
    words, is_read = header_words(cells.name), feature.values is not None
    is_id = bool(_ID.fullmatch(words) or PERSON.fullmatch(words))
    if _TIME_WORD.search(words) or _CLOSED_SET.search(words):
        return None
    if not (feature.column.kind == "category" if is_read else is_id):
        return None
    if not (is_id or THING.fullmatch(words)):
        distinct = cells.labels[cells.labels != ""]
        if len(distinct) < _MIN_UNNAMED_GROUPS or not distinct.str.fullmatch(_CODE).all():
            return None
    labels = cells.by_row(cells.labels) if feature.values is None else feature.values
    codes = group_codes(np.array(list(map(feature.column.key, labels)), object))
    sizes = np.bincount(codes[labels != ""])
    sizes = sizes[sizes > 0]
    repeated = sizes[sizes > 1]
    if len(repeated) < MIN_GROUPS or repeated.sum() < _MIN_REPEATED_SHARE * len(codes):
        return None
    # A fifth of a group's rows go to the test, and the rest must make a category.
    is_learned = is_read and sizes[sizes > MIN_CATEGORY_ROWS].sum() > len(codes) / 2
    is_learned = is_learned and not are_mostly_distinct(sizes, len(codes))
    expects_new = is_id or bool(_constant_columns(codes, feature, features))
    if not (is_learned or expects_new) or sizes.max() > len(codes) / 2:
        return None
    return RepeatedId(cells.name, codes, is_learned, expects_new)


def group_codes(ids: np.ndarray) -> np.ndarray:
    """Numbers the groups from 0. Each row without an id is a group of its own."""
    codes = pd.factorize(ids)[0]
    return pd.factorize(np.where(ids == "", -1 - np.arange(len(ids)), codes))[0]
