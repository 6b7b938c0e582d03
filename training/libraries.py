"""Loads the libraries that a run needs, and keeps them from disturbing the process."""

import gc
import logging
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.training.errors import UserError

_QUIET_SETTINGS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_NOISY_LOGGERS = ("absl", "tensorflow", "urllib3.connectionpool", "mlflow")
# An install for JAX or PyTorch alone has none of these.
_FULL_INSTALL = ("tensorflow", "mlflow", "pandas", "typer")


def require_full_install(what: str) -> None:
    """Raises an ImportError if only the layers' and the models' packages are installed."""
    if missing := [name for name in _FULL_INSTALL if find_spec(name) is None]:
        raise ImportError(
            f"{what} needs TensorFlow and the rest of the full install, which lacks "
            f"{', '.join(missing)} here. Run `pip install .` in the clone. `keras_lbd.layers` and "
            "`keras_lbd.models` work without them."
        )


def use_tensorflow_backend() -> None:
    """Chooses Keras's backend for a process of our own, whichever the user's own scripts use."""
    os.environ["KERAS_BACKEND"] = "tensorflow"


def import_tensorflow(without: Collection[str] = ()) -> None:
    """Imports Keras for a run, and refuses any backend but TensorFlow.

    Keras loads some packages merely because they are installed. It will not find those `without`,
    nor JAX unless that is its backend.
    """
    if "tensorflow" not in sys.modules:
        require_full_install("A run")
        _import_in_silence(without)
    import keras

    if (name := keras.backend.backend()) != "tensorflow":
        raise UserError(
            "A run needs Keras's TensorFlow backend, for its input pipeline and its export, but "
            f"the backend is {name}. Set KERAS_BACKEND=tensorflow before importing Keras, or use "
            "`lbd`. `BayesianModel` trains on any backend."
        )


def _import_in_silence(without: Collection[str]) -> None:
    """Hides TensorFlow's oneDNN banner, which ignores the log level and comes from C++."""
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    backend = os.environ.get("KERAS_BACKEND") or (settings.read_text() if settings.exists() else "")
    unused = without if "jax" in backend else [*without, "jax"]
    hidden: dict[str, Any] = {name: None for name in unused if name not in sys.modules}
    sys.modules.update(hidden)
    gc.disable()  # an import makes no garbage, only a great deal for the collector to search
    try:
        with library_output_hidden():
            import keras  # noqa: F401

            # Its first look for a GPU prints an error on a machine that has none.
            if tensorflow := sys.modules.get("tensorflow"):
                tensorflow.config.list_physical_devices()
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


def device_note() -> str:
    """Says which device a run uses, and how to use a GPU that TensorFlow has not found."""
    from keras_lbd.models.backend import backend

    if name := backend.gpu_name():
        return f"Training on the GPU ({name})."
    if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return "Training on the CPU. To use this machine's GPU, install the extra `gpu`."
    return "Training on the CPU."


@contextmanager
def library_output_hidden() -> Iterator[None]:
    """Discards the process's stderr, to which C++ libraries write whatever their log level."""
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


@contextmanager
def own_random_state() -> Iterator[None]:
    """Leaves the caller's random generators as they were, whatever the block seeds or draws."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets those variables that the user has not, for as long as the block lasts."""
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Turns down other libraries' logs and progress bars, for as long as the block lasts."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with environment(_QUIET_SETTINGS):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
