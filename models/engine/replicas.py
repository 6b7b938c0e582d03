"""What changes when one model trains on several devices.

Under `tf.distribute`, each replica computes a loss from its part of the batch, and the gradients
are summed. On JAX, the code sees the whole batch however it is spread, so little needs doing.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.tracing import ON_TENSORFLOW


def scope_of(model: keras.Model) -> AbstractContextManager[Any]:
    """The `tf.distribute` scope that the model was made in, which `fit` may be called outside."""
    return model.distribute_strategy.scope() if ON_TENSORFLOW else nullcontext()


def has_strategy(model: keras.Model) -> bool:
    """Whether the model trains under a `tf.distribute` strategy."""
    with scope_of(model):
        return tf.distribute.has_strategy()


def replica_share(loss: Tensor, rows: Tensor) -> Tensor:
    """This replica's part of the batch's loss, from the `loss` of its own `rows`."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return loss
    rows = ops.cast(rows, "float32")
    share = rows / context.all_reduce("SUM", rows)  # a short last batch is split unevenly
    # Keras reports the value as if every share were equal, so only the gradient gets the true one.
    value = ops.stop_gradient(loss)
    return value / context.num_replicas_in_sync + share * (loss - value)


def data_shards() -> int:
    """Among how many processes the user has split the training set by hand."""
    distribution = keras.distribution.distribution()
    is_whole = distribution is None or distribution.auto_shard_dataset
    return 1 if is_whole else min(distribution.num_model_replicas, distribution.num_processes)
