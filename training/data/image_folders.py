"""A folder of images with one subfolder for each class, perhaps under `train/` and `test/`."""

import os
from dataclasses import replace
from pathlib import Path

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import images
from keras_lbd.training.data.arrays import to_dataset
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.images import common_shape, decode
from keras_lbd.training.data.npz import read_test
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes import recipe_of


def load(config: RunConfig) -> Dataset:
    """Loads a folder of images.

    `val/` is the test set if there is no other, or else is trained on.
    """
    folder = Path(config.data).expanduser()
    if not folder.is_dir():
        raise UserError(f"{config.data} is one image. Give a folder of them to train on.")
    needs_labels = recipe_of(config).needs_labels
    parts = images.find_splits(folder)
    test_folder, notes = _test_folder(parts, config)
    files, labels = images.labelled_files(parts["train"])
    classes = sorted(set(labels))
    if needs_labels:
        images.check_labelled(files, labels)
        _check_classes(parts["train"], classes)
    if (val := parts.get("val")) and val != test_folder:
        more_files, more_labels = images.labelled_files(val)
        files, labels = files + more_files, labels + more_labels
        notes.append(f"The images in {val} join the training images.")
        if needs_labels:
            images.check_labelled(files, labels)
            _check_no_new_class(val, more_labels, classes)
    notes += _notes_on_other_folders(list(parts.values()))

    for_backbone = bool(config.backbone)
    shape = common_shape(files, config.image_size, for_backbone)
    x = decode(files, shape, exact=for_backbone)
    test = test_folder and images.read_test(
        test_folder, shape, classes, needs_labels, exact=for_backbone
    )
    train = x, images.as_targets(labels, classes)
    dataset = to_dataset(train, test or read_test(config, train), config)
    colour = "grey" if shape[2] == 1 else "RGB"
    notes.append(
        f"Images are read as {colour}, {shape[1]} wide and {shape[0]} high (--image-size)."
    )
    return replace(dataset, notes=(*dataset.notes, *notes)).with_spec(is_image_folder=True)


def _test_folder(parts: dict[str, Path], config: RunConfig) -> tuple[Path | None, list[str]]:
    """Returns the part to test on, unless `--test` takes its place, and notes on the choice."""
    notes: list[str] = []
    for folder in (parts[split] for split in ("test", "val") if split in parts and not config.test):
        if (
            not recipe_of(config).needs_labels
            or folder == parts.get("val")
            or images.subfolders(folder)
        ):
            return folder, [*notes, f"Testing on the images in {folder}."]
        notes.append(f"Left out {folder}, which has no subfolders to give its images classes.")
    return None, notes


def _check_classes(folder: Path, classes: list[str]) -> None:
    inner = images.subfolders(folder)
    if len(classes) < len(inner):
        for subfolder in inner:
            if not images.find_images(subfolder):
                raise UserError(f"The class {subfolder} has no images. Add some, or remove it.")
    if len(classes) < 2:
        raise UserError(f"{folder} has only the class {classes[0]!r}. Add a subfolder for another.")


def _check_no_new_class(val: Path, labels: list[str], classes: list[str]) -> None:
    known = {name.casefold() for name in classes}
    if new := [label for label in labels if label.casefold() not in known]:
        raise UserError(
            f"{val / new[0]} is none of the training classes, {classes[:10]}. Sort its images into "
            "subfolders with those names, or move it away."
        )


def _notes_on_other_folders(parts: list[Path]) -> list[str]:
    beside = images.subfolders(Path(os.path.commonpath(parts))) if len(parts) > 1 else []
    unused = (folder for folder in beside if not any(x.is_relative_to(folder) for x in parts))
    return [f"Left out {folder}, which is not named train, val or test." for folder in unused]
