"""Trains every variant on every seed, as children of one MLflow run."""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import cloudpickle
import mlflow
from mlflow.entities import Run

from keras_lbd.training.comparison.methods import Baseline, Method, Variant
from keras_lbd.training.comparison.records import (
    METHOD_SETTINGS_TAG,
    SHARED_FIT_TAG,
    SHIFT_FILE,
    SHIFTED_NLL,
)
from keras_lbd.training.config.fields import Role
from keras_lbd.training.config.run_config import RunConfig, registered_likelihoods, settings_with
from keras_lbd.training.data.dataset import Dataset, Inputs, data_tags, fingerprint
from keras_lbd.training.data.tables.column_types import CUSTOM_TYPES, register_column_type
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes import RECIPES, recipe_of
from keras_lbd.training.tracking import store
from keras_lbd.training.tracking.delivery import uninterrupted
from keras_lbd.training.tracking.writer import RunWriter, shortened
from keras_lbd.training.workers import error_of

if TYPE_CHECKING:
    from keras_lbd.training.comparison.scoring import ShiftCurves
    from keras_lbd.training.reports.result import RunResult

# Calls the work on each job, on this machine or on a cluster, as `workers.run_jobs` does.
RunJobs = Callable[[Callable[[Any], None], Sequence[Any]], Generator[tuple[Any, str | None]]]

_COMPARISON_TAG, _CHILD_TAG = "keras_lbd.comparison", "keras_lbd.child"
_GROUP_TAG = "compared_as"  # unlike the variant, no run of another comparison shares it
_DETECTOR_FILE = "distance_term.txt"  # of a baseline, whose model goes without it
_CREDENTIALS = ("USERNAME", "PASSWORD", "TOKEN", "INSECURE_TLS")


@dataclass(frozen=True)
class Child:
    """One variant and seed. Runs with the same `key` would give the same result."""

    variant: str
    config: RunConfig
    key: str


# Children that train the same networks, each with its finished run if that only lacks scores.
Job = list[tuple[Child, str | None]]


class Comparison:
    """The parent run and its children. The same data and settings find the same parent again.

    Attributes:
        notes: What was decided so that the methods compete on equal terms.
    """

    def __init__(
        self,
        base: RunConfig,
        variants: Sequence[Variant],
        seeds: int,
        dataset: Dataset,
        ood_inputs: Inputs | None,
        shift: bool = False,
    ) -> None:
        # Imported here and in `_Work`, so that a worker can set TensorFlow up before it loads.
        from keras_lbd.training.comparison.fitting import check_baselines
        from keras_lbd.training.comparison.scoring import check_shift
        from keras_lbd.training.fit.plan import make_plan, with_defaults
        from keras_lbd.training.tasks.supervised import Supervised

        if base.time_limit:
            raise UserError(
                "A comparison gives every method the same steps, so it takes no --time-limit. To "
                "shorten it, lower --epochs, --folds or --seeds."
            )
        self._methods = {variant.name: variant.method for variant in variants}
        methods, usual_folds = list(self._methods.values()), with_defaults(base, dataset)[0].folds
        base, self.notes = _with_fair_folds(base, methods, usual_folds or 1)
        plan = make_plan(base, dataset)  # a mistake that all children share is best reported once
        check_baselines(methods, plan)
        if shift:
            check_shift(plan)
        self._data, self._shift = (dataset, ood_inputs), shift
        self._shares_fits = isinstance(plan.task, Supervised)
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
        """Returns the children still to be trained, or to be scored under shift."""
        scored = (x for x in self.finished() if not self._shift or SHIFTED_NLL in x.data.metrics)
        done = {run.data.tags[_CHILD_TAG] for run in scored}
        return [child for child in self.children if child.key not in done]

    def train(self, run_jobs: RunJobs | None) -> Generator[tuple[Child, str | None]]:
        """Does what is missing. Yields each child as it ends, with its error or None.

        Without `run_jobs`, the children train in this process.
        """
        work = _Work(*self._data, self._parent.info, self._shift)
        if run_jobs is None:
            here = partial(work.do, self._methods)
            outcomes: Any = ((job, error_of(here, job)) for job in self._jobs())
        else:
            in_worker = partial(_in_worker, work, self._registered(), _store_settings())
            outcomes = run_jobs(in_worker, self._jobs())
        with self._running(), closing(outcomes):
            for job, error in outcomes:
                failed = self.missing() if error else []
                for child, _ in job:
                    # Even a child that finished may have left a run on a worker that was killed.
                    self._end_unfinished("FAILED" if child in failed else "KILLED", child.key)
                    yield child, error if child in failed else None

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

    def _jobs(self) -> list[Job]:
        stored = {run.data.tags[_CHILD_TAG]: run.info.run_id for run in self.finished()}
        jobs: dict[str, Job] = defaultdict(list)
        for child in self.missing():
            method = self._methods[child.variant]
            is_ensemble = isinstance(method, Baseline) and method.networks > 1
            shares = self._shares_fits and not is_ensemble
            jobs[_key(child.config) if shares else child.key].append((child, stored.get(child.key)))
        return list(jobs.values())

    def _registered(self) -> bytes:
        """Returns the user's registrations, which a worker has not run.

        Unlike pickle, cloudpickle can also send what was defined in a script or a notebook.
        """
        import keras

        recipes = [recipe_of(child.config) for child in self.children]
        column_types = [type(each) for each in CUSTOM_TYPES.values()]
        objects = keras.saving.get_custom_objects().items()
        # Each goes by itself, so that a worker can leave out one that it cannot import.
        own = {name: cloudpickle.dumps(x) for name, x in objects if not name.startswith("keras_")}
        return cloudpickle.dumps(
            (recipes, self._methods, column_types, registered_likelihoods(), own)
        )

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


