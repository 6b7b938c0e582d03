"""The base classes of column types, and the registry of those that are one class.

This module imports neither pandas nor TensorFlow, since `--type` is checked against it before
either is loaded. The built-in types' readers are in `values.py`, and their encoders, which a stored
model needs without pandas, are in `models/tabular/columns.py`.
"""

from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from wrapt import register_post_import_hook

from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.tables.schema import MISSING_WORDS, PLACEHOLDER_WORDS, Column

if TYPE_CHECKING:
    import pandas as pd

    from keras_lbd.training.data.tables.cells import Cells

MIN_TYPE_SHARE = 0.9  # a column has a type when this share of its values does
FEW_LEVELS = 12  # so few values make a sound category, whatever they look like

# `exact` is a category whose every spelling counts, NA included. In `caseless`, case never does.
BUILT_IN_TYPES = ("number", "category", "exact", "caseless", "boolean", "date", "time")


class Targets(NamedTuple):
    """What a free-text type may learn from, for the training rows whose cell is not missing.

    Attributes:
        values: `(rows, outputs)` of standardised targets, less what the other columns explain.
        weights: How much each row counts.
        folds: Numbers from 0. A row's held-out features must not depend on its fold's targets.
        are_few: Whether `values` cover all the targets, and are not a few mixtures of many.
        must_keep: Whether the column stays in use even if it seems to say nothing.
        max_width: The most features for which there is room.
        embeddings: With `--backbone`, the texts' centred embeddings.
    """

    values: np.ndarray
    weights: np.ndarray
    folds: np.ndarray
    are_few: bool
    must_keep: bool
    max_width: int
    embeddings: np.ndarray | None


class Learned(NamedTuple):
    """What a free-text type made of the targets.

    Attributes:
        state: Takes the place of what `fit` returned.
        rows, held_out: The rows whose targets the first features were fitted to, and those
            features as they would be without each row's fold. The network trains on these.
        uses_embeddings: Whether a backbone's embeddings follow the type's own features.
        note: A sentence for the user, with `{}` for the column's name.
    """

    state: Any
    rows: np.ndarray | None = None
    held_out: np.ndarray | None = None
    uses_embeddings: bool = True
    note: str = ""


class ColumnReader:
    """How the columns of one type are recognised in a training table, and read from any table.

    Attributes:
        name: What `--type` takes, and what is stored as the column's `kind`.
        is_numeric: Whether `read` returns floats, and not strings.
        is_ordered: Whether sorting the values puts the rows in an order, for `--split-by`.
        is_verbatim: Whether a cell's text is its value, so that `-` or `none` is not missing.
        is_categorical: Whether the values are names, which may be misspelt.
        can_be_target: Whether the task can be inferred for a target of this type.
    """

    name: str
    is_numeric = False
    is_ordered = False
    is_verbatim = False
    is_categorical = False
    can_be_target = True

    def recognize(self, cells: "Cells") -> bool:
        """Returns whether a sample of a training column has this type."""
        return False

    def new_column(self, cells: "Cells") -> Column:
        """Returns the description of a training column that has this type."""
        return Column(cells.name, self.name)

    def with_spelling(self, cells: "Cells", column: Column) -> Column:
        """Adds how a training column is written, so that new rows are read in the same way."""
        return column

    def with_levels(self, cells: "Cells", column: Column, forced: str | None) -> Column:
        """Adds which spellings are different values. A column that cannot be used is dropped."""
        return column

    def read(self, cells: "Cells", column: Column) -> "pd.Series | np.ndarray":
        """Returns each distinct cell as the model takes it, or refuses one that cannot be read.

        A missing cell is NaN among floats, and "" among strings.
        """
        raise NotImplementedError

    def missing_words(self, column: Column, markers: tuple[str, ...]) -> list[str]:
        """Returns the texts that mean "missing", in lower case. `markers` are the user's own."""
        usual = [word for word in MISSING_WORDS if word not in (column.literal_words or ())]
        placeholders = () if self.is_verbatim else PLACEHOLDER_WORDS
        return [*usual, *placeholders, *(marker.lower() for marker in markers)]

    def missing_numbers(self, markers: tuple[str, ...]) -> list[float]:
        """Returns the numbers that mean "missing"."""
        return []

    def reason_to_drop(self, column: Column, values: np.ndarray, supervised: bool) -> str | None:
        """Returns why a model cannot use a column that is neither empty nor constant, if so."""
        return None

    def summary(self, column: Column, present: np.ndarray) -> str:
        """Returns a few words on the values that are not missing, for the table of columns."""
        return f"{len(set(present)):,} different values"


