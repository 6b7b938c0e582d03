"""Finds the model that `RUN` names, without waiting for TensorFlow."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import EXPORTED_MODEL

if TYPE_CHECKING:
    from mlflow.entities import Run


@contextmanager
def model_file(run: str | Path) -> Iterator[tuple[Path, "Run | None"]]:
    """The `.keras` file of an export or a run (its id, a prefix, or `latest`), and that run."""
    path = Path(run).expanduser()
    if (path / EXPORTED_MODEL).is_file():
        yield _whole(path / EXPORTED_MODEL, str(path / EXPORTED_MODEL)), None
    elif path.suffix == ".keras" and path.is_file():
        yield _whole(path, str(path)), None
    elif path.is_dir() and run != "latest":
        raise UserError(f"{path} holds no {EXPORTED_MODEL}. Name a folder that `lbd export` wrote.")
    else:
        from keras_lbd.training.tracking import store

        client = store.connect()
        found = store.find_run(client, str(run))
        with store.downloaded(client, found, store.MODEL_FILE) as copy:
            yield _whole(copy, f"The model of run {found.info.run_id[:8]}"), found


def _whole(path: Path, name: str) -> Path:
    """Keras would call a file that was cut short missing."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{name} is damaged: it is cut short, or is no .keras file. Copy or export it again, "
            "or train it again."
        )
    return path
