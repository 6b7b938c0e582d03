"""What needs TensorFlow says so, and `lbd` runs whichever backend the user has chosen."""

import sys
from pathlib import Path

import keras
import pytest

import keras_lbd
from keras_lbd import cli
from keras_lbd.training.errors import UserError
from keras_lbd.training.libraries import import_tensorflow

TABLE = Path(__file__).parents[1] / "fixtures/0.3.0/vae"


@pytest.fixture
def _without_tensorflow(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)


@pytest.mark.usefixtures("_without_tensorflow")
def test_the_command_and_a_run_name_the_missing_install(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "lacks tensorflow here. Run `pip install .`" in capsys.readouterr().err
    with pytest.raises(ImportError, match=r"`keras_lbd.train` needs TensorFlow"):
        keras_lbd.train()


@pytest.mark.usefixtures("_without_tensorflow")
def test_a_model_of_a_table_says_that_it_needs_tensorflow():
    with pytest.raises(ImportError, match="trained on a table"):
        keras.saving.load_model(TABLE / "model.keras")


def test_a_run_refuses_another_backend(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(UserError, match="KERAS_BACKEND=tensorflow"):
        import_tensorflow()


@pytest.mark.slow
def test_the_command_runs_on_tensorflow_whichever_backend_is_set(tmp_path, shell, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    command = sys.executable, "-c", "from keras_lbd.cli import main; main()"
    shell(tmp_path, *command, "predict", TABLE / "model.keras", TABLE / "data.csv", "-o", "out.csv")
    assert "anomaly_score" in (tmp_path / "out.csv").read_text()
