import gc
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.fit.input_pipeline import augmented, training_batches, varied


def test_half_are_mirrored_half_are_cropped_and_shifts_are_small():
    ramp = np.tile(np.arange(101, dtype="float32"), (1000, 9, 1))
    left, middle, right = varied(tf.constant(ramp), [1, 2]).numpy()[:, 4, [10, 50, 90]].T
    assert np.mean(left > right) == pytest.approx(0.5, abs=0.05)
    spans = np.abs(left - right)
    assert np.mean(spans == 80) == pytest.approx(0.5, abs=0.08)
    assert (spans.min(), spans.max()) == (0.85 * 80, 80)
    assert set(middle - 50) == set(range(-8, 9))


@pytest.mark.parametrize("shape", [(1, 1), (2, 7), (30, 20, 3)])
def test_no_pixel_is_blended_or_taken_from_another_image(shape):
    images = np.random.default_rng(0).random((50, *shape), "float32")
    for before, after in zip(images, varied(tf.constant(images), [1, 2]).numpy(), strict=True):
        assert after.shape == shape
        assert np.isin(after, before).all()


def test_a_step_gets_the_same_images_after_a_resume():
    images = np.random.default_rng(0).random((2, 8, 8, 3), "float32")
    batches = tf.data.Dataset.from_tensors((images, [0, 1])).repeat(3)
    whole = [x.numpy() for x, _ in augmented(batches, 5, 0)]
    (resumed, targets), *_ = augmented(batches, 5, 2)
    np.testing.assert_array_equal(resumed, whole[2])
    assert list(targets) == [0, 1]
    assert not np.allclose(whole[1], whole[2])


def test_a_stream_starts_again_for_each_iterator_and_is_freed_quietly(capfd):
    def chunks(seed):
        yield Rows(np.random.default_rng(seed).random((4, 2)), np.zeros(4))

    held, none = next(chunks(0)), np.arange(0)
    stream = SimpleNamespace(rows=4, chunks=chunks)
    rows = TrainingRows(held, held.x, None, [Fold(none, none, none)], {}, stream)
    batches = training_batches(rows, RunConfig("rows", batch_size=4), 0)
    iterator = iter(batches)
    first, second = next(iterator)[0], next(iterator)[0]
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(next(iter(batches))[0], first)

    keras.backend.clear_session()
    del iterator
    gc.collect()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("first_step", [0, 64])
def test_joined_batches_hold_the_rows_of_the_single_ones(first_step):
    held, none = Rows(np.arange(100.0).reshape(50, 2), np.arange(50.0)), np.arange(0)
    rows = TrainingRows(held, held.x, None, [Fold(np.arange(45), none, none)], {})
    config = RunConfig("rows", batch_size=4)
    blocks = training_batches(rows, config, 0, first_step)
    from_start = training_batches(rows, config, 0).batches.skip(first_step)
    for batches in (blocks.batches, from_start):
        single = np.concatenate([y for _, y in batches.take(2 * blocks.steps)])
        np.testing.assert_array_equal(np.concatenate([y for _, y in blocks.joined.take(2)]), single)
