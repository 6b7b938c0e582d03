"""How dropout layers get their noise during one forward pass.

`training=True` cannot be the switch, because it also flips BatchNorm, and Keras has no public way
to hand another flag down through nested layers. So a pass is a context: `with Sampling(...):`.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import keras
from keras import ops

if TYPE_CHECKING:
    from keras_lbd.layers.base import BayesianDropout


Tensor = Any  # of whichever backend Keras runs on

SEED_DTYPE = "int64" if keras.backend.backend() == "tensorflow" else "uint32"

_current: ContextVar["Pass | None"] = ContextVar("keras_lbd_pass", default=None)


def uniform(shape: Sequence[Any], seed: Tensor, *, per_replica: bool = True) -> Tensor:
    """Returns float32 values in [0, 1), from a seed of two integers.

    The replicas of a `tf.distribute` strategy hold equal seeds, so with `per_replica` all but the
    first get streams of their own. JAX needs no such help: it draws for the whole batch at once.
    """
    if keras.backend.backend() != "tensorflow":
        return keras.random.uniform(shape, dtype="float32", seed=ops.cast(seed, SEED_DTYPE))
    import tensorflow as tf

    seed = tf.cast(seed, SEED_DTYPE)
    if (
        per_replica
        and tf.distribute.has_strategy()
        and (replica := tf.distribute.get_replica_context())
    ):
        seed += tf.cast(replica.replica_id_in_sync_group, "int64") * [0, 2**40]
    # Under XLA on a CPU, Philox is some twenty times faster than the generator Keras picks. Its
    # raw bits are the same with and without XLA, which TensorFlow's own floats are not.
    words = tf.bitcast(seed, "uint64")
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=words[:1],
        counter=words * tf.constant([0, 1], "uint64"),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype="int32",
    )
    return tf.cast(bits & (2**24 - 1), "float32") * 2**-24


def current_pass() -> "Pass | None":
    """Returns the active pass, or None outside a `BayesianModel`."""
    return _current.get()


class Pass:
    """A forward pass without dropout, and the base class of the passes with it."""

    def noise(self, layer: "BayesianDropout", inputs: Tensor) -> Tensor | None:
        """Returns the uniform noise for the layer's mask, or None to apply no mask."""
        return None

    def masked(self, layer: "BayesianDropout", inputs: Tensor) -> Tensor:
        """Returns the layer's output in this pass."""
        noise = self.noise(layer, inputs)
        return (
            inputs
            if noise is None
            else layer.apply_noise(inputs, noise, self._keep_probability(layer))
        )

    def _keep_probability(self, layer: "BayesianDropout") -> Tensor:
        return layer.keep_probability()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


@dataclass(frozen=True)
class Draw:
    """The noise behind one call of a layer whose rates need a gradient estimator."""

    layer: "BayesianDropout"
    noise: Tensor


class Training(Pass):
    """A pass with fresh noise for every example. `draws` collects it for the estimator."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []

    def noise(self, layer: "BayesianDropout", inputs: Tensor) -> Tensor:
        noise = layer.draw_noise(inputs)
        if layer.needs_estimator:
            self.draws.append(Draw(layer, noise))
        return noise


class AntitheticMode(Pass):
    """A pass with the noise `1 - u`, where a `Training` pass from the same seed state has `u`."""

    def noise(self, layer: "BayesianDropout", inputs: Tensor) -> Tensor:
        noise = layer.draw_noise(inputs)
        return 1 - noise if layer.needs_estimator else noise


class Sampling(Pass):
    """A pass through the `index`-th network sampled from `seed`. All rows share its masks.

    `keep_probabilities` may hold those of the layers, so that a loop need not recompute them.
    """

    _MAX_MASKS = 4096  # per pass; keeps the noise of different samples apart

    def __init__(
        self, seed: Tensor, index: Tensor, keep_probabilities: Mapping[Any, Tensor] | None = None
    ) -> None:
        self._keep_probabilities = keep_probabilities or {}
        self._seed = ops.cast(seed, SEED_DTYPE)
        self._first = ops.cast(index, SEED_DTYPE) * self._MAX_MASKS
        self._masks_drawn = 0

    def noise(self, layer: "BayesianDropout", inputs: Tensor) -> Tensor | None:
        if not layer.samples_at_prediction:
            return None
        self._masks_drawn += 1
        return self.noise_of(self._masks_drawn, (1, *layer.mask_shape(inputs)[1:]))

    def noise_of(self, number: Tensor, shape: Sequence[Tensor]) -> Tensor:
        """Draws the noise of one of this network's masks, which are numbered from 1."""
        return uniform(shape, ops.stack([self._seed, self._first + number]), per_replica=False)

    def _keep_probability(self, layer: "BayesianDropout") -> Tensor:
        return (
            self._keep_probabilities[layer]
            if layer in self._keep_probabilities
            else layer.keep_probability()
        )
