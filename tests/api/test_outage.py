"""A real tracking server that keeps the artifacts takes a whole run, and hangs and dies."""

import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import keras
import mlflow
import numpy as np
import pandas as pd
import pytest
import requests

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.models import mlp_classifier
from keras_lbd.training import MlflowLogger
from keras_lbd.training.tracking import writer
from keras_lbd.training.tracking.store import connect, read_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals"),
]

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


@pytest.mark.exhaustive
def test_a_whole_run_goes_through_the_server_and_holds_no_path(
    server, tmp_path, monkeypatch, make_houses
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (private := tmp_path / "secret_project").mkdir()
    data, test = private / "houses.csv", private / "later.csv"
    make_houses(150)[["Area (m²)", "town", "price"]].to_csv(data, index=False)
    make_houses(30, seed=1)[["Area (m²)", "town", "price"]].to_csv(test, index=False)
    quick = {"epochs": 1, "folds": 1, "hidden": "4", "baselines": False, "explain": False}
    trained = keras_lbd.train(data, "price", test=test, verbose=False, **quick)
    assert not any(Path("mlruns/unfinished").iterdir())

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    client = mlflow.MlflowClient()
    run = client.get_run(trained.run_id)
    assert run.info.status == "FINISHED"
    assert run.info.artifact_uri.startswith("mlflow-artifacts:/")
    assert keras_lbd.load("latest").run_id == trained.run_id
    assert [read_config("latest")[name] for name in ("data", "test")] == [str(data), str(test)]

    expected = trained.predict(test)["prediction"]
    app(["predict", "latest", str(test), "--output", "out.csv"], standalone_mode=False)
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], expected, rtol=1e-4)
    logged = client.get_logged_model(run.outputs.model_outputs[0].model_id)
    for uri in (logged.model_uri, f"runs:/{trained.run_id}/model"):
        served = mlflow.pyfunc.load_model(uri).predict(pd.read_csv(test).drop(columns="price"))
        np.testing.assert_allclose(served["prediction"], expected, rtol=1e-4)

    files = [x for x in (tmp_path / "server/mlartifacts").rglob("*") if x.is_file()]
    assert {"MLmodel", "config.json", "report.html", "model.keras"} <= {x.name for x in files}
    contents = {str(file): file.read_bytes() for file in files}
    contents |= {"run": repr(run.to_dictionary()).encode(), "model": repr(logged).encode()}
    folders = (
        private.name,
        f"{tempfile.gettempdir()}/",
        f"{sys.prefix}/",
        str(Path(__file__).parent),
    )
    assert not [(name, x) for name in contents for x in folders if x.encode() in contents[name]]


@pytest.mark.exhaustive
def test_a_fit_goes_on_and_each_point_arrives_once(server, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_MIN_PAUSE_SECONDS", 0)
    monkeypatch.setattr(writer, "_PAUSE_PER_SECOND_LOST", 0)
    monkeypatch.setattr(writer, "_SECONDS_BETWEEN_EPOCH_DELIVERIES", 0)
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
