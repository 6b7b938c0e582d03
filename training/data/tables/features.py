"""Chooses the columns that a model reads, following the user's flags."""

import re
from dataclasses import dataclass, replace

import numpy as np

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.tables.categories import are_mostly_distinct
from keras_lbd.training.data.tables.cells import Cells, is_missing, value_codes
from keras_lbd.training.data.tables.column_types import MIN_TYPE_SHARE
from keras_lbd.training.data.tables.schema import Column
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.values import (
    as_free_text,
    infer_column,
    read_values,
    reader_of,
    with_spelling,
)
from keras_lbd.training.errors import UserError

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|idx|nr)\W*$|[\W_]no\W*$|^id[\W_])"
    r"|(?i:^(index|row|#|unnamed: \d+)$|^__index)"
    r"|[a-z](Id|ID)$"
)


@dataclass(frozen=True)
class Roles:
    """The columns that the user's flags name, by position, and whether a target is predicted."""

    targets: tuple[int, ...]
    weight: int | None
    split_by: int | None
    dropped: frozenset[int]
    forced_kinds: dict[int, str]
    supervised: bool

    @property
    def target(self) -> int | None:
        """The first target."""
        return next(iter(self.targets), None)

    @classmethod
    def find(cls, table: Table, options: TableOptions, supervised: bool) -> "Roles":
        """Looks up each name in `options`."""
        if not options.targets and supervised:
            names = ", ".join(map(repr, table.names[:30])) + ", ..." * (len(table.names) > 30)
            raise UserError(f"Name the column to predict with --target. Choose from {names}.")
        split_by, forced = options.split_by, options.forced_kinds()
        roles = cls(
            tuple(table.find(name, "for --target") for name in options.targets),
            None if options.weight is None else table.find(options.weight, "for --weight"),
            None if split_by is None else table.find(split_by, "for --split-by"),
            frozenset(table.find(name, "for --drop") for name in options.drop),
            {table.find(name, "for --type"): kind for name, kind in forced.items()},
            supervised,
        )
        for name, position in zip(options.targets, roles.targets, strict=True):
            if position in (roles.split_by, roles.weight, *roles.dropped):
                raise UserError(
                    f"{name!r} is the target, so it cannot be given to --drop, --weight or "
                    "--split-by. Name another column."
                )
            if roles.targets.count(position) > 1:
                raise UserError(f"--target names the column {name!r} twice. Name it once.")
        if len(roles.targets) > 1 and not supervised:
            raise UserError("This model predicts no target, and takes one --target at most.")
        return roles


@dataclass(frozen=True)
class Feature:
    """A column's position and description, with every row's value unless it is dropped."""

    position: int
    column: Column
    values: np.ndarray | None = None

    def dropped(self, reason: str) -> "Feature":
        """Returns the same column, left out."""
        return Feature(self.position, self.column.dropped(reason))


def read_candidates(
    table: Table, rows: np.ndarray, roles: Roles, options: TableOptions
) -> list[Feature]:
    """Reads every column but the targets, on all rows, since the split must know the duplicates."""
    positions = (position for position in range(len(table.names)) if position not in roles.targets)
    return [_read_candidate(Cells(table, position, options), rows, roles) for position in positions]


def settle(feature: Feature, roles: Roles, training_rows: np.ndarray) -> Feature:
    """Decides again whether to keep a column, and summarises it, on the training rows alone."""
    if feature.values is None:
        return feature
    values = feature.values[training_rows]
    forced = feature.position in roles.forced_kinds
    if not forced and (reason := _reason_to_drop(feature.column, values, roles.supervised)):
        return feature.dropped(reason)
    column = _with_summary(feature.column, values)
    return Feature(feature.position, column, None if column.is_dropped else feature.values)


def summarised(feature: Feature, rows: np.ndarray | slice = slice(None)) -> Feature:
    """Summarises a column that is in use on those rows, and by default on all."""
    if feature.values is None:
        return feature
    return replace(feature, column=_with_summary(feature.column, feature.values[rows]))


