"""The density of unlabelled rows, by a VAE."""

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.blocks import image_shape
from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.observations import Pixels
from keras_lbd.models.predictions import VaePrediction
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.table_encoder import decode_table
from keras_lbd.models.variational import Vae, set_columns
from keras_lbd.training.data.dataset import Inputs, Rows, count_rows, take
from keras_lbd.training.evaluation import pictures
from keras_lbd.training.evaluation.scoring import Scores
from keras_lbd.training.tasks.base import Evaluation, Finished, Task, validation_names

if TYPE_CHECKING:
    from keras_lbd.training.plan import Plan

_IMPORTANCE_SAMPLES = 1000
_MOST_SCORED_ROWS = 2500
_ACTIVE_VARIANCE = 0.01  # of a latent unit's mean over rows; after Burda et al., 2016
_SHOWN_IMAGES, _SHOWN_SAMPLES, _GENERATED_ROWS = 10, 10, 1000
_MOST_ASPECT = 4  # a longer "image" is a window of a time series


class Density(Task):
    """Bernoulli pixels are binarised, once and always alike, before they are scored."""

    monitor = ("val_negative_bound", "min")
    held_out_share = 0.1

    def assemble(self, plan: "Plan", members: list[BayesianModel]) -> Predictor:
        set_columns(cast(Vae, members[0]), plan.columns)
        return members[0]

    def finish(self, plan: "Plan", members: list[BayesianModel], worker: BayesianModel) -> Finished:
        model = self.assemble(plan, members)
        x = take(plan.dataset.train.x, plan.folds[0].validation)
        return model, _metrics(_sampled(model, x, DEFAULT_SAMPLES))

    def evaluate(self, plan: "Plan", model: Predictor, other_inputs: Inputs | None) -> Evaluation:
        test = plan.dataset.test
        scores = self.score(model, test)
        scored = {"test rows": _sampled(model, test.x, DEFAULT_SAMPLES).anomaly_score}
        if other_inputs is not None:
            scored["other data"] = _sampled(model, other_inputs, DEFAULT_SAMPLES).anomaly_score
            is_other = np.repeat([0, 1], list(map(len, scored.values())))
            values = np.nan_to_num(np.concatenate(list(scored.values())), nan=1e38)
            scores.metrics["ood_auroc"] = float(roc_auc_score(is_other, values))
        names = np.array(plan.dataset.class_names)
        labels = names[test.y] if len(names) else None
        figures = self.pictures(model, test.x, labels, _SHOWN_SAMPLES)
        return Evaluation(scores, figures=figures | {"anomaly_scores": pictures.anomalies(scored)})

    def score(self, model: Predictor, rows: Rows) -> Scores:
        if isinstance(model.likelihood, Pixels):  # binarising would hide a wrong scale
            model.likelihood.check_scale(np.asarray(rows.x))
        return Scores(_metrics(_sampled(model, rows.x, _IMPORTANCE_SAMPLES)))

    def outputs(self, model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
        prediction = model.predict_distribution(x)
        latent = {f"latent_{unit}": z for unit, z in enumerate(prediction.latent.T, start=1)}
        return {"anomaly_score": prediction.anomaly_score} | latent

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        return validation_names(_metrics(_sampled(model, x, samples)), ("nll",))

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        """`y` colours the latent space, if it has a label for each row."""
        vae, rows = cast(Vae, model), _spread(x)
        x, labels = take(x, rows), y[rows] if np.ndim(y) == 1 else None
        prediction, generated = vae.predict_distribution(x, samples), vae.generate(_GENERATED_ROWS)
        figures = {"latent_space": pictures.latent_space(prediction.latent, labels)}
        shape = None if isinstance(x, dict) else image_shape(x.shape[1:])
        is_picture = shape and 1 / _MOST_ASPECT <= shape[0] / shape[1] <= _MOST_ASPECT
        if shape and is_picture and (x.ndim > 2 or isinstance(vae.likelihood, Pixels)):
            few, span = slice(_SHOWN_IMAGES), (x.min(), x.max())
            pairs = np.stack([x[few], prediction.mean[few]])
            grid = generated[: 4 * _SHOWN_IMAGES].reshape(4, _SHOWN_IMAGES, *shape)
            title = "Images (above) and their reconstructions"
            return figures | {
                "reconstructions": pictures.image_grid(title, pairs.reshape(2, -1, *shape), span),
                "samples": pictures.image_grid("Decoded from the prior", grid, span),
            }
        rebuilt = decode_table(vae.columns, prediction.mean) if vae.columns else prediction.mean
        real, rebuilt, generated = map(_numeric_columns, (x, rebuilt, generated))
        if real:
            figures["reconstructions"] = pictures.reconstructed_columns(real, rebuilt)
            figures["samples"] = pictures.generated_columns(real, generated)
        return figures


def _spread(x: Inputs) -> slice:
    """At most `_MOST_SCORED_ROWS`, evenly spaced."""
    return slice(None, None, math.ceil(count_rows(x) / _MOST_SCORED_ROWS))


def _sampled(model: Predictor, x: Inputs, samples: int) -> VaePrediction:
    x = take(x, _spread(x))
    if isinstance(model.likelihood, Pixels):
        noise = np.random.default_rng(0).random(np.asarray(x).shape, "float32")
        x = np.asarray(model.likelihood.binarised(x, noise))
    return model.predict_distribution(x, samples)


def _metrics(prediction: VaePrediction) -> dict[str, float]:
    return {
        "nll": float(prediction.anomaly_score.mean()),
        "bound": float(prediction.bound.mean()),
        "active_units": float(np.sum(prediction.latent.var(axis=0) > _ACTIVE_VARIANCE)),
    }


def _numeric_columns(x: Any) -> dict[str, np.ndarray]:
    if isinstance(x, dict):
        return {name: cells for name, cells in x.items() if cells.dtype.kind == "f"}
    return {f"feature {index}": cells for index, cells in enumerate(x.reshape(len(x), -1).T)}
