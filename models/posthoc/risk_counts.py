"""Counts the errors of held-out rows at each threshold, for the tests in `risk.py`.

The counts hold no row's inputs or target, and their size barely grows with the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from keras import ops
from scipy.special import expit, logit

from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.risk import Counts, packed, score_of
from keras_lbd.models.posthoc.temperature import TemperatureScaling, VarianceScaling
from keras_lbd.models.predictions import Mixture

_CLASS_THRESHOLDS, _NUMBER_THRESHOLDS = 200, 100
_MISSES_RATIO = 1.03  # of the rows that one recall threshold misses, to those of the one before
_ROUNDING = 1e-5  # so that a row that ties with a threshold stays on its side in float32
_TYPICAL_ERROR = 0.2  # the share of wrong numbers at which the dependence of rows is measured
_PERIODS = 12
_FEW_PERIODS_FACTOR = 1.23  # on a variance from so few periods: Bessel's correction and Student's t
_USUAL_DISAGREEMENT = 1.0  # the variance of members' logits, where no rows show it

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Design:
    """How held-out rows were drawn. Each array has one entry for each row.

    Attributes:
        labelled_rows: How many labelled rows there were in all.
        weights: How much each row counts, unless all count alike.
        groups: Rows with the same number may err together.
        times: Numbers that rise with time. Rows that are close in time may err together.
        members: Which of an ensemble's members predicted the row.
        unfamiliar_share: The share of ordinary rows that the model will flag, and so not accept.
    """

    labelled_rows: int
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    members: np.ndarray | None = None
    unfamiliar_share: float = 0.0


def count_risks(
    calibration: Calibration,
    likelihood: Any,
    held: HeldOut,
    design: Design,
    paired: tuple[HeldOut, HeldOut] | None = None,
    ensemble: Sequence[HeldOut] = (),
) -> str:
    """Returns one output's counts in one mode, or nothing unless it is one class or number.

    Args:
        held: Rows that appear once each.
        paired: For an ensemble of classifiers, the rows that two members held out.
        ensemble: For an ensemble of regressors, each member's outputs for the same rows.
    """
    if not (likelihood.is_single_target and len(held.y)):
        return ""
    held = held.widened(calibration.widening)
    if held.noise is None:
        scaling = TemperatureScaling(calibration.temperature)
        variance = 0.0 if paired is None else _disagreement(scaling, *paired)
        return class_counts(scaling.probabilities(held), held.y, design, variance)

    def moments(members: Sequence[HeldOut], overall: float) -> Arrays:
        scaling = VarianceScaling(calibration.spread_scale, calibration.noise_scale, overall)
        components = scaling.apply(
            [(ops.array(x.outputs.T), ops.array(np.asarray(x.noise).T)) for x in members]
        )
        mixture = Mixture(*components, likelihood.target, likelihood.family)
        return {name: ops.convert_to_numpy(x) for name, x in mixture.moments().items()}

    widened = [each.widened(calibration.widening) for each in ensemble]
    together = moments(widened, calibration.overall_scale) if ensemble else None
    y = likelihood.target.restore_array(held.y)
    return number_counts(moments([held], 1.0), y, design, together)


def class_counts(
    probabilities: np.ndarray, y: np.ndarray, design: Design, disagreement: float = 0.0
) -> str:
    """Counts a classifier's errors by its confidence, and its misses of each class.

    Args:
        probabilities: `(rows, classes)`. For an ensemble they are single members', at the
            ensemble's temperature. Their average is less sure than they are, and more often right.
        disagreement: The variance of the members' logits.
    """
    sample, confidence = _Sample.of(design, len(y)), probabilities.max(axis=1)
    order = np.argsort(-confidence, kind="stable")
    confidence, is_wrong = confidence[order], (probabilities.argmax(axis=1) != y)[order]
    thresholds, ends = _thresholds(confidence, _CLASS_THRESHOLDS)
    accepted = sample[order]
    weights = accepted.totals(1.0, ends)
    kept = 1 - design.unfamiliar_share  # at worst, all the rows that will be flagged are right
    counts = Counts(
        thresholds,
        weights / len(y),
        np.minimum(accepted.totals(is_wrong, ends) / (kept * weights), 1),
        kept * np.array([accepted[:end].worth(is_wrong[:end]) for end in ends]),
        accepted.totals(1 - confidence, ends) / weights,
    )
    arrays = {f"accept_{name}": values for name, values in counts._asdict().items()}

    of_truth = _as_averaged(probabilities[np.arange(len(y)), y], disagreement)
    classes = np.unique(y)
    by_class = [_miss_counts(of_truth[y == x], sample[y == x], len(y)) for x in classes]
    arrays["recall_classes"] = np.repeat(classes, [len(each.rows) for each in by_class])
    for name in Counts._fields[:-1]:
        arrays[f"recall_{name}"] = np.concatenate([getattr(each, name) for each in by_class])
    return packed(arrays | {"labelled_rows": design.labelled_rows})


def number_counts(
    predicted: Arrays, y: np.ndarray, design: Design, together: Arrays | None = None
) -> str:
    """Counts a regressor's errors by their size and its spread, so that any tolerance will do.

    An ensemble's spread is on another scale than its members', and each member has a noise of its
    own. So rows are ranked within their member, and a threshold that accepts a share of them
    becomes the one at which the ensemble accepts that share.

    Args:
        predicted: The `mean` and `std` of each row.
        together: For an ensemble, its own `mean` and `std` on ordinary rows.
    """
    sample, arrays = _Sample.of(design, len(y)), dict[str, Any](labelled_rows=design.labelled_rows)
    kept = 1 - design.unfamiliar_share
    for kind, is_relative in (("absolute", False), ("relative", True)):
        scores, errors = score_of(predicted, is_relative), np.abs(predicted["mean"] - y)
        errors = errors / np.maximum(np.abs(y), 1e-20) if is_relative else errors
        if together is not None and design.members is not None:
            scores = _ranks_within(scores, design.members)
        order = np.argsort(-scores, kind="stable")
        thresholds, ends = _thresholds(scores[order].astype("float64"), _NUMBER_THRESHOLDS)
        if together is not None:
            falling = -np.sort(-score_of(together, is_relative).astype("float64"))
            thresholds = _above(falling, ends * len(falling) // len(y))
        accepted, errors = sample[order], errors[order]
        sizes, size_of_row = np.unique(_rounded_up(errors), return_inverse=True)
        histogram = np.zeros((len(ends), len(sizes)), "float32")
        first_accepting = np.searchsorted(ends, np.arange(len(y)), side="right")
        np.add.at(histogram, (first_accepting, size_of_row), accepted.weights)
        is_large = errors > np.quantile(errors, 1 - _TYPICAL_ERROR, method="lower")
        weights = accepted.totals(1.0, ends)
        arrays |= {
            f"{kind}_thresholds": thresholds,
            f"{kind}_shares": weights / len(y),
            f"{kind}_rows": kept * np.array([accepted[:n].worth(is_large[:n]) for n in ends]),
            f"{kind}_weights": kept * weights,
            f"{kind}_sizes": sizes,
            f"{kind}_histogram": histogram,
        }
    return packed(arrays)


@dataclass(frozen=True)
class _Sample:
    """Held-out rows, with weights whose mean is 1, and any groups and periods."""

    weights: np.ndarray
    groups: np.ndarray | None
    periods: np.ndarray | None
    is_plain: bool

    @classmethod
    def of(cls, design: Design, count: int) -> "_Sample":
        weights = np.ones(count) if design.weights is None else design.weights.astype("float64")
        groups = periods = None
        if design.groups is not None and len(np.unique(design.groups)) < count:
            groups = np.unique(design.groups, return_inverse=True)[1]
        if design.times is not None:
            periods = np.searchsorted(np.sort(design.times), design.times) * _PERIODS // count
        is_plain = design.weights is None and groups is None and periods is None
        return cls(weights / weights.mean(), groups, periods, is_plain)

    def __getitem__(self, index: Any) -> "_Sample":
        groups, periods = (None if x is None else x[index] for x in (self.groups, self.periods))
        return replace(self, weights=self.weights[index], groups=groups, periods=periods)

    def totals(self, values: Any, ends: np.ndarray) -> np.ndarray:
        """Returns the weighted sum of the values before each end."""
        return np.concatenate([[0], np.cumsum(self.weights * values)])[ends]

    def worth(self, is_wrong: np.ndarray) -> float:
        """Returns how many independent rows would measure the share of errors as precisely.

        That is the rows over their design effect: the variance of the errors' sum, over a
        binomial's. A few groups may all be right by luck, so one more is taken to be all wrong.
        With no errors at all, each group thus counts as one row.
        """
        if self.is_plain:
            return len(is_wrong)
        weights, total = self.weights, self.weights.sum()
        error = weights @ is_wrong / total
        residuals, binomial = weights * (is_wrong - error), total * error * (1 - error)
        sizes, sums = weights, residuals
        if self.groups is not None:
            sizes, sums = np.bincount(self.groups, weights), np.bincount(self.groups, residuals)
        size, variance = sizes @ sizes / total, sums @ sums
        if self.periods is not None:
            sums = np.bincount(self.periods, residuals)
            variance = max(variance, _FEW_PERIODS_FACTOR * (sums @ sums))
        effect = (variance + size**2) / (binomial + size)
        return min(total / effect, total**2 / (weights @ weights))


def _thresholds(falling: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns thresholds at equal steps of the sorted scores, and how many rows each accepts."""
    thresholds = _above(falling, np.ceil(np.linspace(0, len(falling), count + 1)[1:]).astype(int))
    ends, first = np.unique(np.searchsorted(-falling, -thresholds, side="right"), return_index=True)
    return thresholds[first][ends > 0], ends[ends > 0]