def _with_fair_folds(
    base: RunConfig, methods: Sequence[Method], folds: int
) -> tuple[RunConfig, list[str]]:
    """Keeps a default ensemble of folds from turning every method into a deep ensemble."""
    if folds == 1 or not any(isinstance(method, Baseline) for method in methods):
        return base, []
    if base.folds:
        return base, [f"With --folds {folds}, every method is itself an ensemble of {folds} fits."]
    note = (
        f"This comparison has --folds 1. The default for this data, {folds}, would make every "
        "method an ensemble."
    )
    return replace(base, folds=1), [note]


@dataclass(frozen=True)
class _Work:
    """What all jobs share. It is sent once to each worker."""

    dataset: Dataset
    ood_inputs: Inputs | None
    parent: Any
    shift: bool

    def do(self, methods: Mapping[str, Method], job: Job) -> None:
        """Does each of the children, and then raises the first error if there was one."""
        shared: Any = {}
        errors = []
        named_run = os.environ.pop("MLFLOW_RUN_ID", None)  # or every child would write into it
        try:
            for child, run_id in job:
                try:
                    if run_id:
                        self._score_stored(child, methods[child.variant], run_id)
                    else:
                        self._train(child, methods[child.variant], shared)
                except Exception as error:
                    errors.append(error)
        finally:
            os.environ.update({"MLFLOW_RUN_ID": named_run} if named_run else {})
        if errors:
            raise errors[0]

    def _train(self, child: Child, method: Method, shared: Any) -> None:
        from keras_lbd.training.comparison.fitting import MethodFitter, method_plan
        from keras_lbd.training.comparison.scoring import Scorer
        from keras_lbd.training.run import run

        parent, plan, fitters = self.parent, method_plan(method, child.config, self.dataset), []
        tags = {
            store.PARENT_TAG: parent.run_id,
            store.VARIANT_TAG: child.variant,
            _CHILD_TAG: child.key,
            _GROUP_TAG: f"{child.variant} in {parent.run_name} {parent.run_id[:6]}",
        }
        if names := sorted(method.settings.keys() - {"dropout"}):
            tags[METHOD_SETTINGS_TAG] = ",".join(names)
        if shared:
            tags[SHARED_FIT_TAG] = next(iter(shared.values())).method

        def make_fitter(*arguments: Any) -> MethodFitter:
            fitters.append(MethodFitter(method, shared, *arguments))
            return fitters[0]

        def log_more(writer: RunWriter, result: "RunResult") -> None:
            # MLflow nests a run under any that the caller has active.
            writer.tags({store.PARENT_TAG: parent.run_id})
            detector = fitters[0].detector
            if detector and not result.model.novelty:
                writer.text(_DETECTOR_FILE, detector.to_text())
            scorer = Scorer(result.model, plan, detector)
            more = {name: x for name, x in scorer.clean().items() if name not in result.metrics}
            writer.metrics({f"test_{name}": x for name, x in more.items()} | scorer.cost())
            if self.shift:
                _log_shift(writer, scorer.shifted())

        hooks: Any = {"make_fitter": make_fitter, "log_more": log_more}
        run(plan, self.ood_inputs, tags=tags, servable=False, **hooks)

    def _score_stored(self, child: Child, method: Method, run_id: str) -> None:
        """Scores a finished run's model under shift, which saves training it again."""
        import keras

        from keras_lbd.models.posthoc.novelty import NoveltyDetector
        from keras_lbd.training.comparison.fitting import method_plan
        from keras_lbd.training.comparison.scoring import Scorer

        client, detector = store.connect(), None
        run, plan = client.get_run(run_id), method_plan(method, child.config, self.dataset)
        with store.downloaded(client, run, store.MODEL_FILE) as file:
            model = keras.saving.load_model(file, compile=False, safe_mode=True)
        if isinstance(method, Baseline) and plan.fits_novelty:
            with store.downloaded(client, run, _DETECTOR_FILE) as file:
                detector = NoveltyDetector.from_text(file.read_text(encoding="utf-8"))
        curves = Scorer(model, plan, detector).shifted()
        writer = RunWriter(client, run_id, owns_run=False)
        try:
            _log_shift(writer, curves)
        finally:
            writer.end(None)


