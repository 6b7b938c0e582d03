"""Metrics of a segmenter. Targets are class indices, and negative where a pixel is unlabelled."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_lbd.models.inference.results import ClassPrediction
from keras_lbd.training.evaluation.class_metrics import confidence_bins, pavpu

_PATCH = 4


@dataclass(frozen=True)
class PixelMaps:
    """A prediction without its class axis, which is most of its size; `(rows, height, width)`."""

    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray

    @classmethod
    def of(cls, prediction: ClassPrediction) -> Self:
        """Keeps the likeliest class and its probability."""
        best = prediction.mean.argmax(axis=-1).astype("int16"), prediction.mean.max(axis=-1)
        return cls(*best, prediction.entropy, prediction.mutual_information)

    @classmethod
    def join(cls, parts: Iterable["PixelMaps"]) -> Self:
        """All parts' images, in order."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def pixel_losses(y: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
    """Each labelled pixel's negative log-likelihood and Brier score; `(pixels, 2)`."""
    mean = prediction.mean[y >= 0]
    of_truth = mean[np.arange(len(mean)), y[y >= 0]]
    brier = np.square(mean).sum(axis=-1) - 2 * of_truth + 1
    return np.column_stack([-np.log(np.maximum(of_truth, 1e-30)), brier])


def segmentation_metrics(y: np.ndarray, maps: PixelMaps, losses: np.ndarray) -> dict[str, float]:
    """Means over labelled pixels, but for `mean_iou` and `pavpu`."""
    labelled = y >= 0
    correct, confidence = (maps.prediction == y)[labelled], maps.confidence[labelled]
    gaps = np.bincount(confidence_bins(confidence), confidence - correct)
    nll, brier = losses.mean(axis=0, dtype="float64").tolist()
    return {
        "accuracy": float(correct.mean()),
        "mean_iou": mean_iou(y[labelled], maps.prediction[labelled]),
        "nll": nll,
        "brier": brier,
        "ece": float(np.abs(gaps).sum() / len(correct)),
        "pavpu": _patch_pavpu(y, maps.prediction, maps.entropy),
        "entropy": float(maps.entropy[labelled].mean()),
        "mutual_information": float(maps.mutual_information[labelled].mean()),
    }


def mean_iou(y: np.ndarray, predicted: np.ndarray) -> float:
    """Intersection over union, averaged over the classes that are true or predicted anywhere."""
    classes = int(max(y.max(), predicted.max())) + 1
    both, true, said = (
        np.bincount(x, minlength=classes) for x in (y[y == predicted], y, predicted)
    )
    union = true + said - both
    return float(np.mean(both[union > 0] / union[union > 0]))


def _patch_pavpu(y: np.ndarray, predicted: np.ndarray, entropy: np.ndarray) -> float:
    """PAvPU over 4x4 patches, each judged by its labelled pixels; a patch with none is left out.

    A patch is accurate if over half of them are, and uncertain by their mean entropy.
    """
    labelled = y >= 0
    counts, correct, total_entropy = (
        _patch_sums(values * labelled) for values in (np.ones(1), y == predicted, entropy)
    )
    used = counts > 0
    return pavpu(2 * correct[used] > counts[used], total_entropy[used] / counts[used])


def _patch_sums(maps: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        maps = np.add.reduceat(maps, range(0, maps.shape[axis], _PATCH), axis, dtype="float64")
    return maps
