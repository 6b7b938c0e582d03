"""One model on two devices, and in two processes."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_lbd  # noqa: F401  registers the models

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.exhaustive
def test_mirrored_strategy(tmp_path, shell):
    shell(tmp_path, sys.executable, HERE / "on_two_devices.py")


@pytest.mark.exhaustive
def test_data_parallel_on_jax(tmp_path, shell, store):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {
        "KERAS_BACKEND": "jax",
        "JAX_PLATFORMS": "cpu",
        "MLFLOW_TRACKING_URI": store.tracking_uri,
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compiling is most of the time
    }

    def start(process):
        command = [sys.executable, HERE / "one_of_two_processes.py", address, str(process)]
        subprocess.run(command, env=shell.environment() | variables, check=True, timeout=900)
        return np.load(tmp_path / f"process_{process}.npz")

    with ThreadPoolExecutor() as pool:
        chief, other = pool.map(start, range(2))
    for name, values in chief.items():
        assert np.isfinite(values).all()
        np.testing.assert_array_equal(values, other[name], name)

    [run] = store.search_runs(["0"])
    assert run.info.status == "FINISHED"
    assert len(store.get_metric_history(run.info.run_id, "val_mutual_information")) == 2
    # Here, on TensorFlow, the same seed gives other masks, so samples agree only on average.
    model = keras.models.load_model(store.download_artifacts(run.info.run_id, "model.keras"))
    np.testing.assert_allclose(model(chief["x"]), chief["unmasked"], atol=1e-5)
    sampled = model.predict_distribution(chief["x"], samples=1000).mean
    np.testing.assert_allclose(sampled, chief["sampled"], atol=0.04)
