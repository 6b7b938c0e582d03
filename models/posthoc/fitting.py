"""Fits a `Calibration` to what the networks say of rows they were not trained on."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy  # which loads `optimize` only when it is used
from scipy.special import softmax

from keras_lbd.models.posthoc.calibration import LEVEL_STEPS, Calibration, conformal_rank
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.predictions import mixture_nlls

_MAX_FITTING_ROWS = 10_000  # two or three numbers need no more
_LOG_SCALE_BOUNDS = (-3.0, 3.0)
_WIDENING_BOUNDS = (0.5, 5.0)
_MAX_OWN_SHARE, _MAX_SHARPENING = 0.75, 0.75


def calibrate(
    for_scales: HeldOut,
    for_conformal: HeldOut,
    members: int,
    level: float,
    per_class: bool,
    holds_likeliest: bool = True,
) -> Calibration:
    """Fits the scales by likelihood, then the conformal quantiles.

    Conformal coverage is exact for one network if the two sets of rows are disjoint.
    """
    fitting = for_scales[:: math.ceil(len(for_scales.y) / _MAX_FITTING_ROWS)]
    once = for_conformal.each_row_once()
    if for_scales.noise is None:
        temperature = fit_temperature(fitting) * _ensemble_sharpening(for_scales, members)
        calibration = Calibration(temperature, level=level, holds_likeliest=holds_likeliest)
        return _with_sets(calibration, once, per_class)
    calibration = replace(_fit_scales(fitting), level=level)
    overall_scale = _ensemble_scale(for_scales, calibration, members)
    return replace(_with_intervals(calibration, once), overall_scale=overall_scale)


def with_one_pass(
    fit: Callable[[HeldOut], Calibration], sampled: HeldOut, in_one_pass: HeldOut | None
) -> Calibration:
    """Calibrates the sampled answers, and those of one pass once they disagree as much."""
    calibration = fit(sampled)
    if in_one_pass is None:
        return calibration
    ours, theirs = (_disagreement(each) + 1e-12 for each in (in_one_pass, sampled))
    widening = float(np.clip(math.sqrt(theirs / ours), *_WIDENING_BOUNDS))
    centre = in_one_pass.outputs.mean(axis=1, keepdims=True)
    widened = replace(in_one_pass, outputs=centre + widening * (in_one_pass.outputs - centre))
    return replace(calibration, one_pass=replace(fit(widened), widening=widening))


def _disagreement(held: HeldOut) -> float:
    """Gives the locations' variance, or for classes twice the mutual information to first order."""
    outputs = held.outputs[:: math.ceil(len(held.y) / _MAX_FITTING_ROWS)]
    if held.noise is not None:
        return float(outputs.var(axis=1).mean())
    weights = softmax(outputs.mean(axis=1), axis=-1)
    relative = outputs - (outputs * weights[:, None]).sum(axis=-1, keepdims=True)
    return float((weights * relative.var(axis=1)).sum(axis=-1).mean())


def held_out_nll(held: HeldOut, calibration: Calibration) -> float:
    """The mean NLL of each row under the one network that was asked; targets standardised."""
    if held.noise is None:
        of_truth = _probabilities(held, calibration.temperature)[np.arange(len(held.y)), held.y]
        return held.average(-np.log(np.maximum(of_truth, 1e-30)))
    return held.average(mixture_nlls(held.family, held.y, *_components(held, calibration)))


def fit_temperature(held: HeldOut) -> float:
    """By likelihood."""

    def loss(log_temperature: float) -> float:
        # Worth about one row, this keeps a set with no mistakes from asking for total certainty.
        prior = log_temperature**2 / len(held.y)
        return held_out_nll(held, Calibration(temperature=math.exp(log_temperature))) + prior

    best = scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 1e-3})
    return math.exp(best.x)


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
    return float(np.clip(factor, _MAX_SHARPENING, 1)) ** (2 * (1 - 1 / members))


def _probabilities(held: HeldOut, temperature: float) -> np.ndarray:
    return softmax(held.outputs / temperature, axis=-1).mean(axis=1, dtype="float64")


