"""A class for each pixel."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import tree
from matplotlib.figure import Figure

from keras_lbd.models.batches import batches
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.calibration import Calibration
from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.models.predictor import Predictor, sample_outputs
from keras_lbd.training.data.dataset import Inputs, Rows
from keras_lbd.training.evaluation import pictures, plots, scoring
from keras_lbd.training.evaluation.calibrate import HeldOut, fit_temperature, held_out_nll
from keras_lbd.training.evaluation.segmentation import PixelMaps, pixel_losses, segmentation_metrics
from keras_lbd.training.tasks.base import Evaluation, Finished, Task, validation_names
from keras_lbd.training.tasks.supervised import class_names, typed

if TYPE_CHECKING:
    from keras_lbd.training.plan import Plan

_MOST_HELD_OUT_IMAGES = 100
_HELD_OUT_LOGITS = 10_000_000
_CURVE_PIXELS = 200_000
_SHOWN_IMAGES = 4


class Segmentation(Task):
    """Pixels of one image are far from independent, so there are no conformal sets."""

    held_out_share = 0.1
    scales = ("temperature",)
    logged_rows = 8

    def compiled_metrics(self) -> list[Any]:
        return ["accuracy"]

    def finish(self, plan: "Plan", members: list[BayesianModel], worker: BayesianModel) -> Finished:
        held = _held_out_pixels(worker, plan)
        if not len(held.y):  # every held-out pixel is unlabelled
            return worker, {"nll": math.nan}
        if plan.config.calibrate:
            worker.calibration = Calibration(temperature=fit_temperature(held))
        return worker, {"nll": held_out_nll(held, worker.calibration)}

    def evaluate(self, plan: "Plan", model: Predictor, other_inputs: Inputs | None) -> Evaluation:
        x, y = np.asarray(plan.dataset.test.x), plan.dataset.test.y
        maps, metrics = _scored(model, x, y, DEFAULT_SAMPLES)
        if other_inputs is not None:
            others = _pixel_maps(model, other_inputs)
            metrics |= scoring.detection_metrics(_by_image(maps), _by_image(others))
        curves = _curves(y, maps)
        figures = plots.calibration_figures(curves, classification=True)
        figures["segmentations"] = _segmentations(model, x, y, maps)
        return Evaluation(scoring.Scores(metrics), curves=curves, figures=figures)

    def score(self, model: Predictor, rows: Rows) -> scoring.Scores:
        return scoring.Scores(_scored(model, rows.x, rows.y, DEFAULT_SAMPLES)[1])

    def outputs(self, model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
        """For each image: its commonest class, mean uncertainty, and each class's share."""
        maps, names = _pixel_maps(model, x), class_names(model, _classes(model))
        counts = [np.bincount(image.ravel(), minlength=len(names)) for image in maps.prediction]
        shares = np.array(counts) / maps.prediction[0].size
        means = {name: values.mean(axis=(1, 2)) for name, values in vars(maps).items()}
        by_class = {f"share_{name}": shares[:, index] for index, name in enumerate(names)}
        return means | {"prediction": typed(names)[shares.argmax(axis=1)]} | by_class

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        if (y := _class_indices(model, y)).max() < 0:
            return {}
        return validation_names(_scored(model, x, y, samples)[1], ("nll", "accuracy"))

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        y = _class_indices(model, y)
        maps = _pixel_maps(model, x, samples)
        figures = {"segmentations": _segmentations(model, x, y, maps)}
        if y.max() >= 0:
            curves = _curves(y, maps)["reliability"]
            figures["reliability"] = plots.reliability_diagram(curves, True, "validation rows")
        return figures


def _segmentations(model: Predictor, x: Any, y: np.ndarray, maps: PixelMaps) -> Figure:
    shown = np.unique(np.linspace(0, len(y) - 1, _SHOWN_IMAGES).astype(int))
    maps = PixelMaps(*(part[shown] for part in vars(maps).values()))
    names = list(map(str, class_names(model, _classes(model))))
    # A user's own network may have several inputs, and no image among them.
    images = next((each for each in tree.flatten(x) if each.ndim > 2), np.zeros_like(y))
    return pictures.segmentations(images[shown], y[shown], maps, names)


def _curves(y: np.ndarray, maps: PixelMaps) -> dict[str, Any]:
    """They need only each pixel's confidence, entropy and whether it is right."""
    pixels = np.flatnonzero(y >= 0)[:: math.ceil(y.size / _CURVE_PIXELS)]
    wrong, *flat = (
        part.ravel()[pixels]
        for part in (maps.prediction != y, maps.confidence, maps.entropy, maps.entropy)
    )
    best = ClassPrediction(flat[0][:, None], *flat[1:])
    return {
        "reliability": {"model": scoring.reliability_curve(wrong, best)},
        "deferral": scoring.risk_coverage_curve(wrong, best),
    }


def _pixel_maps(model: Predictor, x: Inputs, samples: int = DEFAULT_SAMPLES) -> PixelMaps:
    """The answer for every pixel, with classes as indices."""
    return PixelMaps.join(map(PixelMaps.of, _predictions(model, x, samples)))


def labelled_maps(model: Predictor, x: Inputs) -> dict[str, np.ndarray]:
    """`_pixel_maps`, with classes under the labels that the training masks had."""
    maps = _pixel_maps(model, x)
    return vars(maps) | {"prediction": typed(class_names(model, _classes(model)))[maps.prediction]}


def _classes(model: Predictor) -> int:
    return max(model.likelihood.width, 2)


def _class_indices(model: Predictor, y: np.ndarray) -> np.ndarray:
    """A user's own targets may be one-hot, have a last axis of 1, or another ignore label."""
    if y.ndim == 4:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
    return np.where(y == model.likelihood.ignore_label, -1, y.astype(int))


def _predictions(model: Predictor, x: Inputs, samples: int) -> Iterator[ClassPrediction]:
    return (model.predict_distribution(batch, samples) for batch in batches(x, None))


def _scored(
    model: Predictor, x: Inputs, y: np.ndarray, samples: int
) -> tuple[PixelMaps, dict[str, float]]:
    parts, losses, start = [], [], 0
    for prediction in _predictions(model, x, samples):
        parts.append(PixelMaps.of(prediction))
        losses.append(pixel_losses(y[start : (start := start + len(prediction.mean))], prediction))
    maps = PixelMaps.join(parts)
    return maps, segmentation_metrics(y, maps, np.concatenate(losses))


def _by_image(maps: PixelMaps) -> ClassPrediction:
    parts = maps.confidence, maps.entropy, maps.mutual_information
    return ClassPrediction(*(part.mean(axis=(1, 2)) for part in parts))


def _held_out_pixels(model: BayesianModel, plan: "Plan") -> HeldOut:
    """The sampled logits of labelled pixels drawn evenly from the held-out images."""
    images, random = plan.folds[0].validation, np.random.default_rng(plan.config.seed)
    images = images[:: math.ceil(len(images) / _MOST_HELD_OUT_IMAGES)]
    each = _HELD_OUT_LOGITS // (len(images) * DEFAULT_SAMPLES * _classes(model)) + 1
    parts = []
    for image in images:
        y = plan.dataset.train.y[image].ravel()
        pixels = random.permutation(np.flatnonzero(y >= 0))[:each]
        logits = sample_outputs(model, plan.features[[image]], DEFAULT_SAMPLES, seed=0)[0]
        logits = logits.reshape(DEFAULT_SAMPLES, len(y), -1)[:, pixels].swapaxes(0, 1)
        parts.append(HeldOut(pixels, y[pixels], logits))
    return HeldOut.join(parts)
