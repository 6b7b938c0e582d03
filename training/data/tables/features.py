"""Chooses the columns that a model reads, following the user's flags."""

from dataclasses import dataclass, replace

import numpy as np

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data.tables import kinds
from keras_lbd.training.data.tables.cells import Cells
from keras_lbd.training.data.tables.levels import with_levels
from keras_lbd.training.data.tables.schema import Column
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.values import read_values, with_spelling
from keras_lbd.training.errors import UserError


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
        if roles.targets[1:] and not supervised:
            raise UserError("This model predicts no target, and takes one --target at most.")
        return roles


@dataclass(frozen=True)
class Feature:
    """A decision on a column, with every row's value unless the column is dropped."""

    position: int
    column: Column
    values: np.ndarray | None = None

    def dropped(self, reason: str) -> "Feature":
        """The same column, left out."""
        return Feature(self.position, Column(self.column.name, "dropped", reason))


def read_candidates(
    table: Table, rows: np.ndarray, roles: Roles, options: TableOptions
) -> list[Feature]:
    """Every column but the target, judged on all rows, as duplicates must be found to split."""
    positions = (position for position in range(len(table.names)) if position not in roles.targets)
    return [_read_candidate(Cells(table, position, options), rows, roles) for position in positions]


def settle(feature: Feature, roles: Roles, training_rows: np.ndarray) -> Feature:
    """Judges and describes a column again, on the training rows alone."""
    if feature.values is None:
        return feature
    values = feature.values[training_rows]
    forced = feature.position in roles.forced_kinds
    if not forced and (reason := kinds.reason_to_drop(feature.column, values, roles.supervised)):
        return feature.dropped(reason)
    column = kinds.describe(feature.column, values)
    return Feature(feature.position, column, None if column.kind == "dropped" else feature.values)


def inputs(features: list[Feature]) -> dict[str, np.ndarray]:
    """The values of the columns in use, of which there must be one."""
    if x := {item.column.name: item.values for item in features if item.values is not None}:
        return x
    reasons = "".join(f" {item.column.name!r}: {item.column.reason}." for item in features[:12])
    raise UserError(
        f"No column is left to predict from.{reasons} Add columns, or keep one with --type "
        "COLUMN=KIND."
    )


def in_use(features: list[Feature]) -> list[Column]:
    """The columns that are not left out."""
    return [item.column for item in features if item.values is not None]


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
    if not forced and kinds.is_id_column(cells):
        return unread.dropped("an id")
    column = with_spelling(cells, kinds.infer_kind(cells, forced))
    if column.kind == "category":
        # Nobody is asked about the spellings in a column of names or sentences.
        if not forced and (reason := kinds.reason_to_drop_text(column, read_values(cells, column))):
            return unread.dropped(reason)
        column = with_levels(cells, column, forced, is_target=False)
    values = read_values(cells, column)
    if not forced and (reason := _reason_to_drop(cells, column, values, rows, roles)):
        return unread.dropped(reason)
    if (header := str(cells.table.cells.columns[cells.position])) != cells.name:
        column = replace(column, header=header)
    return Feature(cells.position, column, values)


def _reason_to_drop(
    cells: Cells, column: Column, values: np.ndarray, rows: np.ndarray, roles: Roles
) -> str | None:
    # The only input of a table may well be 1, 2, 3, ...
    if len(cells.table.names) > 2 and kinds.is_row_number(column, values, cells.table, rows):
        return "an id: it counts the rows"
    return kinds.reason_to_drop(column, values, roles.supervised)
