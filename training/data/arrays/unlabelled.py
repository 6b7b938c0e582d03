"""Arrays for a model of the inputs alone. Labels only colour a plot, so none is ever refused."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from keras_lbd.training.data.arrays import labelled
from keras_lbd.training.data.arrays.labelled import Arrays
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.config import RunConfig


def to_dataset(
    train: Arrays, test: Arrays | None, config: RunConfig, names: Sequence[str] | None
) -> Dataset:
    """Holds out test rows unless given some. `names` are those of the labels 0, 1, ..."""
    x = labelled.checked_inputs(train[0], "training")
    labelled.check_enough(len(x))
    y, class_names = _classes([train] if test is None else [train, test], config, names)
    test_rows = None
    if test is not None:
        test_x = labelled.checked_inputs(test[0], "test")
        labelled.check_shape(test_x, x.shape[1:])
        test_rows = Rows(test_x, y[len(x) :])
    rows, test_rows = labelled.split(Rows(x, y[: len(x)]), test_rows, config, stratify=False)
    notes = (task_note(class_names), labelled.size_note(rows, test_rows))
    return Dataset(rows, test_rows, "density", class_names, notes=notes)


def task_note(class_names: Sequence[str]) -> str:
    """Says that the labels are not learned."""
    return "Task: modelling the inputs." + " Labels only colour the plots." * bool(class_names)


def _classes(
    parts: list[Arrays], config: RunConfig, names: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The class of each row of all parts, or zeros unless every row has one."""
    rows = [len(np.atleast_1d(x)) for x, _ in parts]
    with suppress(UserError):
        each = zip(parts, rows, strict=True)
        y = np.concatenate([labelled.checked_targets(y, count, "") for (_, y), count in each])
        class_names = labelled.find_classes(y, config.task, bool(names))
        if class_names and not (names and y.min() < 0):
            return labelled.encode_targets(y, class_names), labelled.named(class_names, names)
    return np.zeros(sum(rows), "int32"), ()
