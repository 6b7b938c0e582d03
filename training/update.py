"""`lbd update`: a new run that starts from a trained model, and learns from new labelled rows."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.layers.strategies import STRATEGIES
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import ImageEncoder
from keras_lbd.models.engine.groups import GroupRouting
from keras_lbd.models.ensemble import Ensemble, Model
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.conformal import LEVEL_STEPS
from keras_lbd.models.posthoc.drift import Reference
from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.zoo.forecaster import Forecaster
from keras_lbd.training.config.fields import Role
from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig, logged_path, settings_with
from keras_lbd.training.data import arrays, splits
from keras_lbd.training.data.dataset import (
    TEST_TAG,
    TRAINING_TAG,
    Dataset,
    DataSpec,
    Rows,
    SplitSpec,
    data_tags,
)
from keras_lbd.training.data.formats.opening import read_table
from keras_lbd.training.data.new_rows import NewRows
from keras_lbd.training.data.sources import ARRAYS_IN_MEMORY, TABLE_IN_MEMORY
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.data.tables.apply_schema import labelled_part, left_out_rows
from keras_lbd.training.data.tables.cells import Cells
from keras_lbd.training.data.tables.checks import Groups, column_groups, with_duplicates
from keras_lbd.training.data.tables.features import Feature, Roles
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.structure import find_repeated_id, find_timeline, group_codes
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.target import class_indices
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.evaluation.metrics import Scores, format_number
from keras_lbd.training.evaluation.risk import bound_options_of
from keras_lbd.training.evaluation.unfamiliar import flagged_share
from keras_lbd.training.fit.calibrate import Forecast, calibrate, calibrate_new_groups, forecast_of
from keras_lbd.training.fit.embedding import embed_texts
from keras_lbd.training.fit.encoding import encode_rows
from keras_lbd.training.fit.folds import make_folds
from keras_lbd.training.fit.members import fit_members
from keras_lbd.training.fit.next_rows import MIN_KNOWN_ROWS
from keras_lbd.training.fit.plan import STEP_MULTIPLE, Plan, with_defaults
from keras_lbd.training.fit.text_features import with_new_texts, with_prototypes
from keras_lbd.training.observer import Observer
from keras_lbd.training.reports.result import RunResult
from keras_lbd.training.run import run
from keras_lbd.training.tasks import TASKS, task_of
from keras_lbd.training.tasks.base import Evaluation, Task
from keras_lbd.training.tracking import store
from keras_lbd.training.update_forecaster import update_forecaster
from keras_lbd.training.warm_start import (
    Answers,
    Growth,
    Rehearsal,
    Shift,
    grown,
    remember_old_rows,
    synthetic_rows,
    with_new_categories,
)

PREVIOUS = "previous"  # the old model's name among a run's other models
MIN_ROWS = 30

_MAX_EPOCHS, _MIN_STEPS = 26, 96
_MIN_EFFORT = 0.3  # as a share of those epochs, and of a new fit's learning rate
_MAX_REHEARSAL = 20  # synthetic rows to each new row, so that a new class is seen often enough
_MAX_NAMED = 8
_MIN_BLOCKS = 4  # times or groups, to split by them
_COVERED_SHARE = 0.8  # of the old ground, for the new rows to calibrate all of it
_HOW_HELD_OUT = {
    "random": "chosen at random",
    "group": "whole groups, chosen at random",
    "time": "the latest; the model then learns from them too",
}
_NEVER = 50.0  # a handicap that no logit makes up for

# What an update takes over from the old run's config, beside the shape of its network.
_INHERITED = (
    "model", "likelihood", "target_transform", "bins", "split_by", "random_split", "type", "drop",
    "optimizer", "weight_decay", "seed", "split_seed", "explain", "experiment",
)  # fmt: skip
_OF_TRAINING = ("epochs", "batch_size", "optimizer", "learning_rate", "beta_2", "weight_decay")


@dataclass(frozen=True)
class Update:
    """A finished update: its run, and the old model's metrics on all the new rows."""

    result: RunResult
    before: dict[str, float]

    @property
    def side_by_side(self) -> dict[str, dict[str, float]]:
        """Both models' metrics on the test rows."""
        return {PREVIOUS: self.result.evaluation.others[PREVIOUS], "updated": self.result.metrics}


