"""Stores a trained model: the `.keras` file, the SavedModel, and an MLflow model that serves it."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import keras
import mlflow
from mlflow.models import Model

from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.export import read_manifest
from keras_lbd.training.exporting import write_export
from keras_lbd.training.files import EXPORTED_MODEL
from keras_lbd.training.libraries import environment
from keras_lbd.training.tracking import serving, store
from keras_lbd.training.tracking.writer import RunWriter, Writer, shortened, tag_value

_NO_PROJECT_FILES = {"MLFLOW_UV_AUTO_DETECT": "false", "MLFLOW_LOG_UV_FILES": "false"}


def log_model_file(writer: Writer, model: keras.Model, folder: str = "") -> None:
    """Logs the file that `lbd predict`, `evaluate` and `export` start from."""
    tags = {store.MODEL_TAG: "true"} if isinstance(model, Predictor) and not folder else {}
    with writer.files("artifacts", folder=folder or None, tags=tags) as files:
        model.save(files / store.MODEL_FILE)
        writer.keep_model(files / store.MODEL_FILE)


def log_servable(writer: RunWriter, model: Predictor, name: str, tags: Mapping[str, str]) -> None:
    """Logs the export and an MLflow model that serves it, after `log_model_file`."""
    name = shortened(re.sub(r"[^\w-]+", "_", name))  # MLflow allows few other characters
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, store.SAVED_MODEL_FOLDER)
        write_export(model, folder, saved=writer.model_file)
        with writer.files("artifacts", folder=store.SAVED_MODEL_FOLDER, tags={}) as files:
            shutil.copytree(folder, files, dirs_exist_ok=True)
        (folder / EXPORTED_MODEL).unlink()  # serving has no use for it
        config = serving.config_of(model)
        signature = serving.signature_of(model, config, read_manifest(folder)["returns"])
        words = serving.description_of(model, writer.run_id, signature)
        tags = {**tags, "task": model.metadata.get("task", "own"), store.DESCRIPTION_TAG: words}
        tags = {key: tag_value(value) for key, value in tags.items()}
        # MLflow would copy the lock file and `pyproject.toml` of whatever project the user is in.
        with writer.files("model", name=name, tags=tags) as files, environment(_NO_PROJECT_FILES):
            mlflow.pyfunc.save_model(
                files,
                python_model=str(serving.write_code(Path(scratch))),
                artifacts={"saved_model": str(folder)},
                model_config=config,
                signature=signature,
                input_example=serving.example_of(model),
                pip_requirements=[f"{each}=={version(each)}" for each in ("tensorflow", "pandas")],
            )
            _forget_sources(files)


def _forget_sources(folder: Path) -> None:
    """Removes from `MLmodel` the paths that its files were copied from, which loading ignores."""
    description = Model.load(folder)
    flavor = description.flavors[mlflow.pyfunc.FLAVOR_NAME]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    description.save(folder / "MLmodel")
