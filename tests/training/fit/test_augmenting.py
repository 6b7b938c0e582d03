import numpy as np
import tensorflow as tf

from keras_lbd.training.fit.augmenting import augmented, varied


def test_crops_stay_inside_and_half_are_mirrored():
    ramp = np.tile(np.linspace(100, 200, 11, dtype="float32"), (400, 9, 1))
    left, right = varied(tf.constant(ramp), [1, 2]).numpy()[:, 4, [0, -1]].T
    assert 0.4 < np.mean(left > right) < 0.6
    assert 100 <= min(left.min(), right.min()) < max(left.max(), right.max()) <= 200
    assert 79.9 < np.abs(left - right).min() < 82 < 98 < np.abs(left - right).max()


def test_a_step_gets_the_same_images_after_a_resume():
    images = np.random.default_rng(0).random((2, 8, 8, 3), "float32")
    batches = tf.data.Dataset.from_tensors((images, [0, 1])).repeat(3)
    whole = [x.numpy() for x, _ in augmented(batches, 5, 0)]
    (resumed, targets), *_ = augmented(batches, 5, 2)
    np.testing.assert_array_equal(resumed, whole[2])
    assert list(targets) == [0, 1]
    assert not np.allclose(whole[1], whole[2])
