"""NumPy archives: `x` and `y`, or `x_train` and `y_train`, and perhaps `x_test` and `y_test`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data.arrays import Arrays, checked_inputs, to_dataset
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.tables.limits import check_limit
from keras_lbd.training.errors import UserError

MAX_UNPACKED_BYTES = 2**34


def load(config: RunConfig) -> Dataset:
    """The archive's data. `x_val` and `y_val` join the training rows, which are split anew."""
    arrays = _read(config.data)
    x, y = _pair(arrays, ("_train", ""), config.data)
    if "x_val" in arrays:
        x_val, y_val = _pair(arrays, ("_val",), config.data)
        if (x_val.shape[1:], y_val.shape[1:]) != (x.shape[1:], y.shape[1:]):
            raise UserError(f"x_val and y_val in {config.data} differ in shape from the others.")
        x, y = np.concatenate([x, x_val]), np.concatenate([y, y_val])
    test = read_test(config)
    if test is None and arrays.keys() & {"x_test", "y_test"}:
        test = _pair(arrays, ("_test",), config.data)
    return to_dataset((x, y), test, config)


def read_test(config: RunConfig) -> Arrays | None:
    """The rows of `--test`, if it is given."""
    return None if config.test is None else read_labelled(config.test)


def read_labelled(path: str | Path) -> Arrays:
    """`x_test` and `y_test`, or else `x` and `y`."""
    return _pair(_read(path), ("_test", ""), path)


def read_inputs(path: str | Path) -> np.ndarray:
    """`x_test`, or else `x`, or else the archive's only array."""
    arrays = _read(path)
    for name in ("x_test", "x", *(arrays if len(arrays) == 1 else ())):
        if name in arrays:
            return checked_inputs(arrays[name], "new")
    raise UserError(f"{path} must hold an array 'x' or 'x_test'; it has {list(arrays)}.")


def _pair(arrays: dict[str, np.ndarray], suffixes: tuple[str, ...], path: str | Path) -> Arrays:
    for suffix in suffixes:
        if f"x{suffix}" in arrays and f"y{suffix}" in arrays:
            return arrays[f"x{suffix}"], arrays[f"y{suffix}"]
    wanted = ", or ".join(f"'x{suffix}' and 'y{suffix}'" for suffix in suffixes)
    raise UserError(f"{path} must hold the arrays {wanted}; it has {list(arrays)}.")


def _read(path: str | Path) -> dict[str, np.ndarray]:
    path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_limit(size, MAX_UNPACKED_BYTES, f"unpacked bytes in {path}", "Use fewer rows.")
        with np.load(path, allow_pickle=False) as stored:
            return {name.lower(): np.asarray(stored[name]) for name in stored.files}
    except UserError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path} as an .npz file ({error}). Save plain arrays of numbers or "
            "text, not of Python objects, with numpy.savez."
        ) from error
