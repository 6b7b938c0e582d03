"""NumPy archives, and the two small data sets that come with scikit-learn."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import images
from keras_lbd.training.data.arrays import MAX_ARRAY_BYTES, Arrays, checked_inputs, to_dataset
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError, check_limit
from keras_lbd.training.recipes import recipe_of


def load(config: RunConfig) -> Dataset:
    """Loads an `.npz` file. `x_val` and `y_val` join the training rows, which are split anew."""
    arrays, needs_y = _read(config.data), recipe_of(config).needs_labels
    if len(arrays) == 1 and not needs_y:
        arrays = {"x": next(iter(arrays.values()))}
    x, y = _pair(arrays, ("_train", ""), config.data, needs_y)
    if "x_val" in arrays:
        x_val, y_val = _pair(arrays, ("_val",), config.data, needs_y)
        y = _joined(y, y_val)
        if (joined := _joined(x, x_val)) is None or (needs_y and y is None):
            raise UserError(f"x_val and y_val in {config.data} differ in shape from the others.")
        x = joined
    test = read_test(config, (x, y))
    if test is None and ("x_test" in arrays or (needs_y and "y_test" in arrays)):
        test = _pair(arrays, ("_test",), config.data, needs_y)
    return to_dataset((x, y), test, config)


def read_test(
    config: RunConfig, train: Arrays, names: Sequence[str] | None = None
) -> Arrays | None:
    """Reads the rows of `--test`, if it is given. `names` are those of the labels 0, 1, ..."""
    if config.test is None:
        return None
    if images.names_images(config.test):
        return images.read_like(
            config.test, train, names, recipe_of(config).needs_labels, exact=bool(config.backbone)
        )
    if recipe_of(config).needs_labels:
        return read_labelled(config.test)
    arrays = _read(config.test)
    return _inputs(arrays, config.test), arrays.get("y_test" if "x_test" in arrays else "y")


def read_labelled(path: str | Path) -> Arrays:
    """Reads `x_test` and `y_test`, or else `x` and `y`."""
    return _pair(_read(path), ("_test", ""), path)


def read_inputs(path: str | Path) -> np.ndarray:
    """Reads `x_test`, or else `x`, or else the archive's only array."""
    return _inputs(_read(path), path)


def _inputs(arrays: dict[str, np.ndarray], path: str | Path) -> np.ndarray:
    for name in ("x_test", "x", *(arrays if len(arrays) == 1 else ())):
        if name in arrays:
            return checked_inputs(arrays[name], "new")
    raise UserError(f"{path} must hold an array 'x' or 'x_test'; it has {list(arrays)}.")


def _pair(
    arrays: dict[str, np.ndarray], suffixes: tuple[str, ...], path: str | Path, needs_y: bool = True
) -> Arrays:
    for suffix in suffixes:
        if f"x{suffix}" in arrays and (f"y{suffix}" in arrays or not needs_y):
            return arrays[f"x{suffix}"], arrays.get(f"y{suffix}")
    wanted = ", or ".join(f"'x{suffix}'" + f" and 'y{suffix}'" * needs_y for suffix in suffixes)
    raise UserError(f"{path} must hold the arrays {wanted}; it has {list(arrays)}.")


def _joined(first: Any, second: Any) -> np.ndarray | None:
    """Concatenates two arrays, or returns None if their rows differ in shape."""
    same_shape = np.ndim(first) and np.ndim(second) and first.shape[1:] == second.shape[1:]
    return np.concatenate([first, second]) if same_shape else None


def _read(path: str | Path) -> dict[str, np.ndarray]:
    path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_limit(size, MAX_ARRAY_BYTES, f"unpacked bytes in {path}", "Use fewer rows.")
        with np.load(path, allow_pickle=False) as stored:
            return {name.lower(): np.asarray(stored[name]) for name in stored.files}
    except UserError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path} as an .npz file ({error}). Save plain arrays of numbers or "
            "text, not of Python objects, with numpy.savez."
        ) from error


def load_bundled(config: RunConfig) -> Dataset:
    """Loads scikit-learn's `digits` or `diabetes`."""
    from sklearn.datasets import load_diabetes, load_digits  # slow to import

    if config.data.lower() == "diabetes":
        x, y = load_diabetes(return_X_y=True)
    else:
        x, y = load_digits(return_X_y=True)
        x = x.astype("uint8")
    dataset = to_dataset((x, y), read_test(config, (x, y)), config)
    if not Path(config.data).is_dir():
        return dataset
    warning = f"This is the bundled {config.data}. For the folder, write ./{config.data}."
    return replace(dataset, warnings=(warning,))
