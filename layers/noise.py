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

    # Under XLA on a CPU, Philox is some twenty times faster than the generator Keras picks. Its
    # raw bits are the same with and without XLA, which TensorFlow's own floats are not.
    words = tf.bitcast(tf.cast(seed, "int64"), "uint64")
    bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape,
        key=words[:1],
        counter=words * tf.constant([0, 1], "uint64"),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype="int32",
    )
    return tf.cast(bits & (2**24 - 1), "float32") * 2**-24
