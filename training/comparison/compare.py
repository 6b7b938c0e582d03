"""Trains every variant on every seed, as children of one MLflow run."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
import mlflow
from mlflow.entities import Run

from keras_lbd.training.comparison.methods import Variant
from keras_lbd.training.comparison.records import METHOD_SETTINGS_TAG
from keras_lbd.training.config.fields import Role
from keras_lbd.training.config.run_config import RunConfig, registered_likelihoods, settings_with
from keras_lbd.training.data.dataset import Dataset, Inputs, data_tags, fingerprint
from keras_lbd.training.data.tables.column_types import CUSTOM_TYPES, register_column_type
from keras_lbd.training.recipes import RECIPES, recipe_of
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.delivery import uninterrupted
from keras_lbd.training.tracking.writer import RunWriter, shortened

# Calls the work on each child, on this machine or on a cluster, as `workers.run_jobs` does.
RunJobs = Callable[[Callable[[Any], None], Sequence[Any]], Generator[tuple[Any, str | None]]]

_COMPARISON_TAG, _CHILD_TAG = "keras_lbd.comparison", "keras_lbd.child"
_GROUP_TAG = "compared_as"  # unlike the variant, no run of another comparison shares it
_CREDENTIALS = ("USERNAME", "PASSWORD", "TOKEN", "INSECURE_TLS")


@dataclass(frozen=True)
class Child:
    """One variant and seed. Runs with the same `key` would give the same result."""

    variant: str
    config: RunConfig
    key: str


class Comparison:
    """The parent run and its children. The same data and settings find the same parent again."""

    def __init__(
        self,
        base: RunConfig,
        variants: Sequence[Variant],
        seeds: int,
        dataset: Dataset,
        ood_inputs: Inputs | None,
    ) -> None:
        # Imported here and in `_train`, so that a worker can set TensorFlow up before it loads.
        from keras_lbd.training.fit.plan import make_plan, with_defaults

        make_plan(base, dataset)  # a mistake that all children share is best reported once
        self._data = dataset, ood_inputs
        self._methods = {variant.name: variant.method for variant in variants}
        schema = dataset.spec.to_metadata()["schema"]
        data = [data_tags(dataset), dataset.class_names, schema, fingerprint(ood_inputs)]
        self.children = []
        self.unused = with_defaults(variants[0].config(base, 0), dataset)[1]  # by every child
        for seed in range(base.seed, base.seed + seeds):
            for variant in variants:
                config, unused = with_defaults(variant.config(base, seed), dataset)
                self.unused = {name: why for name, why in self.unused.items() if name in unused}
                self.children.append(Child(variant.name, config, _key(config, data, variant.name)))
        self.client = store.connect()
        self._parent = self._find_parent(base, _key(with_defaults(base, dataset)[0], data))
        self.run_id = self._parent.info.run_id

    def finished(self) -> list[Run]:
        """Returns the finished run of each child that has one."""
        runs = {run.data.tags.get(_CHILD_TAG): run for run in self._runs("FINISHED")}
        return [runs[child.key] for child in self.children if child.key in runs]

    def missing(self) -> list[Child]:
        """Returns the children still to be trained."""
        done = {run.data.tags[_CHILD_TAG] for run in self.finished()}
        return [child for child in self.children if child.key not in done]

    def train(self, run_jobs: RunJobs) -> Generator[tuple[Child, str | None]]:
        """Trains what is missing. Yields each child as it ends, with its error or None."""
        recipes = [recipe_of(child.config) for child in self.children]
        # A worker has not run the user's registrations. Unlike pickle, cloudpickle can also send it
        # a function that was defined in a script or a notebook.
        column_types = [type(each) for each in CUSTOM_TYPES.values()]
        registered = cloudpickle.dumps(
            (recipes, self._methods, column_types, registered_likelihoods())
        )
        work = partial(_train, *self._data, registered, _store_settings(), self._parent.info)
        with self._running(), closing(run_jobs(work, self.missing())) as outcomes:
            for child, error in outcomes:
                # Even a child that finished may have left a run on a worker that was killed.
                self._end_unfinished("FAILED" if error else "KILLED", child.key)
                yield child, error

    def keep_report(self, files: Sequence[Path], description: str) -> None:
        """Puts the report and its verdict on the parent run."""
        writer = RunWriter(self.client, self.run_id, owns_run=False)
        try:
            writer.tags({store.DESCRIPTION_TAG: description})
            with writer.files("artifacts", folder=None, tags={}) as folder:
                for file in files:
                    shutil.copy(file, folder)
        finally:
            writer.end(None)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._end_unfinished("KILLED")  # what a `kill -9` left behind
        self.client.update_run(self.run_id, status="RUNNING")
        status = "KILLED"
        try:
            yield
            status = "FAILED" if self.missing() else "FINISHED"
        finally:
            self._end_unfinished("KILLED")
            self.client.set_terminated(self.run_id, status)

    @uninterrupted()
    def _end_unfinished(self, status: str, key: str | None = None) -> None:
        for run in self._runs("RUNNING"):
            if key in (None, run.data.tags.get(_CHILD_TAG)):
                self.client.set_terminated(run.info.run_id, status)

    def _runs(self, status: str) -> list[Run]:
        return store.children_of(self.client, self._parent, status)

    def _find_parent(self, base: RunConfig, key: str) -> Run:
        experiment = store.experiment_id(self.client, base.experiment)
        store.check_takes_files(self.client, experiment)
        query = f"tags.`{_COMPARISON_TAG}` = '{key}'"
        if found := next(store.search_runs(self.client, query, [experiment]), None):
            return found
        name = shortened(base.run_name or f"compare {PurePath(base.data).name}")
        return self.client.create_run(experiment, tags={_COMPARISON_TAG: key}, run_name=name)


def _key(config: RunConfig, *others: Any) -> str:
    left_out = settings_with(Role.PLACE | Role.LABEL)  # the data's content is among the others
    settings = {name: v for name, v in config.to_json().items() if name not in left_out}
    text = json.dumps([settings, version("keras-lbd"), *others], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _store_settings() -> dict[str, str]:
    """Returns what a worker needs to reach the store, since another machine's inherits nothing."""
    names = (f"MLFLOW_TRACKING_{name}" for name in _CREDENTIALS)
    credentials = {name: os.environ[name] for name in names if name in os.environ}
    return credentials | {"MLFLOW_TRACKING_URI": mlflow.get_tracking_uri()}


