"""The default samples as a graph with no loop and nothing random, which any runtime can run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.noise import Pass, Sampling, Tensor
from keras_lbd.models.engine.runner import CachedPrefix

# For each row. Larger blocks need more memory, and smaller ones make a larger graph.
_BLOCK_VALUES, _MIN_BLOCK = 2**14, 5


class ConstantMasks(Pass):
    """Runs the networks that seed 0 gives these indices, on as many copies of the batch."""

    def __init__(self, indices: Sequence[int]) -> None:
        self._indices, self._masks_drawn = list(indices), 0

    def masked(self, layer: BayesianDropout, inputs: Tensor) -> Tensor:
        if not layer.samples_at_prediction:
            return inputs
        shape = [1, *layer.mask_shape(inputs)[1:]]
        self._masks_drawn += 1
        with tf.init_scope():  # computed now, and not by the graph
            noise = _noise(self._indices, self._masks_drawn, shape)
            masks = np.asarray(layer.mask(noise, layer.keep_probability()))
        by_network = _by_network(inputs, len(masks)) * ops.cast(masks, inputs.dtype)
        return ops.reshape(by_network, (-1, *inputs.shape[1:]))


def stack_with_constant_masks(finish: CachedPrefix, indices: range) -> Any:
    """Gives the raw outputs of those samples; `(samples, rows, ...)`."""
    if math.isinf(finish.widest):
        raise ValueError(
            "Masks can be constants only if the inputs have a fixed size. Give the network one, "
            "or use the SavedModel."
        )
    size = max(_BLOCK_VALUES // int(finish.widest), _MIN_BLOCK)
    blocks = []
    for start in range(0, len(indices), size):
        block = indices[start : start + size]
        with ConstantMasks(block):
            outputs = tree.flatten(finish.copied(len(block))())
        blocks.append([_by_network(x, len(block)) for x in outputs])
    stacks = tuple(map(ops.concatenate, map(list, zip(*blocks, strict=True))))
    return stacks if stacks[1:] else stacks[0]


@tf.function(
    input_signature=[tf.TensorSpec(shape, "int64") for shape in ([None], [], [None])],
    autograph=False,
)
def _noise(indices: Tensor, number: Tensor, shape: Tensor) -> Tensor:
    """One graph draws for all the networks, since a call for each would slow an export."""
    return tf.map_fn(
        lambda index: Sampling(0, index).noise_of(number, shape),
        indices,
        fn_output_signature=tf.float32,
    )


def _by_network(x: Tensor, networks: int) -> Tensor:
    return ops.reshape(x, (networks, -1, *x.shape[1:]))