def update(
    old: Model, run_id: str | None, new: NewRows, calibrate_only: bool, observer: Observer
) -> Update:
    """Scores the old model on the new rows, and makes a run of a model that has learned from them.

    Args:
        old: It is left as it is.
        run_id: Its run, if it came from one.
        calibrate_only: Whether to keep the weights, and fit only the calibration and any shift.
    """
    stored, logged = _old_run(run_id)
    as_update = {
        store.UPDATE_TAG: "calibrate" if calibrate_only else "train",
        **({store.UPDATED_FROM_TAG: run_id} if run_id else {}),
    }
    if isinstance(old, Forecaster):
        return Update(*update_forecaster(old, stored, new, calibrate_only, observer, as_update))
    _check_model(old)
    rows, spec, split, notes, left_out = _read(old, new, stored, logged.get("split"))
    if isinstance(old.encoder, TableEncoder) and (embedder := old.encoder.embedder) is not None:
        texts = [rows.x[each.name] for each in old.encoder.texts if each.embedding]
        embedder.remember(embed_texts(embedder, texts, observer))
    task, config = TASKS[spec.task], _config(old, spec, new, stored)  # type: ignore[index]
    gained = [len(a) - len(b) for a, b in zip(_classes(spec), _classes(new.spec), strict=True)]
    notes += _class_notes(spec, gained, calibrate_only)
    scored = _with_classes(old, spec, gained) if any(gained) else old
    with as_user_error():
        before = task.score(scored, rows).metrics
    shown = (f"{x} {format_number(before[x])}" for x in task.summary_metrics(scored, before))
    notes.append(f"On all {len(rows):,} new rows, the previous model has {', '.join(shown)}.")
    kept, held = splits.hold_out(rows, arrays.TEST_FRACTION, config.split_seed, task.stratifies)
    notes.append(f"Testing on {len(held):,} of them: {_HOW_HELD_OUT[split.kind]}.")
    observer.noted(notes)

    dataset = Dataset(rows[kept], rows[held], spec, split=split, left_out=left_out)
    tags = data_tags(dataset)
    if tags[TEST_TAG] == logged.get(TEST_TAG) and logged.get(store.UPDATE_TAG) != "calibrate":
        warning = "The previous model was trained on these very rows, which flatters every score."
        dataset = replace(dataset, warnings=(f"{warning} Update it with new rows only.",))
    observer.warn(dataset.warnings)
    # Another fingerprint than that of a new fit on these rows, so that none resumes this run.
    tags = as_update | {TRAINING_TAG: f"update-{tags[TRAINING_TAG]}"}
    config, unused = _with_defaults(config, dataset, stored, calibrate_only)
    start = partial(WarmStart, old, dataset, config, unused, gained, calibrate_only)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model does not have any trainable weights")
        fit, tested = start(dataset.train), None
        if rows.ordered:  # the latest rows matter most, so only a first fit does without them
            tested, first, fit = fit.untracked(), fit, start(rows)
            fit.forecasts.append(first.forecast(tested, dataset.test))
        observer.noted(more := [*_category_notes(old.encoder, fit.encoder), *fit.notes])
        source = f"This run is an update of {f'run {run_id}' if run_id else 'a model file'}."
        dataset = replace(dataset, notes=(source, *notes, *more))
        plan = replace(fit.plan, dataset=dataset, task=_compared(task, scored, tested))
        return Update(run(plan, None, observer, tags=tags, postprocess=fit.finish), before)


