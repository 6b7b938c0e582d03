"""Flips, shifts and crops the training images.

It is done to the batches and not in the network, so both of a step's passes see the same images,
and no stored model holds it. What an image gets follows from the seed and the step.
"""

import tensorflow as tf

_LEAST_SIDE = 0.8  # of a crop, as a share of the image's


def augmented(batches: tf.data.Dataset, seed: int, first_step: int) -> tf.data.Dataset:
    """Varies the inputs of batches that begin at that step."""

    @tf.autograph.experimental.do_not_convert
    def vary(step: tf.Tensor, batch: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        return varied(batch[0], tf.stack([tf.constant(seed, "int64"), step])), *batch[1:]

    return batches.enumerate(first_step).map(vary)


def varied(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Stretches a random part of each image to its full size, and mirrors half of them."""
    rows = tf.shape(images)[0]
    draws = tf.unstack(tf.random.stateless_uniform((5, rows), seed), 5)
    height, width = (_LEAST_SIDE + (1 - _LEAST_SIDE) * each for each in draws[:2])
    top, left = (1 - height) * draws[2], (1 - width) * draws[3]
    sides = tf.where(draws[4] < 0.5, [left, left + width], [left + width, left])
    # Rounding must not put an edge outside the image, where it would be black.
    boxes = tf.minimum(tf.stack([top, sides[0], top + height, sides[1]], axis=1), 1 - 1e-6)
    with_channels = images if images.shape.rank == 4 else images[..., None]
    crops = tf.image.crop_and_resize(with_channels, boxes, tf.range(rows), images.shape[1:3])
    return tf.reshape(crops, (-1, *images.shape[1:]))