def _above(falling: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the lowest thresholds that leave out the scores from each end on."""
    excluded = falling[np.minimum(ends, len(falling) - 1)]
    return np.where(ends < len(falling), excluded + _ROUNDING * np.abs(excluded), -np.inf)


def _miss_counts(probabilities: np.ndarray, sample: _Sample, all_rows: int) -> Counts:
    """Counts the rows of one class whose probability of it is below each threshold."""
    order, count = np.argsort(probabilities), len(probabilities)
    rising, sample = probabilities[order], sample[order]
    steps = _MISSES_RATIO ** np.arange(math.log(count, _MISSES_RATIO) + 1)
    thresholds = rising[np.minimum(steps.astype(int), count) - 1] * (1 - _ROUNDING)
    ends, first = np.unique(np.searchsorted(rising, thresholds), return_index=True)
    total = sample.weights.sum()
    rows = np.array([sample.worth(np.arange(count) < end) for end in ends], "float64")
    shares = np.full(len(ends), total / all_rows)
    return Counts(
        thresholds[first].astype("float32"), shares, sample.totals(1.0, ends) / total, rows
    )


def _disagreement(scaling: TemperatureScaling, first: HeldOut, second: HeldOut) -> float:
    """Returns the variance between members of the true class's log-odds."""
    if not len(first.y):
        return _USUAL_DISAGREEMENT
    a, b = (scaling.probabilities(x)[np.arange(len(x.y)), x.y] for x in (first, second))
    return float(np.mean(np.square(_log_odds(a) - _log_odds(b))) / 2)


def _as_averaged(probabilities: np.ndarray, disagreement: float) -> np.ndarray:
    """Lowers single members' probabilities above a half, as averaging over members will.

    The shift is that of the mean of a sigmoid, to second order. Averaging raises the low
    probabilities instead, which only adds to the recall.
    """
    shifted = expit(_log_odds(probabilities) - disagreement * (probabilities - 0.5))
    is_lowered = (probabilities > 0.5) & (disagreement > 0)
    return np.where(is_lowered, np.maximum(shifted, 0.5), probabilities)


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    return logit(np.clip(probabilities, 1e-6, 1 - 1e-6))


def _ranks_within(scores: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Returns each score's rank among those of its member, from 0 to 1."""
    ranks = np.empty(len(scores))
    for member in np.unique(members):
        own = scores[members == member]
        ranks[members == member] = (np.searchsorted(np.sort(own), own) + 0.5) / len(own)
    return ranks


def _rounded_up(errors: np.ndarray) -> np.ndarray:
    """Rounds up to two significant digits. The smallest 1% all become the largest of them."""
    errors = np.nan_to_num(errors.astype("float64"), nan=1e30).clip(1e-30, 1e30)
    errors = np.maximum(errors, np.quantile(errors, 0.01))
    unit = 10.0 ** (np.floor(np.log10(errors)) - 1)
    return np.ceil(errors / unit - 1e-6) * unit
