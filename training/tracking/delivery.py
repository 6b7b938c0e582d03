"""The writes that a run takes. Each may be sent twice, since a lost reply hides the first."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from mlflow import MlflowClient
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelOutput,
    Metric,
    Param,
    RunTag,
)
from mlflow.models import Model
from mlflow.store.artifact.artifact_repository_registry import get_registered_artifact_repositories

from keras_lbd.training.errors import UserError
from keras_lbd.training.libraries import environment
from keras_lbd.training.tracking import database

MODEL_URI_TAG = "keras_lbd.model_uri"
REPLY_SECONDS, _UPLOAD_SECONDS = 8, 60

# MLflow installs none of these. By URI scheme: the modules that it imports, and their packages.
_CLIENT_LIBRARIES = {
    **{scheme: {"boto3": "boto3"} for scheme in ("s3", "r2", "b2")},
    "gs": {"google.cloud.storage": "google-cloud-storage"},
    "wasbs": {"azure.storage.blob": "azure-storage-blob"},
    "abfss": {"azure.storage.filedatalake": "azure-storage-file-datalake"},
    "sftp": {"paramiko": "paramiko", "pysftp": "pysftp"},
}


def without_passwords(text: str) -> str:
    """Removes the user and password from each URI in the text, and any secret in its query."""
    text = re.sub(r"://\S*@", "://", text)
    return re.sub(r"(?i)\b(password|pwd|token)(=|%3D)[^&;\s]*", r"\1\2***", text)


def store_address() -> str:
    """Returns the address of MLflow's current store, fit to be shown."""
    return without_passwords(mlflow.get_tracking_uri())


def is_server() -> bool:
    """Returns whether the current store is a tracking server, and not a database."""
    return mlflow.get_tracking_uri().startswith(("http://", "https://"))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds the first Ctrl-C or SIGTERM back until the block has ended. A second gets through.

    An interrupted query leaves its cursor in the traceback, where it keeps SQLite's lock. The
    write that marks the run as killed would then wait for this very process, and time out.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers: dict[int, Any] = {n: each for n in numbers if callable(each := signal.getsignal(n))}
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if held:
            handlers[number](held.pop(), frame)
        else:
            held.append(number)

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


class MissingLibraryError(UserError):
    """An artifact store cannot be used until a package is installed."""


