"""From arrays in memory to a data set: checks, the task, class names and the test split."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import limits
from keras_lbd.training.data.dataset import Dataset, DataSpec, Rows, TaskName, large_offsets
from keras_lbd.training.data.limits import MAX_CLASSES, MIN_ROWS
from keras_lbd.training.data.splits import copy_groups, hold_out
from keras_lbd.training.data.targets import are_classes_in_arrays, unlike_note
from keras_lbd.training.errors import UserError, check_limit
from keras_lbd.training.recipes import recipe_of

Arrays = tuple[np.ndarray, np.ndarray | None]

TEST_FRACTION = 0.2
MAX_ARRAY_BYTES = 2**34

_USUAL_VOID = 255
_MASK_FIX = "Save one whole number for each pixel: its class."


def labelled_dataset(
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
    return Dataset(rows, test_rows, DataSpec(task, named(classes, names)), notes=notes)


def find_classes(y: np.ndarray, task: str | None, have_names: bool) -> tuple[str, ...]:
    """Returns each label as text, or none if the task is regression."""
    labels = np.unique(y)
    if len(labels) < 2:
        raise UserError(f"The target has only one value, {labels[0]}. Add rows with others.")
    if task == "regression" or not (task or have_names or are_classes_in_arrays(y)):
        return ()
    check_limit(len(labels), MAX_CLASSES, "classes", "Pass --task regression.")
    return tuple(_label_text(label) for label in labels)


def named(classes: tuple[str, ...], names: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the classes under the source's own names for the labels 0, 1, ..., if it has any."""
    return tuple(names[int(label)] for label in classes) if names else classes


def split(rows: Rows, test: Rows | None, config: RunConfig, stratify: bool) -> tuple[Rows, Rows]:
    """Returns the training and the test rows, which are held out unless given."""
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
    """Validates and returns inputs `(rows, ...)` and targets `(rows,)`."""
    x = checked_inputs(x, part)
    return x, checked_targets(y, len(x), part)


