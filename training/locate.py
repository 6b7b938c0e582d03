"""Finds the files of the run or export that `RUN` names. It does not load TensorFlow."""

import gc
import json
import re
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import EXPORTED_MODEL
from keras_lbd.training.libraries import packages_hidden
from keras_lbd.training.tracking.empty_store import is_default_store_new

_GIVE_ROWS = "Give it a file of labelled rows that it was not trained on."
_OPTIONAL_FOR_MLFLOW = ("pandas", "pyarrow", "scipy")  # as in its own `mlflow-skinny`


@dataclass(frozen=True)
class ModelFile:
    """A `.keras` file, and if it is a run's, that run's id, name and test metrics."""

    path: Path
    run_id: str | None = None
    run_name: str = ""
    metrics: dict[str, float] = field(default_factory=dict)


def locate_model(run: str | Path, folder: Path) -> ModelFile:
    """Finds the file of an export, or copies that of a run into `folder`."""
    path = Path(run).expanduser()
    if (path / EXPORTED_MODEL).is_file():
        return ModelFile(_checked_zip(path / EXPORTED_MODEL, str(path / EXPORTED_MODEL)))
    if path.suffix == ".keras" and path.is_file():
        return ModelFile(_checked_zip(path, str(path)))
    if path.is_dir() and run != "latest":
        raise UserError(f"{path} holds no {EXPORTED_MODEL}. Name a folder that `lbd export` wrote.")
    if path.suffix.lower() in (".onnx", ".tflite"):
        raise UserError(f"{path} is for its own runtime. Name the run, or an exported folder.")
    from keras_lbd.training.tracking import store

    client = store.connect()
    found = store.find_run(client, str(run))
    with store.downloaded(client, found, store.MODEL_FILE) as copy:
        _checked_zip(copy, f"The model of run {found.info.run_id[:8]}")
        kept = Path(shutil.move(copy, folder))
    return ModelFile(kept, found.info.run_id, found.info.run_name, store.test_metrics(found))


def locate_in_worker(run: str, folder: Path) -> ModelFile:
    """Does what `locate_model` does, but sooner, in a process that will do nothing else."""
    gc.disable()
    with packages_hidden(_OPTIONAL_FOR_MLFLOW):
        import mlflow  # noqa: F401
    return locate_model(run, folder)


def is_likely_in_store(run: str) -> bool:
    """Returns whether a store exists and `run` looks like a run's name, without loading MLflow."""
    is_named = re.fullmatch(r"latest|[0-9a-f]+|(models|runs):/.+", run)
    return bool(is_named) and not is_default_store_new() and not Path(run).exists()


def _checked_zip(path: Path, name: str) -> Path:
    """Refuses a truncated file, which Keras would report as missing."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{name} is damaged: it is cut short, or is no .keras file. Copy or export it again, "
            "or train it again."
        )
    return path


def stored_explanation(run: str | None) -> dict[str, Any]:
    """Returns the explanation that the run measured on its test rows."""
    if run is None or (run != "latest" and Path(run).expanduser().exists()):
        raise UserError(f"A model outside MLflow keeps no test rows to explain it on. {_GIVE_ROWS}")
    from keras_lbd.training.tracking import store  # MLflow is slow to import

    client = store.connect()
    found = store.find_run(client, run)
    if all(x.path != store.EXPLANATION_FILE for x in client.list_artifacts(found.info.run_id)):
        raise UserError(f"Run {found.info.run_id[:8]} kept no explanation. {_GIVE_ROWS}")
    with store.downloaded(client, found, store.EXPLANATION_FILE) as copy:
        return json.loads(copy.read_bytes())
