import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

MODEL = Path(__file__).parents[1] / "fixtures/0.3.0/pruned/both_ways.keras"
SCRIPT = """
import sys
from keras_lbd.cli.app import app
app(sys.argv[1:], standalone_mode=False)
slow = {"mlflow", "sklearn", "scipy.stats", "scipy.optimize", "jax", "matplotlib"}
print(*slow & sys.modules.keys())
"""


@pytest.mark.slow
def test_predicting_loads_nothing_that_only_training_needs(tmp_path):
    np.savez(tmp_path / "new.npz", x=np.zeros((2, 4, 4, 3), "uint8"))
    command = [sys.executable, "-c", SCRIPT, "predict", MODEL, "new.npz", "--output", "out.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 3
    assert done.stdout.splitlines()[-1] == ""