class Delivery:
    """Sends writes to one run. An outbox stores each as a method's name and its arguments."""

    def __init__(self, client: MlflowClient, run_id: str, files: Path) -> None:
        self._client, self._run_id, self._files = client, run_id, files

    def metrics(self, values: dict[str, float], time: int, step: int) -> None:
        """Logs metrics. MLflow drops a repeated point that has the same time."""
        self.all_metrics([{"values": values, "time": time, "step": step}])

    def all_metrics(self, writes: list[dict[str, Any]]) -> None:
        """Logs the arguments of several calls of `metrics` at once."""
        batch = [
            Metric(name, value, each["time"], each["step"])
            for each in writes
            for name, value in each["values"].items()
        ]
        with briefly():
            self._client.log_batch(self._run_id, metrics=batch, synchronous=True)

    def params(self, values: dict[str, str]) -> None:
        """Logs the params that the run lacks, since MLflow refuses to change one."""
        with briefly():
            known = self._client.get_run(self._run_id).data.params
            batch = [Param(name, value) for name, value in values.items() if name not in known]
            self._client.log_batch(self._run_id, params=batch, synchronous=True)

    def tags(self, values: dict[str, str]) -> None:
        with briefly():
            batch = [RunTag(name, value) for name, value in values.items()]
            self._client.log_batch(self._run_id, tags=batch, synchronous=True)

    def inputs(self, datasets: dict[str, dict[str, str]]) -> None:
        """Takes the fields of MLflow's `Dataset`, by what the rows were used for."""
        inputs = [
            DatasetInput(Dataset(**fields), [InputTag("mlflow.data.context", use)])
            for use, fields in datasets.items()
        ]
        with briefly():
            self._client.log_inputs(self._run_id, inputs)

    def status(self, status: str, time: int) -> None:
        with briefly():
            self._client.set_terminated(self._run_id, status, time)

    def artifacts(self, folder: str | None, tags: dict[str, str]) -> None:
        """Logs files and then tags, so that no tag promises a file that is not there."""
        with briefly():  # a server that hangs is found out before the long wait begins
            check_client_library(self._client.get_run(self._run_id).info.artifact_uri)
            database.keep_files_here(self._run_id)
        with briefly(_UPLOAD_SECONDS):
            self._client.log_artifacts(self._run_id, str(self._files), folder)
            batch = [RunTag(name, value) for name, value in tags.items()]
            self._client.log_batch(self._run_id, tags=batch, synchronous=True)

    def model(self, name: str = "model", tags: dict[str, str] | None = None) -> None:
        """Logs a model step by step, because `log_model` would make a new one at every attempt."""
        client, run_id = self._client, self._run_id
        with briefly():
            run = client.get_run(run_id)
            check_client_library(run.info.artifact_uri)
            experiment = run.info.experiment_id
            query = f"source_run_id = '{run_id}' and name = '{name}'"
            model = next(iter(client.search_logged_models([experiment], query)), None)
            model = model or client.create_logged_model(
                experiment, name, run_id, params=run.data.params
            )
            database.keep_files_here(run_id)
            model = client.get_logged_model(model.model_id)
            if tags:
                client.set_logged_model_tags(model.model_id, tags)
            if not (run.outputs and run.outputs.model_outputs):
                client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
            if not model.metrics:
                client.log_batch(run_id, self._scores(run.data.metrics, model), synchronous=True)
        description = Model.load(self._files)
        description.run_id, description.model_id = run_id, model.model_id
        # MLflow would give the model's location here, which in a local store is an absolute path.
        description.model_uuid, description.artifact_path = model.model_id, "model"
        description.save(self._files / "MLmodel")
        with briefly(_UPLOAD_SECONDS):
            client.log_model_artifacts(model.model_id, str(self._files))
            client.log_artifacts(run_id, str(self._files), "model")  # for `runs:/RUN/model`
            client.finalize_logged_model(model.model_id, "READY")
            client.set_tag(run_id, MODEL_URI_TAG, model.model_uri, synchronous=True)

    def _scores(self, names: dict[str, float], model: Any) -> list[Metric]:
        """Returns the run's final metrics, which have a single point, linked to the model."""
        histories = (self._client.get_metric_history(self._run_id, name) for name in names)
        return [
            Metric(point.key, point.value, point.timestamp, point.step, model_id=model.model_id)
            for point, *later in histories
            if not later
        ]


def check_client_library(artifact_uri: str) -> None:
    """Raises `MissingLibraryError` if MLflow lacks the code to reach an artifact store.

    It makes no request.
    """
    scheme = urlsplit(artifact_uri).scheme
    where = f"MLflow keeps these files in {without_passwords(artifact_uri)}"
    if len(scheme) > 1 and scheme not in get_registered_artifact_repositories():  # C: is a drive
        raise MissingLibraryError(f"{where}. Install the MLflow plugin for {scheme}:// stores.")
    libraries = _CLIENT_LIBRARIES.get(scheme, {})
    try:
        for module in libraries:
            import_module(module)
    except ImportError as error:
        raise MissingLibraryError(
            f"{where}, whose client library is missing. Install it with "
            f"`pip install {' '.join(libraries.values())}`."
        ) from error


@contextmanager
def briefly(seconds: int = REPLY_SECONDS) -> Iterator[None]:
    """Makes MLflow try a request twice, and not for minutes, unless the user has set otherwise."""
    limits = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": str(seconds)}
    with environment(limits), uninterrupted():
        yield


def failure(error: Exception) -> str:
    """Returns a sentence on why the current store could not be used, without any password."""
    if isinstance(error, MissingLibraryError):
        return str(error)
    text = str(error).strip() or type(error).__name__
    if isinstance(error, ImportError):
        text = f"{text.splitlines()[0].rstrip('.')}. Install the package that provides it"
    if "Max retries exceeded" in text and "SSL" not in text:
        text = "it does not answer" if "error responses" not in text else "it answers with errors"
    sentence = f"Cannot use the MLflow store at {store_address()}: {text.splitlines()[0]}"
    return without_passwords(sentence).rstrip(".") + "."
