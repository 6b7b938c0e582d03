"""What a run ends with, and how that is logged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.layers.base import LearnableDropout
from keras_lbd.layers.gates import gates_of
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.ensemble import Model
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import DataSpec, Inputs
from keras_lbd.training.evaluation import diagnostics, risk
from keras_lbd.training.evaluation.plots import column_gates
from keras_lbd.training.fit.checkpoints import DivergedError
from keras_lbd.training.fit.next_rows import NEW_GROUPS, are_test_groups, as_new_groups
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.tasks import fitted_scales, task_of
from keras_lbd.training.tasks.base import Evaluation
from keras_lbd.training.tracking import artifacts, store
from keras_lbd.training.tracking.logger import MemberLogger, rates_by_layer
from keras_lbd.training.tracking.writer import RunWriter

_MAX_LOGGED_CLASSES = _MAX_LOGGED_GATES = 100
_LAST_GOOD_FOLDER = "last_good"
KNOWN_GROUPS = "known_groups"


@dataclass
class RunResult:
    """A finished run.

    Attributes:
        config: Its settings, with the defaults filled in.
        evaluation: Its scores, curves and figures on the test rows.
        rates: Each dropout layer's final rates, over all members.
        notes: What was decided about the data and the run.
        warnings: What may make the result misleading, beyond the data set's own warnings.
        was_refitted: Whether `model` has also learned from the test rows, unlike the one scored.
        is_update: Whether it began from a trained model, so that its config does not repeat it.
        pruning: Its size and speed before and after pruning, in words.
        local_model: Its `.keras` file, if the store could not take the run.
        card: Its model card, if the store keeps that on this machine.
    """

    run_id: str
    config: RunConfig
    model: Model
    evaluation: Evaluation
    rates: dict[str, np.ndarray]
    notes: list[str]
    warnings: list[str]
    was_refitted: bool = False
    is_update: bool = False
    pruning: str = ""
    model_uri: str | None = None
    local_model: Path | None = None
    card: Path | None = None

    @property
    def metrics(self) -> dict[str, float]:
        """The test metrics."""
        return self.evaluation.scores.metrics

    @property
    def summary_metrics(self) -> list[str]:
        """The names of the few metrics that matter most."""
        return task_of(self.model).summary_metrics(self.model, self.metrics)

    @property
    def baselines(self) -> dict[str, dict[str, float]]:
        """The test metrics of the other models, without this one's before calibration."""
        return {
            name: each
            for name, each in self.evaluation.others.items()
            if name not in ("uncalibrated", NEW_GROUPS, KNOWN_GROUPS)
        }

    @property
    def by_group(self) -> dict[str, dict[str, float]]:
        """For a model that learned an id, its test metrics on new groups and on known ones."""
        others, names = self.evaluation.others, (NEW_GROUPS, KNOWN_GROUPS)
        return {name.replace("_", " "): others[name] for name in names if name in others}

    def next_commands(self, run: str) -> list[str]:
        """Returns what a user may want to type next, with `run` for this one."""
        spec = DataSpec.from_metadata(self.model.metadata)
        new_rows = "new.csv" if spec.reads_tables else "new.npz"
        new_rows = "history.csv" if spec.series else new_rows
        new_rows = "new_images" if spec.is_image_folder else new_rows
        return [
            f"lbd predict {run} {new_rows} --output {task_of(self.model).usual_output}",
            *(
                [f"lbd explain {run}"]
                if self.evaluation.explanation and not self.local_model
                else []
            ),
            f"lbd export {run} saved_model",
        ]


def evaluate(model: Model, plan: Plan, ood_inputs: Inputs | None) -> Evaluation:
    """Scores the test rows. A model that learned an id is scored on new groups and known ones."""
    task, rows, test, split = plan.task, plan.rows, plan.test_rows, plan.dataset.split
    routing = model.predictor.routing
    if routing is None:
        return task.evaluate(model, test, ood_inputs, rows, plan.config)

    is_new = np.asarray(routing.is_new(model.predictor.encode(test.x)))
    known, new = test[~is_new], test[is_new]
    if split.test_ids:
        every = rows.raw.followed_by(test)
        new = as_new_groups(plan, every[are_test_groups(plan, every)])
    if split.test_ids and split.kind == "group":
        # The baselines learn from the same groups as the networks for new groups did.
        kept = ~are_test_groups(plan, rows.raw)
        without_id = rows.features[kept] * (1 - routing.known)
        seen = replace(rows, raw=as_new_groups(plan, rows.raw[kept]), features=without_id)
        config = replace(plan.config, explain=False)
        evaluation = task.evaluate(model, new, ood_inputs, seen, config)
        evaluation.others[NEW_GROUPS] = evaluation.scores.metrics
        # Explanations are of the usual test rows, in which the id counts too.
        usual = task.evaluate(model, test, None, rows, replace(plan.config, baselines=False))
        evaluation.explanation = usual.explanation
        evaluation.warnings = [
            f"On {which} groups: {warning}"
            for which, each in (("new", evaluation), ("known", usual))
            for warning in each.warnings
        ]
        evaluation.figures |= {k: x for k, x in usual.figures.items() if k == "importance"}
    else:
        evaluation = task.evaluate(model, test, ood_inputs, rows, plan.config)
    for name, part in ((NEW_GROUPS, new), (KNOWN_GROUPS, known)):
        if len(part) > 1 and name not in evaluation.others:
            evaluation.others[name] = task.score(model, part).metrics
    return evaluation


