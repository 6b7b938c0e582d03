"""How a model's training table was read. It is stored with the model."""

from dataclasses import asdict, dataclass
from typing import Any

from keras_lbd.training.data.dataset import TaskName

# All words are compared stripped and in lower case.
_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING_WORDS = ("", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n", *_SPREADSHEET_ERRORS)
# These can name a category or a class, so they mean "missing" only in columns of other kinds.
PLACEHOLDER_WORDS = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing", "unknown")
# A model stores no category that fewer training rows have, since it could identify a person.
MIN_CATEGORY_ROWS = 3


@dataclass(frozen=True)
class Column:
    """The type and the spelling of one column.

    Attributes:
        kind: The name of its type, such as `number` or `category`, or else `dropped`.
        reason: A few words for the user: what the column holds, or why it is left out.
        date_order: `dmy`, `mdy` or `ymd`, if the dates' spelling needed one.
        unit: What was written beside each number, such as `kg` or `$`.
        decimal: The decimal mark, if the file showed one.
        marks_thousands: Whether the other mark stood between thousands.
        is_duration: Whether the numbers are durations, in seconds.
        header: The name as the file spelt it, if that was with padding or in another Unicode form.
        notation: `scaled` for numbers such as 1.2K, `feet` for 5'11", or `fraction` for 1 1/2.
        keeps_case: Whether categories that differ only in letter case are different.
        literal_words: Those of `MISSING_WORDS` that are categories in this column.
    """

    name: str
    kind: str
    reason: str = ""
    date_order: str | None = None
    unit: str | None = None
    decimal: str | None = None
    marks_thousands: bool | None = None
    is_duration: bool | None = None
    header: str | None = None
    notation: str | None = None
    keeps_case: bool | None = None
    literal_words: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.literal_words is not None:  # JSON gives a list
            object.__setattr__(self, "literal_words", tuple(self.literal_words))

    @property
    def is_dropped(self) -> bool:
        """Whether the model does not read this column."""
        return self.kind == "dropped"

    def dropped(self, reason: str) -> "Column":
        """Returns the same column, left out for that reason."""
        return Column(self.name, "dropped", reason)

    def key(self, label: str) -> str:
        """Returns the form that all spellings of one category share."""
        return label if self.keeps_case else label.lower()


@dataclass(frozen=True)
class Schema:
    """The target, and every other column in the training table's order.

    Attributes:
        target: "" if the model has none.
        missing: The user's own markers of a missing value.
        target_unit: What was written beside each number of the target.
        target_spelling: The target's other fields of `Column`.
        separator: The separator of a text file.
        parts: If there are several targets, a schema without columns for each.
        weight: The column of row weights, if there is one.
    """

    target: str
    task: TaskName
    class_names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    target_unit: str | None = None
    target_spelling: dict[str, Any] | None = None
    separator: str | None = None
    parts: tuple["Schema", ...] = ()
    weight: Column | None = None

    @property
    def targets(self) -> tuple["Schema", ...]:
        """Each target's own schema."""
        return self.parts or (self,)

    @property
    def is_supervised(self) -> bool:
        """Whether the model predicts the target. If not, a target only colours its plots."""
        return self.task != "density"

    @property
    def predicts_classes(self) -> bool:
        """Whether the model predicts one of `class_names`, and not a number."""
        return self.is_supervised and bool(self.class_names)

    @property
    def target_column(self) -> Column:
        """The target, as a column of numbers or of classes."""
        kind = "category" if self.class_names else "number"
        return Column(self.target, kind, unit=self.target_unit, **self.target_spelling or {})

    @property
    def features(self) -> tuple[Column, ...]:
        """The columns that the model reads."""
        return tuple(column for column in self.columns if not column.is_dropped)

    def to_json(self) -> dict[str, Any]:
        """Returns JSON values, without the fields that are unset."""
        parts = [part.to_json() for part in self.parts] or None
        return _without_unset(asdict(self) | {"parts": parts}) | {
            "class_names": list(self.class_names),
            "missing": list(self.missing),
            "columns": [_without_unset(asdict(column)) for column in self.columns],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        """Rebuilds a schema from what `to_json` returned."""
        return cls(
            target=stored["target"],
            task=stored["task"],
            class_names=tuple(stored["class_names"]),
            missing=tuple(stored["missing"]),
            columns=tuple(Column(**column) for column in stored["columns"]),
            target_unit=stored.get("target_unit"),
            target_spelling=stored.get("target_spelling"),
            separator=stored.get("separator"),
            parts=tuple(map(cls.from_json, stored.get("parts", ()))),
            weight=Column(**stored["weight"]) if "weight" in stored else None,
        )


def _without_unset(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in fields.items()
        if value is not None
    }
