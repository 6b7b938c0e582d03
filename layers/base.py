"""The base classes of dropout layers, with a fixed rate or a learned one."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor, current_pass, uniform

Shape = tuple[int | None, ...]

RATE_SHARING = ("unit", "channel", "layer")

# Stored weights mean what these constants say, so changing one needs a migration.
LOGIT_BOUND = 10.0
SHARED_GAIN = 30.0
OFFSET_GAIN = 3.0

MIN_START, MAX_START = 1e-4, 1 - 1e-4  # the initial rates that the logit bound allows


class BayesianDropout(keras.layers.Layer):
    """Multiplies its input by a random mask whose mean is one.

    This base class holds a fixed rate and draws Bernoulli masks. A strategy overrides what it does
    differently: `keep_probability`, `mask` or `entropy`.

    Args:
        initial_rate: The probability of dropping a unit, as in `keras.layers.Dropout`.
        rate_sharing: Which units share a rate: each `"unit"` has its own, or each `"channel"`
            (last axis), or the whole `"layer"` has one. Units that share a mask, or lie along an
            axis of unknown length, always share a rate.
        noise_shape: Which units share a mask, as in `keras.layers.Dropout`:
            `(None, 1, 1, None)` drops whole channels of an image.
        seed: Seeds the masks drawn in training.
    """

    samples_at_prediction = True

    def __init__(
        self,
        initial_rate: float = 0.2,
        *,
        rate_sharing: str = "unit",
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(initial_rate, int | float | np.number) or not 0 <= initial_rate < 1:
            raise ValueError(
                f"`initial_rate` must be at least 0 and below 1. Received: {initial_rate!r}"
            )
        if rate_sharing not in RATE_SHARING:
            raise ValueError(
                f"`rate_sharing` must be one of {RATE_SHARING}. Received: {rate_sharing!r}"
            )
        self.initial_rate = float(initial_rate)
        self.rate_sharing = rate_sharing
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        pattern = self._noise_pattern(len(input_shape))
        if len(pattern) != len(input_shape) or any(
            size is not None and wanted not in (None, 1, size)
            for wanted, size in zip(pattern, input_shape, strict=True)
        ):
            raise ValueError(
                f"`noise_shape` must broadcast to the input's shape, {input_shape}. "
                f"Received: {self.noise_shape}"
            )
        # One example's mask, with axes of unknown length counted once.
        self.units_shape = tuple(
            wanted or size or 1 for wanted, size in zip(pattern[1:], input_shape[1:], strict=True)
        )
        shapes = {"unit": self.units_shape, "channel": self.units_shape[-1:], "layer": ()}
        self.rate_shape = shapes[self.rate_sharing]

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if (active := current_pass()) is None:
            return self._call_in_plain_model(inputs) if training else inputs
        return active.masked(self, inputs)

    @property
    def rate(self) -> np.ndarray:
        """The probability of dropping each unit, channel or the layer."""
        if not self.built:
            return np.asarray(self.initial_rate, "float32")
        return np.asarray(1 - ops.convert_to_numpy(self.keep_probability()))

    @property
    def needs_estimator(self) -> bool:
        """Whether the rates need a gradient estimator, because the mask is discrete."""
        return False

    def keep_probability(self) -> Tensor:
        """Returns `1 - rate`, in float32 whatever the dtype policy."""
        return ops.full(self.rate_shape, 1 - self.initial_rate, "float32")

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        """Returns the multiplier for uniform `noise`. Its mean square is `1 / keep`."""
        return ops.cast(noise < keep, "float32") * (1 / keep)

    def entropy(self, keep: Tensor) -> Tensor:
        """Returns the entropy of one unit's mask, in nats."""
        return -keep * ops.log(keep) - (1 - keep) * ops.log(ops.maximum(1 - keep, 1e-30))

    def total_entropy(self) -> Tensor:
        """Returns the entropy of one example's mask. Each unit counts, even if rates are shared."""
        return ops.mean(self.entropy(self.keep_probability())) * math.prod(self.units_shape)

    def mask_shape(self, inputs: Tensor) -> tuple[Any, ...]:
        """Returns `noise_shape`, with each None replaced by that axis's size in `inputs`."""
        sizes = ops.shape(inputs)
        pattern = self._noise_pattern(len(sizes))
        return tuple(wanted or size for wanted, size in zip(pattern, sizes, strict=True))

    def draw_noise(self, inputs: Tensor) -> Tensor:
        """Returns fresh uniform noise for `inputs`, and advances the layer's seed."""
        return uniform(self.mask_shape(inputs), self.seed_generator.next())

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "initial_rate": self.initial_rate,
            "rate_sharing": self.rate_sharing,
            "noise_shape": self.noise_shape,
            "seed": self.seed,
        }

    def _call_in_plain_model(self, inputs: Tensor) -> Tensor:
        """Applies ordinary dropout at the current rates, outside a `BayesianModel`."""
        keep = ops.stop_gradient(self.keep_probability())
        return self.apply_noise(inputs, self.draw_noise(inputs), keep)

    def apply_noise(self, inputs: Tensor, noise: Tensor, keep: Tensor) -> Tensor:
        """Returns `inputs` times the mask that `noise` and `keep` give."""
        mask = ops.cast(self.mask(noise, keep), self.compute_dtype)
        return ops.cast(inputs, self.compute_dtype) * mask

    def _noise_pattern(self, rank: int) -> Shape:
        given = self.noise_shape or ()
        return (1,) * (rank - len(given)) + given if given else (None,) * rank


