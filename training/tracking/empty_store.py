"""Makes an empty SQLite store, which takes MLflow seconds. Importing this does not load MLflow."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_lbd.training.workers import in_background

_prepared: list[Callable[[], bytes]] = []


def is_default_store_new() -> bool:
    """Returns whether MLflow would use `mlflow.db` in this folder, and that does not exist yet."""
    return not (Path("mlflow.db").exists() or "MLFLOW_TRACKING_URI" in os.environ)


def prepare() -> None:
    """Starts on the store in the background, so that it is ready when a run needs it."""
    _prepared.append(in_background(_make))


def content() -> bytes:
    """Returns the bytes of the store's file."""
    return _prepared.pop()() if _prepared else _make()


def _make() -> bytes:
    from mlflow import MlflowClient
    from sqlalchemy import Engine, event

    def without_syncing(connection: Any, _: Any) -> None:
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        event.listen(Engine, "connect", without_syncing)  # only a finished file is used
        try:
            MlflowClient(f"sqlite:///{folder}/new.db").search_experiments(max_results=1)
        finally:
            event.remove(Engine, "connect", without_syncing)
        return Path(folder, "new.db").read_bytes()
