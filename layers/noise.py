"""How dropout layers get their noise during one forward pass.

`training=True` cannot be the switch, because it also flips BatchNorm, and Keras has no public way
to hand another flag down through nested layers. So a pass is a context: `with Sampling(...):`.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import keras
from keras import ops

if TYPE_CHECKING:
    from keras_lbd.layers.base import BayesianDropout


Tensor = Any  # of whichever backend Keras runs on

_BACKEND = keras.backend.backend()
SEED_DTYPE = "uint32" if _BACKEND == "jax" else "int64"

_WORD = 2**32 - 1
_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIERS, _PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)

_current: ContextVar["Pass | None"] = ContextVar("keras_lbd_pass", default=None)


def uniform(shape: Sequence[Any], seed: Tensor) -> Tensor:
    """Returns float32 values in [0, 1) for training, from a seed of two integers.

    The replicas of a `tf.distribute` strategy hold equal seeds, so all but the first get streams of
    their own. JAX needs no such help: it draws for the whole batch at once.
    """
    seed = ops.cast(seed, SEED_DTYPE)
    if _BACKEND == "tensorflow":
        import tensorflow as tf

        if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
            seed += tf.cast(replica.replica_id_in_sync_group, "int64") * [0, 2**40]
        return portable_uniform(shape, seed)
    if _BACKEND == "torch":
        # Keras takes one integer. With a plain sum, the seed 2 would repeat the seed 1's noise.
        key, step = (0, 0) if seed.is_meta else seed.tolist()  # Keras infers shapes without values
        seed = (key * _PHILOX_KEY_STEPS[0] + step) % 2**31
    return keras.random.uniform(shape, dtype="float32", seed=seed)


def portable_uniform(shape: Sequence[Any], seed: Tensor) -> Tensor:
    """Returns float32 values in [0, 1) that are the same on every backend, device and replica.

    They are the low 24 bits of Philox 4x32-10 (Salmon et al., 2011). The seed's first integer is
    the key, and its second the upper half of the counter.
    """
    seed = ops.cast(seed, SEED_DTYPE)
    bits = _tensorflow_philox(shape, seed) if _BACKEND == "tensorflow" else _philox(shape, seed)
    return ops.cast(bits & (2**24 - 1), "float32") * 2**-24


def _tensorflow_philox(shape: Sequence[Any], seed: Tensor) -> Tensor:
    import tensorflow as tf

    # Under XLA on a CPU, Philox is some twenty times faster than the generator Keras picks. Its
    # raw bits are the same with and without XLA, which TensorFlow's own floats are not.
    words = tf.bitcast(seed, "uint64")
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=words[:1],
        counter=words * tf.constant([0, 1], "uint64"),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype="int32",
    )


def _philox(shape: Sequence[int], seed: Tensor) -> Tensor:
    """Returns the same 32-bit words on JAX, as uint32, and on PyTorch, which holds them in int64.

    A counter's four words are kept as two `(2, counters)` tensors, of its even and its odd ones.
    """

    def column(*words: Any) -> Tensor:
        return ops.stack([ops.convert_to_tensor(x, SEED_DTYPE) for x in words])[:, None]

    multipliers, key_steps = column(*_PHILOX_MULTIPLIERS[::-1]), column(*_PHILOX_KEY_STEPS)
    mask = ops.convert_to_tensor(_WORD, SEED_DTYPE)

    def one_round(_: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        even, odd, key = state
        swapped = ops.flip(even, axis=0)
        product = swapped * multipliers  # it wraps around, and keeps its low bits
        high = _high_word(swapped, multipliers) if _BACKEND == "jax" else product >> 32
        return (high ^ odd ^ key) & mask, product, key + key_steps

    # JAX has no upper words, so there the key is taken as unsigned and the counter as signed.
    upper = (0, (seed[1] >> 31) * mask) if _BACKEND == "jax" else seed >> 32
    size = math.prod(shape)
    counters = ops.arange((size + 3) // 4, dtype=SEED_DTYPE)
    zeros = ops.zeros_like(counters)
    start = ops.stack([counters, zeros + seed[1]]) & mask, ops.stack([zeros, zeros + upper[1]])
    even, odd, _ = ops.fori_loop(0, _PHILOX_ROUNDS, one_round, (*start, column(seed[0], upper[0])))
    words = ops.stack([even[0], odd[0], even[1], odd[1]], axis=1)
    return ops.reshape(ops.ravel(words)[:size], shape)


def _high_word(first: Tensor, second: Tensor) -> Tensor:
    """Returns the upper 32 bits of a product of uint32. JAX's `mulhi` fails across processes."""
    (a, b), (c, d) = ((x >> 16, x & 0xFFFF) for x in (first, second))
    middle = a * d + ((b * d) >> 16)
    return a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16)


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
        if noise is None:
            return inputs
        return layer.apply_noise(inputs, noise, layer.keep_probability())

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
    """A pass through the `index`-th network sampled from `seed`. All rows share its masks."""

    _MAX_MASKS = 4096  # per pass; keeps the noise of different samples apart

    def __init__(self, seed: Tensor, index: Tensor) -> None:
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
        return portable_uniform(shape, ops.stack([self._seed, self._first + number]))
