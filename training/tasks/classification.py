"""One class for each row."""

from contextlib import suppress
from typing import Any, cast

import numpy as np

from keras_lbd.models.inference.results import ClassPrediction
from keras_lbd.models.likelihoods.base import ClassLikelihood
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.dataset import Inputs
from keras_lbd.training.evaluation import class_metrics
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.needs import Job
from keras_lbd.training.tasks.base import OOD_METRICS, Outputs
from keras_lbd.training.tasks.supervised import Supervised, single_output


class Classification(Supervised):
    """It also stands for a user's own model with several yes-or-no labels."""

    metrics = class_metrics
    has = (Job.CALIBRATION, Job.COVERAGE, Job.CLASS_SETS)
    stratifies = True
    scales = ("temperature",)
    compared_metrics = ("nll", "accuracy", "ece", "brier", "pavpu", *OOD_METRICS)

    def recognises(self, model: Predictor) -> bool:
        return isinstance(model.likelihood, ClassLikelihood)

    def shrinks_ensembles(self, config: RunConfig) -> bool:
        return config.sharpen_ensemble

    def compiled_metrics(self) -> list[Any]:
        return ["accuracy"]

    def outputs(self, model: Predictor, x: Inputs) -> Outputs:
        prediction = cast(ClassPrediction, model.predict_distribution(x))
        mean = single_output(prediction.mean, rank=2)
        mean = np.hstack([1 - mean, mean]) if mean.shape[1] == 1 else mean
        names = class_names(model, mean.shape[1])
        outputs = {
            "prediction": typed(names)[mean.argmax(axis=1)],
            "confidence": mean.max(axis=1),
            "entropy": prediction.entropy,
            "mutual_information": prediction.mutual_information,
        }
        if model.calibration.set_thresholds:
            sets = model.calibration.prediction_sets(mean, prediction.unfamiliar)
            outputs["prediction_set"] = np.array(["|".join(names[row]) for row in sets], object)
        outputs |= {f"probability_{name}": mean[:, index] for index, name in enumerate(names)}
        return outputs, prediction

    def watched(self, model: Predictor, gist: np.ndarray) -> dict[str, np.ndarray]:
        names = class_names(model, gist.shape[1]).astype(str)
        return {"prediction": names[gist.argmax(axis=1)], "raw confidence": gist.max(axis=1)}

    def served_columns(self, model: Predictor) -> list[str]:
        sets = ["prediction_set"] if model.calibration.set_thresholds else []
        each = (f"probability_{name}" for name in model.metadata["class_names"])
        return ["prediction", "confidence", "entropy", "mutual_information", *sets, *each]

    def held_out_answers(
        self, likelihood: Any, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[Any, ...]:
        return y, np.asarray(likelihood.logits(outputs))

    def flattened(self, model: Predictor, y: np.ndarray, prediction: Any) -> tuple[np.ndarray, Any]:
        """Makes a row of each position, or of each yes-or-no output."""
        mean, doubts = prediction.mean, [prediction.entropy, prediction.mutual_information]
        if model.likelihood.kind == "bernoulli":
            doubts = [np.repeat(part, mean.shape[-1]) / mean.shape[-1] for part in doubts]
            mean, y = np.stack([1 - mean, mean], axis=-1), y > 0.5
        elif y.shape == mean.shape:
            y = y.argmax(axis=-1)
        flat = ClassPrediction(
            mean.reshape(-1, mean.shape[-1]), doubts[0].ravel(), doubts[1].ravel()
        )
        return y.ravel().astype(int), flat


def class_names(model: Predictor, classes: int) -> np.ndarray:
    """The user's names, or the classes' numbers for a model that has none."""
    return np.array(model.metadata.get("class_names") or range(classes), object)


def typed(names: np.ndarray) -> np.ndarray:
    """Classes that were numbers or booleans as such again, if that keeps their spelling."""
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        with suppress(KeyError, ValueError):
            if all(str(kind(name)) == str(name) for name in names):
                return np.array([kind(name) for name in names])
    return names
