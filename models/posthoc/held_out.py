"""The outputs of sampled networks on rows that they were not trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from keras_lbd.models.likelihoods.distributions import Normal

_ARRAYS = ("rows", "y", "outputs", "noise", "weights")
_MAX_FITTING_ROWS = 10_000


@dataclass(frozen=True)
class HeldOut:
    """One output's held-out rows. A row appears once for each member that held it out.

    Attributes:
        rows: A number that tells each row from the others.
        y: Class indices, or standardised targets.
        outputs: Logits `(rows, samples, classes)`, or standardised locations `(rows, samples)`.
        noise: For regression, the standardised scales `(rows, samples)`.
        weights: How much each row counts, unless all count alike.
        family: For regression, what the locations and scales mean.
        floor: The standardised value that lower bounds are raised to, if there is one.
    """

    rows: np.ndarray
    y: np.ndarray
    outputs: np.ndarray
    noise: np.ndarray | None = None
    weights: np.ndarray | None = None
    family: Normal = field(default_factory=Normal)
    floor: float | None = None

    def __getitem__(self, index: np.ndarray | slice) -> "HeldOut":
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        taken = {name: array[index] for name, array in arrays.items() if array is not None}
        return replace(self, **taken)

    def thinned(self) -> "HeldOut":
        """Returns evenly spaced rows, few enough to fit two or three numbers quickly."""
        return self[:: math.ceil(len(self.y) / _MAX_FITTING_ROWS)]

    def widened(self, factor: float) -> "HeldOut":
        """Returns the rows with their samples moved away from their mean by a factor."""
        if factor == 1:
            return self
        centre = self.outputs.mean(axis=1, keepdims=True)
        return replace(self, outputs=centre + factor * (self.outputs - centre))

    def each_row_once(self) -> "HeldOut":
        """Returns the first appearance of each row."""
        return self[np.unique(self.rows, return_index=True)[1]]

    def pairs(self) -> tuple["HeldOut", "HeldOut"]:
        """Returns both appearances of each row that two members held out."""
        order = np.argsort(self.rows, kind="stable")
        pairs = np.flatnonzero(np.diff(self.rows[order]) == 0)
        return self[order[pairs]], self[order[pairs + 1]]

    def average(self, values: np.ndarray) -> float:
        """Averages one value for each row, by the rows' weights."""
        return float(np.average(values, weights=self.weights))

    @classmethod
    def of(cls, y: np.ndarray, outputs: np.ndarray, noise: np.ndarray | None = None) -> "HeldOut":
        """Returns one row for each of the `(rows, ...)` targets, with its sampled outputs.

        Each is numbered by its place in `y.ravel()`.
        """

        def by_target(sampled: np.ndarray) -> np.ndarray:
            moved = np.moveaxis(sampled, 1, y.ndim)
            return moved.reshape(y.size, *moved.shape[y.ndim :])

        scales = None if noise is None else by_target(noise)
        return cls(np.arange(y.size), y.ravel(), by_target(outputs), scales)

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        """Returns all parts' rows, in order."""
        names = [name for name in _ARRAYS if getattr(parts[0], name) is not None]
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)  # type: ignore[arg-type]
