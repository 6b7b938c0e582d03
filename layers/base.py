"""The base classes of dropout layers, with a fixed rate or a learned one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.estimators import darn_term
from keras_lbd.layers.kl_tracking import KlTracker
from keras_lbd.layers.noise import Tensor, current_pass, uniform

Shape = tuple[int | None, ...]

RATE_SHARING = ("unit", "channel", "layer")

DEFAULT_RATE = 0.2
DEFAULT_PRIOR_STD = 1.0
DEFAULT_ENTROPY_WEIGHT = 4.0

# Stored weights mean what these constants say, so changing one needs a migration.
LOGIT_BOUND = 10.0
SHARED_GAIN = 30.0
OFFSET_GAIN = 3.0

MIN_START, MAX_START = 1e-4, 1 - 1e-4  # the initial rates that the logit bound allows

_shared_rates: ContextVar["SharedRates | None"] = ContextVar("keras_lbd_rates", default=None)


class BayesianDropout(keras.layers.Layer):
    """Multiplies its input by a random mask whose mean is one.

    This base class holds a fixed rate and draws Bernoulli masks. A strategy overrides what it does
    differently: `keep_probability`, `mask` or `entropy`. `LearnableBernoulliDropout` documents the
    arguments.
    """

    samples_at_prediction = True

    def __init__(
        self,
        initial_rate: float = DEFAULT_RATE,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        *,
        rate: float | None = None,
        rate_sharing: str = "unit",
        num_examples: int | None = None,
        entropy_weight: float = DEFAULT_ENTROPY_WEIGHT,
        prior_std: float = DEFAULT_PRIOR_STD,
        prior_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if rate is not None and initial_rate not in (DEFAULT_RATE, rate):
            raise ValueError("`rate` is Keras's name for `initial_rate`, so give only one of them.")
        name, start = ("initial_rate", initial_rate) if rate is None else ("rate", rate)
        _require(name, start, _is_number(start) and 0 <= start < 1, "at least 0 and below 1")
        _require(
            "rate_sharing", rate_sharing, rate_sharing in RATE_SHARING, f"one of {RATE_SHARING}"
        )
        is_count = num_examples is None or (isinstance(num_examples, Integral) and num_examples > 0)
        _require("num_examples", num_examples, is_count, "the number of training examples")
        is_weight = _is_number(entropy_weight) and 0 <= entropy_weight < math.inf
        _require("entropy_weight", entropy_weight, is_weight, "a number, at least 0")
        _require("prior_std", prior_std, _is_number(prior_std) and prior_std > 0, "positive")
        is_rate = prior_rate is None or (_is_number(prior_rate) and 0 < prior_rate < 1)
        _require("prior_rate", prior_rate, is_rate, "above 0 and below 1")
        self.initial_rate = float(start)
        self.num_examples = num_examples and int(num_examples)
        self.entropy_weight = float(entropy_weight)
        self.prior_std = float(prior_std)
        self.prior_rate = prior_rate and float(prior_rate)
        self.kl_tracker = KlTracker()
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
        if (active := current_pass()) is not None:
            return active.masked(self, inputs)
        if not (training and self.initial_rate):
            return inputs
        from keras_lbd.layers import drop_in  # it needs the KL term, which imports this module

        return drop_in.masked(self, inputs)

    @property
    def rate(self) -> np.ndarray:
        """The probability of dropping each unit, channel or the layer."""
        if not self.built:
            return np.asarray(self.initial_rate, "float32")
        return np.asarray(1 - ops.convert_to_numpy(self.keep_probability()))

    @property
    def learns(self) -> bool:
        """Whether training changes the rates."""
        return False

    @property
    def needs_estimator(self) -> bool:
        """Whether the rates need a gradient estimator, because the mask is discrete."""
        return False

    def keep_probability(self) -> Tensor:
        """Returns `1 - rate`, in float32 whatever the dtype policy."""
        return ops.full(self.rate_shape, 1 - self.initial_rate, "float32")

    def keep_probability_for(self, shape: Sequence[int | None]) -> Tensor:
        """Returns the keep probabilities for a mask of that shape. See `apply_noise`."""
        return _averaged_to(self.keep_probability(), shape)

    def mask(self, noise: Tensor, keep: Tensor) -> Tensor:
        """Returns the multiplier for uniform `noise`. Its mean square is `1 / keep`."""
        return ops.cast(noise < keep, "float32") * (1 / keep)

    def entropy(self, keep: Tensor) -> Tensor:
        """Returns the entropy of one unit's mask, in nats."""
        return -keep * ops.log(keep) - (1 - keep) * ops.log(ops.maximum(1 - keep, 1e-30))

    def total_entropy(self) -> Tensor:
        """Returns the entropy of one example's mask. Each unit counts, even if rates are shared.

        With a `prior_rate`, it is minus the KL divergence from Bernoulli masks of that rate.
        """
        if not self.initial_rate:
            return ops.zeros((), "float32")
        keep = self.keep_probability()
        if self.prior_rate is None:
            each = self.entropy(keep)
        else:
            log_prior = keep * math.log1p(-self.prior_rate) + (1 - keep) * math.log(self.prior_rate)
            each = BayesianDropout.entropy(self, keep) + log_prior
        return ops.mean(each) * math.prod(self.units_shape)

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
            "num_examples": self.num_examples,
            "entropy_weight": self.entropy_weight,
            "prior_std": self.prior_std if self.prior_std < math.inf else None,  # JSON has no inf
            "prior_rate": self.prior_rate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        prior_std: Any = config.get("prior_std", DEFAULT_PRIOR_STD) or math.inf
        return cls(**config | {"prior_std": prior_std})

    def apply_noise(
        self, inputs: Tensor, noise: Tensor, keep: Tensor, darn_keep: Tensor | None = None
    ) -> Tensor:
        """Returns `inputs` times the mask that `noise` and `keep` give.

        Like Keras's dropout, one layer takes inputs of several shapes. Along an axis that is not
        as long as it was in `build`, all units get the mean keep probability.

        Args:
            darn_keep: The keep probabilities again, if a discrete mask should pass DARN's estimate
                of the gradient back to them.
        """
        keep = _averaged_to(keep, noise.shape)
        mask = self.mask(noise, keep)
        if darn_keep is not None and self.needs_estimator:
            if_kept = ops.stop_gradient(self.mask(ops.zeros(()), keep))
            mask = mask + if_kept * darn_term(noise, _averaged_to(darn_keep, noise.shape))
        return ops.cast(inputs, self.compute_dtype) * ops.cast(mask, self.compute_dtype)

    def _noise_pattern(self, rank: int) -> Shape:
        given = self.noise_shape or ()
        return (1,) * (rank - len(given)) + given if given else (None,) * rank


