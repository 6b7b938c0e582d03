"""Reads and sets Keras's padding masks, which only layers have a public way to do."""

import keras
from keras import ops

from keras_lbd.layers.noise import Tensor


class _Reader(keras.Layer):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return mask

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None


class _Marker(keras.Layer):
    def call(self, inputs: list[Tensor]) -> Tensor:
        return ops.copy(inputs[0])

    def compute_mask(self, inputs: list[Tensor], previous_mask: Tensor | None) -> Tensor:
        return inputs[1]


_READER, _MARKER = _Reader(name="reader", autocast=False), _Marker(name="marker", autocast=False)


def padding_mask_of(x: Tensor) -> Tensor | None:
    """Says which positions of `x` are no padding, or gives None if it has no mask."""
    return _READER(x)


def with_padding(x: Tensor, kept: Tensor | None) -> Tensor:
    """Gives `x` the mask that Keras's metrics obey."""
    return x if kept is None else _MARKER([x, kept])


def aligned(kept: Tensor, like: Tensor) -> Tensor:
    """Adds axes to a mask or to weights, until they broadcast to `like`."""
    if len(kept.shape) > len(like.shape):
        kept = ops.squeeze(kept, -1)
    while len(kept.shape) < len(like.shape):
        kept = ops.expand_dims(kept, -1)
    return kept


def apply_mask(x: Tensor, kept: Tensor | None) -> Tensor:
    """Puts 0 at the padded positions, whatever was there."""
    return (
        x if kept is None else ops.where(aligned(ops.cast(kept, "bool"), x), x, ops.zeros_like(x))
    )
