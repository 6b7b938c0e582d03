"""Opens the model that `RUN` names, as soon as a cold start allows."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from keras_lbd.display import console
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.predict.locate import Located, is_likely_in_store, locate_model

if TYPE_CHECKING:
    from keras_lbd.training.predict.trained import TrainedModel


def load_model(run: str) -> "TrainedModel":
    """Also says which run that is."""
    with tempfile.TemporaryDirectory() as folder:
        is_cold = not {"mlflow", "tensorflow"} & sys.modules.keys()
        locate = _locate_aside if is_cold and is_likely_in_store(run) else locate_model
        found = locate(run, Path(folder))
        if found.run_id:
            console.say([f"Using run {found.run_id[:8]} ({found.run_name})."])
        _import_tensorflow()
        from keras_lbd.training.predict.trained import open_trained

        return open_trained(found)


def _locate_aside(run: str, folder: Path) -> Located:
    """MLflow and TensorFlow each take seconds to import, so each gets a process."""
    from pebble import ProcessPool

    pool = ProcessPool(1, initializer=console.quieten, context=multiprocessing.get_context("spawn"))
    try:
        pending = pool.schedule(locate_model, [run, folder])
        _import_tensorflow()
        return pending.result()
    finally:
        pool.stop()
        pool.join()


def _import_tensorflow() -> None:
    """Leaves out what only training needs, which saves a second or two."""
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    backend = os.environ.get("KERAS_BACKEND") or (settings.read_text() if settings.exists() else "")
    import_tensorflow(without=["sklearn"] if "jax" in backend else ["sklearn", "jax"])
