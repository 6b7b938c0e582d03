"""Arrays with several targets for each row: numbers, or yes-or-no labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_lbd.training.data import limits
from keras_lbd.training.data.arrays import labelled
from keras_lbd.training.data.arrays.labelled import Arrays
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig


def has_several(y: np.ndarray | None) -> bool:
    """Says whether the targets have several columns, and are not one class written as one-hot."""
    y = np.asarray(y)
    return y.ndim == 2 and y.shape[1] > 1 and not labelled.is_one_hot(y)


def to_dataset(train: Arrays, test: Arrays | None, config: RunConfig) -> Dataset:
    """Names each target by the number of its column."""
    columns = np.asarray(train[1]).T
    limits.check_target_count(len(columns))
    labelled.check_enough(columns.shape[1])
    each = (labelled.checked_targets(y, columns.shape[1], "training") for y in columns)
    targets = {str(i): labelled.find_classes(y, config.task, False) for i, y in enumerate(each)}
    rows, test_rows = read(train, targets, "training"), test and read(test, targets, "test")
    if test_rows:
        labelled.check_shape(np.asarray(test_rows.x), np.asarray(rows.x).shape[1:])
    rows, test_rows = labelled.split(rows, test_rows or None, config, stratify=False)
    numbers = sum(not classes for classes in targets.values())
    task = f"Task: {numbers} numbers and {len(targets) - numbers} classes (--task overrules)."
    notes = task, labelled.size_note(rows, test_rows)
    return Dataset(rows, test_rows, "several", notes=notes, targets=targets)


def read(arrays: Arrays, targets: Mapping[str, Sequence[str]], part: str) -> Rows:
    """Checks the rows, and turns each target's classes into indices."""
    x, y = labelled.checked_inputs(arrays[0], part), np.asarray(arrays[1])
    if y.shape != (len(x), len(targets)):
        raise UserError(
            f"The {part} targets must have the shape {(len(x), len(targets))}; got {y.shape}."
        )
    columns = [
        labelled.encode_targets(labelled.checked_targets(column, len(x), part), classes)
        for column, classes in zip(y.T, targets.values(), strict=True)
    ]
    return Rows(x, np.column_stack(columns).astype(float))