def _log_shift(writer: RunWriter, curves: "ShiftCurves") -> None:
    """Logs each metric with the strength as its step, and last the means that mark it as done."""
    from keras_lbd.training.comparison.scoring import over_kinds, shifted_means

    series: dict[str, Any] = {f"shift/{name}": x for name, x in over_kinds(curves).items()}
    series |= {f"shift/{kind}/nll": of_kind["nll"] for kind, of_kind in curves.items()}
    for strength in range(len(series["shift/nll"])):
        writer.metrics({name: values[strength] for name, values in series.items()}, strength)
    writer.documents({SHIFT_FILE: curves})
    writer.metrics({f"test_{name}": value for name, value in shifted_means(curves).items()})


def _in_worker(work: _Work, registered: bytes, settings: dict[str, str], job: Job) -> None:
    import keras

    from keras_lbd.models import register_likelihood

    recipes, methods, column_types, likelihoods, objects = cloudpickle.loads(registered)
    for name, pickled in objects.items():
        try:
            each = cloudpickle.loads(pickled)
        except ImportError:  # a network that does need it says so when it is opened
            continue
        keras.saving.get_custom_objects()[name] = each
        if ">" in name:  # so that it is also saved under that name
            keras.saving.register_keras_serializable(*name.split(">", 1))(each)
    for name, family in likelihoods.items():
        register_likelihood(name)(family)
    for column_type in column_types:
        register_column_type(column_type)
    RECIPES.update({recipe.name: recipe for recipe in recipes})
    os.environ.update(settings)
    mlflow.set_tracking_uri(settings["MLFLOW_TRACKING_URI"])
    mlflow.set_experiment(experiment_id=work.parent.experiment_id)
    work.do(methods, job)