def _check_model(model: Model) -> None:
    if not all(part.is_single_target for part in model.likelihood.parts()):
        what = "does not predict one class or number for each row"
    elif isinstance(model.encoder, ImageEncoder):
        what = "has a pretrained backbone"
    elif not model.encoder and (
        not model.predictor.row_shape
        or None in model.predictor.row_shape
        or model.predictor.members[0].runner.embeds_inputs
    ):
        what = "takes several inputs, ids, or rows of any length"
    elif len(model.likelihood.parts()) > 1 and not model.metadata.get("task"):
        what = "has several outputs, and was not trained by `lbd train`"
    else:
        return
    raise UserError(
        f"Only a classifier or regressor of tables or arrays can be updated, and this one {what}. "
        "Train it anew on the old and new rows together: `lbd train FILE --config RUN`."
    )


def _old_run(run_id: str | None) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the run's settings, and its params and tags, or none if there is no run."""
    if run_id:
        with suppress(UserError):  # the user's own `fit` stores no config
            data = store.find_run(store.connect(), run_id).data
            return store.read_config(run_id), data.params | data.tags
    return {}, {}


# Reading the new rows.


def _read(
    model: Model, new: NewRows, stored: dict[str, Any], kind: str | None
) -> tuple[Rows, DataSpec, SplitSpec, list[str], dict[str, int]]:
    """Returns the rows, their description with any new classes last, their split, and notes.

    Last come the counts of rows that were left out. `kind` is how the old run was split, if known.
    """
    spec = new.spec
    if spec.task is None:
        spec = replace(spec, task="classification" if spec.class_names else "regression")
    if schema := new.schema():
        options = replace(new.options, missing=(*schema.missing, *new.options.missing))
        names = [*(part.target for part in schema.targets), *(x.name for x in schema.columns)]
        table, parts = read_table(new.data, list(filter(None, names)), options.encoding), []
        for part in schema.targets:
            cells = Cells(table, table.find(part.target, "to learn from"), options.for_targets())
            parts.append(replace(part, class_names=part.class_names + _new_classes(cells, part)))
        schema = replace(schema, parts=tuple(parts)) if schema.parts else parts[0]
        targets = {part.target: part.class_names for part in schema.parts}
        spec = replace(spec, class_names=schema.class_names, targets=targets, schema=schema)
    elif not new.are_images and any(_classes(spec)):
        spec = _with_array_classes(spec, *new.labelled_arrays())
    rows, notes = task_of(model).read_labelled(model, replace(new, spec=spec))
    if len(rows) < MIN_ROWS:
        raise UserError(
            f"An update needs at least {MIN_ROWS} labelled rows, to learn, calibrate and test on; "
            f"got {len(rows)}. Gather more, and until then check the model with `lbd evaluate`."
        )
    if not (schema and isinstance(rows.x, dict)):
        arrays.check_shape(np.asarray(rows.x), model.predictor.row_shape)
        return rows, spec, SplitSpec(), list(notes), {}
    left_out = left_out_rows(table, schema, len(rows))
    table = labelled_part(table, schema, options).table
    name, groups = _find_groups(table, rows, schema, options, stored, kind)
    if groups and len(np.unique(groups.numbers)) < _MIN_BLOCKS:
        groups = None  # such as one month's rows in a table that is split by month
    split = SplitSpec("time", name) if groups and groups.ordered else SplitSpec("group")
    joined = with_duplicates(groups, rows.x, schema.features)
    rows = replace(rows, groups=joined.numbers, ordered=joined.ordered)
    return rows, spec, split if groups else SplitSpec(), list(notes), left_out


def _find_groups(
    table: Table,
    rows: Any,
    schema: Schema,
    options: TableOptions,
    stored: dict[str, Any],
    kind: str | None,
) -> tuple[str | None, Groups | None]:
    """Returns the column that splits the new rows as the old ones were split, and its groups."""
    if name := stored.get("split_by"):
        cells = Cells(table, table.find(name, "to split by, as the run did"), options)
        forced = TableOptions(types=tuple(stored.get("type", ()))).forced_kinds().get(cells.name)
        return cells.name, column_groups(cells, forced) if len(cells.counts) > 1 else None
    if kind == "random" or (stored and kind is None):
        return None, None
    places = ((table.position(x.name), x) for x in schema.columns if x.name)
    features = [Feature(at, x, rows.x.get(x.name)) for at, x in places if at is not None]
    dropped = frozenset(each.position for each in features if each.values is None)
    roles = Roles((), None, None, dropped, {}, supervised=True)
    if kind != "group" and (timeline := find_timeline(table, features, roles, options, rows.y)):
        return timeline.name, Groups(timeline.ranks, ordered=True)
    # An id that the model reads has its own networks for new groups, so its rows can be split.
    unread = [each for each in features if each.values is None]
    if repeated := find_repeated_id(table, unread, roles, options):
        return repeated.name, Groups(repeated.codes)
    return None, None


