"""What classification and regression share."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_lbd.models.asking import predict_in_stages, sample_outputs
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.export import DEFAULT_SAMPLES
from keras_lbd.models.serving.table_encoder import TableEncoder
from keras_lbd.training.dataset import Dataset, Rows, take
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import advice
from keras_lbd.training.evaluation.baselines import score_baselines
from keras_lbd.training.evaluation.calibrate import HeldOut, calibrate, held_out_nll
from keras_lbd.training.evaluation.plots.calibration import calibration_figures, reliability_diagram
from keras_lbd.training.evaluation.scores import Scores
from keras_lbd.training.evaluation.unfamiliar import flagged_share, novelty_detection
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.needs import Job
from keras_lbd.training.tasks.base import (
    Evaluation,
    Finished,
    ScoredRows,
    Task,
    TrainingRows,
    validation_names,
)

_MOST_HELD_OUT_VALUES = 50_000_000  # rows x samples x outputs, over all members
_MOST_OTHER_ROWS = 10_000


class Supervised(Task):
    """A task with one target for each row, which can be calibrated conformally."""

    metrics: ModuleType  # its `score`, curves, `uncertainty_metrics` and `detection_metrics`

    def offers(self, dataset: Dataset) -> set[Job]:
        on_tables = {Job.BASELINES, Job.GATES} if dataset.schema else set()
        return super().offers(dataset) | on_tables

    def finish(
        self,
        members: list[BayesianModel],
        worker: BayesianModel,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Finished:
        for_scales, for_conformal = [], []
        for member, fold in zip(members, rows.folds, strict=True):
            worker.set_weights(member.get_weights())  # so that sampling is traced only once
            for_scales.append(sampled := self._held_out(worker, rows, fold.validation))
            shared = sampled[np.isin(sampled.rows, fold.conformal)]  # all of them, in an ensemble
            for_conformal.append(
                shared if len(shared.y) else self._held_out(worker, rows, fold.conformal)
            )
        model = self.assemble(members, rows.encoder)
        model.calibration = Calibration(level=config.level)
        held = HeldOut.join(for_scales), HeldOut.join(for_conformal)
        if config.calibrate:
            model.calibration = calibrate(*held, len(members), config.level, config.per_class)
        nll = held_out_nll(HeldOut.join(held).each_row_once(), model.calibration)
        return model, {"nll": nll + self.nll_offset(model, rows.raw.y)}

    def evaluate(
        self, model: Predictor, test: ScoredRows, rows: TrainingRows, config: RunConfig
    ) -> Evaluation:
        x, y, names = test.labelled.x, test.labelled.y, model.metadata["class_names"]
        prediction, calibrated, raw = predict_in_stages(model, x)
        found = Evaluation(self.metrics.score(y, prediction, model.calibration, names))
        found.warnings = advice.coverage_warnings(found.scores, len(y), config.level)
        reliability = {"model": self.metrics.reliability_curve(y, prediction)}
        if config.calibrate:
            plain = Calibration(level=config.level)
            found.others["uncalibrated"] = self.metrics.score(y, raw, plain, ()).metrics
            reliability["before calibration"] = self.metrics.reliability_curve(y, raw)
        if test.other_inputs is not None:
            other = predict_in_stages(model, take(test.other_inputs, slice(_MOST_OTHER_ROWS)))
            # Before humbling, or novelty would lend its own skill to the other two.
            found.scores.metrics.update(
                self.metrics.detection_metrics(calibrated, other.calibrated)
            )
            found.scores.metrics.update(novelty_detection(prediction, other.final))
        found.scores.metrics.update(flagged_share(prediction))
        if isinstance(rows.encoder, TableEncoder) and config.baselines:
            found.others |= score_baselines(rows.raw, test.labelled, len(names), rows.encoder)
        deferral = self.metrics.risk_coverage_curve(y, prediction)
        found.curves = {"reliability": reliability, "deferral": deferral}
        found.figures = calibration_figures(found.curves, self.curve_axes)
        return found

    def score(self, model: Predictor, rows: Rows) -> Scores:
        names = model.metadata["class_names"]
        return self.metrics.score(
            rows.y, model.predict_distribution(rows.x), model.calibration, names
        )

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        scored = self._validated(model, x, y, samples)
        metrics = self.metrics.uncertainty_metrics(*scored) if scored else {}
        return validation_names(metrics, ("nll", "accuracy", "rmse", "mae"))

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        if not (scored := self._validated(model, x, y, samples)):
            return {}
        curves = {"model": self.metrics.reliability_curve(*scored)}
        return {"reliability": reliability_diagram(curves, self.curve_axes, "validation rows")}

    def held_out_answers(
        self, likelihood: Any, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[Any, ...]:
        """Turns targets and sampled outputs into the `y`, `outputs` and `noise` of `HeldOut`."""
        raise NotImplementedError

    def nll_offset(self, model: Predictor, y: np.ndarray) -> float:
        """Gives what the held-out NLL gains when it is put in the target's own units."""
        return 0.0

    def flattened(self, model: Predictor, y: np.ndarray, prediction: Any) -> tuple[np.ndarray, Any]:
        """Shapes a user's own targets and predictions as the metrics take them."""
        return y.reshape(prediction.mean.shape), prediction

    def _validated(self, model: Predictor, x: Any, y: Any, samples: int) -> tuple[Any, Any] | None:
        prediction = model.predict_distribution(x, samples)
        return self.flattened(model, y, prediction) if np.isfinite(prediction.mean).all() else None

    def _held_out(self, model: BayesianModel, rows: TrainingRows, chosen: np.ndarray) -> HeldOut:
        most = _MOST_HELD_OUT_VALUES // (len(rows.folds) * DEFAULT_SAMPLES * model.likelihood.width)
        chosen = chosen[:: math.ceil(len(chosen) / most)]
        # A single network is thus calibrated with the very masks that it predicts with by default.
        outputs = sample_outputs(model, rows.features[chosen], DEFAULT_SAMPLES, seed=0)
        return HeldOut(
            chosen, *self.held_out_answers(model.likelihood, rows.raw.y[chosen], outputs)
        )


def single_output(mean: np.ndarray, rank: int) -> np.ndarray:
    """Refuses a prediction that does not fit in one row of a table."""
    if mean.ndim != rank:
        raise UserError("This model has several outputs per row. Use its `predict_distribution`.")
    return mean
