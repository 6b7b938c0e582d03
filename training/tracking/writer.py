"""Writes to a run in a way that an outage of the store neither stops nor loses."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.request import url2pathname

from filelock import Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import writing_to
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.delivery import MODEL_URI_TAG, briefly
from keras_lbd.training.tracking.outbox import Outbox, log, mark_store, unfinished_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_NAME, _MAX_PARAM_VALUE, _MAX_TAG_VALUE = 250, 6000, 5000
_MAX_FILE_NAME = 60  # of up to four bytes each
_MIN_PAUSE_SECONDS = 5
_SECONDS_BETWEEN_EPOCH_DELIVERIES = 2
_PAUSE_PER_SECOND_LOST = 10  # so a server that hangs costs training a tenth of its time at most


class Writer:
    """The interface for logging to a run. This base class discards everything."""

    run_id = ""
    client: MlflowClient
    unused_params: Collection[str] = ()  # settings that have no effect, and so are not logged

    def __init__(self) -> None:
        self.logged: dict[str, dict[int, float]] = {}  # by name and step, before a resume
        self._written: dict[str, dict[int, float]] = defaultdict(dict)  # the same, since then
        self._keys: dict[tuple[str, str], str] = {}  # the name that took each key, by kind and key

    def metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Logs in one batch."""
        values = {self._key("metric", name): float(value) for name, value in metrics.items()}
        values = {name: v for name, v in values.items() if step not in self.logged.get(name, ())}
        self._post_metrics(values, step)

    def history(self) -> dict[str, dict[int, float]]:
        """Returns each metric's values by step, with those from before a resume."""
        keys = {**self.logged, **self._written}
        return {key: self.logged.get(key, {}) | self._written.get(key, {}) for key in keys}

    def repeat(self, keys: Collection[str], step: int, at: int) -> None:
        """Logs again, at the step `at`, the values that these keys of `history` have at `step`."""
        each = ((key, points) for key, points in self.history().items() if key in keys)
        if values := {key: x[step] for key, x in each if step in x and at not in x}:
            self._post_metrics(values, at)

    def params(self, params: Mapping[str, Any]) -> None:
        """Logs those that the run does not have yet."""
        texts = {name: _storable(str(value))[:_MAX_PARAM_VALUE] for name, value in params.items()}
        self._post("params", values={self._key("param", name): x for name, x in texts.items()})

    def tags(self, tags: Mapping[str, str]) -> None:
        """Sets tags on the run."""
        self._post(
            "tags", values={self._key("tag", name): tag_value(x) for name, x in tags.items()}
        )

    def inputs(self, datasets: Mapping[str, Mapping[str, str]]) -> None:
        """Logs the fields of MLflow's `Dataset`, by what the rows were used for."""
        self._post("inputs", datasets=datasets)

    def documents(self, documents: Mapping[str, Any]) -> None:
        """Logs JSON values, by file name."""
        with self.files("artifacts", folder=None, tags={}) as folder:
            for name, document in documents.items():
                (folder / name).write_text(json.dumps(document, indent=2, default=str))

    def figures(self, figures: Mapping[str, "Figure"], prefix: str = "") -> dict[str, bytes]:
        """Logs each as `plots/NAME.png`, and returns the plots."""
        with self.files("artifacts", folder=f"{prefix}plots", tags={}) as folder:
            files = {name: folder / f"{_file_name(name)}.png" for name in figures}
            for name, figure in figures.items():
                figure.savefig(files[name], format="png")
            return {name: file.read_bytes() for name, file in files.items()}

    def text(self, name: str, text: str) -> None:
        """Logs one file."""
        with self.files("artifacts", folder=None, tags={}) as folder:
            (folder / name).write_text(text, encoding="utf-8")

    @contextmanager
    def files(self, kind: str, **arguments: Any) -> Iterator[Path]:
        """Yields a folder to fill, which is then passed to the method `kind` of `Delivery`."""
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Wraps an epoch's writes. Those of short epochs go to the store many at a time."""
        yield

    def keep_model(self, file: Path) -> None:
        """Keeps a copy of a `.keras` file on this machine until the store has the whole run."""

    def end(self, status: str | None) -> None:
        """Lets go of the run, and returns it any final status, unless it is someone else's."""

    def _post_metrics(self, values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            self._written[key][step] = value
        self._post("metrics", values=values, time=_now(), step=step)

    def _key(self, kind: str, name: str) -> str:
        """Returns a valid key that no other name has. One invalid key would lose its batch."""
        candidate = name
        while self._keys.setdefault((kind, key := metric_name(candidate)), name) != name:
            candidate += "_"  # two classes, such as + and ?, may be cleaned alike
        return key

    def _post(self, kind: str, **arguments: Any) -> None:
        pass


class RunWriter(Writer):
    """Puts each write in an outbox on disk, and delivers it at once if the store will take it.

    Args:
        client: Of the run's store.
        run_id: An existing run.
        owns_run: Whether the run ends with this writer. One run can have only one such writer.
    """

    def __init__(self, client: MlflowClient, run_id: str, owns_run: bool = True) -> None:
        super().__init__()
        self.run_id, self.client, self._owns_run = run_id, client, owns_run
        self._next_attempt = self._next_epoch_delivery = 0.0
        self._is_in_epoch = False
        self._problem: str | None = None
        folder = unfinished_folder() / (run_id if owns_run else f"{run_id}.{uuid.uuid4().hex[:8]}")
        with writing_to(folder):
            try:
                self._outbox = Outbox(folder, wait=1)
            except Timeout:
                raise UserError(f"Run {run_id[:8]} is still training. Stop it first.") from None
            mark_store(folder)
            if owns_run:
                self._outbox.running.touch()
        self.checkpoints, self.model_file = self._outbox.checkpoints, folder / store.MODEL_FILE

    @property
    def is_delivered(self) -> bool:
        """Whether the store has all of the run's files, and every other write so far."""
        return not (self.is_waiting or self._outbox.refused.exists())

    @property
    def is_waiting(self) -> bool:
        """Whether any write is still to be tried."""
        return bool(self._outbox.waiting())

    @property
    def has_ended(self) -> bool:
        """Whether the store has taken the status that `end` gave."""
        return not self._outbox.is_waiting("status")

    @contextmanager
    def files(self, kind: str, **arguments: Any) -> Iterator[Path]:
        with self._outbox.post_files(kind, **arguments) as folder:
            yield folder
        self._deliver_if_due()

    def keep_model(self, file: Path) -> None:
        shutil.copyfile(file, self.model_file)

    def model_uri(self) -> str | None:
        """Returns the URI of the run's MLflow model, once that has been delivered."""
        with suppress(MlflowException), briefly():
            return self.client.get_run(self.run_id).data.tags.get(MODEL_URI_TAG)
        return None

    def local_file(self, artifact: str) -> Path | None:
        """Returns the path of one of the run's artifacts, if the store keeps it on this machine."""
        with suppress(MlflowException, OSError), briefly():
            root = self.client.get_run(self.run_id).info.artifact_uri
            path = Path(url2pathname(root.removeprefix("file://")), artifact)
            return _relative_if_possible(path) if path.is_file() else None
        return None

    def end(self, status: str | None) -> None:
        try:
            if self._owns_run and status:
                with suppress(UserError):  # on a full disk, the run is later noticed as killed
                    self._outbox.post("status", status=status, time=_now())
                    self._outbox.running.unlink()
            if status == "FINISHED":
                shutil.rmtree(self.checkpoints, ignore_errors=True)
            if problem := self._outbox.deliver(self.client, is_last_try=True):
                model = f" The model is saved as {self.model_file}." * self.model_file.exists()
                log.warning(
                    f"{problem} The rest of run {self.run_id[:8]} waits in {self._outbox.folder}. "
                    "The next `lbd` command in this folder that reaches the store delivers it, "
                    f"such as `lbd ui`.{model}"
                )
        finally:
            self._outbox.close()

    @contextmanager
    def epoch(self) -> Iterator[None]:
        self._is_in_epoch = True
        try:
            yield
        finally:
            self._is_in_epoch = False
        if time.monotonic() >= self._next_epoch_delivery:
            self._deliver_if_due()
            self._next_epoch_delivery = time.monotonic() + _SECONDS_BETWEEN_EPOCH_DELIVERIES

    def _post(self, kind: str, **arguments: Any) -> None:
        self._outbox.post(kind, **arguments)
        if not self._is_in_epoch:
            self._deliver_if_due()

    def _deliver_if_due(self) -> None:
        if (started := time.monotonic()) < self._next_attempt:
            return
        earlier, self._problem = self._problem, self._outbox.deliver(self.client)
        if self._problem:
            pause = (time.monotonic() - started) * _PAUSE_PER_SECOND_LOST
            self._next_attempt = time.monotonic() + max(pause, _MIN_PAUSE_SECONDS)
        if self._problem and not earlier:
            log.warning(f"{self._problem} Training goes on, and what it logs is kept for later.")
        elif earlier and not self._problem:
            log.info("The MLflow store is back, and has all that it missed.")


def metric_name(name: str) -> str:
    """Returns `name` as MLflow allows it on every system, for a metric, a param or a tag."""
    parts = (re.sub(r"[^\w\- .]", "_", part).strip(". ") or "_" for part in name.split("/"))
    cleaned = "/".join(parts)
    return cleaned if len(cleaned) <= _MAX_NAME else _with_digest(cleaned, name, _MAX_NAME)


def shortened(name: str) -> str:
    """Cuts the name of a run or a model to a length that every store takes."""
    name = _storable(name)
    return name if len(name) <= _MAX_NAME else _with_digest(name, name, _MAX_NAME)


def tag_value(value: str) -> str:
    """Returns as much of a tag's value as every store takes."""
    return _storable(value)[:_MAX_TAG_VALUE]


def _file_name(name: str) -> str:
    """Returns a safe file name for a plot, whose name may hold a column's long or odd name."""
    cleaned = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", _storable(name))
    is_fit = cleaned == name and len(name) <= _MAX_FILE_NAME
    return name if is_fit else _with_digest(cleaned, name, _MAX_FILE_NAME)


def _with_digest(cleaned: str, original: str, length: int) -> str:
    """Cuts a name, and ends it with a digest so that names with the same start stay apart."""
    digest = hashlib.sha256(original.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{cleaned[: length - len(digest) - 1]}-{digest}"


def _storable(text: str) -> str:
    """Databases refuse NUL, and the surrogates that stand for a file name's invalid bytes."""
    return re.sub(r"[\x00\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def _relative_if_possible(path: Path) -> Path:
    try:
        return Path(os.path.relpath(path))
    except ValueError:  # on Windows, no relative path leads to another drive
        return path


def _now() -> int:
    return int(time.time() * 1000)
