"""Flips, shifts and crops the training images.

It is done to the batches and not in the network, so both of a step's passes see the same images,
and no stored model holds it. What an image gets follows from the seed and the step.
"""

import tensorflow as tf

_LEAST_CROP, _MOST_SHIFT = 0.85, 0.08  # as shares of a side


def augmented(batches: tf.data.Dataset, seed: int, first_step: int) -> tf.data.Dataset:
    """Varies the inputs of batches that begin at that step."""

    @tf.autograph.experimental.do_not_convert
    def vary(step: tf.Tensor, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        return varied(batch[0], tf.stack([tf.constant(seed, "int64"), step])), *batch[1:]

    return batches.enumerate(first_step).map(vary)


def varied(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Shifts every image, and mirrors a random half of them and crops another.

    Pixels are moved and never blended, since a network that trains on blurred images does worse on
    sharp ones.
    """
    draws = tf.random.stateless_uniform((5, tf.shape(images)[0], 1), seed)
    for_crop, crop_size, for_mirror, down, across = tf.unstack(draws, 5)
    crop = tf.where(for_crop < 0.5, _LEAST_CROP + (1 - _LEAST_CROP) * crop_size, 1.0)
    images = _moved(images, 1, crop, down)
    return _moved(images, 2, tf.where(for_mirror < 0.5, -crop, crop), across)


def _moved(images: tf.Tensor, axis: int, stride: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
    """Reads each image along one axis at its own stride, shifted by a `place` from 0 to 1."""
    side = images.shape[axis]
    last = side - 1
    shift = tf.round((2 * place - 1) * _MOST_SHIFT * side)
    from_middle = tf.range(side, dtype="float32") - last / 2
    sources = tf.round(last / 2 + stride * from_middle + shift)
    reflected = last - tf.abs(last - tf.abs(sources))  # at both edges
    return tf.gather(images, tf.cast(reflected, "int32"), axis=axis, batch_dims=1)