class ColumnType(ColumnReader):
    """The base class of a custom column type, which turns a column of strings into features.

    Set `name`, write `encode`, and pass the class to `register_column_type`. Your methods never see
    a missing cell, or the spaces around a cell. `encode` and `measure` run inside the model and its
    SavedModel, so they must use TensorFlow operations only, and treat each row by itself.

    Attributes:
        name: What `--type COLUMN=NAME` takes, in lower case. Models store it.
        pattern: A regular expression (RE2) that every cell must match, or None to take any text.
            A column in which nearly all cells match it gets this type without `--type`.
        expected: What a cell must hold, for the error when one does not match `pattern`.
        is_free_text: Whether the cells are prose. The type is then asked to `recognize` only what
            would be a category, may `learn` from the targets and gets a `--backbone`'s embeddings.
            Reasons name its words, and a row is unfamiliar if its `measure` is unusually high.

    Example:
        >>> import tensorflow as tf
        >>> import keras_lbd
        >>> @keras_lbd.register_column_type
        ... class Size(keras_lbd.ColumnType):
        ...     name = "pixel_size"
        ...     pattern = "[0-9]+ by [0-9]+ px"
        ...     expected = "sizes such as 640 by 480 px"
        ...
        ...     def encode(self, texts, state):
        ...         sides = tf.strings.split(texts).to_tensor(shape=(None, 3))[:, ::2]
        ...         return tf.strings.to_number(sides) / 1000
        >>> Size().encode(tf.constant(["500 by 250 px"]), None).numpy().tolist()
        [[0.5, 0.25]]
    """

    pattern: str | None = None
    expected = "text in its type's format"
    is_free_text = False
    is_verbatim = True

    def fit(self, texts: list[str]) -> Any:
        """Returns what `encode` and `measure` need to know of a column, as JSON values.

        It is stored with the model, so it should not quote the cells. The default is None.

        Args:
            texts: The column's cells in the training rows.
        """
        return None

    def encode(self, texts: Any, state: Any) -> Any:
        """Returns a `(rows, features)` tensor, with values of about the size of 1.

        Args:
            texts: A string tensor of shape `(rows,)`. There may be no rows.
            state: What `fit` returned for this column.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `encode(texts, state)`.")

    def measure(self, texts: Any, state: Any) -> Any:
        """Returns a `(rows,)` tensor with one finite number for each cell; by default, its length.

        A row is unfamiliar if this number is far outside its training range. Drift tests and the
        slices of an explanation use it too. The arguments are those of `encode`.
        """
        import tensorflow as tf

        return tf.strings.length(texts, unit="UTF8_CHAR")

    def measure_left_out(self, texts: Any, state: Any) -> Any:
        """Returns the `measure` that each training cell would have, had `fit` not seen it."""
        return self.measure(texts, state)

    def least_limit(self, state: Any) -> float:
        """Returns the `measure` up to which a free text is familiar, whatever training showed."""
        return 0.0

    def learn(self, texts: list[str], state: Any, targets: Targets) -> Learned:
        """Fits a free-text type to the targets, after `fit`. By default nothing changes."""
        return Learned(state)

    def updated(self, texts: list[str], state: Any) -> Any:
        """Returns a free-text type's state after `lbd update`. `encode` must stay as it was."""
        return state

    def recognize(self, cells: "Cells") -> bool:
        """Returns whether a training column has this type; by default, if it matches `pattern`.

        Custom types are asked before the built-in ones, unless a column holds only plain numbers.

        Args:
            cells: A sample of the column. `cells.stripped` is a pandas Series of its distinct
                texts, `cells.counts` has the number of rows with each, and `cells.name` the header.
        """
        if not self.pattern:
            return False
        present = (cells.labels != "").to_numpy()
        fits = cells.stripped[present].str.fullmatch(self.pattern).to_numpy(bool)
        return nearly_all(fits, cells.counts[present])

    def new_column(self, cells: "Cells") -> Column:
        return replace(super().new_column(cells), keeps_case=True)

    def read(self, cells: "Cells", column: Column) -> "pd.Series":
        texts = cells.stripped.mask(cells.levels(column) == "", "")
        if self.pattern:
            cells.refuse(
                (texts != "") & ~texts.str.fullmatch(self.pattern),
                f"cannot be read, as the column must hold {self.expected}. Correct it or empty "
                "the cell.",
            )
        return texts


