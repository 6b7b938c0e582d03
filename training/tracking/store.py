"""Opens the MLflow store, and finds and writes to runs in it."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException

from keras_lbd.training.config.run_config import NETWORK_FILE, logged_path, read_config_file
from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking import database
from keras_lbd.training.tracking.delivery import (
    REPLY_SECONDS,
    briefly,
    check_client_library,
    failure,
    is_server,
    store_address,
    uninterrupted,
    without_passwords,
)
from keras_lbd.training.tracking.outbox import catch_up
from keras_lbd.training.tracking.paths import recall_paths

MODEL_TAG = "keras_lbd.has_model"
VARIANT_TAG = "variant"  # on the children of a comparison
UPDATE_TAG = "update"  # on a run of `lbd update`: train or calibrate
UPDATED_FROM_TAG = "updated_from"  # the id of the run that it began with
PARENT_TAG = "mlflow.parentRunId"
MODEL_FILE = "model.keras"
SAVED_MODEL_FOLDER = "saved_model"
DESCRIPTION_TAG = "mlflow.note.content"
CARD_FILE = "report.html"
CONFIG_FILE = "config.json"
CURVES_FILE = "curves.json"
EXPLANATION_FILE = "explanation.json"
CONFUSION_FILE = "confusion_matrix.json"
KEPT_EPOCH = "kept_epoch"  # a metric, at the step after the last epoch's
SERVING_PORT = 5001  # MLflow's own default is that of its UI

_SOURCE_TAG, _GIT_REMOTE_TAG = "mlflow.source.name", "mlflow.source.git.repoURL"


def connect() -> MlflowClient:
    """Returns a client of MLflow's current store, which is created if it is new.

    The store is first given whatever earlier runs could not log to it.
    """
    file = database.current_file()
    try:
        with store_lock(), briefly():
            if file and not file.exists():
                database.create(file)
            database.check_answers(mlflow.get_tracking_uri(), REPLY_SECONDS)
            client = MlflowClient()
            client.search_experiments(max_results=1)
            if file:
                database.follow_move(file)
    except Exception as error:  # each kind of store has errors of its own
        raise UserError(_cannot_open(error, file)) from error
    catch_up(client)
    return client


def experiment_id(client: MlflowClient, name: str | None) -> str:
    """Returns the id of the experiment with that name, or else with that id, or of a new one.

    With no name, of MLflow's current one.
    """
    # `mlflow.set_experiment` sets these variables too.
    if name is None and (current := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        return current
    if not (name := name or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return "0"
    with store_lock():
        found = client.get_experiment_by_name(name) or _experiment_with_id(client, name)
        if found and found.lifecycle_stage != "active":
            raise UserError(f"The experiment {name!r} is deleted. Restore it, or choose another.")
        return found.experiment_id if found else client.create_experiment(name)


def _experiment_with_id(client: MlflowClient, text: str) -> Experiment | None:
    if not re.fullmatch(r"0|[1-9][0-9]{0,17}", text):
        return None
    try:
        return client.get_experiment(text)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise


def check_takes_files(client: MlflowClient, experiment: str) -> None:
    """Refuses an experiment to whose artifact store this process could send no file."""
    found = client.get_experiment(experiment)
    check_client_library(found.artifact_location or "")
    is_proxied = (found.artifact_location or "").startswith(database.PROXIED)
    if is_proxied and not (is_server() or database.current_file()):
        raise UserError(
            f"The experiment {found.name!r} keeps its files on a tracking server, but this is a "
            "direct connection to its database. Set MLFLOW_TRACKING_URI to that server, or name "
            "another --experiment."
        )


def start_run(**arguments: Any) -> mlflow.ActiveRun:
    """Calls `mlflow.start_run`, and keeps this machine's paths out of the tags that it adds."""
    program = {_SOURCE_TAG: Path(sys.argv[0]).name} if sys.argv and sys.argv[0] else {}
    run = mlflow.start_run(**arguments | {"tags": program | arguments.get("tags", {})})
    remote = run.data.tags.get(_GIT_REMOTE_TAG, "")
    if remote.startswith("file:") or logged_path(remote) != remote:  # a clone of a local folder
        with suppress(MlflowException):
            mlflow.set_tag(_GIT_REMOTE_TAG, Path(remote).name)
    return run


def all_experiments(client: MlflowClient) -> Iterator[Experiment]:
    """Yields every active experiment, where one search gives a thousand."""
    token = None
    while True:
        yield from (page := client.search_experiments(page_token=token))
        if not (token := page.token):
            return


def search_runs(
    client: MlflowClient, query: str, experiments: list[str] | None = None, by: str = "start_time"
) -> Iterator[Run]:
    """Yields the runs that match an MLflow filter, newest first, by default of any experiment."""
    experiments = experiments or [found.experiment_id for found in all_experiments(client)]
    token = None
    while True:
        with uninterrupted():
            page = client.search_runs(
                experiments,
                query,
                max_results=200,
                order_by=[f"attributes.{by} DESC"],
                page_token=token,
            )
        yield from page
        if not (token := page.token):
            return


