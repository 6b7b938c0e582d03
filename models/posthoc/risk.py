"""Risk control by Learn then Test (Angelopoulos et al., 2021): thresholds that bound an error.

Each threshold is a hypothesis, that its error is above the bound. They are tested in a fixed order
with binomial p-values, and the last that is rejected is used. The tests need only counts of
held-out rows, which a model stores, so the bound can be chosen after training.

Each logged MLflow model gets a copy of this file, so it must not import keras-lbd.
"""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincc, pdtrc

_START_RATIO = 3  # of the rows at one start of the tests, to those at the start before


@dataclass(frozen=True)
class Bounds:
    """What the user asks of one output. The defaults ask for nothing.

    Attributes:
        max_error: The highest share of accepted rows that may be wrong.
        tolerance: How far off a number may be, and still count as right.
        is_relative: Whether `tolerance` is a share of the true value.
        min_recall: The lowest share of the class `recall_class` that the decisions may catch.
        confidence: The probability, over the held-out rows, that a bound is true.
    """

    max_error: float | None = None
    tolerance: float | None = None
    is_relative: bool = False
    min_recall: float | None = None
    recall_class: int = 0
    confidence: float = 0.9

    @property
    def is_set(self) -> bool:
        """Whether it asks for anything."""
        return self.max_error is not None or self.min_recall is not None


class Counts(NamedTuple):
    """How the held-out rows fare at each threshold, from the safest threshold to the boldest.

    Attributes:
        shares: The share of all held-out rows that the error is measured on.
        errors: The share of those that are wrong.
        rows: How many independent rows they are worth.
        expected: The error that the model itself expects, if it is a classifier. It uses no labels.
    """

    thresholds: np.ndarray
    shares: np.ndarray
    errors: np.ndarray
    rows: np.ndarray
    expected: np.ndarray | None = None


def p_values(errors: Any, rows: Any, bound: float) -> np.ndarray:
    """Returns the probability of so low a share of errors, if the true share were `bound`.

    It is the binomial distribution function, in a form that takes fractions of rows.
    """
    wrong = np.multiply(errors, rows)
    return np.where(wrong < rows, betaincc(wrong + 1, np.maximum(rows - wrong, 1e-9), bound), 1.0)