CUSTOM_TYPES: dict[str, ColumnType] = {}
_OWN_MODULES = ("keras_lbd.training.data.tables.text",)  # each registers one of our own types

_Type = TypeVar("_Type", bound=type[ColumnType])


def register_column_type(cls: _Type) -> _Type:
    """Registers a `ColumnType` subclass under its `name`, and returns it for use as a decorator.

    Register it before training, and before loading a model that uses it. An exported SavedModel
    needs no registration. A second class with the same name replaces the first.

    Args:
        cls: The class. It is instantiated once, without arguments.

    Example:
        >>> import keras_lbd
        >>> @keras_lbd.register_column_type
        ... class Length(keras_lbd.ColumnType):
        ...     name = "length"
        ...
        ...     def encode(self, texts, state):
        ...         return self.measure(texts, state)[:, None] / 100
    """
    if not (isinstance(cls, type) and issubclass(cls, ColumnType)):
        raise TypeError(f"`cls` must be a subclass of `keras_lbd.ColumnType`. Received: {cls!r}")
    if cls.__module__ not in _OWN_MODULES:
        registered_types()
    name, taken = getattr(cls, "name", ""), [*BUILT_IN_TYPES, "dropped"]
    taken += [
        k
        for k, x in CUSTOM_TYPES.items()
        if type(x).__module__ in _OWN_MODULES and type(x) is not cls
    ]
    if not (isinstance(name, str) and name.isidentifier() and name.islower()) or name in taken:
        raise ValueError(
            f"{cls.__name__}.name must be a lower-case identifier other than {', '.join(taken)}. "
            f"Received: {name!r}"
        )
    CUSTOM_TYPES[name] = column_type = cls()

    def add_encoder(columns: ModuleType) -> None:
        columns.ENCODERS[name] = columns.CustomEncoder(column_type)

    # Importing the encoders here would load TensorFlow before a table's mistakes have shown.
    register_post_import_hook(add_encoder, "keras_lbd.models.tabular.columns")
    return cls


def registered_types() -> dict[str, ColumnType]:
    """Returns the types that are one class, both ours and the user's, by name."""
    for module in _OWN_MODULES:
        import_module(module)
    return CUSTOM_TYPES


def type_names() -> tuple[str, ...]:
    """Returns every name that `--type` takes."""
    return (*BUILT_IN_TYPES, *registered_types())


def text_names(dataset: Dataset) -> list[str]:
    """Returns the names of a data set's columns of free text, if it is a table and has any."""
    types, schema = registered_types(), dataset.spec.schema
    columns = schema.features if schema else ()
    return [x.name for x in columns if x.kind in types and types[x.kind].is_free_text]


def nearly_all(fits: np.ndarray, counts: np.ndarray) -> bool:
    """Returns whether the values that do not fit are slips, unlike "3+" among 0, 1, 2 and 3+.

    Args:
        fits: For each distinct value, whether it has the type.
        counts: How many rows hold each.
    """
    if not len(counts) or (len(counts) <= FEW_LEVELS and (counts[~fits] > 1).any()):
        return False
    return max(fits.mean(), np.average(fits, weights=counts)) >= MIN_TYPE_SHARE