class LearnableDropout(BayesianDropout):
    """Dropout whose keep probabilities are `sigmoid(logits)`, with

        logits = bound * tanh((start + 30 * shared + 3 * offsets) / bound)

    One unit's gradient is mostly noise and a layer's is not, so the layer has one `shared` weight
    that moves fast, and each unit an offset that moves slowly. The gains let an optimiser tuned
    for the kernels carry a rate across its range. The bound keeps `1 / p` and `log p` finite.
    """

    def __init__(
        self,
        initial_rate: float = 0.2,
        *,
        rate_sharing: str = "unit",
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(rate_sharing=rate_sharing, noise_shape=noise_shape, seed=seed)
        super().__init__(initial_rate, **kwargs)
        if not MIN_START <= initial_rate <= MAX_START:
            raise ValueError(
                "A learned `initial_rate` must lie between 0.0001 and 0.9999. "
                f"Received: {initial_rate!r}"
            )
        logit = math.log((1 - initial_rate) / initial_rate)
        self._start = LOGIT_BOUND * math.atanh(logit / LOGIT_BOUND)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.shared = self._add_zeros("shared", ())
        self.offsets = self._add_zeros("offsets", self.rate_shape) if self.rate_shape else None

    def logits(self) -> Tensor:
        """Returns the log-odds of keeping each unit."""
        free = self._start + SHARED_GAIN * self.shared
        if self.offsets is not None:
            free = free + OFFSET_GAIN * self.offsets
        return LOGIT_BOUND * ops.tanh(free / LOGIT_BOUND)

    def keep_probability(self) -> Tensor:
        return ops.sigmoid(self.logits())

    def _call_in_plain_model(self, inputs: Tensor) -> Tensor:
        if self.trainable:
            warnings.warn(
                f"The dropout rates of {self.name!r} cannot learn in a plain Keras model, so they "
                "stay fixed. Train `keras_lbd.models.BayesianModel(network, likelihood=...)` "
                "instead, or set `trainable=False` on the layer to keep its rates.",
                stacklevel=2,
            )
        return super()._call_in_plain_model(inputs)

    def _add_zeros(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        return self.add_weight(
            name=name, shape=shape, initializer="zeros", dtype="float32", autocast=False
        )
