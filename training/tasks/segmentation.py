"""A class for each pixel."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import tree

from keras_lbd.models.engine.data import batches
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.predictions import ClassPrediction, Familiarity
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.arrays import labelled_rows
from keras_lbd.training.data.dataset import Dataset, Inputs, Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.errors import as_user_error
from keras_lbd.training.evaluation import classification
from keras_lbd.training.evaluation.classification import (
    PixelMaps,
    pixel_losses,
    segmentation_metrics,
)
from keras_lbd.training.evaluation.diagnostics import is_gain_beyond_chance, no_skill_warning
from keras_lbd.training.evaluation.metrics import Scores, class_shares
from keras_lbd.training.evaluation.plots import (
    CLASS_AXES,
    Figure,
    calibration_figures,
    reliability_diagram,
    segmentations,
)
from keras_lbd.training.evaluation.sampling_error import lead, mean_interval
from keras_lbd.training.evaluation.unfamiliar import (
    Tally,
    flagged_share,
    novelty_columns,
    novelty_detection,
)
from keras_lbd.training.tasks import wording
from keras_lbd.training.tasks.base import (
    OOD_METRICS,
    Evaluation,
    OutputColumns,
    ServedColumn,
    Task,
    validation_names,
)
from keras_lbd.training.tasks.classification import class_names, with_native_types
from keras_lbd.training.tasks.wording import Description, percent

_CURVE_PIXELS = 200_000
_SHOWN_IMAGES = 4


class Segmentation(Task):
    """Segmentation.

    It has no conformal sets, because an image's pixels are far from independent.
    """

    held_out_share = 0.1
    scales = ("temperature",)
    logged_rows = 8
    has = (TaskTrait.MASKS, TaskTrait.CALIBRATION)
    compared_metrics = ("nll", "accuracy", "mean_iou", "ece", "pavpu", *OOD_METRICS)
    usual_output = "maps.npz"
    row_word = "image"

    def recognises(self, model: Model) -> bool:
        return model.likelihood.kind == "categorical" and model.likelihood.rank == 4

    def compiled_metrics(self) -> list[Any]:
        return ["accuracy"]

    def evaluate(
        self,
        model: Model,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        x, y = np.asarray(test.x), test.y
        maps, metrics, losses = _scored(model, x, y, DEFAULT_SAMPLES)
        metrics |= flagged_share(familiarity := _familiarity(model, x))
        if ood_inputs is not None:
            with model.predictor.without_novelty():  # or all three scores would measure novelty
                both = [_by_image(_pixel_maps(model, each)) for each in (x, ood_inputs)]
            metrics |= classification.detection_metrics(*both)
            metrics |= novelty_detection(familiarity, _familiarity(model, ood_inputs))
        curves = _curves(y, maps)
        figures = calibration_figures(curves, CLASS_AXES)
        figures["segmentations"] = _segmentations(model, x, y, maps)
        evaluation = Evaluation(Scores(metrics), curves=curves, figures=figures)
        _add_constant(evaluation, model, rows.raw.y, y, maps, losses)
        return evaluation

    def describe(self, model: Model, evaluation: Evaluation, dataset: Dataset) -> Description:
        metrics, guessed = evaluation.scores.metrics, evaluation.others["constant"]
        names = list(map(wording.quoted, class_names(model, _classes(model))))
        chance = wording.margin(evaluation.intervals["accuracy"], percent)
        deferral = evaluation.curves["deferral"]
        surest = 1 - np.interp(0.5, deferral["x"], deferral["y"])
        return Description(
            f"This model labels each pixel of an image as {wording.listed(names, last='or')}.",
            f"On {wording.counted(len(dataset.test), 'image')} that it had not learned from, it "
            f"labelled {percent(metrics['accuracy'])} of the pixels right{chance}. That is "
            f"{wording.COMPARED[evaluation.leads['constant']['accuracy']]} always giving the "
            f"commonest label ({percent(guessed['accuracy'])}). The regions that it marks overlap "
            f"the true ones by {percent(metrics['mean_iou'])}, averaged over the labels.",
            wording.NOT_AUTOMATED
            if evaluation.no_skill
            else f"Of the half of the pixels that it was surest of, {percent(surest)} were wrong. "
            "That is no promise for any one image, so have a person check where it shows doubt.",
            wording.joined(
                wording.NO_SKILL if evaluation.no_skill else "",
                "Small and rare regions count for little in the share of pixels.",
                wording.unfamiliar_limit(metrics.get("unfamiliar"), "image"),
            ),
        )

    def read_labelled(self, model: Model, new: NewRows) -> tuple[Rows, Notes]:
        labels = new.spec.class_names, new.spec.ignored_labels or []
        return labelled_rows(*new.labelled_arrays(), *labels), ()

    def score(self, model: Model, rows: Rows) -> Scores:
        return Scores(_scored(model, rows.x, rows.y, DEFAULT_SAMPLES)[1])

    def outputs(self, model: Model, x: Inputs, options: PredictOptions) -> OutputColumns:
        """Returns each image's commonest class, mean uncertainty, and share of each class."""
        maps = _pixel_maps(model, x, options.samples or DEFAULT_SAMPLES)
        names = class_names(model, _classes(model))
        counts = [np.bincount(image.ravel(), minlength=len(names)) for image in maps.prediction]
        shares = np.array(counts) / maps.prediction[0].size
        means = {name: values.mean(axis=(1, 2)) for name, values in vars(maps).items()}
        by_class = {f"share_{name}": shares[:, index] for index, name in enumerate(names)}
        commonest = {"prediction": with_native_types(names)[shares.argmax(axis=1)]}
        return means | commonest | by_class, _familiarity(model, x)

    def maps(self, model: Model, new: NewRows, samples: int, tally: Tally) -> dict[str, np.ndarray]:
        """Returns the arrays that `lbd predict` writes to an `.npz` file."""
        cells, x = new.arrays()
        with as_user_error():
            maps = _pixel_maps(model, x, samples)
        labels = with_native_types(class_names(model, _classes(model)))
        names = {"filename": cells["file"].to_numpy(str)} if "file" in cells else {}
        tally.add(familiarity := _familiarity(model, x))
        pixels = vars(maps) | {"prediction": labels[maps.prediction]}
        return pixels | names | novelty_columns(familiarity)

    def served_columns(self, model: Model) -> list[ServedColumn]:
        labels = with_native_types(class_names(model, _classes(model))).tolist()
        return [
            ServedColumn("confidence", "mean", "highest"),
            *map(ServedColumn, ("entropy", "mutual_information")),
            ServedColumn("prediction", "mean", "likeliest", labels=labels),
        ]

    def validate(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, float]:
        if (y := _class_indices(model, y)).max() < 0:
            return {}
        return validation_names(_scored(model, x, y, samples)[1], ("nll", "accuracy"))

    def plots(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        y = _class_indices(model, y)
        maps = _pixel_maps(model, x, samples)
        figures = {"segmentations": _segmentations(model, x, y, maps)}
        if y.max() >= 0:
            curves = _curves(y, maps)["reliability"]
            figures["reliability"] = reliability_diagram(curves, CLASS_AXES, "validation rows")
        return figures


def _segmentations(model: Model, x: Any, y: np.ndarray, maps: PixelMaps) -> Figure:
    shown = np.unique(np.linspace(0, len(y) - 1, _SHOWN_IMAGES).astype(int))
    maps = PixelMaps(*(part[shown] for part in vars(maps).values()))
    names = list(map(str, class_names(model, _classes(model))))
    # A user's own network may have several inputs, and no image among them.
    images = next((each for each in tree.flatten(x) if each.ndim > 2), np.zeros_like(y))
    return segmentations(images[shown], y[shown], maps, names)


def _curves(y: np.ndarray, maps: PixelMaps) -> dict[str, Any]:
    """Computes the curves from a sample of pixels' confidence, entropy and correctness."""
    pixels = np.flatnonzero(y >= 0)[:: math.ceil(y.size / _CURVE_PIXELS)]
    wrong, *flat = (
        part.ravel()[pixels]
        for part in (maps.prediction != y, maps.confidence, maps.entropy, maps.entropy)
    )
    best = ClassPrediction(flat[0][:, None], *flat[1:])
    return {
        "reliability": {"model": classification.reliability_curve(wrong, best)},
        "deferral": classification.risk_coverage_curve(wrong, best),
    }


def _pixel_maps(model: Model, x: Inputs, samples: int = DEFAULT_SAMPLES) -> PixelMaps:
    """Returns the answer for every pixel, with classes as indices."""
    return PixelMaps.join(map(PixelMaps.of, _predictions(model, x, samples)))


def _familiarity(model: Model, x: Inputs) -> Familiarity:
    return model.predictor.novelty_scores(x).familiarity if model.novelty else Familiarity()


def _classes(model: Model) -> int:
    return max(model.likelihood.width, 2)


def _class_indices(model: Model, y: np.ndarray) -> np.ndarray:
    """Converts a user's masks, which may be one-hot or have another ignore label, to indices."""
    if y.ndim == 4:
        y = y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
    return np.where(y == model.likelihood.ignore_label, -1, y.astype(int))


def _predictions(model: Model, x: Inputs, samples: int) -> Iterator[Any]:
    return (model.predict_distribution(batch, samples) for batch in batches(x, None))


def _scored(
    model: Model, x: Inputs, y: np.ndarray, samples: int
) -> tuple[PixelMaps, dict[str, float], np.ndarray]:
    """Returns the maps, the metrics, and the log loss of each labelled pixel."""
    parts, losses, start = [], [], 0
    for prediction in _predictions(model, x, samples):
        parts.append(PixelMaps.of(prediction))
        end = start + len(prediction.mean)
        losses.append(pixel_losses(y[start:end], prediction))
        start = end
    maps, by_pixel = PixelMaps.join(parts), np.concatenate(losses)
    return maps, segmentation_metrics(y, maps, by_pixel), by_pixel[:, 0]


def _add_constant(
    evaluation: Evaluation,
    model: Model,
    train_y: np.ndarray,
    y: np.ndarray,
    maps: PixelMaps,
    losses: np.ndarray,
) -> None:
    """Scores the training pixels' class shares, and warns unless the model beats them."""
    shares, truth = class_shares(train_y[train_y >= 0], _classes(model)), y[y >= 0]
    constant, commonest = -np.log(shares)[truth], np.full_like(truth, shares.argmax())
    own, other = evaluation.scores.metrics["nll"], float(constant.mean())
    evaluation.others["constant"] = {
        "nll": other,
        "accuracy": float(np.mean(truth == commonest)),
        "mean_iou": classification.mean_iou(truth, commonest),
    }
    images = np.repeat(np.arange(len(y)), (y >= 0).sum(axis=(1, 2)))
    pixels = np.bincount(images)
    hits = (
        np.bincount(images, x == truth)[pixels > 0] for x in (maps.prediction[y >= 0], commonest)
    )
    ours, theirs = (each / pixels[pixels > 0] for each in hits)
    by_image = Rows({}, ours, weights=pixels[pixels > 0])  # an image's pixels err together
    low, high = mean_interval(ours, by_image)
    evaluation.intervals["accuracy"] = max(low, 0), min(high, 1)
    evaluation.leads["constant"] = {"accuracy": lead(ours - theirs, by_image)}
    if not is_gain_beyond_chance(np.bincount(images, constant - losses)):
        evaluation.no_skill.append("")
        words = "a constant (guessing by the classes' shares)"
        evaluation.warnings.append(no_skill_warning(model, words, "nll", own, other, own < other))


def _by_image(maps: PixelMaps) -> ClassPrediction:
    parts = maps.confidence, maps.entropy, maps.mutual_information
    return ClassPrediction(*(part.mean(axis=(1, 2)) for part in parts))