def _new_classes(cells: Cells, target: Schema) -> tuple[str, ...]:
    if not target.class_names:
        return ()
    labels = cells.levels(target.target_column)
    is_new = (class_indices(labels, target, -1) < 0) & (labels != "")
    if all(name.lstrip("-").replace(".", "").isdigit() for name in target.class_names):
        is_new &= cells.texts != ""  # among numbered classes, "unknown" is a gap
    found = labels[is_new][lambda x: ~x.map(target.target_column.key).duplicated()]
    is_respelt = is_new.sum() == (labels != "").sum() and len(found) >= len(target.class_names)
    return () if is_respelt else tuple(sorted(found))  # which reading the rows then refuses


def _with_array_classes(spec: DataSpec, x: np.ndarray, y: Any) -> DataSpec:
    columns = np.asarray(y).T if spec.targets and np.ndim(y) == 2 else [y]
    classes = _classes(spec)
    for index, (column, known) in enumerate(zip(columns, classes, strict=False)):
        labels = np.unique(arrays.checked_targets(column, len(np.atleast_1d(x)), "new"))
        is_text = labels.dtype.kind == "U"
        # Numbers can also be the places of named classes, and then they name no new one.
        if is_text or (all(name.lstrip("-").isdigit() for name in known) and not any(labels % 1)):
            names = labels.tolist() if is_text else [str(int(label)) for label in labels]
            classes[index] = known and known + tuple(name for name in names if name not in known)
    if spec.targets:
        return replace(spec, targets=dict(zip(spec.targets, classes, strict=True)))
    return replace(spec, class_names=classes[0])


def _classes(spec: DataSpec) -> list[tuple[str, ...]]:
    return list(spec.targets.values()) or [spec.class_names]


def _class_notes(spec: DataSpec, gained: Sequence[int], calibrate_only: bool) -> list[str]:
    each = zip(_classes(spec), gained, strict=True)
    if not (names := [name for names, count in each for name in names[len(names) - count :]]):
        return []
    if calibrate_only:
        raise UserError(
            f"The rows have classes that the model lacks ({_some(names)}), and calibration cannot "
            "add one. Leave out --calibrate-only."
        )
    return [f"New classes, which the previous model always gets wrong: {_some(names)}."]


def _category_notes(old: Any, new: Any) -> list[str]:
    notes = []
    for was, now in zip(old.coded, new.coded, strict=True) if isinstance(new, TableEncoder) else ():
        if added := now.levels[was.one_hot_width : now.one_hot_width]:
            notes.append(f"New categories in {now.name!r}: {_some([x[0] for x in added])}.")
    return notes


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(map(repr, names[:_MAX_NAMED])) + more


def _with_classes(old: Model, spec: DataSpec, gained: Sequence[int]) -> Model:
    """Returns the old model with outputs for the new classes, which it never predicts."""

    def padded(part: Calibration, count: int) -> Calibration:
        never = ((1.0,) * LEVEL_STEPS,) * count if len(part.set_scores) > 1 else ()
        return replace(
            part,
            set_scores=(*part.set_scores, *never),
            set_thresholds=part.set_thresholds and (*part.set_thresholds, *[1.0] * count),
            costs=part.costs and (*part.costs, *[1.0] * count),
            new_groups=part.new_groups and padded(part.new_groups, count),
        )

    copy, was = partial(grown, growth=Growth(gained, handicap=_NEVER)), old.predictor
    members, others = (list(map(copy, each)) for each in (was.members, was.new_group_members))
    model = Ensemble(members, old.encoder, others, was.routing)
    parts = [padded(old.calibration.of(index), count) for index, count in enumerate(gained)]
    model.calibration, model.novelty = Calibration.joined(parts), old.novelty
    model.metadata.update(spec.to_metadata())
    return model


