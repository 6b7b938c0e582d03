"""Sets the scores' thresholds, so that a given share of held-out rows is flagged."""

import math
from collections.abc import Sequence

import numpy as np

from keras_lbd.models.novelty.detector import DIRECTION

USUAL_SHARE = 0.01  # of ordinary rows, that is flagged

_SCALE_PART = 0.05  # of the flagged rows, for each of the two scores of a row's scale
_LEAST_SCALE_LIMIT = 5.0  # in steps from the median to the 90th percentile
_LEAST_MAIN_PART = 0.2
_ROWS_TO_TRUST = 200
_TAIL_SHARE = 0.2
_PAST_TIES = 0.01  # so that rows which tie with the threshold stay familiar


def fit_thresholds(
    scores: Sequence[np.ndarray], flagged: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each score's median and threshold, for the first network.

    Args:
        scores: For each network of an ensemble, `(rows, scores)` on its own held-out rows. Once
            standardised, the others' scores show what the first's would be on more rows.
        flagged: For all those rows in turn, whether their columns have flagged them already.
        share: The share to flag, all causes together.
    """
    usual = [np.nanmedian(each, axis=0) for each in scores]
    steps = [np.fmin(each - median, 1e30) for each, median in zip(scores, usual, strict=True)]
    units = _units(steps, usual[0])
    pooled = np.concatenate([each / unit for each, unit in zip(steps, units, strict=True)])
    of_scale, main = np.split(pooled, [DIRECTION], axis=1)

    scale_limits = [
        max(exceeded_by(each[~flagged], share * _SCALE_PART), _LEAST_SCALE_LIMIT)
        for each in of_scale.T
    ]
    flagged = flagged | (of_scale > scale_limits).any(axis=1)
    rest = max(share - flagged.mean(), share * _LEAST_MAIN_PART) / max(1 - flagged.mean(), share)
    main_limit = max(exceeded_by(main.max(axis=1)[~flagged], rest), 0.01)
    limits = np.array([*scale_limits, *[main_limit] * main.shape[1]])
    return usual[0].astype("float32"), (usual[0] + limits * units[0]).astype("float32")


def _units(steps: Sequence[np.ndarray], usual: np.ndarray) -> list[np.ndarray]:
    """Gives each network's step from its median to its 90th percentile, or with few rows, all's."""
    shared = np.quantile(np.concatenate(steps), 0.9, axis=0)
    least = 1e-3 * (1 + np.abs(usual))  # so that rounding cannot tell copies of one row apart
    units = []
    for each in steps:
        own, trust = np.quantile(each, 0.9, axis=0), len(each) / (len(each) + _ROWS_TO_TRUST)
        units.append(np.maximum(trust * own + (1 - trust) * shared, least))
    return units


def exceeded_by(values: np.ndarray, share: float) -> float:
    """Gives what a new value exceeds with probability `share`, on average over the sample.

    Where the values are too few to show it, their tail is taken to be exponential.
    """
    if len(values) < 2:
        return _LEAST_SCALE_LIMIT
    if (expected := share * (len(values) + 1)) >= 1:
        return float(np.quantile(values, 1 - share, method="weibull")) + _PAST_TIES
    count = math.ceil(len(values) * _TAIL_SHARE)
    start, *tail = np.sort(values)[-count - 1 :]
    reach = ((count + 1) / expected) ** (1 / count) - 1
    return float(start + reach * np.sum(tail - start)) + _PAST_TIES