def fewest_rows(bound: float, confidence: float) -> int:
    """Returns how many rows it takes to show a bound, if none of them is wrong."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-bound))


def last_rejected(
    counts: Counts, bound: float, confidence: float, starts: Sequence[int]
) -> int | None:
    """Tests the thresholds in order, and returns the index of the last that passes, if any.

    The starts share the significance equally. A test that passes hands all that it has to the next,
    and one that fails loses it. With one start, that is fixed-sequence testing.
    """
    last, level = None, 0.0
    for index, p_value in enumerate(p_values(counts.errors, counts.rows, bound)):
        level += (1 - confidence) / len(starts) if index in starts else 0.0
        last, level = (index, level) if level and p_value <= level else (last, 0.0)
    return last


def boldest_accepting(counts: Counts, max_error: float, confidence: float) -> int | None:
    """Returns the index of the threshold that accepts the most rows within the bound, if any.

    The first thresholds accept so few rows that one error would fail them, and end the sequence.
    So a classifier's tests start where its own probabilities give them the most power. A
    regressor's spread may rank its errors well and still misstate them, so it gets several starts.
    """
    fewest, rows = fewest_rows(max_error, confidence), counts.rows
    if not (possible := np.flatnonzero(rows >= fewest)).size:
        return None
    if counts.expected is None:
        steps = math.ceil(math.log(rows.max() / fewest, _START_RATIO) - 0.5)
        sizes = rows.max() / _START_RATIO ** np.arange(max(steps, 1))
        starts = sorted({int(np.argmax(rows >= size)) for size in sizes})
    else:
        allowed = _most_errors(rows[possible], max_error, confidence)
        failing = pdtrc(allowed, (counts.expected * rows)[possible])
        starts = [int(possible[failing.argmin()])]
    return last_rejected(counts, max_error, confidence, starts)


def _most_errors(rows: np.ndarray, bound: float, confidence: float) -> np.ndarray:
    """Returns the most errors with which each number of rows passes, by bisection."""
    low, high = np.zeros(len(rows)), np.ceil(rows)
    while (high - low > 1).any():
        middle = (low + high) // 2
        passes = p_values(middle / rows, rows, bound) <= 1 - confidence
        low, high = np.where(passes, middle, low), np.where(passes, high, middle)
    return low


def score_of(outputs: Mapping[str, Any], is_relative: bool = False, ops: Any = np) -> Any:
    """Returns what rows are accepted by, which is higher for a safer row.

    It is a classifier's confidence, or minus a regressor's standard deviation. Both are without the
    distance variance, as they were for the held-out rows.

    Args:
        outputs: One output's part of a prediction, under the names that an export gives it.
        ops: NumPy, or `keras.ops` for tensors.
    """
    if "std" not in outputs:
        return ops.max(_probabilities(outputs, "network_mean", ops), axis=-1)
    std = outputs["std"]
    if (added := outputs.get("distance_std")) is not None:
        std = std * ops.sqrt(ops.maximum(1 - ops.square(added / ops.maximum(std, 1e-30)), 0.0))
    return -ops.divide(std, ops.maximum(ops.abs(outputs["mean"]), 1e-20)) if is_relative else -std


def _probabilities(outputs: Mapping[str, Any], name: str, ops: Any) -> Any:
    values = outputs["mean"] if outputs.get(name) is None else outputs[name]
    return ops.concatenate([1 - values, values], axis=-1) if values.shape[-1] == 1 else values


@dataclass(frozen=True)
class RiskControl:
    """Applies bounds to one output.

    Attributes:
        stored: Its held-out counts, from `risk_counts.py`.
        costs: What it costs to miss each class, if the decisions go by cost.
    """

    stored: str
    bounds: Bounds
    costs: Sequence[float] = ()

    @property
    def labelled_rows(self) -> int:
        """How many labelled rows there were, of which some or all were held out."""
        return int(_arrays(self.stored)["labelled_rows"])

    def error_counts(self) -> Counts:
        """Returns the errors among the rows that each threshold accepts."""
        arrays = _arrays(self.stored)
        if "accept_errors" in arrays:
            return Counts(*(arrays[f"accept_{name}"] for name in Counts._fields))
        kind = "relative" if self.bounds.is_relative else "absolute"
        is_wrong = arrays[f"{kind}_sizes"] > (self.bounds.tolerance or 0) * (1 + 1e-6)
        wrong = arrays[f"{kind}_histogram"][:, is_wrong].sum(axis=1, dtype="float64").cumsum()
        thresholds, shares, rows, weights = (
            arrays[f"{kind}_{name}"] for name in ("thresholds", "shares", "rows", "weights")
        )
        return Counts(thresholds, shares, np.minimum(wrong / weights, 1), rows)

    def error_sizes(self) -> np.ndarray:
        """Returns the tolerances at which a regressor's counts change, ascending."""
        return _arrays(self.stored)[
            "relative_sizes" if self.bounds.is_relative else "absolute_sizes"
        ]

    def miss_counts(self) -> Counts:
        """Returns the share of the rows of `recall_class` that each threshold misses."""
        arrays = _arrays(self.stored)
        is_own = arrays["recall_classes"] == self.bounds.recall_class
        return Counts(*(arrays[f"recall_{name}"][is_own] for name in Counts._fields[:-1]))

    def accept_threshold(self) -> float:
        """Returns the least score that is accepted. It is infinite if the bound cannot be shown."""
        assert self.bounds.max_error is not None
        counts = self.error_counts()
        index = boldest_accepting(counts, self.bounds.max_error, self.bounds.confidence)
        return math.inf if index is None else float(counts.thresholds[index])

    def recall_threshold(self) -> float:
        """Returns the least probability that decides for the class; 0 if no other can be shown."""
        assert self.bounds.min_recall is not None
        counts = self.miss_counts()
        index = last_rejected(counts, 1 - self.bounds.min_recall, self.bounds.confidence, [0])
        return 0.0 if index is None else float(counts.thresholds[index])

    def accept(self, outputs: Mapping[str, Any], ops: Any = np) -> Any:
        """Returns whether each row is accepted. The arguments are as in `score_of`."""
        accepted = score_of(outputs, self.bounds.is_relative, ops) >= self.accept_threshold()
        if (unfamiliar := outputs.get("unfamiliar")) is None:
            return accepted
        return ops.logical_and(accepted, ops.logical_not(unfamiliar))

    def preferences(self, outputs: Mapping[str, Any], ops: Any = np) -> Any:
        """Returns `(rows, classes)` values, of which each row's highest is its decision.

        A row at or above the recall's threshold gets that class. Any other gets the class of least
        expected cost, or without costs the likeliest of the other classes.
        """
        mean, index = _probabilities(outputs, "mean", ops), self.bounds.recall_class
        is_class = (np.arange(mean.shape[-1]) == index).astype("float32")
        weights = np.array(self.costs, "float32") if self.costs else 1 - 2 * is_class
        weighted = ops.multiply(mean, weights)
        if self.bounds.min_recall is None:
            return weighted if self.costs else mean
        probability = _probabilities(outputs, "network_mean", ops)[..., index : index + 1]
        return ops.where(probability >= self.recall_threshold(), is_class, weighted)


def packed(arrays: Mapping[str, Any]) -> str:
    """Returns the arrays as the text that `RiskControl` reads."""
    np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
    return base64.b64encode(file.getvalue()).decode()


@lru_cache(maxsize=16)
def _arrays(text: str) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))