# Planning the run.


def _config(old: Model, spec: DataSpec, new: NewRows, stored: dict[str, Any]) -> RunConfig:
    """Returns the new run's settings. Those that decide its outputs are read from the model."""
    heads, schema = heads_of(old), spec.schema
    names = (*_INHERITED, *settings_with(Role.NETWORK))
    settings = {name: stored[name] for name in names if name in stored}
    kinds = {type(layer) for layer in dropout_layers(old.predictor.members[0].network)}
    settings.setdefault("dropout", next((k for k, x in STRATEGIES.items() if x in kinds), "none"))
    if settings.get("model") in (None, "backbone"):
        settings["model"] = "mlp"
    elif stored.get("fine_tune"):  # the user's own network, which goes on with small steps
        settings["fine_tune"] = True
    if schema:
        settings["target"] = [part.target for part in schema.targets]
        settings["weight"] = schema.weight and schema.weight.name
    in_memory = TABLE_IN_MEMORY if schema else ARRAYS_IN_MEMORY
    costs = {
        str(name): cost
        for head in heads
        for name, cost in zip(head.class_names, head.calibration.costs, strict=False)
    }
    return RunConfig(
        str(new.data) if new.is_path else in_memory,
        run_name=f"{Path(logged_path(str(new.data))).name if new.is_path else in_memory}-update",
        level=old.calibration.level,
        per_class=any(len(head.calibration.set_scores) > 1 for head in heads),
        cost=tuple(f"{name}={cost!r}" for name, cost in costs.items()),
        **asdict(bound_options_of(old)),
        unfamiliar_share=old.novelty.share if old.novelty else 0.0,
        folds=len(old.predictor.members),
        baselines=False,
        gates=False,
        augment=False,
        average_weights=False,
        keep_best=True,
        patience=0,
        **settings,
    )


def _with_defaults(
    config: RunConfig, dataset: Dataset, stored: dict[str, Any], calibrate_only: bool
) -> tuple[RunConfig, dict[str, str]]:
    """Fills in the defaults, and also returns the settings that the run must not log."""
    config, unused = with_defaults(config, dataset)
    of_network = {*settings_with(Role.NETWORK), "likelihood", "target_transform", "bins"}
    unknown = of_network - stored.keys() - {"dropout"}
    unused |= dict.fromkeys((*unknown, "gates"), "It is the previous model's.")
    if calibrate_only:
        config = replace(config, epochs=1, keep_best=False)
        unused |= dict.fromkeys((*_OF_TRAINING, "keep_best", "patience"), "Nothing is trained.")
    return config, unused


def _compared(task: Task, old: Model, tested: Model | None) -> Task:
    """Returns a task that also scores the old model on the test rows.

    If the run's model has learned from those rows, `tested` is scored in its place.
    """

    class Compared(type(task)):  # type: ignore[misc]
        def score(self, model: Model, rows: Rows) -> Scores:
            return task.score(tested or model, rows)

        def evaluate(self, model: Model, test: Rows, *others: Any) -> Evaluation:
            evaluation = task.evaluate(tested or model, test, *others)
            prediction = old.likelihood.split(old.predict_distribution(test.x))[0]
            evaluation.others[PREVIOUS] = task.score(old, test).metrics | flagged_share(prediction)
            return evaluation

    return Compared()


# Fitting.


@dataclass(frozen=True)
class _Plan(Plan):
    """A plan that trains once, on its own folds, and has nothing to say about the data."""

    @property
    def notes(self) -> list[str]:
        return []

    @property
    def looks_ahead(self) -> bool:
        return False


