"""Fits a `Calibration` to what the networks say of rows they were not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import softmax

from keras_lbd.models.inference.calibration import LEVEL_STEPS, Calibration
from keras_lbd.training.evaluation.regression_metrics import mixture_nll

_MOST_FITTING_ROWS = 10_000  # two or three numbers need no more
_LOG_SCALE_BOUNDS = (-3.0, 3.0)
_MOST_OWN_SHARE, _MOST_SHARPENING = 0.75, 0.75
_ROUNDING = 1e-5  # so that a row that ties with the threshold stays in, whatever float32 does


@dataclass(frozen=True)
class HeldOut:
    """Sampled networks' outputs on held-out rows. A row appears once for each member asked.

    Attributes:
        rows: Each row's position in the training data.
        y: Class indices, or standardised targets.
        outputs: Logits `(rows, samples, classes)`, or standardised means `(rows, samples)`.
        noise: For regression, the standardised noise `(rows, samples)`.
    """

    rows: np.ndarray
    y: np.ndarray
    outputs: np.ndarray
    noise: np.ndarray | None = None

    def __getitem__(self, index: np.ndarray | slice) -> "HeldOut":
        noise = None if self.noise is None else self.noise[index]
        return HeldOut(self.rows[index], self.y[index], self.outputs[index], noise)

    def each_row_once(self) -> "HeldOut":
        """With the first answer given for each row."""
        return self[np.unique(self.rows, return_index=True)[1]]

    def pairs(self) -> tuple["HeldOut", "HeldOut"]:
        """Gives the two answers for each row that two members held out."""
        order = np.argsort(self.rows, kind="stable")
        pairs = np.flatnonzero(np.diff(self.rows[order]) == 0)
        return self[order[pairs]], self[order[pairs + 1]]

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        """All parts' rows, in order."""
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if field[0] is None else np.concatenate(field) for field in fields))  # type: ignore[arg-type]


def calibrate(
    for_scales: HeldOut, for_conformal: HeldOut, members: int, level: float, per_class: bool
) -> Calibration:
    """Fits the scales by likelihood, then the conformal quantiles.

    Conformal coverage is exact for one network if the two sets of rows are disjoint.
    """
    fitting = for_scales[:: math.ceil(len(for_scales.y) / _MOST_FITTING_ROWS)]
    once = for_conformal.each_row_once()
    if for_scales.noise is None:
        temperature = fit_temperature(fitting) * _ensemble_sharpening(for_scales, members)
        thresholds = _set_thresholds(once, temperature, level, per_class)
        return Calibration(temperature=temperature, level=level, set_thresholds=thresholds)
    calibration = _fit_scales(fitting)
    mean, std = _moments(once, calibration)
    return replace(
        calibration,
        overall_scale=_ensemble_scale(for_scales, calibration, members),
        level=level,
        half_widths=_half_widths(np.abs(once.y - mean) / std, level),
    )


def held_out_nll(held: HeldOut, calibration: Calibration) -> float:
    """The mean NLL of each row under the one network that was asked; targets standardised."""
    if held.noise is None:
        return float(-np.log(np.maximum(_of_truth(held, calibration.temperature), 1e-30)).mean())
    means = held.outputs.astype("float64")
    centre = means.mean(axis=1, keepdims=True)
    means = centre + calibration.spread_scale * (means - centre)
    return mixture_nll(held.y, means, calibration.noise_scale * held.noise.astype("float64"))


def _conformal_rank(rows: int, level: float) -> int:
    """The rank, from 1, of the score that a new row's stays within with probability `level`."""
    return math.ceil(round((rows + 1) * level, 9))


def fit_temperature(held: HeldOut) -> float:
    """By likelihood."""

    def loss(log_temperature: float) -> float:
        # Worth about one row, this keeps a set with no mistakes from asking for total certainty.
        prior = log_temperature**2 / len(held.y)
        return held_out_nll(held, Calibration(temperature=math.exp(log_temperature))) + prior

    return math.exp(minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 1e-3}).x)


