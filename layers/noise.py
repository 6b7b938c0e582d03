"""Uniform noise that is a pure function of a seed tensor. The only backend-specific layer code."""

from collections.abc import Sequence
from typing import Any

import keras

Tensor = Any  # of whichever backend Keras runs on


def uniform(shape: Sequence[Any], seed: Tensor) -> Tensor:
    """Float32 values in [0, 1) from a seed of two integers."""
    if keras.backend.backend() != "tensorflow":
        return keras.random.uniform(shape, dtype="float32", seed=seed)
    import tensorflow as tf

    # Under XLA on a CPU, Philox is some twenty times faster than the generator Keras picks.
    return tf.random.stateless_uniform(shape, tf.cast(seed, "int64"), alg="philox")
