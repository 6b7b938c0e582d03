"""Finds the run that `--resume` names, and refuses one that would not go on as it began."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from keras_lbd.training.config.fields import Role, flag
from keras_lbd.training.config.run_config import RunConfig, settings_with
from keras_lbd.training.data.dataset import TRAINING_TAG, Dataset, data_tags
from keras_lbd.training.data.sources import ARRAYS_IN_MEMORY, TABLE_IN_MEMORY
from keras_lbd.training.errors import UserError
from keras_lbd.training.tracking import database, store
from keras_lbd.training.tracking.outbox import is_held


def find_unfinished(
    name: str, settings: dict[str, Any], from_config: dict[str, Any]
) -> tuple[Run, RunConfig]:
    """Returns the run and its config. Flags (`settings`) and `--config` may not change it."""
    client = store.connect()
    run = _latest(client) if name.strip().lower() == "latest" else store.find_run(client, name)
    _check_stopped(run)
    stored = store.read_config(run.info.run_id, same_files=True)
    given = {name: value for name, value in from_config.items() if value is not None}
    given.pop("run_name", None)
    was, now = (RunConfig.from_settings(each) for each in (stored, stored | given | settings))
    # Files may move, since their content is checked. A setting that had no effect was not stored.
    fixed = (stored.keys() & vars(was).keys()) - {*settings_with(Role.PLACE), "time_limit"}
    if was.backbone and now.backbone and _is_same_file(was.backbone, now.backbone):
        fixed.discard("backbone")
    if was.has_own_network and was.model_name == now.model_name:  # the run has its own copy
        fixed.discard("model")
    for setting, value in vars(was).items():
        if setting in fixed and getattr(now, setting) != value:
            raise UserError(
                f"Run {run.info.run_id[:8]} has {flag(setting)} {value}, and cannot go on with "
                f"{getattr(now, setting)}. Leave that out, or start a new run from its settings "
                f"with --config {run.info.run_id[:8]}."
            )
    if now.data in (ARRAYS_IN_MEMORY, TABLE_IN_MEMORY) and "data" not in settings:
        raise UserError(
            f"Run {run.info.run_id[:8]} was given its data in Python. Give it the same again: "
            f"keras_lbd.train(data, resume={run.info.run_id[:8]!r})."
        )
    places = (*settings_with(Role.PLACE), "time_limit", *(["backbone"] if was.backbone else []))
    return run, replace(was, **{name: getattr(now, name) for name in places})


def check_same_data(run: Run, dataset: Dataset) -> None:
    """Refuses rows other than those that the run began with."""
    if any(run.data.tags.get(name) != value for name, value in data_tags(dataset).items()):
        raise UserError(
            f"The data has changed since run {run.info.run_id[:8]} began. Give it the same data, "
            f"or start a new run from its settings with --config {run.info.run_id[:8]}."
        )


def _is_same_file(stored: str, given: str) -> bool:
    """Returns whether two paths name one file. Away from its machine, a run knows only the name."""
    old, new = Path(stored).expanduser(), Path(given).expanduser()
    return new.exists() and (old.samefile(new) if old.exists() else old.name == new.name)


def _latest(client: MlflowClient) -> Run:
    runs = store.search_runs(client, "attributes.status != 'FINISHED'")
    # A run that was resumed and stopped again began long ago. One that still runs has no end.
    for run in sorted(runs, key=lambda run: -(run.info.end_time or math.inf)):
        if TRAINING_TAG in run.data.tags and not {store.VARIANT_TAG, store.UPDATE_TAG} & set(
            run.data.tags
        ):
            return run
    raise UserError("There is no unfinished run to resume. Start one with `lbd train`.")


def _check_stopped(run: Run) -> None:
    run_id, status = run.info.run_id, run.info.status
    if TRAINING_TAG not in run.data.tags:
        raise UserError(
            f"Run {run_id[:8]} is not of `lbd train`. To finish a comparison, run it again."
        )
    if store.UPDATE_TAG in run.data.tags:
        raise UserError(
            f"Run {run_id[:8]} is an update, which cannot resume. Run `lbd update` again."
        )
    if status == "FINISHED":
        raise UserError(
            f"Run {run_id[:8]} has finished. To train it anew, use --config {run_id[:8]}."
        )
    if is_held(run_id):
        raise UserError(f"Run {run_id[:8]} is still training. Stop it first.")
    # `connect` has marked those that died here, and a SQLite store's runs can be nowhere else.
    if status == "RUNNING" and not database.current_file():
        raise UserError(
            f"Run {run_id[:8]} may still be training, in another folder or on another machine. "
            "Resume it there. If that is gone, mark it as stopped with "
            f"mlflow.MlflowClient().set_terminated({run_id!r}, 'KILLED')."
        )
