"""Gives `lbd train` a second process, which makes a new store and later exports the model."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from keras_lbd.display import console
from keras_lbd.training.files import import_exporter
from keras_lbd.training.libraries import environment
from keras_lbd.training.tracking import empty_store
from keras_lbd.training.workers import in_background, second_process, usable_cores


@contextmanager
def on_two_cores() -> Iterator[None]:
    """Runs the process for as long as the block lasts, where it saves time."""
    # With TensorFlow loaded, this is a user's own program, whose classes a new process would lack.
    if "tensorflow" in sys.modules or usable_cores() < 2:
        yield
        return
    # A new Python would take a `random.py` or `signal.py` in the user's folder for its own.
    with environment({"PYTHONSAFEPATH": "1"}), second_process(_set_up):
        if empty_store.is_default_store_new():
            empty_store.prepare()
        in_background(_import_for_exports)
        yield


def _set_up() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the GPU's memory is for training
    gc.disable()  # its two jobs make little garbage
    console.quieten()


def _import_for_exports() -> None:
    console.start_quietly()
    import_exporter()
