import os
import subprocess
import sys
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):  # two workers share two cores
    os.environ.setdefault(name, "1")
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
    os.environ.pop(name, None)


def _seed_everything():
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _seeded_module():
    """Gives a file's shared models the same first weights, whichever file ran before it."""
    _seed_everything()


@pytest.fixture(autouse=True)
def _seeded_test():
    """Gives a test's models the same first weights and masks in every run."""
    _seed_everything()


@pytest.fixture(autouse=True)
def _tensors_as_on_a_gpu(monkeypatch):
    """On PyTorch, fails where our code hands a tensor to NumPy, which works only on a CPU."""
    import keras

    if keras.backend.backend() != "torch":
        return
    import torch

    to_array = torch.Tensor.__array__

    def checked(tensor, *args, **kwargs):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(
            ("numpy", "scipy", "optree", "keras.src.tree")
        ):
            frame = frame.f_back
        assert not frame.f_globals["__name__"].startswith("keras_lbd"), "Use `keras.ops` here."
        return to_array(tensor.detach(), *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "__array__", checked)


def _environment():
    """As a user's shell has it: `lbd` on the path, and nothing set that quietens the libraries."""
    unset = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "TF_CPP_MIN_LOG_LEVEL")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    path = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    return environment | {"PATH": path, "COLUMNS": "160"}


@pytest.fixture(scope="session")
def shell():
    """Runs a command in a folder, and by default insists that it succeeds."""

    def run(folder, *command, expect=0):
        done = subprocess.run(
            list(map(str, command)), cwd=folder, env=_environment(), capture_output=True, text=True
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    run.environment = _environment
    return run


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A store's schema takes seconds to create, so tests copy this one."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@contextmanager
def _store_in(folder, empty_store):
    import shutil
    import sqlite3

    import mlflow

    path = shutil.copy(empty_store, folder)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [str(folder / "mlruns")])
    with chdir(folder):
        mlflow.set_tracking_uri(f"sqlite:///{path}")
        yield mlflow.MlflowClient()
        while mlflow.active_run():
            mlflow.end_run()
        mlflow.set_tracking_uri(None)


@pytest.fixture
def store(tmp_path, empty_store):
    """A real, empty MLflow store in the test's own folder, and a client of it."""
    with _store_in(tmp_path, empty_store) as client:
        yield client


@pytest.fixture(scope="module")
def module_store(tmp_path_factory, empty_store):
    """The same for a whole file, whose tests share a run. They must not use `store` too."""
    with _store_in(tmp_path_factory.mktemp("runs"), empty_store) as client:
        yield client


@pytest.fixture(scope="session")
def make_houses():
    """Made-up houses, whose price is log-normal around a known function of their columns."""

    def make(rows, seed=0):
        import pandas as pd

        random = np.random.default_rng(seed)
        area = random.uniform(30, 200, rows).round(1)
        town = random.choice(["North", "South", "Ümlaut"], rows)
        garden = random.random(rows) < 0.5
        sold = np.datetime64("2020-01-01") + random.integers(0, 1000, rows)
        log_price = 11 + area / 100 + 0.5 * (town == "North") + 0.2 * garden
        return pd.DataFrame(
            {
                "id": np.arange(rows),
                "Area (m²)": np.where(random.random(rows) < 0.03, np.nan, area),
                "town": town,
                "garden": np.where(garden, "yes", "no"),
                "sold": sold.astype(str),
                "seed": random.normal(size=rows).round(3),
                "price": np.exp(log_price + random.normal(0, 0.1, rows)).round(),
            }
        )

    return make