def _with_sets(calibration: Calibration, held: HeldOut, per_class: bool) -> Calibration:
    probabilities = _probabilities(held, calibration.temperature)
    scores, classes = probabilities[np.arange(len(held.y)), held.y], probabilities.shape[1]
    if calibration.holds_likeliest:  # such a row is covered at any threshold
        scores[probabilities.argmax(axis=1) == held.y] = 1.0
    groups = [held.y == index for index in range(classes)] if per_class else [slice(None)]
    falling = (-_ranked(-scores[rows], held[rows].weights) for rows in groups)
    calibration = replace(calibration, set_scores=tuple(tuple(x.tolist()) for x in falling))
    thresholds = np.broadcast_to(calibration.thresholds(calibration.level), classes)
    return replace(calibration, set_thresholds=tuple(thresholds.tolist()))


def _with_intervals(calibration: Calibration, held: HeldOut) -> Calibration:
    """With too few rows for the level it adds no scores, so that intervals are the mixture's."""
    calibration = replace(
        calibration, target_mean=float(held.y.mean()), target_std=float(held.y.std()) or 1.0
    )
    # A count is inside an interval as soon as the nearer edge of its step is.
    mean, std, edge = *_moments(held, calibration), held.family.step / 2
    low, high = (held.family.score_of(held.y + side, mean, std) for side in (-edge, edge))
    # No upper bound falls short of a target that is at the floor.
    above = low if held.floor is None else np.where(held.y > held.floor, low, 0)
    sizes = _ranked(np.maximum(np.maximum(above, -high), 0), held.weights)
    if conformal_rank(len(sizes), calibration.level) > len(sizes):
        return calibration
    return replace(
        calibration,
        half_widths=tuple(_at_each_level(sizes).tolist()),
        signed_scores=tuple(_ranked(low, held.weights).tolist()),
    )


def _ranked(scores: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Sorts the scores, and keeps only as many as there are levels.

    Weighted rows give the quantiles of as many equal rows as they are worth.
    """
    if weights is not None and len(scores):
        worth = round(weights.sum() ** 2 / np.square(weights).sum())
        places = (np.arange(worth) + 0.5) / worth
        scores = np.quantile(scores, places, weights=weights, method="inverted_cdf")
    return _at_each_level(np.sort(scores)) if len(scores) >= LEVEL_STEPS else np.sort(scores)


def _at_each_level(scores: np.ndarray) -> np.ndarray:
    ranks = (conformal_rank(len(scores), step / LEVEL_STEPS) for step in range(1, LEVEL_STEPS))
    return scores[[rank - 1 for rank in ranks if rank <= len(scores)]]


def _fit_scales(held: HeldOut) -> Calibration:
    assert held.noise is not None
    # An overfitted network's noise can be far too small, so the search starts at the right size.
    errors = held.y[:, None] - held.outputs.mean(axis=1, keepdims=True)
    start = held.family.rough_scale(errors / held.noise) or 1.0

    def scaled(logs: np.ndarray) -> Calibration:
        return Calibration(spread_scale=math.exp(logs[0]), noise_scale=start * math.exp(logs[1]))

    def loss(logs: np.ndarray) -> float:
        return held_out_nll(held, scaled(logs)) + float(logs @ logs) / (2 * len(held.y))

    best = scipy.optimize.minimize(loss, [0, 0], bounds=[_LOG_SCALE_BOUNDS] * 2, tol=1e-6)
    return scaled(best.x)


def _components(held: HeldOut, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """Gives the calibrated locations and scales."""
    assert held.noise is not None
    locations = held.outputs.astype("float64")
    centre = locations.mean(axis=1, keepdims=True)
    locations = centre + calibration.spread_scale * (locations - centre)
    return locations, calibration.noise_scale * held.noise.astype("float64")


def _moments(held: HeldOut, calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    means, stds = map(np.asarray, held.family.moments(*_components(held, calibration)))
    return means.mean(axis=1), np.sqrt(means.var(axis=1) + np.square(stds).mean(axis=1))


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
    squared = (first.average(together) / max(first.average(alone), 1e-12)) ** 2  # for K = 2
    share = np.clip(2 * (1 - squared) / (1 + squared), 0, _MAX_OWN_SHARE)
    removed = share * (1 - 1 / members)
    scale = math.sqrt((1 - removed) / (1 + removed))
    # Counts get half of the step, so that their whole bounds err towards covering more.
    return math.sqrt(scale) if held.family.step else scale
