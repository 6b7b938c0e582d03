"""What a run ends with, and how that is logged."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from keras_lbd.layers.base import LearnableDropout
from keras_lbd.layers.gates import gates_of
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import DataSpec
from keras_lbd.training.evaluation import diagnostics
from keras_lbd.training.evaluation.plots import column_gates
from keras_lbd.training.fit.checkpoints import DivergedError
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.base import Evaluation
from keras_lbd.training.tracking import artifacts, store
from keras_lbd.training.tracking.logger import MemberLogger, rate_figures, rates_by_layer
from keras_lbd.training.tracking.writer import RunWriter

_MAX_LOGGED_CLASSES = _MAX_LOGGED_GATES = 100
_LAST_GOOD_FOLDER = "last_good"


@dataclass
class RunResult:
    """`metrics` are the test metrics, and `others` those of what the model is set beside."""

    run_id: str
    strategy: str
    model: Predictor
    metrics: dict[str, float]
    others: dict[str, dict[str, float]]
    class_coverage: dict[str, float]
    rates: dict[str, np.ndarray]
    warnings: list[str] = field(default_factory=list)
    confusion_matrix: dict[str, dict[str, int]] = field(default_factory=dict)
    explanation: dict[str, Any] | None = None
    closing: list[str] = field(default_factory=list)  # the names of the metrics that matter most
    pruning: str = ""  # its size and speed before and after, in words
    model_uri: str | None = None
    local_model: Path | None = None  # its `.keras` file, if the store could not take the run
    card: Path | None = None  # its model card, if the store keeps that on this machine

    @property
    def baselines(self) -> dict[str, dict[str, float]]:
        """The test metrics of the other models, without this one's before calibration."""
        return {name: own for name, own in self.others.items() if name != "uncalibrated"}

    def next_commands(self, run: str) -> list[str]:
        """Gives what a user may want to type next, with `run` for this one."""
        spec = DataSpec.from_metadata(self.model.metadata)
        new_rows = "new.csv" if spec.reads_tables else "new.npz"
        new_rows = "new_images" if spec.is_image_folder else new_rows
        return [
            f"lbd predict {run} {new_rows} --output {task_of(self.model).usual_output}",
            *([f"lbd explain {run}"] if self.explanation and not self.local_model else []),
            f"lbd export {run} saved_model",
        ]


def result_of(run_id: str, config: RunConfig, model: Predictor, found: Evaluation) -> RunResult:
    """Gathers the test metrics, the final rates and the warnings about both."""
    rates, scores = _final_rates(model), found.scores
    learned = (layer for layer in dropout_layers(model) if isinstance(layer, LearnableDropout))
    warnings = diagnostics.rate_warnings({x.name: x.initial_rate for x in learned}, rates, config)
    warnings += found.warnings
    measured = scores.metrics, found.others, scores.class_coverage
    shown = (
        scores.confusion_matrix,
        found.explanation,
        task_of(model).closing(model, scores.metrics),
    )
    return RunResult(run_id, config.dropout, model, *measured, rates, warnings, *shown)


def log_result(
    writer: RunWriter, plan: Plan, result: RunResult, found: Evaluation, logger: MemberLogger
) -> dict[str, bytes]:
    """Logs the result's metrics, documents and figures, and gives the pictures."""
    metrics = {f"test_{name}": value for name, value in result.metrics.items()}
    for other, values in result.others.items():
        metrics |= {f"{other}/test_{name}": value for name, value in values.items()}
    for index, (name, share) in enumerate(
        list(result.class_coverage.items())[:_MAX_LOGGED_CLASSES]
    ):
        metrics[f"class_coverage/{index} {name}"] = share
    metrics |= {f"final_rate/{layer}": float(rate.mean()) for layer, rate in result.rates.items()}
    gates = _final_gates(result.model)
    metrics |= {f"gate/{name}": keep for name, keep in list(gates.items())[:_MAX_LOGGED_GATES]}
    scales = plan.task.fitted_scales(result.model)
    metrics |= {f"calibration/{name}": value for name, value in scales.items()}
    writer.metrics(metrics | (result.model.novelty.thresholds if result.model.novelty else {}))

    said = {
        "notes": [*plan.dataset.notes, *plan.notes],
        "warnings": [*plan.dataset.warnings, *result.warnings],
    }
    documents = {store.CURVES_FILE: found.curves, "data.json": said | result.model.metadata}
    others = {
        store.EXPLANATION_FILE: found.explanation,
        store.CONFUSION_FILE: result.confusion_matrix,
    }
    writer.documents(documents | {name: other for name, other in others.items() if other})
    figures = rate_figures(logger, result.rates) | found.figures
    return writer.figures(figures | ({"gates": column_gates(gates)} if gates else {}))


def explained(error: DivergedError, plan: Plan, writer: RunWriter) -> DivergedError:
    """Logs what can be saved. The data was checked for NaN, which leaves the size of the steps."""
    rate, kept = plan.config.learning_rate or 0, ""
    if error.last_good is not None:
        model = plan.task.assemble([error.last_good], plan.rows.encoder)
        model.metadata.update(plan.dataset.spec.to_metadata())
        artifacts.log_model_file(writer, plan.for_raw_rows(model), _LAST_GOOD_FOLDER)
        kept = f" The last good checkpoint is the run's {_LAST_GOOD_FOLDER}/{store.MODEL_FILE}."
    adam = "" if plan.config.optimizer == "adam" else ", or --optimizer adam"
    return DivergedError(
        f"{error} The likely cause is too high a learning rate ({rate:g}), or extreme values in "
        f"the data. Try `lbd train --config {writer.run_id[:8]}` with a lower --learning-rate"
        f"{adam}.{kept}"
    )


def _final_rates(model: Predictor) -> dict[str, np.ndarray]:
    """Each layer's rates, over all members."""
    members = [rates_by_layer(member) for member in getattr(model, "members", [model])]
    return {
        layer: np.concatenate([each[layer].ravel() for each in members]) for layer in members[0]
    }


def _final_gates(model: Predictor) -> dict[str, float]:
    """Gives each column's keep probability, averaged over the members, highest first."""
    layers = [gates for member in getattr(model, "members", ()) if (gates := gates_of(member))]
    if not (layers and isinstance(model.encoder, TableEncoder)):
        return {}
    columns, of_features = model.encoder.read_order, np.mean([x.keep() for x in layers], axis=0)
    keep = np.zeros(len(columns))
    np.maximum.at(keep, model.encoder.owners(), of_features)  # a column is open if either gate is
    return {columns[index].name: float(keep[index]) for index in np.argsort(-keep)}
