"""A real tracking server hangs, and later dies, while models train."""

import os
import shutil
import signal
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import keras
import mlflow
import numpy as np
import pytest
import requests

from keras_lbd.models import mlp_classifier
from keras_lbd.training import MlflowLogger
from keras_lbd.training.tracking import writer
from keras_lbd.training.tracking.store import connect

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(60, 3)).astype("float32")
Y = X.argmax(axis=1)


class Server:
    def __init__(self, start, uri):
        self._start, self.uri = start, uri
        self.start()

    def start(self):
        self._process = self._start()
        while self._process.poll() is None:
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.uri}/health", timeout=300)
            time.sleep(0.2)
        raise AssertionError("The server did not start.")

    def send(self, number):
        os.killpg(self._process.pid, number)


@pytest.fixture
def server(tmp_path, monkeypatch, background, port, empty_store):
    (home := tmp_path / "server").mkdir()
    with closing(sqlite3.connect(shutil.copy(empty_store, home))) as database, database:
        database.execute("UPDATE experiments SET artifact_location = 'mlflow-artifacts:/0'")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    command += ["--workers", 1, "--backend-store-uri", "sqlite:///mlflow.db"]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        server = Server(lambda: stack.enter_context(background(home, *command)), uri)
        yield server
        with suppress(ProcessLookupError):
            server.send(signal.SIGKILL)


def steps(run_id, name):
    return [point.step for point in mlflow.MlflowClient().get_metric_history(run_id, name)]


def test_a_fit_goes_on_and_each_point_arrives_once(server, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_LEAST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(writer, "_PAUSE_PER_SECOND_LOST", 0)
    seen = []

    def disturb(epoch, logs):
        if epoch == 1:  # what is sent now is taken later, and so arrives more than once
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
            server.send(signal.SIGSTOP)
        elif epoch == 3:
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
            server.send(signal.SIGCONT)
        elif epoch == 4:
            seen.extend(steps(logger.run_id, "loss"))
            server.send(signal.SIGKILL)

    model, logger = mlp_classifier(3, 3, hidden=[4]), MlflowLogger()
    model.compile(jit_compile=False)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=disturb), logger]
    model.fit(X, Y, epochs=6, callbacks=callbacks, verbose=0)
    assert seen == [0, 1, 2, 3]
    assert "Training goes on" in caplog.text
    kept = Path(caplog.text.split("The model is saved as ")[1].strip().removesuffix("."))
    np.testing.assert_array_equal(keras.saving.load_model(kept)(X), model(X))

    server.start()
    client = connect()
    assert client.get_run(logger.run_id).info.status == "FINISHED"
    assert steps(logger.run_id, "loss") == list(range(6))
    assert {file.path for file in client.list_artifacts(logger.run_id)} == {"model.keras", "plots"}
    assert not kept.parent.exists()
