"""A run's folder on this machine, which holds its writes until the store has taken them."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from keras_lbd.training.files import replacing, writing_to
from keras_lbd.training.tracking import database
from keras_lbd.training.tracking.delivery import Delivery, briefly, failure
from keras_lbd.training.tracking.interrupts import uninterrupted

FORMAT_VERSION = 1

log = logging.getLogger("keras_lbd")


def unfinished_folder() -> Path:
    """Beside a SQLite store, so that it moves with it; for any other, in the current folder."""
    file = database.current_file()
    home = file.parent if file else Path.cwd()
    if not os.access(home, os.W_OK):
        home = Path(tempfile.gettempdir(), "keras-lbd")
    return home / database.ARTIFACTS_FOLDER / "unfinished"


class Outbox:
    """Numbered JSON files, each a write, with the files that it carries in a folder beside it.

    One process holds it at a time. The system ends the hold when that process dies, which is how
    a killed run is told from a live one.

    Attributes:
        running: A file that exists while the holder owes the run its final status.
        checkpoints: A folder that outlasts the writes, until the run has finished.
    """

    def __init__(self, folder: Path, wait: float = 0) -> None:
        """`folder` is named after the run. Raises `Timeout` if another holds it."""
        self.folder, self.run_id = folder, folder.stem
        self.running, self.checkpoints = folder / "running", folder / "checkpoints"
        self._lock = FileLock(folder / "lock", thread_local=False)
        self._lock.acquire(timeout=wait)
        self._last = max((int(entry.stem) for entry in self.waiting()), default=0)

    def waiting(self) -> list[Path]:
        """The writes that the store has not taken, oldest first."""
        return _entries(self.folder)

    @uninterrupted()
    def post(self, kind: str, **arguments: Any) -> None:
        """Adds a call of `Delivery`'s method `kind`."""
        entry = {"format_version": FORMAT_VERSION, "kind": kind, "arguments": arguments}
        with replacing(self._next().with_suffix(".json")) as draft:
            draft.write_text(json.dumps(entry))
        self._last += 1

    @contextmanager
    def post_files(self, kind: str, **arguments: Any) -> Iterator[Path]:
        """The same, with the files that the block puts in the folder that it is given."""
        files = self._next()
        shutil.rmtree(files, ignore_errors=True)  # what a killed process began
        try:
            with writing_to(self.folder):
                files.mkdir()
                yield files
        except BaseException:
            shutil.rmtree(files, ignore_errors=True)
            raise
        self.post(kind, **arguments)

    def deliver(self, client: MlflowClient) -> str | None:
        """Sends the writes in order. Returns why, if one could not be sent."""
        for path in self.waiting():
            files = path.with_suffix("")
            try:
                entry = json.loads(path.read_bytes())
                if entry["format_version"] > FORMAT_VERSION:
                    return "They were written by a newer keras-lbd."
                getattr(Delivery(client, self.run_id, files), entry["kind"])(**entry["arguments"])
            except Exception as error:  # each kind of artifact store has errors of its own
                is_refused = getattr(error, "error_code", "") == "INVALID_PARAMETER_VALUE"
                if files.exists() or not is_refused:
                    return failure(error)
                log.warning(f"MLflow refused a write to run {self.run_id[:8]}: {error}")
            path.unlink()
            shutil.rmtree(files, ignore_errors=True)
        return None

    def close(self) -> None:
        """Lets go of the folder, and removes it if nothing in it is needed."""
        is_needed = self.waiting() or self.running.exists() or self.checkpoints.exists()
        self._lock.release()
        if not is_needed:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _next(self) -> Path:
        return self.folder / f"{self._last + 1:09}"


def is_held(run_id: str) -> bool:
    """Whether a live process holds the run's folder."""
    try:
        Outbox(unfinished_folder() / run_id, wait=1).close()
    except Timeout:
        return True
    return False


def catch_up(client: MlflowClient) -> None:
    """Delivers what ended processes left for this store, and marks the runs that were killed."""
    for folder in unfinished_folder().glob("*"):
        if _entries(folder) or (folder / "running").exists():
            # It is in use, or is for another store, or is not ours to change.
            with suppress(Timeout, MlflowException, OSError):
                _catch_up(client, folder)


def _catch_up(client: MlflowClient, folder: Path) -> None:
    last_active = int(folder.stat().st_mtime * 1000)
    outbox = Outbox(folder)
    try:
        with briefly():
            client.get_run(outbox.run_id)
        had_writes, run = bool(outbox.waiting()), outbox.run_id[:8]
        if reason := outbox.deliver(client):
            log.warning(f"Writes to run {run} are still waiting in {folder}. {reason}")
            return
        if had_writes:
            log.info(f"Delivered what run {run} could not log at the time.")
        if outbox.running.exists() and client.get_run(outbox.run_id).info.status == "RUNNING":
            client.set_terminated(outbox.run_id, "KILLED", last_active)
            log.info(f"The process of run {run} has died, so the run is now marked as killed.")
        outbox.running.unlink(missing_ok=True)
    finally:
        outbox.close()


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*.json"))
