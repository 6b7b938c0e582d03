"""From plain arrays to a data set: checks, the task, class names and the test split."""

from collections.abc import Sequence

import numpy as np

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.dataset import Dataset, Rows, Task
from keras_lbd.training.data.splits import hold_out
from keras_lbd.training.data.tables.limits import MAX_CLASSES, MIN_ROWS, check_limit
from keras_lbd.training.errors import UserError

Arrays = tuple[np.ndarray, np.ndarray]

TEST_FRACTION = 0.2


def to_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None = None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    x, y = checked(*train, "training")
    if len(y) < MIN_ROWS:
        raise UserError(f"There are too few rows: {len(y)}. At least {MIN_ROWS} are needed.")
    labels = np.unique(y)
    if len(labels) < 2:
        raise UserError(f"The target has only one value, {labels[0]}. Add rows with others.")
    task: Task = "classification" if names or _look_like_classes(labels, y) else "regression"
    if config.task:
        task = "classification" if config.task == "classification" else "regression"
    class_names: tuple[str, ...] = ()
    if task == "classification":
        check_limit(len(labels), MAX_CLASSES, "classes", "Pass --task regression.")
        class_names = tuple(_label_text(label) for label in labels)

    rows = Rows(x, encode_targets(y, class_names))
    if test is None:
        kept, held = hold_out(rows, TEST_FRACTION, config.split_seed, bool(class_names))
        rows, test_rows = rows[kept], rows[held]
    else:
        test_x, test_y = checked(*test, "test")
        check_shape(test_x, x.shape[1:])
        test_rows = Rows(test_x, encode_targets(test_y, class_names))
    notes = (
        f"Task: {task}"
        + (f" with {len(labels)} classes" if class_names else "")
        + " (--task overrules).",
        f"{len(rows):,} training and {len(test_rows):,} test rows of shape {x.shape[1:]}.",
    )
    if names and class_names:
        class_names = tuple(names[int(label)] for label in labels)
    return Dataset(rows, test_rows, task, class_names, notes=notes)


def checked(x: np.ndarray, y: np.ndarray, part: str) -> Arrays:
    """Inputs `(rows, ...)` and targets `(rows,)`. One-hot targets become class indices."""
    x, y = checked_inputs(x, part), np.asarray(y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.shape != (len(x),):
        raise UserError(
            f"There must be one target for each of the {len(x):,} {part} rows; "
            f"the targets have the shape {y.shape}."
        )
    _check_finite(y, f"{part} targets")
    return x, y.astype(str) if y.dtype.kind in "SO" else y


def checked_inputs(x: np.ndarray, part: str) -> np.ndarray:
    """Finite numbers, with at least one row and two axes."""
    x = np.asarray(x)
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
        raise UserError(
            f"The {part} inputs must be rows of numbers; got {x.dtype} of shape {x.shape}. "
            "Save text and categories as a table."
        )
    x = x.astype("float32", copy=False) if x.dtype.kind == "f" else x
    _check_finite(x, f"{part} inputs")
    return x[:, None] if x.ndim == 1 else x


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


def _look_like_classes(labels: np.ndarray, y: np.ndarray) -> bool:
    if labels.dtype.kind not in "iuf" or len(labels) == 2:
        return True
    repeated = len(labels) <= min(MAX_CLASSES, len(y) // 3)
    consecutive = labels[0] in (0, 1) and bool((np.diff(labels) == 1).all())
    return repeated and (consecutive or (labels.dtype.kind != "f" and len(labels) <= 20))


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
