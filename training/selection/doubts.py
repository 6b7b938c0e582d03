"""How much a row would teach, and how suspect its label is, each with the reason in words."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_lbd.models.inference.mixture import Mixture
from keras_lbd.models.inference.results import ClassPrediction, both_answers, components_of
from keras_lbd.models.inference.target_scale import TargetScale
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.words import figure


class Doubt(NamedTuple):
    """A score for each row, where higher comes first, and what gives one row's reason."""

    scores: np.ndarray
    words: Callable[[int], str]


def unsureness(head: Head, prediction: Any) -> Doubt:
    """Is highest where two classes tie, or where the networks disagree most about a number."""
    if not isinstance(prediction, ClassPrediction):
        mean, spread = prediction.mean, prediction.epistemic_std
        # As a share of the target's own spread, so that several targets can be weighed.
        scores = _standardised(prediction)["epistemic_std"] / head.calibration.target_std
        return Doubt(
            scores, lambda i: f"the networks disagree: {figure(mean[i])} ± {figure(spread[i])}"
        )
    chances = _chances(head, prediction)
    likeliest = np.argsort(-chances, axis=1)[:, :2]
    first, second = np.take_along_axis(chances, likeliest, axis=1).T

    def words(row: int) -> str:
        named = (f"{head.class_names[each]} ({chances[row, each]:.0%})" for each in likeliest[row])
        return "between " + " and ".join(named)

    return Doubt(1 - (first.astype("float64") - second), words)


def suspicion(head: Head, prediction: Any, y: np.ndarray) -> Doubt:
    """Is the log of how much likelier the model finds its own answer than the label."""
    if not isinstance(prediction, ClassPrediction):
        moments, mean = _standardised(prediction), prediction.mean
        standardised = prediction._target.standardise_array(y)
        errors = np.abs(prediction._family.score_of(standardised, moments["mean"], moments["std"]))
        return Doubt(
            errors**2 / 2,
            lambda i: (
                f"labelled {figure(y[i])}, which is {errors[i]:.1f} standard deviations from the "
                f"model's {figure(mean[i])}"
            ),
        )
    chances, rows, names = _chances(head, prediction), np.arange(len(y)), head.class_names
    others = chances.copy()
    others[rows, y] = -1
    rival = others.argmax(axis=1)
    return Doubt(
        np.log(chances[rows, rival] + 1e-30) - np.log(chances[rows, y] + 1e-30),
        lambda i: (
            f"labelled {names[y[i]]} ({chances[i, y[i]]:.0%}), and it looks like "
            f"{names[rival[i]]} ({chances[i, rival[i]]:.0%})"
        ),
    )


def over_targets(heads: Sequence[Head], doubts: Sequence[Doubt], combine: Any) -> Doubt:
    """Combines the targets' scores, and gives the reason of the one whose score is highest."""
    scores = np.nan_to_num(np.stack([doubt.scores for doubt in doubts]), nan=-np.inf)

    def words(row: int) -> str:
        worst = scores[:, row].argmax()
        return (f"{heads[worst].name}: " if heads[1:] else "") + doubts[worst].words(row)

    return Doubt(combine(scores, axis=0), words)


def _chances(head: Head, prediction: ClassPrediction) -> np.ndarray:
    mean = prediction.mean
    return np.asarray(both_answers(mean)) if head.likelihood.has_labels else mean


def _standardised(prediction: Any) -> dict[str, np.ndarray]:
    own = components_of(prediction)
    mixture = Mixture(own.locations.T, own.scales.T, TargetScale(), own.family)
    return {name: np.asarray(values) for name, values in mixture.moments().items()}
