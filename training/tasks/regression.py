"""One number for each row."""

from functools import partial
from typing import Any

import keras
import numpy as np

from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.posthoc.conformal import LEVEL_STEPS
from keras_lbd.models.predictions import RegressionPrediction
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.data.dataset import Dataset, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import regression, risk
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.metrics import Weights
from keras_lbd.training.evaluation.plots import CurveAxes
from keras_lbd.training.evaluation.sampling_error import Interval, mean_interval, share_interval
from keras_lbd.training.tasks.base import OOD_METRICS, Evaluation, ServedColumn
from keras_lbd.training.tasks.supervised import Supervised, TargetWords, single_output, target_name
from keras_lbd.training.tasks.wording import amount, margin, percent, quoted

_SERVED = ("prediction", "epistemic_std", "lower", "std", "upper")


class Regression(Supervised):
    """Regression. The networks model the standardised target, and predict in the user's units."""

    metrics = regression
    plain_metric = "mae"
    has = (TaskTrait.CALIBRATION, TaskTrait.COVERAGE, TaskTrait.NOISE, TaskTrait.TARGET_VALUES)
    monitor = ("val_rmse", "min")  # the NLL mostly shows the noise, which calibration will set
    scales = ("spread", "noise", "overall")
    compared_metrics = ("nll", "rmse", "crps", "coverage", "interval_width", *OOD_METRICS)
    default_summary = ("rmse", "mae", "crps", "nll", "coverage", "interval_width", *risk.METRICS)
    predict_flags = ("level", "quantile", "reasons", "one_pass")
    progress_metrics = ("val_nll", "val_rmse")
    curve_axes = CurveAxes("share that a range should hold", "share that it held", "error (RMSE)")

    def recognises(self, model: Model) -> bool:
        return isinstance(model.likelihood, NumberLikelihood)

    def compiled_metrics(self) -> list[Any]:
        return [keras.metrics.RootMeanSquaredError("rmse", dtype="float64")]

    def flatten(self, head: Head, y: np.ndarray, prediction: Any) -> tuple[np.ndarray, Any]:
        return y.reshape(prediction.mean.shape), prediction

    def columns(
        self, head: Head, prediction: RegressionPrediction, options: PredictOptions
    ) -> dict[str, np.ndarray]:
        mean = single_output(prediction.mean, max_rank=2)
        lower, upper = prediction.interval(options.level or head.calibration.level)
        bounds = {"lower": lower, "upper": upper}
        bounds |= {f"quantile_{each:g}": prediction.quantile(each) for each in options.quantile}
        _check_level(head, options)
        spreads = {"std": prediction.std, "epistemic_std": prediction.epistemic_std}
        columns = head.with_names({"prediction": mean, **spreads, **bounds})
        if head.calibration.bounds.max_error is not None:
            columns[head.named("accept")] = prediction.accept()
        if mean.ndim == 1:
            return columns
        parts = range(mean.shape[1])
        return {f"{name}_{i}": values[:, i] for i in parts for name, values in columns.items()}

    def served(self, head: Head) -> list[ServedColumn]:
        is_wide = head.likelihood.rank == 2 and head.likelihood.predicted_width() > 1
        return [
            ServedColumn(
                head.named(name) + (f"_{part}" if is_wide else ""),
                head.served("mean" if name == "prediction" else name),
                part=part,
            )
            for part in (range(head.likelihood.predicted_width()) if is_wide else [None])
            for name in (*_SERVED, *["accept"] * bool(head.calibration.bounds.max_error))
        ]

    def score_baseline(
        self, head: Head, y: np.ndarray, predicted: np.ndarray, weights: Weights
    ) -> dict[str, float]:
        return regression.error_metrics(y, predicted, weights)

    def plain_errors(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.sqrt(regression.losses(y, predicted))

    def intervals(
        self, head: Head, y: np.ndarray, prediction: Any, test: Rows
    ) -> dict[str, Interval]:
        errors = self.plain_errors(y, prediction.mean)
        (low, high), squared = mean_interval(errors, test), mean_interval(errors**2, test)
        holds = regression.covered(y, prediction, head.calibration.level)
        return {
            "mae": (max(low, 0), high),
            "rmse": (max(squared[0], 0) ** 0.5, squared[1] ** 0.5),
            "coverage": share_interval(holds, test),
        }

    def in_words(self, head: Head, evaluation: Evaluation, dataset: Dataset) -> TargetWords:
        metrics, target = evaluation.scores.metrics, target_name(head, dataset)
        parts = dataset.spec.schema.targets if dataset.spec.schema else ()
        column = next((x.target_column for x in parts if x.target == target), None)
        unit = None if column is None else "seconds" if column.is_duration else column.unit
        form = partial(amount, unit=unit)
        low, high = np.quantile(dataset.numeric_targets(dataset.train)[head.name], [0.05, 0.95])
        error, held, width = (metrics[head.named(x)] for x in ("mae", "coverage", "interval_width"))
        chance = margin(evaluation.intervals.get(head.named("mae")), form)
        units = "" if unit or head.name else f", in the units of {quoted(target or 'y')}"
        return TargetWords(
            f"{quoted(target) if target else 'a number'} (mostly {form(low)} to {form(high)})",
            f"it was off by {form(error)} on average{units}{chance}",
            "always answering the average",
            form,
            f"Each answer comes with a range, {form(width)} wide on average, that is meant to hold "
            f"the truth {head.calibration.level * 100:g}% of the time; in the test it did "
            f"{percent(held)} of the time.",
        )


def _check_level(head: Head, options: PredictOptions) -> None:
    """Refuses a level at which the bounds would be infinite."""
    calibration = head.calibration
    if not calibration.half_widths:
        return
    scores = list(map(calibration.intervals.signed_score, options.quantile))
    if not np.isfinite(
        [*scores, calibration.intervals.half_width(options.level or calibration.level)]
    ).all():
        raise UserError(
            "This model was calibrated on too few rows to vouch for that. Its highest --level is "
            f"{len(calibration.half_widths) / LEVEL_STEPS:g}, "
            "and a --quantile must be no further out."
        )
