"""From plain arrays to a data set: checks, the task, class names and the test split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_lbd.training.data.class_codes import are_classes_in_arrays, unlike_note
from keras_lbd.training.data.limits import MAX_CLASSES, MIN_ROWS
from keras_lbd.training.data.splits import copy_groups, hold_out
from keras_lbd.training.dataset import Dataset, Rows, TaskName, large_offsets
from keras_lbd.training.errors import UserError, check_limit
from keras_lbd.training.settings.config import RunConfig

Arrays = tuple[np.ndarray, np.ndarray | None]

TEST_FRACTION = 0.2
MAX_ARRAY_BYTES = 2**34


def to_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None = None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    x, y = checked(*train, "training")
    check_enough(len(y))
    classes = find_classes(y, config.task, bool(names))
    task: TaskName = "classification" if classes else "regression"
    test_rows = None
    if test is not None:
        test_x, test_y = checked(*test, "test")
        check_shape(test_x, x.shape[1:])
        test_rows = Rows(test_x, encode_targets(test_y, classes))
    rows, test_rows = split(Rows(x, encode_targets(y, classes)), test_rows, config, bool(classes))
    unlike = "" if config.task or names else unlike_note(y, "a table")
    notes = (task_note(classes) + unlike, size_note(rows, test_rows))
    return Dataset(rows, test_rows, task, named(classes, names), notes=notes)


def find_classes(y: np.ndarray, task: str | None, have_names: bool) -> tuple[str, ...]:
    """Each label as text, or none if the task is regression."""
    labels = np.unique(y)
    if len(labels) < 2:
        raise UserError(f"The target has only one value, {labels[0]}. Add rows with others.")
    if task == "regression" or not (task or have_names or are_classes_in_arrays(y)):
        return ()
    check_limit(len(labels), MAX_CLASSES, "classes", "Pass --task regression.")
    return tuple(_label_text(label) for label in labels)


def named(classes: tuple[str, ...], names: Sequence[str] | None) -> tuple[str, ...]:
    """The classes under the source's own names for the labels 0, 1, ..., if it has any."""
    return tuple(names[int(label)] for label in classes) if names else classes


def split(rows: Rows, test: Rows | None, config: RunConfig, stratify: bool) -> tuple[Rows, Rows]:
    """The training and the test rows, which are held out unless given."""
    if config.group_copies and np.ndim(rows.x) > 2:  # type: ignore[arg-type]
        rows = replace(rows, groups=copy_groups(np.asarray(rows.x)))
    if test is not None:
        return rows, test
    kept, held = hold_out(rows, TEST_FRACTION, config.split_seed, stratify)
    return rows[kept], rows[held]


def task_note(classes: Sequence[str]) -> str:
    """Says whether the targets are taken as classes."""
    task = f"classification with {len(classes)} classes" if classes else "regression"
    return f"Task: {task} (--task overrules)."


def size_note(train: Rows, test: Rows) -> str:
    """Says how many rows there are, and of what shape."""
    shape = np.asarray(train.x).shape[1:]
    copies = "" if train.groups is None else " Copies of an image stay in one split."
    return f"{len(train):,} training and {len(test):,} test rows of shape {shape}.{copies}"


def check_enough(rows: int) -> None:
    """Refuses too few rows to train and test on."""
    if rows < MIN_ROWS:
        raise UserError(f"There are too few rows: {rows}. At least {MIN_ROWS} are needed.")


def checked(x: np.ndarray, y: np.ndarray | None, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Inputs `(rows, ...)` and targets `(rows,)`."""
    x = checked_inputs(x, part)
    return x, checked_targets(y, len(x), part)


def checked_targets(y: np.ndarray | None, rows: int, part: str) -> np.ndarray:
    """One target for each row. One-hot targets become class indices."""
    if y is None:
        raise UserError(f"The {part} rows have no targets. Add them, or pass --model vae.")
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and is_one_hot(y):
        y = y.argmax(axis=1)
    if y.shape != (rows,):
        raise UserError(
            f"There must be one target for each of the {rows:,} {part} rows; "
            f"the targets have the shape {y.shape}."
        )
    _check_finite(y, f"{part} targets")
    return y.astype(str) if y.dtype.kind in "SO" else y


def is_one_hot(y: np.ndarray) -> bool:
    """Says whether each row has a single 1 among zeros."""
    return bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def checked_inputs(x: np.ndarray, part: str) -> np.ndarray:
    """Finite numbers, with at least one row and two axes."""
    x = np.asarray(x)
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
        raise UserError(
            f"The {part} inputs must be rows of numbers; got {x.dtype} of shape {x.shape}. "
            "Save text and categories as a table."
        )
    x = x[:, None] if x.ndim == 1 else x
    _check_finite(x, f"{part} inputs")
    # New rows may be too few to show their offsets, and the model casts them as it needs.
    if x.dtype.kind == "f" and part != "new" and not large_offsets(x).any():
        x = x.astype("float32", copy=False)
        _check_finite(x, f"{part} inputs")
    return x


def check_shape(x: np.ndarray, shape: Sequence[int]) -> None:
    """Refuses rows of another shape than the training rows'."""
    if x.shape[1:] != tuple(shape):
        raise UserError(f"Training rows have the shape {tuple(shape)}, but these {x.shape[1:]}.")


def encode_targets(y: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Class indices, or without classes, the targets as floats."""
    if not class_names:
        if y.dtype.kind not in "biuf":
            raise UserError(f"Regression needs numbers, but a target is {str(y[0])!r}.")
        return y.astype("float64")
    labels, inverse = np.unique(y, return_inverse=True)
    index = {name: number for number, name in enumerate(class_names)}
    if unseen := [text for text in map(_label_text, labels) if text not in index]:
        raise UserError(
            f"Training never saw the test labels {unseen[:5]}; it has {list(class_names[:10])}. "
            "Use the same labels in both."
        )
    return np.array([index[_label_text(label)] for label in labels], "int32")[inverse]


def _label_text(label: np.generic) -> str:
    is_whole = isinstance(label, np.floating) and label.is_integer()
    return str(int(label.item())) if is_whole else str(label)


def _check_finite(values: np.ndarray, what: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0][0]
        raise UserError(
            f"The {what} have a NaN or infinite value in row {row}. Fill it in or drop the row; "
            "a table may have missing cells."
        )
