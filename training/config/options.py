"""The options for reading a table, for costs and for predicting. It imports nothing slow."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from keras_lbd.training.config.bounds import find_class, known_class
from keras_lbd.training.config.fields import flag
from keras_lbd.training.data.dataset import TaskName
from keras_lbd.training.data.tables.column_types import type_names
from keras_lbd.training.errors import UserError


def parse_costs(entries: Sequence[str]) -> dict[str, float]:
    """Gives what it costs to miss each class that is named."""
    costs = {}
    for entry in entries:
        name, _, number = entry.rpartition("=")
        try:
            cost = float(number)
        except ValueError:
            cost = math.nan
        if not (name and 0 < cost < math.inf):
            raise UserError(
                f"--cost takes CLASS=N with N above 0, such as fraud=20; got {entry!r}."
            )
        if (key := name.strip()) in costs:
            raise UserError(f"--cost names the class {name!r} twice. Name it once.")
        costs[key] = cost
    return costs


def check_costs(entries: Sequence[str], class_names: Iterable[str]) -> None:
    """Refuses a cost for a class that no target has."""
    known, named = list(class_names), set[str]()
    for name in parse_costs(entries):
        if (found := known_class("--cost", name, known)) in named:
            raise UserError(f"--cost names the class {name!r} twice. Name it once.")
        named.add(found)


def costs_of(entries: Sequence[str], class_names: Sequence[str]) -> tuple[float, ...]:
    """Gives each class's cost, or nothing if none of these classes is named."""
    costs = {find_class(name, class_names): cost for name, cost in parse_costs(entries).items()}
    return tuple(costs.get(name, 1.0) for name in class_names) if costs.keys() - {None} else ()


DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class TableOptions:
    """How to read a table. Whatever is left unset is inferred.

    Attributes:
        target: The column to predict, or several.
        weight: A column that says how much each row counts.
        drop: Columns to leave out.
        types: Column types to force, each as `COLUMN=KIND`.
        missing: Further markers of a missing value, such as `-200`.
        split_by: A column of times or groups that governs every split.
        time_and_groups: Whether to look for a time column and for ids.
        random_split: Whether to split at random even if they are found.
        encoding: A text file's encoding, by its Python name.
        decimal: The decimal mark, `.` or `,`.
        date_order: How to read 01/02/2024: `dmy`, `mdy` or `ymd`.
        missing_in_targets: Whether `missing` applies to the targets too, as it does in a file.
        drop_leaks: Whether to leave out a column whose values or gaps give the target away.
        text_columns: Whether free text is an input. If not, it is left out or is a category.
    """

    target: str | tuple[str, ...] | None = None
    task: TaskName | None = None
    drop: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    split_by: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    weight: str | None = None
    time_and_groups: bool = False
    random_split: bool = False
    missing_in_targets: bool = True
    drop_leaks: bool = True
    text_columns: bool = False

    def __post_init__(self) -> None:
        _check_choice("--task", self.task, ("classification", "regression"))
        _check_choice("--decimal", self.decimal, DECIMAL_MARKS)
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        for name, kind in self.forced_kinds().items():
            if not name or kind not in type_names():
                raise UserError(
                    f"--type takes COLUMN=KIND, where KIND is one of {', '.join(type_names())}; "
                    f"got {', '.join(map(repr, self.types))}."
                )

    @property
    def targets(self) -> tuple[str, ...]:
        """The columns to predict."""
        return (self.target,) if isinstance(self.target, str) else self.target or ()

    def for_targets(self) -> "TableOptions":
        """Returns the options by which a target's cells are read."""
        return self if self.missing_in_targets else replace(self, missing=())

    def forced_kinds(self) -> dict[str, str]:
        """Returns `types` as a mapping from each column to the name of its type."""
        parts = (entry.rpartition("=") for entry in self.types)
        return {name: kind.strip().lower() for name, _, kind in parts}


def _check_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} takes {' or '.join(map(repr, choices))}; got {value!r}.")


_MOST = {"samples": 100_000, "reasons": 100}
_FOR_WHOM = {
    "top": "the recommender",
    "level": "a classifier, regressor or forecaster",
    "quantile": "a regressor or forecaster",
    "reasons": "a classifier or regressor",
    "one_pass": "a classifier or regressor",
}


@dataclass(frozen=True)
class PredictOptions:
    """The flags of `lbd predict`. Each is None, or empty, unless it was given.

    Attributes:
        level: The coverage of the intervals or sets.
        quantile: The probabilities at which to give a regressor's quantiles.
        samples: How many networks to sample from each member.
        reasons: How many columns to name for each row.
        top: How many items a recommender gives.
        one_pass: Whether to carry means and variances through the networks, and sample none.
    """

    level: float | None = None
    quantile: Any = ()
    samples: int | None = None
    reasons: int | None = None
    top: int | None = None
    one_pass: bool = False

    def __post_init__(self) -> None:
        quantiles = () if self.quantile is None else tuple(np.ravel(self.quantile).tolist())
        object.__setattr__(self, "quantile", quantiles)
        for name, value in (("level", self.level), *(("quantile", each) for each in quantiles)):
            if value is not None and not (
                isinstance(value, Real) and 0.001 <= float(value) <= 0.999
            ):
                raise UserError(
                    f"--{name} must be from 0.001 to 0.999, such as 0.9; got {value!r}."
                )
        for name, most in _MOST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and 1 <= int(value) <= most):
                raise UserError(f"--{name} must be from 1 to {most:,}; got {value!r}.")
        if self.one_pass and self.samples:
            raise UserError("--one-pass samples no networks. Leave out --samples.")

    def refuse_all_but(self, *taken: str) -> None:
        """Refuses each flag that was given, and that this model has no use for."""
        for name, whom in _FOR_WHOM.items():
            if name not in taken and getattr(self, name) != getattr(PredictOptions, name):
                raise UserError(f"{flag(name)} is for {whom}. Leave it out.")