class WarmStart:
    """Plans the fit of an old model to new rows, and completes the model that the plan gives.

    Attributes:
        plan: For the members.
        notes: What the new rows have changed.
        forecasts: For rows in time, errors of looking ahead that the calibration must allow for.
    """

    def __init__(
        self,
        old: Model,
        dataset: Dataset,
        config: RunConfig,
        unused: dict[str, str],
        gained: Sequence[int],
        calibrate_only: bool,
        rows: Rows,
    ) -> None:
        self._old, self._calibrate_only, self._rows = old, calibrate_only, rows
        self._held_still: list[Any] | None = [] if calibrate_only else None
        self.encoder, self._growth = old.encoder, Growth(gained)
        if isinstance(old.encoder, TableEncoder) and not calibrate_only:
            self.encoder, self._growth = with_new_categories(old.encoder, rows, self._growth)
        self._x = self._encode(rows)
        if isinstance(self.encoder, TableEncoder):
            self.encoder = with_prototypes(with_new_texts(self.encoder, rows), rows, self._x)
        pool = synthetic_rows(old, rows, self._growth.without_new(self._x), config.seed)
        self._pool = np.insert(pool, list(self._growth.inserted), 0, axis=1)
        self._routing = old.predictor.routing and self._grown_routing(old.predictor.routing)
        self._new_plan = partial(_Plan, unused=unused, dataset=dataset, task=TASKS[dataset.task])
        self._config, self._dataset, self.notes = config, dataset, list[str]()
        self.forecasts: list[Forecast] = []

        known = self._with_known_ids(self._x)
        self.plan = self._plan(old.predictor.members, old.calibration, rows[known], self._x[known])
        stream: Any = self.plan.rows.stream
        if stream:
            kept = f"The update keeps {stream.trust:.0%} of what the previous model knew"
            self.notes.append(f"{kept}: all that the new rows do not contradict.")
            if rows.ordered and stream.trust > 0.5 and not any(gained):
                # The old networks look as far ahead as the new rows reach.
                growth = self._growth._replace(shifts=stream.shifts)
                members = [grown(member, growth) for member in old.predictor.members]
                self.forecasts.append(self.forecast(Ensemble(members), rows))

    def untracked(self) -> Model:
        """Fits and completes the model outside any run."""
        return self.finish(calibrate(*self._fit(self.plan), self.plan)[0])

    def forecast(self, model: Model, later: Rows) -> Forecast:
        """Returns the outputs of a model of this fit for later rows."""
        known = self._with_known_ids(x := self._encode(later))
        members = model.predictor.members
        return forecast_of(members, _copy(members[0]), later[known], x[known], self._config)

    def finish(self, model: Model, *_: Any) -> Model:
        """Adds what calibration on the new rows alone has left out."""
        members, detector = model.predictor.members, model.novelty
        candidates = [model.calibration, *self._other_calibrations(members, self.plan)]
        model.calibration = _widest(members, candidates, self.plan.rows.features)
        if routing := self._routing:
            others, calibration = self._for_new_groups(routing)
            known, model = model, Ensemble(members, self.encoder, others, routing)
            model.calibration = known.calibration.with_new_groups(calibration)
            model.background = known.background
            model.metadata.update(known.metadata)
        model.novelty = detector
        for weight in self._held_still or ():
            weight.trainable = True
        remember_old_rows(model, self._old, self.plan.rows, self._pool, self._growth)
        return model

    def _encode(self, rows: Rows) -> np.ndarray:
        return encode_rows(self.encoder, rows) if self.encoder else np.asarray(rows.x, "float32")

    def _plan(
        self,
        members: Sequence[BayesianModel],
        calibration: Calibration,
        rows: Rows,
        x: np.ndarray,
        visible: np.ndarray | None = None,
    ) -> Plan:
        """Plans the members' fit, or with `visible` that of the networks for new groups."""
        old, config, narrow = Ensemble(members), self._config, self._growth.without_new
        old.calibration, pool = calibration, self._pool if visible is None else self._pool * visible
        folds = _folds(rows, TASKS[self._dataset.task], config, len(members), self._calibrate_only)
        answers, examples = Answers.of(old, narrow(x)), members[0].num_examples or len(rows)
        if self._calibrate_only:
            stream, steps = None, 1
            shifts: Any = list(map(Answers.fit_shift, answers, rows.y.reshape(len(rows), -1).T))
        else:
            reference = self._old.novelty and self._old.novelty.reference
            times = Reference.from_text(reference).untested if reference else []
            labelled = Answers.of(old, narrow(pool)), Rows(x, rows.y), answers
            stream = Rehearsal.of(pool, *labelled, self.encoder, times)
            # The old rows keep the weight that they would have in a fit on all rows.
            fitted, shifts = len(folds[0].fit), stream.shifts
            ratio = stream.trust * min(examples / fitted, _MAX_REHEARSAL)
            folds = [replace(fold, fit=rows.by_weight(fold.fit)) for fold in folds]
            stream = replace(stream, rows=math.ceil(ratio * len(folds[0].fit)))
            examples = round(stream.trust * examples) + fitted
            blocks = (1 + ratio) * fitted / (config.batch_size or 1) / STEP_MULTIPLE
            steps = max(math.ceil(blocks) * STEP_MULTIPLE, _MIN_STEPS)
            # The more there is to unlearn or to learn, the more the fit is like a new one.
            effort = 1 - (1 - _MIN_EFFORT) * stream.trust * stream.known_share
            rate = effort * (config.learning_rate or 0)
            config = replace(config, epochs=round(effort * _MAX_EPOCHS), learning_rate=rate)
        for head, was, shift in zip(heads_of(self._old), answers, shifts, strict=True):
            if shift != Shift() and visible is None:
                start, end = (format_number(each.mean()) for each in (was, was.shifted(shift)))
                name = repr(head.name) if head.name else "The target"
                self.notes.append(f"{name} has shifted: its mean moves from {start} to {end}.")
        growth = self._growth._replace(shifts=shifts)
        networks = _networks(members, growth, examples, self._held_still)
        training = TrainingRows(
            rows, x, self.encoder, folds, self._dataset.classes_by_target, stream
        )
        return self._new_plan(
            config, rows=training, build=partial(next, networks), steps_per_epoch=steps
        )

    def _other_calibrations(
        self, members: list[BayesianModel], plan: Plan
    ) -> Iterator[Calibration]:
        """Yields calibrations for later rows, and for old ground that the new rows do not cover."""
        plan = replace(plan, unused=plan.unused | {"unfamiliar_share": "The detector is fitted."})
        rows, stream = plan.rows, plan.rows.stream
        if self.forecasts and not self._calibrate_only:
            yield calibrate(members, _copy(members[0]), plan, self.forecasts)[0].calibration
        if isinstance(stream, Rehearsal) and stream.is_covered.mean() < _COVERED_SHARE:
            random, count = np.random.default_rng(0), len(rows.raw)
            share = min((1 - stream.is_covered.mean()) * stream.rows / len(rows.folds[0].fit), 4)
            chosen = random.choice(np.flatnonzero(~stream.is_covered), math.ceil(share * count))
            drawn = stream.draw(chosen, random)
            x, y = np.concatenate([rows.features, drawn.x]), np.concatenate([rows.raw.y, drawn.y])
            parts = np.array_split(np.arange(count, len(y)), max(len(rows.folds), 2))
            folds = [
                replace(
                    fold,
                    validation=np.r_[fold.validation, own],
                    conformal=np.r_[fold.conformal, own],
                )
                for fold, own in zip(rows.folds, parts, strict=False)
            ]
            mixed = replace(rows, raw=Rows(x, y), features=x, folds=folds)
            plan = replace(plan, rows=mixed)
            yield calibrate(members, _copy(members[0]), plan, real=rows.raw)[0].calibration

    def _for_new_groups(self, routing: GroupRouting) -> tuple[list[BayesianModel], Calibration]:
        """Updates the networks that never see the id, on folds of whole groups."""
        old, rows, encoder = self._old, self._rows, cast(TableEncoder, self.encoder)
        name = encoder.read_order[encoder.owners()[routing.known.argmax()]].name
        groups = group_codes(rows.x[name])
        groups = groups if groups.max() >= _MIN_BLOCKS else np.arange(len(rows))
        rows, x = replace(rows, groups=groups, ordered=False), self._x * routing.visible
        was = old.calibration
        was = replace(was.for_new_groups(), one_pass=was.one_pass and was.one_pass.for_new_groups())
        plan = self._plan(old.predictor.new_group_members, was, rows, x, routing.visible)
        members, network = self._fit(plan)
        # The old networks may have fitted these groups before, which flatters their errors.
        candidates = [calibrate_new_groups(members, network, plan, routing)]
        if was.has_risk_counts and not any(self._growth.classes):
            candidates.append(was)
        return members, _widest(members, candidates, x)

    def _fit(self, plan: Plan) -> tuple[list[BayesianModel], BayesianModel]:
        if not self._calibrate_only:
            return fit_members(plan)
        network = plan.build()
        return [plan.build() for _ in plan.rows.folds], network

    def _grown_routing(self, routing: GroupRouting) -> GroupRouting:
        owners = cast(TableEncoder, self._old.encoder).owners()
        is_id = (owners == owners[routing.known.argmax()]).astype("float32")
        known = np.insert(
            routing.known, list(self._growth.inserted), is_id[list(self._growth.like)]
        )
        return GroupRouting(known, self._growth.by_column(routing.visible))

    def _with_known_ids(self, x: np.ndarray) -> np.ndarray:
        """Returns the rows that the members will answer for, or all if those are too few."""
        known = np.flatnonzero(~np.asarray(self._routing.is_new(x))) if self._routing else ()
        return np.asarray(known) if len(known) >= MIN_KNOWN_ROWS else np.arange(len(x))


