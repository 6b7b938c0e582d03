"""Independent yes-or-no outputs, and pixels that are on or off."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import shaped_like
from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.posthoc.held_out import HeldOut


@keras.saving.register_keras_serializable("keras_lbd")
class Bernoulli(ClassLikelihood):
    """An independent sigmoid for each output."""

    kind = "bernoulli"
    final_activation = "sigmoid"
    has_labels = True

    @property
    def is_single_target(self) -> bool:
        return self.rank == 2 and self.width == 1

    def mean(self, outputs: Tensor) -> Tensor:
        return ops.sigmoid(outputs)

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        y = shaped_like(y, outputs)
        return ops.sum(ops.softplus(outputs) - y * outputs, axis=-1)

    def entropy(self, probabilities: Tensor) -> Tensor:
        return super().entropy(probabilities) + super().entropy(1 - probabilities)

    def soften(self, probabilities: Tensor, variance: Tensor) -> Tensor:
        # Nearer to 1 than this, float32 no longer resolves the probability of no.
        both = ops.stack([ops.maximum(1 - probabilities, 1e-5), probabilities], axis=-1)
        softened = super().soften(both, variance[..., None])[..., 1]
        return ops.where(variance > 0, softened, probabilities)

    def check_targets(self, y: np.ndarray) -> None:
        if (wrong := y[(y < 0) | (y > 1)]).size:
            raise ValueError(f"Bernoulli targets must lie between 0 and 1. Received: {wrong[0]}")

    def held_out(self, y: np.ndarray, outputs: np.ndarray) -> HeldOut:
        is_yes = ops.convert_to_numpy(shaped_like(y, outputs[:, 0])) > 0.5
        logits = np.stack([np.zeros_like(outputs), outputs], axis=-1)
        return HeldOut.of(is_yes.astype(int), logits)


@keras.saving.register_keras_serializable("keras_lbd")
class Pixels(Bernoulli):
    """Values from 0 to `max_value`, as the probabilities of independent pixels."""

    def __init__(self, max_value: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_value = float(max_value)

    def mean(self, outputs: Tensor) -> Tensor:
        return super().mean(outputs) * self.max_value

    def nll(self, y: Tensor, outputs: Tensor) -> Tensor:
        # Out of range, a pixel would seem likelier the further out it is.
        return super().nll(ops.clip(y / self.max_value, 0, 1), outputs)

    def binarised(self, x: Tensor, noise: Tensor) -> Tensor:
        """Returns each pixel fully on or off, at random by the uniform `noise`."""
        return ops.cast(noise * self.max_value < x, "float32") * self.max_value

    def check_targets(self, y: np.ndarray) -> None:
        if y.min() < 0 or y.max() > self.max_value:
            raise ValueError(
                f"The 'bernoulli' likelihood needs values from 0 to `max_value`, "
                f"{self.max_value:g}, but these run from {y.min():g} to {y.max():g}. Set "
                "`max_value`, or use likelihood='gaussian'."
            )

    def check_scale(self, x: np.ndarray) -> None:
        """Refuses new rows that are so far out of range that they must be on another scale."""
        if x.size and (x.min() < -self.max_value / 4 or x.max() > 2 * self.max_value):
            raise ValueError(
                f"This VAE models pixels from 0 to {self.max_value:g}, but these run from "
                f"{x.min():g} to {x.max():g}. Scale them as its training rows were."
            )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"max_value": self.max_value}
