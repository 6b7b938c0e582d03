"""One class for each row."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.predictions import ClassPrediction, binary_probabilities, selected
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.data.dataset import Dataset, DataSpec, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import classification, risk
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.metrics import Weights
from keras_lbd.training.evaluation.output_columns import made
from keras_lbd.training.evaluation.sampling_error import Interval, mean_interval, share_interval
from keras_lbd.training.tasks.base import OOD_METRICS, Evaluation, ServedColumn
from keras_lbd.training.tasks.supervised import Supervised, TargetWords, single_output, target_name
from keras_lbd.training.tasks.wording import listed, margin, percent, quoted

_UNCERTAINTIES = ("entropy", "mutual_information")
_SHOWN_RECALLS, _MAX_CLASS_INTERVALS = 2, 100
_LOW_RECALL_GAP, _MIN_CLASS_ROWS = 0.15, 5  # below the accuracy, for the card to mention a class


class Classification(Supervised):
    """Classification. It also serves a user's own model with several yes-or-no labels."""

    metrics = classification
    plain_metric = "accuracy"
    has = (TaskTrait.CALIBRATION, TaskTrait.COVERAGE, TaskTrait.CLASS_SETS)
    stratifies = True
    scales = ("temperature",)
    predict_flags = ("level", "reasons", "one_pass")
    compared_metrics = ("nll", "accuracy", "ece", "brier", "pavpu", *OOD_METRICS)
    default_summary = (
        "accuracy", "roc_auc", "nll", "ece", "set_coverage", "set_size", "cost",
        "cost_of_prediction", *risk.METRICS,
    )  # fmt: skip

    def recognises(self, model: Model) -> bool:
        return isinstance(model.likelihood, ClassLikelihood)

    def compiled_metrics(self) -> list[Any]:
        return ["accuracy"]

    def summary_metrics(self, model: Model, metrics: Mapping[str, float]) -> list[str]:
        """Puts the lowest recalls after the accuracy, which can hide them."""
        accuracy, *others = super().summary_metrics(model, metrics)
        recalls = sorted(
            (name for name in metrics if name.startswith("recall/")), key=metrics.__getitem__
        )
        return [accuracy, *recalls[:_SHOWN_RECALLS], *others]

    def flatten(self, head: Head, y: np.ndarray, prediction: Any) -> tuple[np.ndarray, Any]:
        """Makes a row of each position, or of each yes-or-no output."""
        mean, uncertainties = (
            prediction.mean,
            [getattr(prediction, name) for name in _UNCERTAINTIES],
        )
        if head.likelihood.has_labels:
            uncertainties = [
                np.repeat(part, mean.shape[-1]) / mean.shape[-1] for part in uncertainties
            ]
            mean, y = np.asarray(binary_probabilities(mean)), y > 0.5
        else:
            y = head.likelihood.class_indices(y, mean.ndim)
        if y.size != len(mean):
            prediction = selected(prediction, lambda values: values)  # novelty is of whole rows
        flat = {
            name: part.ravel() for name, part in zip(_UNCERTAINTIES, uncertainties, strict=True)
        }
        flat |= {"mean": mean.reshape(-1, mean.shape[-1]), "has_labels": False}
        if (unsoftened := prediction.network_mean) is not None:
            if head.likelihood.has_labels:
                unsoftened = np.asarray(binary_probabilities(unsoftened))
            flat["network_mean"] = unsoftened.reshape(-1, mean.shape[-1])
        return y.ravel().astype(int), replace(prediction, **flat)

    def columns(
        self, head: Head, prediction: ClassPrediction, options: PredictOptions
    ) -> dict[str, np.ndarray]:
        single_output(prediction.mean, max_rank=2)
        sets = None
        if head.calibration.set_thresholds:
            sets = prediction.sets(options.level)
        elif options.level is not None:
            raise UserError("This model is not calibrated, so it has no sets to give a --level.")
        outputs = {name: getattr(prediction, name) for name in ("mean", *_UNCERTAINTIES)}
        outputs["prediction_set"] = sets
        if head.calibration.decides:
            outputs["decision"] = prediction.decision()
        if head.calibration.bounds.max_error is not None:
            outputs["accept"] = prediction.accept()
        by_served_name = {head.served(name): values for name, values in outputs.items()}
        return {each.name: made(asdict(each), by_served_name) for each in self.served(head)}

    def served(self, head: Head) -> list[ServedColumn]:
        uncertainties = [
            ServedColumn(head.named(name), head.served(name)) for name in _UNCERTAINTIES
        ]
        if head.likelihood.has_labels and head.likelihood.width > 1:
            return [*_for_each_label(head), *uncertainties]
        names = list(map(str, head.class_names))
        labels = with_native_types(np.array(head.class_names, object)).tolist()
        mean = ServedColumn("", head.served("mean"), of_yes=head.likelihood.has_labels)
        columns = [
            replace(mean, name=head.named("prediction"), form="likeliest", labels=labels),
            replace(mean, name=head.named("confidence"), form="highest"),
            *uncertainties,
        ]
        for name, form, texts, is_there in (
            ("prediction_set", "set", names, head.calibration.set_thresholds),
            ("decision", "label", labels, head.calibration.decides),
            ("accept", "value", [], head.calibration.bounds.max_error),
        ):
            if is_there:
                columns.append(
                    ServedColumn(head.named(name), head.served(name), form, labels=texts)
                )
        if head.name and len(names) == 2:
            return [*columns, replace(mean, name=head.named("probability"), index=1)]
        stem = head.named("probability")
        return columns + [replace(mean, name=f"{stem}_{x}", index=i) for i, x in enumerate(names)]

    def score_baseline(
        self, head: Head, y: np.ndarray, predicted: np.ndarray, weights: Weights
    ) -> dict[str, float]:
        decided = classification.of_probabilities(
            y, predicted, head.class_names, head.calibration, weights
        )
        shown = {
            name: value for name, value in decided.items() if not name.startswith("precision/")
        }
        return classification.probability_metrics(y, predicted, weights) | shown

    def plain_errors(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return (predicted.argmax(axis=1) != y).astype(float)

    def intervals(
        self, head: Head, y: np.ndarray, prediction: Any, test: Rows
    ) -> dict[str, Interval]:
        is_right, rows = prediction.mean.argmax(axis=1) == y, replace(test, x={})
        low, high = mean_interval(classification.losses(y, prediction.mean), rows)
        found = {"accuracy": share_interval(is_right, rows), "nll": (max(low, 0), high)}
        if (holds := classification.covered(y, prediction, head.calibration.level)) is not None:
            found["set_coverage"] = share_interval(holds, rows)
        for index in np.unique(y)[:_MAX_CLASS_INTERVALS]:
            name = f"recall/{head.class_names[index]}"
            found[name] = share_interval(is_right[y == index], rows[y == index])
        return found

    def in_words(self, head: Head, evaluation: Evaluation, dataset: Dataset) -> TargetWords:
        metrics, target = evaluation.scores.metrics, target_name(head, dataset)
        accuracy, names = metrics[head.named("accuracy")], list(map(quoted, head.class_names))
        classes = listed(names, last="or") if len(names) <= 4 else f"one of {len(names):,} classes"
        chance = margin(evaluation.intervals.get(head.named("accuracy")), percent)

        matrix, of = evaluation.scores.confusion_matrix, f"{head.name}=" if head.name else ""
        recalls = {
            name: metrics.get(head.named(f"recall/{name}"), 1)
            for name in head.class_names
            if sum(matrix.get(f"{of}{name}", {}).values()) >= _MIN_CLASS_ROWS
        }
        worst, weakness = min(recalls, key=recalls.__getitem__, default=None), ""
        if worst is not None and recalls[worst] < accuracy - _LOW_RECALL_GAP:
            truth = f"{quoted(target) if target else 'the truth'} is {quoted(worst)}"
            weakness = f"Where {truth}, its likeliest answer is wrong "
            weakness += f"{percent(1 - recalls[worst])} of the time."
        return TargetWords(
            f"{quoted(target)} ({classes})" if target else classes,
            f"it was right {percent(accuracy)} of the time{chance}",
            "always giving the commonest answer",
            percent,
            weakness=weakness,
        )


def _for_each_label(head: Head) -> list[ServedColumn]:
    """Describes the columns of an output that has several yes-or-no labels."""
    columns = []
    for part, label in enumerate(head.class_names):
        mean = ServedColumn("", head.served("mean"), part=part, of_yes=True, labels=[0, 1])
        of_label = [
            replace(mean, name="prediction", form="likeliest"),
            replace(mean, name="probability", index=1),
        ]
        if head.calibration.set_thresholds:
            sets = head.served("prediction_set")
            of_label.append(ServedColumn("prediction_set", sets, "set", part, labels=["0", "1"]))
        columns += [replace(each, name=f"{head.named(each.name)}_{label}") for each in of_label]
    return columns


def class_names(model: Model, classes: int) -> np.ndarray:
    """Returns the user's names, or the classes' numbers for a model that has none."""
    return np.array(DataSpec.from_metadata(model.metadata).class_names or range(classes), object)


def with_native_types(names: np.ndarray) -> np.ndarray:
    """Converts class names back to numbers or booleans, if that keeps their spelling."""
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        with suppress(KeyError, ValueError):
            if all(str(kind(name)) == str(name) for name in names):
                return np.array([kind(name) for name in names])
    return names
