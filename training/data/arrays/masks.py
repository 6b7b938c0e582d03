"""From images and masks with a label for each pixel to a data set."""

from collections.abc import Sequence

import numpy as np

from keras_lbd.training.data.arrays.labelled import (
    Arrays,
    check_enough,
    check_shape,
    checked_inputs,
    size_note,
    split,
)
from keras_lbd.training.data.limits import MAX_CLASSES
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError, check_limit
from keras_lbd.training.settings.config import RunConfig

_USUAL_VOID = 255
_MASK_FIX = "Save one whole number for each pixel: its class."


def to_dataset(train: Arrays, test: Arrays | None, config: RunConfig) -> Dataset:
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
    metadata = {"ignore_label": ignored}
    return Dataset(
        rows, test_rows, "segmentation", class_names, notes=tuple(notes), metadata=metadata
    )


def labelled_rows(
    x: np.ndarray, y: np.ndarray | None, class_names: Sequence[str], ignored: Sequence[int]
) -> Rows:
    """New images, with their masks as class indices. Labels in `ignored` become -1."""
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
