"""A run's folder on this machine, which holds its writes until the store has taken them."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from keras_lbd.training.files import replacing, writing_to
from keras_lbd.training.tracking import database
from keras_lbd.training.tracking.delivery import (
    Delivery,
    MissingLibraryError,
    briefly,
    failure,
    store_address,
    uninterrupted,
)

FORMAT_VERSION = 1

_MAX_WRITES_TOGETHER = 200
_MAX_FAILURES = 3
_REFUSALS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "BAD_REQUEST", "RESOURCE_ALREADY_EXISTS")

log = logging.getLogger("keras_lbd")


def unfinished_folder() -> Path:
    """Returns the folder of outboxes: beside a SQLite store, or else in the current folder."""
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
        refused: A folder with the files of the writes that were given up.
    """

    def __init__(self, folder: Path, wait: float = 0) -> None:
        """Locks `folder`, which is named after the run.

        Raises `Timeout` if another process holds it.
        """
        self.folder, self.run_id = folder, folder.stem
        self.running, self.checkpoints = folder / "running", folder / "checkpoints"
        self.refused, self.is_deleted = folder / "refused", False
        self._lock = FileLock(folder / "lock", thread_local=False)
        self._lock.acquire(timeout=wait)
        self._last = max((int(entry.stem) for entry in self.waiting()), default=0)

    def waiting(self) -> list[Path]:
        """Returns the writes that the store has not taken, oldest first."""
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
        """Works as `post`, and adds the files that the block writes to the yielded folder."""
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

    def deliver(self, client: MlflowClient, is_last_try: bool = False) -> str | None:
        """Sends the writes in order. Returns why, if one is still waiting.

        If the store is away, all wait. A write that fails by itself holds up no other. It is given
        up at once if it is refused, and else after the last tries of a few commands.
        One that needs a missing library waits until that is installed.
        """
        problem = None
        try:
            self._deliver_metrics_together(client)
        except Exception as error:  # if the store is there, they are tried one by one, below
            if _run_state(client, self.run_id, error) == "unknown":
                return failure(error)
        for path in self.waiting():
            try:
                entry = json.loads(path.read_bytes())
                if entry["format_version"] > FORMAT_VERSION:
                    return "They were written by a newer keras-lbd."
                delivery = Delivery(client, self.run_id, path.with_suffix(""))
                getattr(delivery, entry["kind"])(**entry["arguments"])
            except Exception as error:  # each kind of artifact store has errors of its own
                state = _run_state(client, self.run_id, error)
                if state == "unknown":
                    return failure(error)
                if state == "deleted":
                    self.give_up_all()
                    return None
                if isinstance(error, MissingLibraryError | ImportError) or not (
                    _is_hopeless(error)
                    or (is_last_try and self._count_failure(path) >= _MAX_FAILURES)
                ):
                    problem = failure(error)
                    continue
                kept = self._set_aside(path)
                log.warning(
                    f"MLflow refused a write to run {self.run_id[:8]}. {failure(error)}{kept}"
                )
            path.unlink()
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        return problem

    def give_up_all(self) -> None:
        """Empties the outbox of a run that was deleted. Its files are kept."""
        for path in self.waiting():
            self._set_aside(path)
            path.unlink()
        if not self.is_deleted:
            log.warning(
                f"Run {self.run_id[:8]} was deleted. What files it has go to {self.folder}."
            )
        self.is_deleted = True

    def is_waiting(self, kind: str) -> bool:
        """Returns whether a write of that kind is waiting."""
        return any(f'"kind": "{kind}"' in path.read_text() for path in self.waiting())

    def close(self) -> None:
        """Lets go of the folder, and removes it if nothing in it is needed."""
        kept = (self.running, self.checkpoints, self.refused)
        is_needed = self.waiting() or any(path.exists() for path in kept)
        self._lock.release()
        if not is_needed:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _deliver_metrics_together(self, client: MlflowClient) -> None:
        """Sends the metrics that are first in line in one request, which saves most of the time."""
        paths = self.waiting()[:_MAX_WRITES_TOGETHER]
        entries = (json.loads(path.read_bytes()) for path in paths)
        wanted = FORMAT_VERSION, "metrics"
        first = list(takewhile(lambda x: (x["format_version"], x["kind"]) == wanted, entries))
        if len(first) > 1:
            Delivery(client, self.run_id, self.folder).all_metrics([x["arguments"] for x in first])
            for path in paths[: len(first)]:
                path.unlink()

    def _count_failure(self, path: Path) -> int:
        entry = json.loads(path.read_bytes())
        entry["failures"] = entry.get("failures", 0) + 1
        with replacing(path) as draft:
            draft.write_text(json.dumps(entry))
        return entry["failures"]

    def _set_aside(self, path: Path) -> str:
        """Keeps the files of a write that is given up, and says where."""
        if not (files := path.with_suffix("")).exists():
            return ""
        shutil.copytree(files, self.refused / files.name, dirs_exist_ok=True)
        shutil.rmtree(files)
        return f" Its files are kept in {self.refused / files.name}."

    def _next(self) -> Path:
        return self.folder / f"{self._last + 1:09}"


def is_held(run_id: str) -> bool:
    """Returns whether a live process holds the run's folder."""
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
        state = _run_state(client, outbox.run_id, is_ours=_was_for_this_store(folder))
        if state == "unknown":
            return
        if state == "deleted":
            outbox.give_up_all()
            outbox.running.unlink(missing_ok=True)
            return
        had_writes, run = bool(outbox.waiting()), outbox.run_id[:8]
        if reason := outbox.deliver(client, is_last_try=True):
            log.warning(f"Writes to run {run} are still waiting in {folder}. {reason}")
        elif had_writes and not outbox.refused.exists():
            log.info(f"Delivered what run {run} could not log at the time.")
        if outbox.running.exists() and client.get_run(outbox.run_id).info.status == "RUNNING":
            client.set_terminated(outbox.run_id, "KILLED", last_active)
            log.info(f"The process of run {run} has died, so the run is now marked as killed.")
        outbox.running.unlink(missing_ok=True)
    finally:
        outbox.close()


def mark_store(folder: Path) -> None:
    """Notes which store a run's folder is for, since one folder may log to several."""
    (folder / "store").write_text(_store_name(), encoding="utf-8")


def _was_for_this_store(folder: Path) -> bool:
    return (folder / "store").exists() and (folder / "store").read_text("utf-8") == _store_name()


def _store_name() -> str:
    file = database.current_file()
    return file.name if file else store_address()  # a SQLite store may move with the folder


def _run_state(
    client: MlflowClient, run_id: str, error: Exception | None = None, is_ours: bool = True
) -> str:
    """Returns `active` or `deleted`, or `unknown` if the store is away or is another one."""
    if "timeout" in str(error).lower() and isinstance(error, MlflowException):
        return "unknown"  # asking again would only wait as long
    try:
        with briefly():
            return client.get_run(run_id).info.lifecycle_stage
    except Exception as failed:
        is_gone = getattr(failed, "error_code", "") == "RESOURCE_DOES_NOT_EXIST"
        return "deleted" if is_gone and is_ours else "unknown"


def _is_hopeless(error: Exception) -> bool:
    """Returns whether the store refused the write itself, or its entry is damaged."""
    is_damaged = isinstance(error, json.JSONDecodeError)
    return is_damaged or getattr(error, "error_code", "") in _REFUSALS


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*.json"))
