"""Opens the model that `RUN` names, as soon as a cold start allows."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from keras_lbd.display import console
from keras_lbd.training.comparison.workers import Worker
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.predict.locate import Located, is_likely_in_store, locate_model

if TYPE_CHECKING:
    from keras_lbd.training.predict.trained import TrainedModel

_UNUSED_BY_KERAS = ["sklearn", "matplotlib"]


def load_model(run: str) -> "TrainedModel":
    """Also says which run that is."""
    with tempfile.TemporaryDirectory() as folder:
        is_cold = not {"mlflow", "tensorflow"} & sys.modules.keys()
        locate = _locate_aside if is_cold and is_likely_in_store(run) else locate_model
        found = locate(run, Path(folder))
        if found.run_id:
            console.say([f"Using run {found.run_id[:8]} ({found.run_name})."])
        return _import_opener()(found)


def _import_opener() -> Callable[[Located], "TrainedModel"]:
    import_tensorflow(without=_UNUSED_BY_KERAS)
    from keras_lbd.training.predict.trained import open_trained

    return open_trained


def _locate_aside(run: str, folder: Path) -> Located:
    """MLflow and TensorFlow each take seconds to import, so each gets a process."""
    worker = Worker(partial(locate_model, folder=folder), setup=console.quieten)
    try:
        worker.submit(run)
        _import_opener()
        return worker.result()
    finally:
        worker.stop()
