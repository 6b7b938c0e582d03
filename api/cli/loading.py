"""Opens the model that `RUN` names, as soon as a cold start allows."""

import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from keras_lbd.display import console
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.predict.locate import Located, is_likely_in_store, locate_model

if TYPE_CHECKING:
    from keras_lbd.training.predict.trained import TrainedModel

_ONLY_FOR_TRAINING = ["sklearn"]


def load_model(run: str) -> "TrainedModel":
    """Also says which run that is."""
    with tempfile.TemporaryDirectory() as folder:
        is_cold = not {"mlflow", "tensorflow"} & sys.modules.keys()
        locate = _locate_aside if is_cold and is_likely_in_store(run) else locate_model
        found = locate(run, Path(folder))
        if found.run_id:
            console.say([f"Using run {found.run_id[:8]} ({found.run_name})."])
        import_tensorflow(without=_ONLY_FOR_TRAINING)
        from keras_lbd.training.predict.trained import open_trained

        return open_trained(found)


def _locate_aside(run: str, folder: Path) -> Located:
    """MLflow and TensorFlow each take seconds to import, so each gets a process."""
    from pebble import ProcessPool

    pool = ProcessPool(1, initializer=console.quieten, context=multiprocessing.get_context("spawn"))
    try:
        pending = pool.schedule(locate_model, [run, folder])
        import_tensorflow(without=_ONLY_FOR_TRAINING)
        return pending.result()
    finally:
        pool.stop()
        pool.join()