def _train(
    dataset: Dataset,
    ood_inputs: Inputs | None,
    registered: bytes,
    settings: dict[str, str],
    parent: Any,
    child: Child,
) -> None:
    from keras_lbd.models import register_likelihood
    from keras_lbd.training.fit.plan import make_plan
    from keras_lbd.training.run import run

    recipes, methods, column_types, likelihoods = cloudpickle.loads(registered)
    for name, family in likelihoods.items():
        register_likelihood(name)(family)
    for column_type in column_types:
        register_column_type(column_type)
    RECIPES.update({recipe.name: recipe for recipe in recipes})
    method = methods[child.variant]
    os.environ.update(settings)
    os.environ.pop("MLFLOW_RUN_ID", None)  # or every child would write into that one run
    mlflow.set_tracking_uri(settings["MLFLOW_TRACKING_URI"])
    mlflow.set_experiment(experiment_id=parent.experiment_id)
    tags = {
        store.PARENT_TAG: parent.run_id,
        store.VARIANT_TAG: child.variant,
        _CHILD_TAG: child.key,
        _GROUP_TAG: f"{child.variant} in {parent.run_name} {parent.run_id[:6]}",
    }
    if names := sorted(method.settings.keys() - {"dropout"}):
        tags[METHOD_SETTINGS_TAG] = ",".join(names)
    plan = make_plan(child.config, dataset)
    run(plan, ood_inputs, tags=tags, servable=False, postprocess=method.postprocess)