def inputs(features: list[Feature]) -> dict[str, np.ndarray]:
    """Returns the values of the columns in use, of which there must be one."""
    if x := {item.column.name: item.values for item in features if item.values is not None}:
        return x
    reasons = "".join(f" {item.column.name!r}: {item.column.reason}." for item in features[:12])
    raise UserError(
        f"No column is left to predict from.{reasons} Add columns, or keep one with --type "
        "COLUMN=KIND."
    )


def in_use(features: list[Feature]) -> list[Column]:
    """Returns the columns that are not left out."""
    return [item.column for item in features if item.values is not None]


def is_named_as_id(name: str) -> bool:
    """Returns whether a header is one such as `id`, `PassengerId` or `order_no`."""
    return _ID_NAME.search(name) is not None


def _read_candidate(cells: Cells, rows: np.ndarray, roles: Roles) -> Feature:
    unread = Feature(cells.position, Column(cells.name, "dropped"))
    if cells.position in roles.dropped:
        return unread.dropped("by --drop")
    if cells.position == roles.weight:
        return unread.dropped("the rows' weights")
    if not cells.name:
        return unread.dropped("has no name")
    cells.table.position(cells.name)  # refuses a name that two columns have

    forced = roles.forced_kinds.get(cells.position)
    # An id needs no parsing, so a stray "A17" among its numbers is no mistake.
    if not forced and _is_id_column(cells):
        return unread.dropped("an id")
    column = with_spelling(cells, infer_column(cells, forced))
    may_be_text = cells.options.text_columns and roles.supervised
    if may_be_text and not forced and cells.position != roles.split_by:
        column = as_free_text(cells, column)
    column = reader_of(column).with_levels(cells, column, forced)
    if column.is_dropped:
        return Feature(cells.position, column)
    values = read_values(cells, column)
    # The only input of a table may well be 1, 2, 3, ...
    if not forced and len(cells.table.names) > 2 and _is_row_number(values, cells.table, rows):
        return unread.dropped("an id: it counts the rows")
    if not forced and (reason := _reason_to_drop(column, values, roles.supervised)):
        return unread.dropped(reason)
    if (header := str(cells.table.cells.columns[cells.position])) != cells.name:
        column = replace(column, header=header)
    return Feature(cells.position, column, values)


def _is_id_column(cells: Cells) -> bool:
    """Returns whether a column is named as an id, and its codes or integers rarely repeat."""
    if not is_named_as_id(cells.name):
        return False
    filled = (cells.labels != "").to_numpy()
    has_fractions = cells.labels.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
    return are_mostly_distinct(cells.counts[filled], len(cells.table)) and not has_fractions


def _is_row_number(values: np.ndarray, table: Table, rows: np.ndarray) -> bool:
    """Returns whether the values count the rows from 0 or 1, with at most a few gaps.

    `rows` are the places of the table's rows in the whole source, which may have had others.
    """
    if values.dtype == object:
        return False
    if table.origin.is_sampled:
        return any((values == table.lines - offset).all() for offset in (0, 1))
    for counted in (rows, np.arange(len(rows))):
        gaps = np.diff(values - counted)
        if (
            values[0] - counted[0] in (0, 1)
            and (gaps >= 0).all()
            and (gaps == 0).mean() >= MIN_TYPE_SHARE
        ):
            return True
    return False


def _reason_to_drop(column: Column, values: np.ndarray, supervised: bool) -> str | None:
    """Returns why a model can learn nothing from the column, if that is so."""
    missing = is_missing(values)
    if missing.all():
        return "empty"
    # One value and some gaps, as in a column of ticks, still tell rows apart. To a model of what
    # is usual, so does a fault flag that was always off.
    if supervised and not missing.any() and not value_codes(values, column).any():
        return "constant"
    return reader_of(column).reason_to_drop(column, values, supervised)


def _with_summary(column: Column, values: np.ndarray) -> Column:
    """Adds a few words on the values of a column that the model will read."""
    missing = is_missing(values)
    if missing.all():
        return column.dropped("empty")
    summary = reader_of(column).summary(column, values[~missing])
    if share := missing.mean():
        summary += f", {share:.0%} missing" if share >= 0.01 else ", under 1% missing"
    return replace(column, reason=summary)
