import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

MODEL = Path(__file__).parents[1] / "fixtures/0.3.0/pruned/both_ways.keras"
PREDICT = """
import atexit, sys
from keras_lbd.cli import main
slow = {"mlflow", "sklearn", "scipy.stats", "scipy.optimize", "jax", "matplotlib"}
slow |= {"tensorflow.lite.python.lite", "tensorflow.python.keras"}
atexit.register(lambda: print(*slow & sys.modules.keys()))
main()
"""
LOAD_EVERYTHING = """
import sys
from keras_lbd.training.libraries import import_tensorflow, set_up_own_process
set_up_own_process()
import_tensorflow()
import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry

before = set(_gradient_registry.list())
assert "tensorflow.lite.python.lite" not in sys.modules
assert tf.lite.TFLiteConverter and "fft" in dir(tf.signal) and not hasattr(tf.audio, "nothing")
from tensorflow.compat.v1.train import Saver
waiting = [each for each in vars(tf).values() if type(each) is type(sys)]
while waiting:
    name = getattr(each := waiting.pop(), "__name__", "")
    if type(each) is type(sys) and name.startswith("tensorflow._api.") and "compat" not in name:
        waiting += [getattr(each, inner) for inner in dir(each)]
assert tf.compat.v1.nn.relu is tf.compat.v2.nn.relu is tf.nn.relu
late = set(_gradient_registry.list()) - before - {"AudioMicrofrontend"}  # only LiteRT has it
print(*(name for name in late if "Debug" not in name))
"""


def last_line(script, *arguments, folder=None):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_predicting_loads_nothing_that_only_training_needs(tmp_path):
    np.savez(tmp_path / "new.npz", x=np.zeros((2, 4, 4, 3), "uint8"))
    assert last_line(PREDICT, "predict", MODEL, "new.npz", "-o", "out.csv", folder=tmp_path) == ""
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 3


@pytest.mark.slow
def test_the_namespaces_that_load_late_all_work_and_hold_back_no_gradient():
    assert last_line(LOAD_EVERYTHING) == ""