class LearnableDropout(BayesianDropout):
    """Dropout whose keep probabilities are `sigmoid(logits)`, with

        logits = bound * tanh((start + 30 * shared + 3 * offsets) / bound)

    One unit's gradient is mostly noise and a layer's is not, so the layer has one `shared` weight
    that moves fast, and each unit an offset that moves slowly. The gains let an optimiser tuned
    for the kernels carry a rate across its range. The bound keeps `1 / p` and `log p` finite.

    An initial rate of 0 turns the layer off, as it does in Keras. It then has no weights.
    """

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if self.initial_rate:
            self.shared = self._add_zeros("shared", ())
            self.offsets = self._add_zeros("offsets", self.rate_shape) if self.rate_shape else None

    @property
    def learns(self) -> bool:
        return bool(self.trainable and self.initial_rate)

    def logits(self) -> Tensor:
        """Returns the log-odds of keeping each unit."""
        if (rates := _shared_rates.get()) and self in rates.logits:
            return rates.logits[self]
        rate = min(max(self.initial_rate, MIN_START), MAX_START)
        start = LOGIT_BOUND * math.atanh(math.log((1 - rate) / rate) / LOGIT_BOUND)
        shared = self.shared
        if self.kl_tracker.uses_sgd:
            # SGD's steps grow with the square of the gain, and would throw the rates to a bound.
            fixed = ops.stop_gradient(ops.convert_to_tensor(shared))
            shared = fixed + (shared - fixed) / SHARED_GAIN**2
        free = start + SHARED_GAIN * shared
        if self.offsets is not None:
            free = free + OFFSET_GAIN * self.offsets
        return LOGIT_BOUND * ops.tanh(free / LOGIT_BOUND)

    def keep_probability(self) -> Tensor:
        if (rates := _shared_rates.get()) and self in rates.keep:
            return rates.keep[self]
        return ops.sigmoid(self.logits()) if self.initial_rate else super().keep_probability()

    def _add_zeros(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        return self.add_weight(
            name=name, shape=shape, initializer="zeros", dtype="float32", autocast=False
        )


class SharedRates:
    """The learned rates of some layers, computed once for all that read them.

    A training step reads each rate five times, and a prediction once for each sample. Each reading
    would otherwise be traced, compiled and differentiated by itself.
    """

    def __init__(self, layers: Iterable[BayesianDropout] = ()) -> None:
        learned = [x for x in layers if isinstance(x, LearnableDropout) and x.initial_rate]
        # A subclass's own methods still run on top of these.
        self.logits = {layer: LearnableDropout.logits(layer) for layer in learned}
        self.keep: dict[LearnableDropout, Tensor] = {}
        with self.in_use():
            self.keep = {layer: LearnableDropout.keep_probability(layer) for layer in learned}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Has the layers return these tensors inside the block."""
        token = _shared_rates.set(self)
        try:
            yield
        finally:
            _shared_rates.reset(token)


def _averaged_to(keep: Tensor, shape: Sequence[int | None]) -> Tensor:
    """Returns `keep`, averaged along the axes that do not broadcast to a mask of that shape."""
    rank = len(keep.shape)
    if rank >= len(shape):
        return ops.mean(keep)
    axes = [
        i for i in range(-rank, 0) if keep.shape[i] != 1 and shape[i] not in (None, keep.shape[i])
    ]
    return ops.mean(keep, axis=axes, keepdims=True) if axes else keep


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.number)


def _require(name: str, value: Any, is_valid: bool, wanted: str) -> None:
    if not is_valid:
        raise ValueError(f"`{name}` must be {wanted}. Received: {value!r}")