def children_of(client: MlflowClient, parent: Run, status: str) -> list[Run]:
    """Returns the runs nested under `parent` that have that status."""
    query = f"tags.`{PARENT_TAG}` = '{parent.info.run_id}' and attributes.status = '{status}'"
    return list(search_runs(client, query, [parent.info.experiment_id]))


def find_run(client: MlflowClient, name: str) -> Run:
    """Returns the run with that id or id prefix, or that logged the model at a `models:/` URI.

    `latest` is the last to finish of those that have a model and are no part of a comparison.
    """
    name, where = name.strip(), f"in {store_address()}"
    name = _source_run(name, where) if name.startswith(("models:/", "runs:/")) else name.lower()
    if name == "latest":
        query = f"tags.`{MODEL_TAG}` = 'true' and attributes.status = 'FINISHED'"
        finished = search_runs(client, query, by="end_time")
        standalone = (run for run in finished if VARIANT_TAG not in run.data.tags)
        if run := next(standalone, None):
            return run
        raise UserError(f"There is no finished run {where}. Start one with `lbd train`.")
    runs = []
    if re.fullmatch("[0-9a-f]+", name):
        query = f"attributes.run_id = '{name}'" if len(name) == 32 else ""
        runs = [run for run in search_runs(client, query) if run.info.run_id.startswith(name)]
    if not runs:
        raise UserError(
            f"{name!r} is neither a run {where} nor an exported folder. Give a run's id, the "
            "start of one, `latest`, or a models:/ URI."
        )
    if len(runs) > 1:
        ids = ", ".join(run.info.run_id[:12] for run in runs[:5])
        raise UserError(f"{len(runs)} runs begin with {name!r}: {ids}. Type more of the id.")
    return runs[0]


def _source_run(uri: str, where: str) -> str:
    try:
        with briefly():
            run_id = mlflow.models.get_model_info(uri).run_id
    except (MlflowException, OSError, ImportError) as error:
        reason = without_passwords(str(error).splitlines()[0])
        raise UserError(f"There is no model {uri!r} {where} ({reason}).") from error
    if not run_id:
        raise UserError(f"No run {where} logged the model {uri!r}. Give a run's id instead.")
    return run_id


def read_config(name: str, same_files: bool = False) -> dict[str, Any]:
    """Reads the settings that a run was trained with. `recall_paths` explains `same_files`."""
    client = connect()
    run = find_run(client, name)
    with downloaded(client, run, CONFIG_FILE) as copy:
        return recall_paths(run.info.run_id, read_config_file(copy), same_files)


def read_network(name: str) -> bytes:
    """Reads a run's copy of the user's network. An update has that of the run it began with."""
    client = connect()
    run = find_run(client, name)
    while earlier := run.data.tags.get(UPDATED_FROM_TAG):
        run = find_run(client, earlier)
    with downloaded(client, run, NETWORK_FILE) as copy:
        return copy.read_bytes()


def test_metrics(run: Run) -> dict[str, float]:
    """Returns a run's test metrics, under their plain names."""
    logged = run.data.metrics.items()
    return {name.removeprefix("test_"): value for name, value in logged if name.startswith("test_")}


@contextmanager
def downloaded(client: MlflowClient, run: Run, artifact: str) -> Iterator[Path]:
    """Yields a temporary copy of one of a run's artifacts."""
    check_client_library(run.info.artifact_uri)
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = client.download_artifacts(run.info.run_id, artifact, folder)
        except (MlflowException, OSError) as error:
            raise UserError(
                f"Cannot get {artifact} of run {run.info.run_id[:8]} ({run.info.status.lower()}) "
                f"from {without_passwords(run.info.artifact_uri)}. Choose a run that finished, and "
                "check that the files are there and that the disk is not full."
            ) from error
        yield Path(path)


def _cannot_open(error: Exception, file: Path | None) -> str:
    if "migrate-filestore" in str(error):
        return (
            f"{store_address()} is in MLflow's old file format, which MLflow no longer "
            "opens. Set MLFLOW_TRACKING_URI=sqlite:///mlflow.db to use a database. To bring the "
            "old runs along, first run "
            "`mlflow migrate-filestore --source . --target sqlite:///mlflow.db`."
        )
    if file:
        fix = "If the disk is full, free some space. If the file is damaged, move it away."
    else:
        fix = "Check the server, or unset MLFLOW_TRACKING_URI to track in this folder."
    return f"{failure(error)} {fix}"


def serving_command(model_uri: str) -> str:
    """Returns the command that serves a logged model on this machine."""
    flags = f"--env-manager local --host 127.0.0.1 --port {SERVING_PORT}"
    return f"mlflow models serve -m {model_uri} {flags}"


def store_lock() -> FileLock:
    """Processes that create a store or an experiment at the same moment make each other fail."""
    name = hashlib.sha256(f"{Path.home()}{mlflow.get_tracking_uri()}".encode()).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"keras-lbd-{name}.lock"))
