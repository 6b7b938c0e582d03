"""Loads the libraries that a run needs, and keeps them from disturbing the process."""

import gc
import logging
import os
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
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
# Keras imports these merely because they are installed, for features that no command uses.
_OPTIONAL_FOR_KERAS = ("sklearn", "matplotlib", "requests")
_TENSORFLOW_NAMESPACES = "tensorflow._api.v2."  # `tf.lite`, `tf.compat.v1` and hundreds more
_GENERATED_LINE = re.compile(
    r'^(?:from ([\w.]+) import (\w+)(?: as (\w+))?|import sys as _sys|""".*\n"""|) ?(?:#.*)?$', re.M
)


def require_full_install(what: str) -> None:
    """Raises an ImportError if only the layers' and the models' packages are installed."""
    if missing := [name for name in _FULL_INSTALL if find_spec(name) is None]:
        raise ImportError(
            f"{what} needs TensorFlow and the rest of the full install, which lacks "
            f"{', '.join(missing)} here. Run `pip install .` in the clone. `keras_lbd.layers` and "
            "`keras_lbd.models` work without them."
        )


def set_up_own_process() -> None:
    """Chooses Keras's backend, and makes imports faster, in a process of our own.

    The backend is TensorFlow, whichever the user's own scripts use.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if "tensorflow" in sys.modules or _LazyNamespaces in sys.meta_path:
        return
    sys.meta_path.insert(0, _LazyNamespaces)
    if sys.platform == "linux":
        # Python would have the linker look up all of TensorFlow's 400,000 functions at once.
        sys.setdlopenflags(os.RTLD_LAZY)


class _LazyNamespaces(SourceFileLoader):
    """Imports each name in TensorFlow's public namespaces when it is first used.

    Those modules are only lists of imports, but between them they import all of TensorFlow.
    `importlib.util.LazyLoader` would not do, since an `import` statement is enough to trigger it.
    """

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_TENSORFLOW_NAMESPACES) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source, names = Path(self.path).read_text(encoding="utf-8"), vars(module)
        if _GENERATED_LINE.sub("", source).strip():  # it does more than import
            super().exec_module(module)
            return
        origins = {
            alias or name: (origin, name)
            for origin, name, alias in _GENERATED_LINE.findall(source)
            if name
        }

        def look_up(alias: str) -> Any:
            if alias == "__all__":
                return [each for each in origins if not each.startswith("_")]
            if alias not in origins:
                raise AttributeError(f"module {module.__name__!r} has no attribute {alias!r}")
            origin, name = origins[alias]
            if origin == module.__name__:
                return import_module(f"{origin}.{name}")
            names[alias] = getattr(__import__(origin, fromlist=[name]), name)
            return names[alias]

        names.update(__getattr__=look_up, __dir__=lambda: list(names | origins))


def import_tensorflow() -> None:
    """Imports Keras for a run, and refuses any backend but TensorFlow."""
    if "tensorflow" not in sys.modules:
        require_full_install("A run")
        _import_in_silence()
    import keras

    if (name := keras.backend.backend()) != "tensorflow":
        raise UserError(
            "A run needs Keras's TensorFlow backend, for its input pipeline and its export, but "
            f"the backend is {name}. Set KERAS_BACKEND=tensorflow before importing Keras, or use "
            "`lbd`. `BayesianModel` trains on any backend."
        )


def _import_in_silence() -> None:
    """Hides TensorFlow's oneDNN banner, which ignores the log level and comes from C++."""
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    backend = os.environ.get("KERAS_BACKEND") or (settings.read_text() if settings.exists() else "")
    unused = [] if "jax" in backend else ["jax"]
    unused += _OPTIONAL_FOR_KERAS if _LazyNamespaces in sys.meta_path else ()
    gc.disable()  # an import makes no garbage, only a great deal for the collector to search
    try:
        with packages_hidden(unused), library_output_hidden():
            import keras

            if _LazyNamespaces in sys.meta_path:  # a tenth of tracing goes to tidying tracebacks
                keras.config.disable_traceback_filtering()
            # Its first look for a GPU prints an error on a machine that has none.
            if tensorflow := sys.modules.get("tensorflow"):
                tensorflow.config.list_physical_devices()
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def packages_hidden(names: Iterable[str]) -> Iterator[None]:
    """Makes packages seem not to be installed inside the block, unless they are loaded already."""
    hidden: dict[str, Any] = {name: None for name in names if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def skip_graph_optimiser() -> None:
    """Has a process of our own run graphs as they were traced, which changes only their rounding.

    For a small dense network, optimising a graph takes longer than running it on thousands of rows,
    and makes it no faster.
    """
    if _LazyNamespaces in sys.meta_path:
        import tensorflow as tf

        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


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
