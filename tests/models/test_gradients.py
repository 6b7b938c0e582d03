"""The rates' gradient through the real training loss, against enumeration of all masks."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from scipy.stats import bernoulli

from keras_lbd.layers import LearnableBernoulliDropout as Dropout
from keras_lbd.models import BayesianModel

X = np.array([[1.0, -0.5], [-1.5, 1.0], [0.3, 2.0], [2.0, 0.8]], "float32")
Y = np.array([0, 1, 1, 0])
WEIGHTS = np.array([3.0, 0.2, 1.0, 0.0], "float32")
N, PRIOR_STD, ENTROPY_WEIGHT = 20, 1.5, 2.0
MASKS = np.array(list(itertools.product([0.0, 1.0], repeat=5)))


class Tiny:
    """Two dropout layers of three and two units, and the same objective in NumPy."""

    def __init__(self, estimator, activity=0.0):
        keras.utils.set_random_seed(3)
        self.activity = activity
        self.dropouts = [Dropout(0.3), Dropout(0.55)]
        penalty = keras.regularizers.L2(activity) if activity else None
        self.denses = [
            keras.layers.Dense(3, "tanh"),
            keras.layers.Dense(2, "tanh", activity_regularizer=penalty),
            keras.layers.Dense(2),
        ]
        (first, second, third), (one, two) = self.denses, self.dropouts
        network = keras.Sequential([keras.Input((2,)), first, one, second, two, third])
        self.model = BayesianModel(
            network,
            estimator=estimator,
            prior_std=PRIOR_STD,
            entropy_weight=ENTROPY_WEIGHT,
            num_examples=N,
        )

    def logits(self):
        return np.concatenate([np.asarray(layer.logits(), "float64") for layer in self.dropouts])

    def exact_loss(self, logits, weights):
        keep = expit(logits)
        first, second, third = (np.asarray(layer.kernel, "float64") for layer in self.denses)
        scaled = (MASKS / keep)[:, None]
        hidden = np.tanh(np.tanh(X @ first) * scaled[..., :3] @ second)
        nll = -log_softmax(hidden * scaled[..., 3:] @ third, axis=-1)[:, range(len(Y)), Y]
        losses = weights * nll + self.activity * np.square(hidden).sum(axis=-1)
        chance = np.where(MASKS, keep, 1 - keep).prod(axis=1)
        rows = np.square(np.r_[second, third]).sum(axis=1)
        kl = (np.square(first).sum() + (rows / keep).sum()) / (2 * PRIOR_STD**2)
        kl -= ENTROPY_WEIGHT * bernoulli(keep).entropy().sum()
        return chance @ losses.mean(axis=1) + kl / N

    def exact_gradient(self, weights):
        steps = 1e-5 * np.eye(5)
        loss = lambda step: self.exact_loss(self.logits() + step, weights)  # noqa: E731
        return np.array([loss(step) - loss(-step) for step in steps]) / 2e-5

    def sampled_gradients(self, weights, copies, draws):
        """Of the logits: the offsets' gradient, less the slope of the map from one to the other."""
        x, y, weights = np.tile(X, (copies, 1)), np.tile(Y, copies), np.tile(weights, copies)
        offsets = [layer.offsets for layer in self.dropouts]

        def gradient(function):
            with tf.GradientTape() as tape:
                value = function()
            return tf.concat(tape.gradient(value, offsets), 0)

        def loss():
            return self.model.compute_loss(x, y, self.model(x, training=True), weights)

        slope = gradient(lambda: [layer.logits() for layer in self.dropouts])
        draw = tf.function(lambda: gradient(loss), autograph=False)
        return np.array([draw() / slope for _ in range(draws)])


def assert_unbiased(gradients, exact, within):
    error = gradients.std(axis=0) / np.sqrt(len(gradients))
    assert error.max() < within * np.abs(exact).max(), "too noisy to show anything"
    np.testing.assert_array_less(np.abs(gradients.mean(axis=0) - exact), 4 * error)


@pytest.mark.parametrize("weights", [np.ones(4, "float32"), WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("estimator", ["arm", "disarm", "reinforce"])
def test_mean_gradient_matches_enumeration(estimator, weights):
    """Fails if the passes do not share noise or weights, or the gradient through 1/p is lost."""
    tiny = Tiny(estimator)
    assert_unbiased(tiny.sampled_gradients(weights, 2000, 100), tiny.exact_gradient(weights), 0.02)


def test_mean_gradient_includes_an_activity_regulariser_behind_a_mask():
    tiny = Tiny("disarm", activity=0.5)
    assert_unbiased(tiny.sampled_gradients(WEIGHTS, 4, 6000), tiny.exact_gradient(WEIGHTS), 0.03)


def test_variance_falls_with_the_batch_size():
    """It would not if the batch's mean loss multiplied its summed noise."""
    tiny = Tiny("arm")
    small, large = (tiny.sampled_gradients(WEIGHTS, copies, 300).var(axis=0) for copies in (4, 400))
    np.testing.assert_allclose(small / large, 100, rtol=0.4)


@pytest.mark.parametrize("estimator", ["arm", "disarm"])
def test_rates_converge_to_the_enumerated_optimum(estimator):
    tiny = Tiny(estimator)
    for layer in tiny.denses:
        layer.trainable = False
    class_weight = {0: 2.0, 1: 0.5}
    weights = np.array([class_weight[label] for label in Y])
    best = 1 - expit(minimize(tiny.exact_loss, np.zeros(5), (weights,)).x)
    assert np.abs(best - [0.3, 0.3, 0.3, 0.55, 0.55]).max() > 0.2

    tiny.model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.005, 3000)))
    x, y = np.tile(X, (25_000, 1)), np.tile(Y, 25_000)
    tiny.model.fit(x, y, batch_size=200, epochs=6, class_weight=class_weight, verbose=0)
    np.testing.assert_allclose(
        np.concatenate([layer.rate for layer in tiny.dropouts]), best, atol=0.015
    )
