"""Classification and regression."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.calibration import Calibration
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods import Categorical, Gaussian
from keras_lbd.models.predictor import Predictor, sample_outputs, with_and_without_calibration
from keras_lbd.training.data.dataset import Inputs, Rows, take
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import advice, plots, scoring, validation
from keras_lbd.training.evaluation.baselines import score_baselines
from keras_lbd.training.evaluation.calibrate import HeldOut, calibrate, held_out_nll
from keras_lbd.training.evaluation.classification import prediction_sets
from keras_lbd.training.tasks.base import Evaluation, Finished, Task, validation_names

if TYPE_CHECKING:
    from keras_lbd.training.plan import Plan

_MOST_HELD_OUT_VALUES = 50_000_000  # rows x samples x outputs, over all members
_MOST_OTHER_ROWS = 10_000


class _Supervised(Task):
    calibrates_conformally = True

    def assemble(self, plan: "Plan", members: list[BayesianModel]) -> Predictor:
        return Ensemble(members, plan.columns) if plan.columns or members[1:] else members[0]

    def finish(self, plan: "Plan", members: list[BayesianModel], worker: BayesianModel) -> Finished:
        config, for_scales, for_conformal = plan.config, [], []
        for member, fold in zip(members, plan.folds, strict=True):
            worker.set_weights(member.get_weights())  # so that sampling is traced only once
            for_scales.append(sampled := _held_out(worker, plan, fold.validation))
            shared = sampled[np.isin(sampled.rows, fold.conformal)]  # all of them, in an ensemble
            for_conformal.append(
                shared if len(shared.y) else _held_out(worker, plan, fold.conformal)
            )
        model = self.assemble(plan, members)
        model.calibration = Calibration(level=config.level)
        held = HeldOut.join(for_scales), HeldOut.join(for_conformal)
        if config.calibrate:
            model.calibration = calibrate(*held, len(members), config.level, config.per_class)
        nll = held_out_nll(HeldOut.join(held).each_row_once(), model.calibration)
        if isinstance(model.likelihood, Gaussian):
            nll += float(np.mean(model.likelihood.target.log_stretch(plan.dataset.train.y)))
        return model, {"nll": nll}

    def evaluate(self, plan: "Plan", model: Predictor, other_inputs: Inputs | None) -> Evaluation:
        config, dataset, test = plan.config, plan.dataset, plan.dataset.test
        prediction, raw = with_and_without_calibration(model, test.x)
        found = Evaluation(
            scoring.score(test.y, prediction, model.calibration, dataset.class_names)
        )
        found.warnings = advice.coverage_warnings(found.scores, len(test), config.level)
        reliability = {"model": scoring.reliability_curve(test.y, prediction)}
        if config.calibrate:
            plain = Calibration(level=config.level)
            found.others["uncalibrated"] = scoring.score(test.y, raw, plain, ()).metrics
            reliability["before calibration"] = scoring.reliability_curve(test.y, raw)
        if other_inputs is not None:
            unusual = model.predict_distribution(take(other_inputs, slice(_MOST_OTHER_ROWS)))
            found.scores.metrics.update(scoring.detection_metrics(prediction, unusual))
        if plan.columns and config.baselines:
            found.others |= score_baselines(dataset, plan.columns)
        deferral = scoring.risk_coverage_curve(test.y, prediction)
        found.curves = {"reliability": reliability, "deferral": deferral}
        found.figures = plots.calibration_figures(found.curves, isinstance(self, Classification))
        return found

    def score(self, model: Predictor, rows: Rows) -> scoring.Scores:
        names = model.metadata["class_names"]
        return scoring.score(rows.y, model.predict_distribution(rows.x), model.calibration, names)

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        scored = validation.predict_flat(model, x, y, samples)
        metrics = validation.uncertainty_metrics(*scored) if scored else {}
        return validation_names(metrics, ("nll", "accuracy", "rmse", "mae"))

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        if not (scored := validation.predict_flat(model, x, y, samples)):
            return {}
        curves = {"model": scoring.reliability_curve(*scored)}
        has_classes = isinstance(self, Classification)
        return {"reliability": plots.reliability_diagram(curves, has_classes, "validation rows")}


class Classification(_Supervised):
    """One class for each row."""

    scales = ("temperature",)

    def compiled_metrics(self) -> list[Any]:
        return ["accuracy"]

    def outputs(self, model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
        prediction = model.predict_distribution(x)
        mean = _single(prediction.mean, rank=2)
        mean = np.hstack([1 - mean, mean]) if mean.shape[1] == 1 else mean
        names = class_names(model, mean.shape[1])
        outputs = {
            "prediction": typed(names)[mean.argmax(axis=1)],
            "confidence": mean.max(axis=1),
            "entropy": prediction.entropy,
            "mutual_information": prediction.mutual_information,
        }
        if thresholds := model.calibration.set_thresholds:
            sets = prediction_sets(mean, thresholds)
            outputs["prediction_set"] = np.array(["|".join(names[row]) for row in sets], object)
        return outputs | {f"probability_{name}": mean[:, index] for index, name in enumerate(names)}


class Regression(_Supervised):
    """One number for each row."""

    monitor = ("val_rmse", "min")  # the NLL mostly shows the noise, which calibration will set
    scales = ("spread", "noise", "overall")

    def compiled_metrics(self) -> list[Any]:
        return [keras.metrics.RootMeanSquaredError("rmse")]

    def outputs(self, model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
        prediction = model.predict_distribution(x)
        mean = _single(prediction.mean, rank=1)
        lower, upper = prediction.interval(model.calibration.level)
        spreads = {"std": prediction.std, "epistemic_std": prediction.epistemic_std}
        return {"prediction": mean, **spreads, "lower": lower, "upper": upper}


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


def _single(mean: np.ndarray, rank: int) -> np.ndarray:
    if mean.ndim != rank:
        raise UserError("This model has several outputs per row. Use its `predict_distribution`.")
    return mean


def _held_out(model: BayesianModel, plan: "Plan", rows: np.ndarray) -> HeldOut:
    likelihood = model.likelihood
    most = _MOST_HELD_OUT_VALUES // (len(plan.folds) * DEFAULT_SAMPLES * likelihood.width)
    rows = rows[:: math.ceil(len(rows) / most)]
    # A single network is thus calibrated with the very masks that it predicts with by default.
    outputs = sample_outputs(model, plan.features[rows], DEFAULT_SAMPLES, seed=0)
    y = plan.dataset.train.y[rows]
    if isinstance(likelihood, Categorical):
        return HeldOut(rows, y, np.asarray(likelihood.logits(outputs)))
    assert isinstance(likelihood, Gaussian)
    means, noise = (np.asarray(part)[..., 0] for part in likelihood.parameters(outputs))
    return HeldOut(rows, likelihood.target.standardise_array(y), means, noise)