def _ensemble_sharpening(held: HeldOut, members: int) -> float:
    """Carries one member's temperature over to the ensemble, whose average is less sure.

    Rows that two members held out show the factor for K = 2. To first order its log grows as
    `1 - 1/K`, which leaves members that differ widely a little too soft.
    """
    first, second = held.pairs()
    if not len(first.y):
        return 1.0
    together = replace(first, outputs=np.concatenate([first.outputs, second.outputs], axis=1))
    factor = fit_temperature(together) / fit_temperature(HeldOut.join([first, second]))
    return float(np.clip(factor, _MOST_SHARPENING, 1)) ** (2 * (1 - 1 / members))


def _of_truth(held: HeldOut, temperature: float) -> np.ndarray:
    """The probability given to each row's own class."""
    probabilities = softmax(held.outputs / temperature, axis=-1)
    return probabilities[np.arange(len(held.y)), :, held.y].mean(axis=1, dtype="float64")


def _set_thresholds(
    held: HeldOut, temperature: float, level: float, per_class: bool
) -> tuple[float, ...]:
    of_truth = _of_truth(held, temperature)

    def threshold(probabilities: np.ndarray) -> float:
        rank = _conformal_rank(len(probabilities), level)
        if rank > len(probabilities):
            return 0.0
        return float(np.sort(probabilities)[-rank]) * (1 - _ROUNDING)

    classes = held.outputs.shape[-1]
    if per_class:
        return tuple(threshold(of_truth[held.y == index]) for index in range(classes))
    return (threshold(of_truth),) * classes


def _fit_scales(held: HeldOut) -> Calibration:
    assert held.noise is not None
    # An overfitted network's noise can be far too small, so the search starts at the right size.
    errors = held.y[:, None] - held.outputs.mean(axis=1, keepdims=True)
    start = math.sqrt(np.mean(np.square(errors / held.noise))) or 1.0

    def scaled(logs: np.ndarray) -> Calibration:
        return Calibration(spread_scale=math.exp(logs[0]), noise_scale=start * math.exp(logs[1]))

    def loss(logs: np.ndarray) -> float:
        return held_out_nll(held, scaled(logs)) + float(logs @ logs) / (2 * len(held.y))

    return scaled(minimize(loss, [0, 0], bounds=[_LOG_SCALE_BOUNDS] * 2, tol=1e-6).x)


def _moments(held: HeldOut, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    assert held.noise is not None
    spread = held.outputs.var(axis=1) * calibration.spread_scale**2
    noise = np.square(held.noise).mean(axis=1) * calibration.noise_scale**2
    return held.outputs.mean(axis=1), np.sqrt(spread + noise)


def _half_widths(scores: np.ndarray, level: float) -> tuple[float, ...]:
    """Empty if there are too few scores for `level`, so that intervals are the mixture's."""
    scores = np.sort(scores)
    ranks = [_conformal_rank(len(scores), step / LEVEL_STEPS) for step in range(1, LEVEL_STEPS)]
    widths = tuple(float(scores[rank - 1]) for rank in ranks if rank <= len(scores))
    return widths if len(widths) >= round(level * LEVEL_STEPS, 6) else ()


def _ensemble_scale(held: HeldOut, calibration: Calibration, members: int) -> float:
    """Carries one member's calibration over to the ensemble.

    A share of each member's squared error is its own. Averaging removes `c = share * (1 - 1/K)` of
    the error, while the members' disagreement adds as much to the predicted variance, so the scale
    is `sqrt((1 - c) / (1 + c))`. Rows that two members held out show it for K = 2, and so
    the share.
    """
    first, second = held.pairs()
    if not len(first.y):
        return 1.0
    (mean_a, std_a), (mean_b, std_b) = _moments(first, calibration), _moments(second, calibration)
    alone = np.abs(first.y - mean_a) / std_a + np.abs(first.y - mean_b) / std_b
    together = np.abs(2 * first.y - mean_a - mean_b) / np.sqrt(
        (std_a**2 + std_b**2) / 2 + np.square(mean_a - mean_b) / 4
    )
    squared = (together.sum() / max(alone.sum(), 1e-12)) ** 2  # the scale for K = 2, squared
    share = np.clip(2 * (1 - squared) / (1 + squared), 0, _MOST_OWN_SHARE)
    removed = share * (1 - 1 / members)
    return math.sqrt((1 - removed) / (1 + removed))
