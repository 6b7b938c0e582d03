"""The density of unlabelled rows, by a VAE."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.bernoulli import Pixels
from keras_lbd.models.predictions import VaePrediction
from keras_lbd.models.zoo.blocks import image_shape
from keras_lbd.models.zoo.vae import Vae
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, DataSpec, Inputs, Rows, count_rows, take
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables import apply_schema
from keras_lbd.training.evaluation import plots
from keras_lbd.training.evaluation.metrics import Scores, auroc
from keras_lbd.training.evaluation.plots import Figure
from keras_lbd.training.evaluation.unfamiliar import flagged_share, novelty_detection
from keras_lbd.training.tasks import wording
from keras_lbd.training.tasks.base import (
    OOD_METRICS,
    Evaluation,
    OutputColumns,
    ServedColumn,
    Task,
    validation_names,
)
from keras_lbd.training.tasks.wording import Description, percent

_IMPORTANCE_SAMPLES = 1000
_MAX_SCORED_ROWS = 2500
_ACTIVE_VARIANCE = 0.01  # of a latent unit's mean over rows; after Burda et al., 2016
_SHOWN_IMAGES, _SHOWN_SAMPLES, _GENERATED_ROWS = 10, 10, 1000
_MAX_ASPECT = 4  # a longer "image" is a window of a time series


class Density(Task):
    """Density estimation.

    Bernoulli pixels are binarised with a fixed seed before they are scored.
    """

    monitor = ("val_negative_bound", "min")
    held_out_share = 0.1
    has = (TaskTrait.NOISE,)
    compared_metrics = ("nll", "bound", "active_units", *OOD_METRICS)
    progress_metrics = ("val_negative_bound",)
    detectors: Mapping[str, str] = {"anomaly score": "ood_auroc", "novelty": "ood_auroc_novelty"}

    def recognises(self, model: Model) -> bool:
        return isinstance(model, Vae)

    def evaluate(
        self,
        model: Model,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        x, y = test.x, test.y
        scores = self.score(model, test)
        usual = _predict(model, take(x, _subsample(x)), DEFAULT_SAMPLES)
        scored = {"test rows": usual.anomaly_score}
        if ood_inputs is not None:
            other = _predict(model, take(ood_inputs, _subsample(ood_inputs)), DEFAULT_SAMPLES)
            scored["other data"] = other.anomaly_score
            scores.metrics["ood_auroc"] = auroc(usual.anomaly_score, other.anomaly_score)
            scores.metrics.update(novelty_detection(usual, other))
        scores.metrics.update(flagged_share(usual))
        names = np.array(DataSpec.from_metadata(model.metadata).class_names)
        labels = names[y] if len(names) else None
        figures = self.plots(model, x, labels, _SHOWN_SAMPLES)
        thresholds = model.novelty.thresholds if model.novelty else {}
        figures["anomaly_scores"] = plots.anomalies(scored, thresholds.get("anomaly_threshold"))
        return Evaluation(scores, figures=figures)

    def describe(self, model: Model, evaluation: Evaluation, dataset: Dataset) -> Description:
        metrics, noun = evaluation.scores.metrics, self.noun(dataset)
        quality = (
            f"That was not measured, since it was given no {noun}s that are known to be unusual. "
            "To measure it, train with --ood."
        )
        if "ood_auroc" in metrics:
            quality = (
                f"Given one ordinary {noun} that it had not learned from and one from the other "
                f"data, it found the other more unusual {percent(metrics['ood_auroc'])} of the "
                "time. Guessing would do so 50% of the time."
            )
        automation = f"It ranks {noun}s, so that a person can begin with the most unusual."
        if "unfamiliar" in metrics:
            automation += f" It flagged {percent(metrics['unfamiliar'])} of the test {noun}s"
            caught = metrics.get("ood_unfamiliar")
            automation += "." if caught is None else f", and {percent(caught)} of the other data."
        return Description(
            f"This model has learned what is usual in its training {noun}s. It scores how unusual "
            f"a new one is, from {wording.inputs_in_words(dataset)}, and can make up similar ones.",
            quality,
            automation,
            f"Unusual does not mean wrong, and a faulty {noun} that looks like the training "
            f"{noun}s will pass. Do not use it to reject anything without a person's check.",
        )

    def read_labelled(self, model: Model, new: NewRows) -> tuple[Rows, Notes]:
        new = replace(new, data=new.data[0]) if isinstance(new.data, tuple) else new
        schema = new.schema()
        x = apply_schema.read_inputs(new.data, schema, new.options) if schema else new.arrays()[1]
        return Rows(x, np.zeros(count_rows(x))), ()

    def score(self, model: Model, rows: Rows) -> Scores:
        if isinstance(model.likelihood, Pixels):  # binarising would hide a wrong scale
            model.likelihood.check_scale(np.asarray(rows.x))
        return Scores(density_metrics(model, rows.x, _IMPORTANCE_SAMPLES))

    def outputs(self, model: Model, x: Inputs, options: PredictOptions) -> OutputColumns:
        prediction = _predict(model, x, options.samples or DEFAULT_SAMPLES)
        latent = {f"latent_{unit}": z for unit, z in enumerate(prediction.latent.T, start=1)}
        return {"anomaly_score": prediction.anomaly_score} | latent, prediction

    def served_columns(self, model: Model) -> list[ServedColumn]:
        return list(map(ServedColumn, ("anomaly_score", "bound", "latent", "latent_std")))

    def validate(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, float]:
        return validation_names(density_metrics(model, x, samples), ("nll",))

    def plots(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        """Draws the latent space, reconstructions and samples. Any labels `y` colour the first."""
        vae, rows = cast(Vae, model), _subsample(x)
        x, labels = take(x, rows), y[rows] if np.ndim(y) == 1 else None
        prediction, generated = _predict(vae, x, samples), vae.generate(_GENERATED_ROWS)
        figures = {"latent_space": plots.latent_space(prediction.latent, labels)}
        shape = None if isinstance(x, dict) else image_shape(x.shape[1:])
        is_picture = shape and 1 / _MAX_ASPECT <= shape[0] / shape[1] <= _MAX_ASPECT
        if shape and is_picture and (x.ndim > 2 or isinstance(vae.likelihood, Pixels)):
            few, span = slice(_SHOWN_IMAGES), (x.min(), x.max())
            pairs = np.stack([np.asarray(x)[few], prediction.mean[few]])
            grid = np.asarray(generated)[: 4 * _SHOWN_IMAGES].reshape(4, _SHOWN_IMAGES, *shape)
            title = "Images (above) and their reconstructions"
            return figures | {
                "reconstructions": plots.image_grid(title, pairs.reshape(2, -1, *shape), span),
                "samples": plots.image_grid("Decoded from the prior", grid, span),
            }
        rebuilt = vae.encoder.decode(prediction.mean) if vae.encoder else prediction.mean
        real, rebuilt, generated = map(_numeric_columns, (x, rebuilt, generated))
        if real:
            figures["reconstructions"] = plots.reconstructed_columns(real, rebuilt)
            figures["samples"] = plots.generated_columns(real, generated)
        return figures


def _subsample(x: Any) -> slice:
    """Returns a slice of at most `_MAX_SCORED_ROWS` evenly spaced rows."""
    return slice(None, None, math.ceil(count_rows(x) / _MAX_SCORED_ROWS))


def density_metrics(model: Model, x: Inputs, samples: int) -> dict[str, float]:
    """Estimates the NLL, the bound and the active latent units, on a subsample of the rows."""
    x = take(x, _subsample(x))
    if isinstance(model.likelihood, Pixels):
        noise = np.random.default_rng(0).random(np.asarray(x).shape, "float32")
        x = np.asarray(model.likelihood.binarised(x, noise))
    prediction = _predict(model, x, samples)
    return {
        "nll": float(np.mean(cast(np.ndarray, prediction.nll))),
        "bound": float(prediction.bound.mean()),
        "active_units": float(np.sum(prediction.latent.var(axis=0) > _ACTIVE_VARIANCE)),
    }


def _predict(model: Model, x: Any, samples: int) -> VaePrediction:
    return cast(VaePrediction, model.predict_distribution(x, samples))


def _numeric_columns(x: Any) -> dict[str, np.ndarray]:
    if isinstance(x, dict):
        return {name: cells for name, cells in x.items() if cells.dtype.kind == "f"}
    return {f"feature {index}": cells for index, cells in enumerate(x.reshape(len(x), -1).T)}
