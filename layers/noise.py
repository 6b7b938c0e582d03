"""Uniform noise that is a pure function of a seed tensor. The only backend-specific layer code."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

Tensor = Any  # of whichever backend Keras runs on

SEED_DTYPE = "int64" if keras.backend.backend() == "tensorflow" else "uint32"


def uniform(shape: Sequence[Any], seed: Tensor, *, per_replica: bool = True) -> Tensor:
    """Float32 values in [0, 1) from a seed of two integers.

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