def checked_targets(y: np.ndarray | None, rows: int, part: str) -> np.ndarray:
    """Validates the targets, and returns one for each row. One-hot targets become class indices."""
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
    """Returns whether each row has a single 1 among zeros."""
    return bool(np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def checked_inputs(x: np.ndarray, part: str) -> np.ndarray:
    """Validates that the inputs are finite numbers, and returns them with at least two axes."""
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
    """Returns class indices, or the targets as floats if there are no classes."""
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


def segmentation_dataset(train: Arrays, test: Arrays | None, config: RunConfig) -> Dataset:
    """Holds out whole images unless given `test`."""
    if config.task:
        raise UserError("The targets are masks, so the task is segmentation. Leave out --task.")
    x, y = _checked(*train, "training")
    check_enough(len(x))
    labels = _labels(y)
    check_limit(len(labels), MAX_CLASSES, "labels in the masks", _MASK_FIX)
    if test is not None:
        test = _checked(*test, "test")
        check_shape(test[0], x.shape[1:])
    found = labels if test is None else sorted({*labels, *_labels(np.asarray(test[1]))})
    ignored = _ignored(found, config.ignore_label)
    class_names = tuple(str(label) for label in labels if label not in ignored)
    if len(class_names) < 2:
        raise UserError(
            f"The masks need two classes or more, but have the labels {labels}, of which "
            f"{ignored} count as unlabelled. Add masks, or check --ignore-label."
        )

    test_rows = None if test is None else labelled_rows(*test, class_names, ignored)
    rows = Rows(x, _encoded(y, class_names, ignored))
    rows, test_rows = split(rows, test_rows, config, stratify=False)
    _check_has_labels(rows.y, "training")
    _check_has_labels(test_rows.y, "test")
    notes = [f"Task: segmentation with {len(class_names)} classes.", size_note(rows, test_rows)]
    if ignored:
        notes.append(
            f"Pixels labelled {' or '.join(map(str, ignored))} count as unlabelled "
            f"(--ignore-label): {(rows.y < 0).mean():.1%} of the training pixels."
        )
    spec = DataSpec("segmentation", class_names, ignored_labels=ignored)
    return Dataset(rows, test_rows, spec, notes=tuple(notes))


def labelled_rows(
    x: np.ndarray, y: np.ndarray | None, class_names: Sequence[str], ignored: Sequence[int]
) -> Rows:
    """Returns new images with their masks as class indices. Labels in `ignored` become -1."""
    x, masks = _checked(x, y, "test")
    known = {*map(int, class_names), *ignored}
    if unseen := [label for label in _labels(masks) if label not in known]:
        raise UserError(
            f"Only the test masks have the labels {unseen[:5]}; training has "
            f"{list(map(int, class_names[:20]))}. Use the same labels in both. If one marks "
            "unlabelled pixels, train with it as --ignore-label."
        )
    rows = Rows(x, _encoded(masks, class_names, ignored))
    _check_has_labels(rows.y, "test")
    return rows


def _checked(x: np.ndarray, y: np.ndarray | None, part: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = checked_inputs(x, part), np.asarray(y)
    masks = y[..., 0] if y.ndim == 4 and y.shape[3] == 1 else y
    if x.ndim not in (3, 4) or masks.shape != x.shape[:3]:
        raise UserError(
            "Segmentation takes images (rows, height, width, channels) and masks (rows, height, "
            f"width), but the {part} arrays have the shapes {x.shape} and {y.shape}. {_MASK_FIX}"
        )
    kind = masks.dtype.kind
    if kind not in "biuf" or (kind == "f" and not all(map(_is_whole, masks))):
        raise UserError(f"The {part} masks hold fractions, NaNs or text. {_MASK_FIX}")
    return x, masks


def _is_whole(mask: np.ndarray) -> bool:
    return bool(np.isfinite(mask).all() and (mask == mask.round()).all())


def _labels(masks: np.ndarray) -> list[int]:
    return [int(label) for label in np.unique(masks)]


def _ignored(labels: list[int], asked: int | None) -> list[int]:
    if asked is not None:
        return [asked]
    if [label for label in labels if label >= 0] == [0, _USUAL_VOID]:  # black and white masks
        return labels[:-2]
    return [label for label in labels if label < 0 or label == _USUAL_VOID]


def _encoded(masks: np.ndarray, class_names: Sequence[str], ignored: Sequence[int]) -> np.ndarray:
    labels = np.array(list(map(int, class_names)))
    encoded = np.empty(masks.shape, "int16")
    for row, mask in enumerate(masks):  # one by one, as indices take eight bytes a pixel
        encoded[row] = np.where(np.isin(mask, ignored), -1, np.searchsorted(labels, mask))
    return encoded


def _check_has_labels(y: np.ndarray, part: str) -> None:
    if y.max() < 0:
        raise UserError(f"Every pixel of the {part} masks is unlabelled. Check --ignore-label.")


def is_multi_output(y: np.ndarray | None) -> bool:
    """Returns whether the targets have several columns that are not a one-hot class."""
    y = np.asarray(y)
    return y.ndim == 2 and y.shape[1] > 1 and not is_one_hot(y)


def multi_output_dataset(train: Arrays, test: Arrays | None, config: RunConfig) -> Dataset:
    """Names each target by the number of its column."""
    columns = np.asarray(train[1]).T
    limits.check_target_count(len(columns))
    check_enough(columns.shape[1])
    each = (checked_targets(y, columns.shape[1], "training") for y in columns)
    targets = {str(i): find_classes(y, config.task, False) for i, y in enumerate(each)}
    rows, test_rows = read(train, targets, "training"), test and read(test, targets, "test")
    if test_rows:
        check_shape(np.asarray(test_rows.x), np.asarray(rows.x).shape[1:])
    rows, test_rows = split(rows, test_rows or None, config, stratify=False)
    numbers = sum(not classes for classes in targets.values())
    task = f"Task: {numbers} numbers and {len(targets) - numbers} classes (--task overrules)."
    notes = task, size_note(rows, test_rows)
    return Dataset(rows, test_rows, DataSpec("several", targets=targets), notes=notes)


def read(arrays: Arrays, targets: Mapping[str, Sequence[str]], part: str) -> Rows:
    """Checks the rows, and turns each target's classes into indices."""
    x, y = checked_inputs(arrays[0], part), np.asarray(arrays[1])
    if y.shape != (len(x), len(targets)):
        raise UserError(
            f"The {part} targets must have the shape {(len(x), len(targets))}; got {y.shape}."
        )
    columns = [
        encode_targets(checked_targets(column, len(x), part), classes)
        for column, classes in zip(y.T, targets.values(), strict=True)
    ]
    return Rows(x, np.column_stack(columns).astype(float))


def unlabelled_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    x = checked_inputs(train[0], "training")
    check_enough(len(x))
    y, class_names = _classes([train] if test is None else [train, test], config, names)
    test_rows = None
    if test is not None:
        test_x = checked_inputs(test[0], "test")
        check_shape(test_x, x.shape[1:])
        test_rows = Rows(test_x, y[len(x) :])
    rows, test_rows = split(Rows(x, y[: len(x)]), test_rows, config, stratify=False)
    notes = (unlabelled_note(class_names), size_note(rows, test_rows))
    return Dataset(rows, test_rows, DataSpec("density", class_names), notes=notes)


def unlabelled_note(class_names: Sequence[str]) -> str:
    """Says that the labels are not learned."""
    return "Task: modelling the inputs." + " Labels only colour the plots." * bool(class_names)


def _classes(
    parts: list[Arrays], config: RunConfig, names: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns the class of each row of all parts, or zeros unless every row has one."""
    rows = [len(np.atleast_1d(x)) for x, _ in parts]
    with suppress(UserError):
        each = zip(parts, rows, strict=True)
        y = np.concatenate([checked_targets(y, count, "") for (_, y), count in each])
        class_names = find_classes(y, config.task, bool(names))
        if class_names and not (names and y.min() < 0):
            return encode_targets(y, class_names), named(class_names, names)
    return np.zeros(sum(rows), "int32"), ()


def to_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None = None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    if not recipe_of(config).needs_labels:
        return unlabelled_dataset(train, test, config, names)
    if np.asarray(train[1]).ndim > 2:
        return segmentation_dataset(train, test, config)
    if config.ignore_label is not None:
        raise UserError("--ignore-label is for masks, which have a label for each pixel.")
    if is_multi_output(train[1]):
        return multi_output_dataset(train, test, config)
    return labelled_dataset(train, test, config, names)
