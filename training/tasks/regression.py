"""One number for each row."""

from typing import Any, cast

import keras
import numpy as np

from keras_lbd.models.inference.results import RegressionPrediction
from keras_lbd.models.likelihoods.gaussian import Gaussian
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.arrays.labelled import check_positive
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.dataset import Inputs, Rows
from keras_lbd.training.evaluation import regression_metrics
from keras_lbd.training.evaluation.plots.calibration import CurveAxes
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.needs import Job
from keras_lbd.training.tasks.base import OOD_METRICS, Outputs
from keras_lbd.training.tasks.supervised import Supervised, single_output


class Regression(Supervised):
    """Its networks model the standardised target, and its answers are in the user's units."""

    metrics = regression_metrics
    has = (Job.CALIBRATION, Job.COVERAGE, Job.NOISE, Job.TARGET_VALUES)
    monitor = ("val_rmse", "min")  # the NLL mostly shows the noise, which calibration will set
    scales = ("spread", "noise", "overall")
    compared_metrics = ("nll", "rmse", "crps", "coverage", "interval_width", *OOD_METRICS)
    progress_metrics = ("val_nll", "val_rmse")
    curve_axes = CurveAxes("interval level", "coverage", "RMSE")

    def recognises(self, model: Predictor) -> bool:
        return isinstance(model.likelihood, Gaussian)

    def shrinks_ensembles(self, config: RunConfig) -> bool:
        return True

    def compiled_metrics(self) -> list[Any]:
        return [keras.metrics.RootMeanSquaredError("rmse", dtype="float64")]

    def read_scored(self, model: Predictor, new: NewRows) -> tuple[Rows, Notes]:
        rows, notes = new.labelled()
        if model.likelihood.target.log:
            check_positive(rows.y)
        return rows, notes

    def outputs(self, model: Predictor, x: Inputs) -> Outputs:
        prediction = cast(RegressionPrediction, model.predict_distribution(x))
        mean = single_output(prediction.mean, rank=1)
        lower, upper = prediction.interval(model.calibration.level)
        spreads = {"std": prediction.std, "epistemic_std": prediction.epistemic_std}
        return {"prediction": mean, **spreads, "lower": lower, "upper": upper}, prediction

    def watched(self, model: Predictor, gist: np.ndarray) -> dict[str, np.ndarray]:
        return {"prediction": gist[:, 0]}

    def served_columns(self, model: Predictor) -> list[str]:
        return ["prediction", "epistemic_std", "lower", "std", "upper"]

    def held_out_answers(
        self, likelihood: Any, y: np.ndarray, outputs: np.ndarray
    ) -> tuple[Any, ...]:
        means, noise = (np.asarray(part)[..., 0] for part in likelihood.parameters(outputs))
        return likelihood.target.standardise_array(y), means, noise

    def nll_offset(self, model: Predictor, y: np.ndarray) -> float:
        return float(np.mean(model.likelihood.target.log_stretch(y)))