def _folds(
    rows: Rows, task: Task, config: RunConfig, count: int, keeps_weights: bool
) -> list[Fold]:
    """Returns a fold for each of `count` members."""
    if count > 1:
        return list(islice(cycle(make_folds(rows, task, replace(config, folds=count))), count))
    # The new rows may be few, so a single network holds out more of them than in a new fit.
    count = 3 if keeps_weights else int(np.clip(len(rows) // 100, 3, 10))
    parts = splits.folds(replace(rows, ordered=False), count, config.seed, task.stratifies)
    (others, validation), conformal = parts[0], parts[1][1]
    if keeps_weights:
        return [Fold(validation, validation, others)]
    return [
        Fold(np.setdiff1d(others, conformal) if len(parts) > 2 else others, validation, conformal)
    ]


def _networks(
    members: Sequence[BayesianModel], growth: Growth, examples: int, held_still: list[Any] | None
) -> Iterator[BayesianModel]:
    """Yields what a run builds: the network that does the training, and then each member.

    Args:
        held_still: If given, the first network does not learn, and the weights that had to be
            frozen for that are added to this list.
    """
    for number, member in enumerate(chain(members[:1], cycle(members))):
        copy = grown(member, growth, is_member=len(members) > 1)
        copy.num_examples = examples
        if held_still is not None and number == 0:
            held_still += copy.trainable_weights
            for weight in copy.trainable_weights:
                weight.trainable = False
        yield copy


def _copy(member: BayesianModel) -> BayesianModel:
    return grown(member, Growth([0] * len(member.likelihood.parts())))


def _widest(
    members: list[BayesianModel], candidates: Sequence[Calibration], x: np.ndarray
) -> Calibration:
    """Returns the calibration that gives the encoded rows the widest intervals or largest sets."""
    model = Ensemble(members)

    def size(calibration: Calibration) -> float:
        model.calibration = calibration
        each = model.likelihood.split(model.predict_distribution(x[:: len(x) // 500 + 1]))
        sizes = (
            x.sets() if isinstance(x, ClassPrediction) else np.ptp(x.interval(calibration.level), 0)
            for x in each
        )
        return math.prod(float(np.mean(values)) for values in sizes)

    return max(candidates, key=size) if len(candidates) > 1 else candidates[0]