def make_result(
    run_id: str, config: RunConfig, model: Model, evaluation: Evaluation, notes: list[str]
) -> RunResult:
    """Adds the final dropout rates, and any warnings about them, to the evaluation."""
    rates = _final_rates(model)
    layers = dropout_layers(_members(model)[0])
    learned = (layer for layer in layers if isinstance(layer, LearnableDropout))
    warnings = diagnostics.rate_warnings({x.name: x.initial_rate for x in learned}, rates, config)
    warnings += risk.unmet_bounds(model)
    return RunResult(
        run_id, config, model, evaluation, rates, notes, warnings + evaluation.warnings
    )


def log_result(
    writer: RunWriter, result: RunResult, data_warnings: Sequence[str], logger: MemberLogger
) -> dict[str, bytes]:
    """Logs the result's metrics, documents and figures, and returns the figures as PNG files."""
    evaluation = result.evaluation
    metrics = {f"test_{name}": value for name, value in result.metrics.items()}
    for other, values in evaluation.others.items():
        metrics |= {f"{other}/test_{name}": value for name, value in values.items()}
    for index, (name, share) in enumerate(
        list(evaluation.scores.class_coverage.items())[:_MAX_LOGGED_CLASSES]
    ):
        metrics[f"class_coverage/{index} {name}"] = share
    metrics |= {f"final_rate/{layer}": float(rate.mean()) for layer, rate in result.rates.items()}
    gates = _final_gates(result.model)
    metrics |= {f"gate/{name}": keep for name, keep in list(gates.items())[:_MAX_LOGGED_GATES]}
    scales = fitted_scales(result.model)
    metrics |= {f"calibration/{name}": value for name, value in scales.items()}
    writer.metrics(metrics | (result.model.novelty.thresholds if result.model.novelty else {}))

    known = {name: x for name, x in evaluation.intervals.items() if np.isfinite(x).all()}
    messages = {"notes": result.notes, "warnings": [*data_warnings, *result.warnings]}
    documents = {
        store.CURVES_FILE: evaluation.curves | ({"intervals": known} if known else {}),
        "data.json": messages | result.model.metadata,
    }
    others = {
        store.EXPLANATION_FILE: evaluation.explanation,
        store.CONFUSION_FILE: evaluation.scores.confusion_matrix,
    }
    writer.documents(documents | {name: other for name, other in others.items() if other})
    figures = logger.rate_figures(result.rates) | evaluation.figures
    return writer.figures(figures | ({"gates": column_gates(gates)} if gates else {}))


def log_divergence(
    writer: RunWriter, error: DivergedError, config: RunConfig, last_good: Model | None
) -> DivergedError:
    """Logs the last good model, if there is one, and returns the error with its likely fix."""
    kept = ""
    if last_good is not None:
        artifacts.log_model_file(writer, last_good, _LAST_GOOD_FOLDER)
        kept = f" The last good checkpoint is the run's {_LAST_GOOD_FOLDER}/{store.MODEL_FILE}."
    # The data was checked for NaN, which leaves the size of the steps.
    rate, adam = (
        config.learning_rate or 0,
        "" if config.optimizer == "adam" else ", or --optimizer adam",
    )
    return DivergedError(
        f"{error} The likely cause is too high a learning rate ({rate:g}), or extreme values in "
        f"the data. Try `lbd train --config {writer.run_id[:8]}` with a lower --learning-rate"
        f"{adam}.{kept}"
    )


def _members(model: Model) -> list[Any]:
    return list(getattr(model, "members", [model]))


def _final_rates(model: Model) -> dict[str, np.ndarray]:
    """Returns each layer's rates over all members, under the first member's layer names."""
    # Layers are matched by position, because Keras numbers those that a recipe left unnamed.
    members = [rates_by_layer(member) for member in _members(model)]
    by_layer = zip(*(each.values() for each in members), strict=True)
    return {
        name: np.concatenate(rates, axis=None)
        for name, rates in zip(members[0], by_layer, strict=True)
    }


def _final_gates(model: Model) -> dict[str, float]:
    """Returns each column's keep probability, averaged over the members, highest first."""
    layers = [gates for member in getattr(model, "members", ()) if (gates := gates_of(member))]
    if not (layers and isinstance(model.encoder, TableEncoder)):
        return {}
    columns, of_features = model.encoder.read_order, np.mean([x.keep() for x in layers], axis=0)
    keep = np.zeros(len(columns))
    np.maximum.at(keep, model.encoder.owners(), of_features)  # a column is open if either gate is
    return {columns[index].name: float(keep[index]) for index in np.argsort(-keep)}
