"""One class out of several."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.held_out import HeldOut
from keras_lbd.models.likelihoods.classes import ClassLikelihood


@keras.saving.register_keras_serializable("keras_lbd")
class Categorical(ClassLikelihood):
    """A softmax over the last axis, for class indices or one-hot targets.

    A single output is one sigmoid unit: the log-odds of the second of two classes.
    Positions whose class index is `ignore_label` cost nothing.
    """

    kind = "categorical"

    def __init__(self, ignore_label: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_label = ignore_label

    @property
    def squash(self) -> str:  # type: ignore[override]
        """One output is a sigmoid unit."""
        return "sigmoid" if self.width == 1 else "softmax"

    @property
    def has_one_answer(self) -> bool:
        return self.rank == 2

    def predicted_width(self) -> int:
        return max(self.width, 2)

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.softmax(self.logits(outputs))

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        logits = self.logits(outputs)
        y, labelled = self.labelled(y, logits)
        if len(y.shape) < len(logits.shape):
            # An index out of range would otherwise be a row of zeros, and cost nothing.
            valid = ops.logical_and(y >= 0, y < logits.shape[-1])
            y = ops.one_hot(ops.cast(y, "int32"), logits.shape[-1], dtype="float32")
            y = ops.where(ops.expand_dims(valid, -1), y, math.nan)
        return -ops.sum(ops.cast(y, "float32") * ops.log_softmax(logits), axis=-1) * labelled

    def labelled(self, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Targets with class 0 in place of `ignore_label`, and 1 wherever there was a label."""
        if len(y.shape) == len(outputs.shape) and y.shape[-1] == 1:
            y = ops.squeeze(y, -1)
        if self.ignore_label is None or len(y.shape) == len(outputs.shape):
            return y, ops.ones_like(outputs[..., 0], "float32")
        y = ops.cast(y, "float32")
        labelled = ops.cast(ops.not_equal(y, self.ignore_label), "float32")
        return y * labelled, labelled

    def check_targets(self, y: np.ndarray) -> None:
        classes = max(self.width, 2)
        one_hot = y.ndim > 1 and y.shape[-1] == classes and np.allclose(y.sum(-1), 1, atol=1e-3)
        wrong = y[(y < 0) | (y >= classes) | (y % 1 != 0)]
        wrong = wrong[wrong != self.ignore_label]
        if not one_hot and wrong.size:
            raise ValueError(
                f"The network has {classes} classes, so targets must be one-hot or whole numbers "
                f"from 0 to {classes - 1}. Received: {wrong[0]}"
            )

    def held_out(self, y: np.ndarray, outputs: np.ndarray) -> HeldOut:
        logits = np.asarray(self.logits(outputs))
        return HeldOut.of(self.class_indices(y, logits.ndim - 1), logits)

    def class_indices(self, y: np.ndarray, rank: int) -> np.ndarray:
        """Gives the targets of a prediction of that rank as indices, however they were given."""
        if y.ndim == rank:
            y = y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
        return y.astype(int)

    def logits(self, outputs: Tensor) -> Tensor:
        """One for each class."""
        if self.width > 1:
            return outputs
        return ops.concatenate([ops.zeros_like(outputs), outputs], axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"ignore_label": self.ignore_label}
