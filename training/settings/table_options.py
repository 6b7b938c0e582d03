"""What the user can say about a table. Imports nothing slow, as the command line loads it."""

from dataclasses import dataclass, replace

from keras_lbd.training.dataset import TaskName
from keras_lbd.training.errors import UserError

# `exact` is a category whose every spelling counts, NA included. In `caseless`, case never does.
CATEGORY_KINDS = ("category", "exact", "caseless")
_KINDS = ("number", *CATEGORY_KINDS, "boolean", "date", "time")
DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class TableOptions:
    """How to read a table. Whatever is left unset is inferred.

    Attributes:
        target: The column to predict, or several.
        weight: A column that says how much each row counts.
        drop: Columns to leave out.
        types: Kinds to force, each as `COLUMN=KIND`.
        missing: Further markers of a missing value, such as `-200`.
        split_by: A column of times or groups that governs every split.
        encoding: A text file's encoding, by its Python name.
        decimal: The decimal mark, `.` or `,`.
        date_order: How to read 01/02/2024: `dmy`, `mdy` or `ymd`.
        missing_in_targets: Whether `missing` applies to the targets too, as it does in a file.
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
    missing_in_targets: bool = True

    def __post_init__(self) -> None:
        _check_choice("--task", self.task, ("classification", "regression"))
        _check_choice("--decimal", self.decimal, DECIMAL_MARKS)
        _check_choice("--date-order", self.date_order, DATE_ORDERS)
        for name, kind in self.forced_kinds().items():
            if not name or kind not in _KINDS:
                raise UserError(
                    f"--type takes COLUMN=KIND, where KIND is one of {', '.join(_KINDS)}; "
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
        """`types` as a mapping from column to kind."""
        parts = (entry.rpartition("=") for entry in self.types)
        return {name: kind.strip().lower() for name, _, kind in parts}


def _check_choice(flag: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} takes {' or '.join(map(repr, choices))}; got {value!r}.")
