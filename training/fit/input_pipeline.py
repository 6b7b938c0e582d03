"""Turns rows into the batches that `fit` takes, and augments images.

It is done to the batches and not in the network, so both of a step's passes see the same images,
and no stored model holds it. What an image gets follows from the seed and the step.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.sparse import issparse

from keras_lbd.models.engine.speed import Blocks
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.fit.plan import STEP_MULTIPLE

_MIN_CROP, _MAX_SHIFT = 0.85, 0.08  # as shares of a side

_MAX_VALIDATION_ROWS = 4096  # at a time
_BLOCK_VALUES = 2**22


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
    crop = tf.where(for_crop < 0.5, _MIN_CROP + (1 - _MIN_CROP) * crop_size, 1.0)
    images = _moved(images, 1, crop, down)
    return _moved(images, 2, tf.where(for_mirror < 0.5, -crop, crop), across)


def _moved(images: tf.Tensor, axis: int, stride: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
    """Reads each image along one axis at its own stride, shifted by a `place` from 0 to 1."""
    side = images.shape[axis]
    last = side - 1
    shift = tf.round((2 * place - 1) * _MAX_SHIFT * side)
    from_middle = tf.range(side, dtype="float32") - last / 2
    sources = tf.round(last / 2 + stride * from_middle + shift)
    reflected = last - tf.abs(last - tf.abs(sources))  # at both edges
    return tf.gather(images, tf.cast(reflected, "int32"), axis=axis, batch_dims=1)


def training_batches(
    rows: TrainingRows, config: RunConfig, member: int, first_step: int = 0
) -> tf.data.Dataset | Blocks:
    """Returns endless full batches, from one shuffled pass over the member's rows after another."""
    chosen, size = rows.folds[member].fit, config.batch_size or 1
    seed = int(np.random.SeedSequence((config.seed, member)).generate_state(1)[0])
    # Small rows are fetched many batches at a time, since each fetch has a fixed cost.
    together = int(np.clip(_BLOCK_VALUES // (size * _row_values(rows)), 1, STEP_MULTIPLE))
    if rows.stream:
        blocks = _streamed(rows, chosen, seed)
    else:
        positions = _shuffled(len(chosen), seed).rebatch(size * together, True)
        blocks = positions.map(_fetch(rows, chosen, rows.raw.weights))
    batches = blocks.rebatch(size, drop_remainder=True)
    batches = batches.skip(first_step) if first_step else batches
    batches = augmented(batches, seed, first_step) if config.augment else batches
    if rows.stream:
        return _untuned(batches)
    # Another core prepares the next batches while these are trained on.
    batches = _untuned(batches.prefetch(together))
    if config.augment or first_step % together:
        return batches
    return Blocks(batches, _untuned(blocks.skip(first_step // together).prefetch(1)), together)


def validation_batches(rows: TrainingRows, fold: Fold) -> tf.data.Dataset:
    """Returns the fold's validation rows in order, repeated in proportion to their weights."""
    chosen = rows.raw.by_weight(fold.validation)
    size = np.clip(_BLOCK_VALUES // 4 // _row_values(rows), 1, _MAX_VALIDATION_ROWS)
    fetch = _fetch(rows, chosen)
    if len(chosen) > size:
        return _untuned(tf.data.Dataset.range(len(chosen)).batch(size).map(fetch))
    # Keras makes two iterators in each epoch, which is slow if they have a function to load.
    batch = tf.data.Dataset.from_tensors(fetch(tf.range(len(chosen))))
    # The specs leave the number of rows open, so that all folds share one trace.
    specs = tuple(tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in batch.element_spec)
    variant = tf.data.experimental.to_variant(batch)
    return _untuned(tf.data.experimental.from_variant(variant, specs))


def _row_values(rows: TrainingRows) -> int:
    return math.prod(rows.features.shape[1:])


def _target_type(rows: TrainingRows) -> str:
    """Returns float64 for values, which need it until the likelihood removes any large offset."""
    return "float64" if rows.raw.y.dtype == "float64" else "float32"


def _shuffled(count: int, seed: int) -> tf.data.Dataset:
    @tf.autograph.experimental.do_not_convert
    def one_pass(number: tf.Tensor) -> tf.Tensor:
        key = [tf.constant(seed, "int64"), number]
        return tf.random.experimental.stateless_shuffle(tf.range(count), key)

    return tf.data.Dataset.range(2**62).map(one_pass)


def _fetch(rows: TrainingRows, chosen: np.ndarray, weights: np.ndarray | None = None) -> Any:
    """Returns a function from positions in `chosen` to dense `(x, y)` and any weights."""
    x = rows.features[chosen]
    others = [tf.constant(rows.raw.y[chosen].astype(_target_type(rows)))]
    if weights is not None:  # with a mean of 1, they leave the KL term its share
        others.append(tf.constant(weights[chosen] / weights[chosen].mean(), "float32"))
    width = x.shape[1]
    inputs = tf.RaggedTensor.from_row_splits(x.indices, x.indptr) if issparse(x) else tf.constant(x)

    @tf.autograph.experimental.do_not_convert
    def fetch(index: tf.Tensor) -> tuple[tf.Tensor, ...]:
        batch = tf.gather(inputs, index)
        if isinstance(batch, tf.RaggedTensor):
            cells = tf.stack([batch.value_rowids(), tf.cast(batch.values, "int64")], axis=1)
            shape = tf.stack([batch.nrows(), width])
            batch = tf.scatter_nd(cells, tf.ones_like(batch.values), shape)
            batch = tf.ensure_shape(batch, (None, width))
        return tf.cast(batch, "float32"), *(tf.gather(each, index) for each in others)

    return fetch


def _streamed(rows: TrainingRows, chosen: np.ndarray, seed: int) -> tf.data.Dataset:
    stream, y = rows.stream, rows.raw.y
    assert stream is not None
    encoder = rows.encoder

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number in itertools.count():
            # The sample in memory is dealt among the chunks, so that each row comes once a pass.
            sample, seen = np.random.default_rng((seed, number)).permutation(chosen), 0
            for chunk in stream.chunks(seed + number):
                start, seen = len(chosen) * seen // stream.rows, seen + len(chunk)
                dealt = sample[start : len(chosen) * seen // stream.rows]
                x: Any = encoder.encode(chunk.x) if encoder else chunk.x
                inputs = np.concatenate([x, rows.features[dealt]], dtype="float32")
                targets = np.concatenate([chunk.y, y[dealt]], dtype=_target_type(rows))
                order = np.random.default_rng((seed, number, seen)).permutation(len(targets))
                yield inputs[order], targets[order]

    current = chunks()

    def read(number: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        nonlocal current
        if number.numpy() == 0:  # a new iterator starts from the beginning
            current = chunks()
        return next(current)

    @tf.autograph.experimental.do_not_convert
    def fetch(number: tf.Tensor) -> tuple[tf.Tensor, ...]:
        parts = tf.py_function(read, [number], ["float32", _target_type(rows)])
        shapes = rows.features.shape[1:], y.shape[1:]
        return tuple(tf.ensure_shape(x, (None, *s)) for x, s in zip(parts, shapes, strict=True))

    # `from_generator` calls Python when its iterator is freed, and prints a traceback if the
    # session was cleared or the interpreter is ending by then.
    return tf.data.Dataset.range(2**62).map(fetch)


def _untuned(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off tf.data's tuning and rewriting, which take longer than a small epoch does."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return batches.with_options(options)
