"""Finds the model that `RUN` names, without waiting for TensorFlow."""

import os
import re
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import EXPORTED_MODEL


@dataclass(frozen=True)
class Located:
    """A `.keras` file, and if it is a run's, that run's id, name and test metrics."""

    path: Path
    run_id: str | None = None
    run_name: str = ""
    metrics: dict[str, float] = field(default_factory=dict)


def locate_model(run: str | Path, folder: Path) -> Located:
    """Finds the file of an export, or copies that of a run into `folder`."""
    path = Path(run).expanduser()
    if (path / EXPORTED_MODEL).is_file():
        return Located(_whole(path / EXPORTED_MODEL, str(path / EXPORTED_MODEL)))
    if path.suffix == ".keras" and path.is_file():
        return Located(_whole(path, str(path)))
    if path.is_dir() and run != "latest":
        raise UserError(f"{path} holds no {EXPORTED_MODEL}. Name a folder that `lbd export` wrote.")
    if path.suffix.lower() in (".onnx", ".tflite"):
        raise UserError(f"{path} is for its own runtime. Name the run, or an exported folder.")
    from keras_lbd.training.tracking import store

    client = store.connect()
    found = store.find_run(client, str(run))
    with store.downloaded(client, found, store.MODEL_FILE) as copy:
        _whole(copy, f"The model of run {found.info.run_id[:8]}")
        kept = Path(shutil.move(copy, folder))
    return Located(kept, found.info.run_id, found.info.run_name, store.test_metrics(found))


def is_likely_in_store(run: str) -> bool:
    """Says, without loading MLflow, whether there is a store, and `run` is named as a run is."""
    has_store = Path("mlflow.db").exists() or "MLFLOW_TRACKING_URI" in os.environ
    is_named = re.fullmatch(r"latest|[0-9a-f]+|(models|runs):/.+", run)
    return has_store and bool(is_named) and not Path(run).exists()


def _whole(path: Path, name: str) -> Path:
    """Keras would call a file that was cut short missing."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{name} is damaged: it is cut short, or is no .keras file. Copy or export it again, "
            "or train it again."
        )
    return path
