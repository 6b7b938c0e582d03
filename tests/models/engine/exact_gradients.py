"""The gradients that `fit` uses, on any backend or devices, and those of enumerating all masks."""

import itertools

import keras
import numpy as np
from keras import ops
from scipy.special import expit, log_softmax
from scipy.stats import bernoulli

from keras_lbd.layers import LearnableBernoulliDropout as Dropout
from keras_lbd.layers.base import LOGIT_BOUND, OFFSET_GAIN
from keras_lbd.models import BayesianModel

X = np.array([[1.0, -0.5], [-1.5, 1.0], [0.3, 2.0], [2.0, 0.8]], "float32")
Y = np.array([0, 1, 1, 0])
WEIGHTS = np.array([3.0, 0.2, 1.0, 0.0], "float32")
N, PRIOR_STD, ENTROPY_WEIGHT = 20, 1.5, 2.0
KERNELS = [
    [[0.64, 0.6, -0.88], [0.12, 0.62, -0.2]],
    [[-0.45, -0.63], [-0.46, -1.09], [-0.68, -1.01]],
    [[-0.15, -1.19], [-0.95, -0.33]],
]
MASKS = np.array(list(itertools.product([0.0, 1.0], repeat=5)))


class Recorder(keras.optimizers.Optimizer):
    """Moves no weight, and sums each one's gradients and their squares."""

    def __init__(self):
        super().__init__(learning_rate=0.0)

    def build(self, variables):
        super().build(variables)
        self.sums, self.squares = self.add_optimizer_variables(variables, ["sum", "square"])

    def update_step(self, gradient, variable, learning_rate):
        gradient = ops.zeros(variable.shape) + gradient  # an embedding's is sparse
        index = self._get_variable_index(variable)
        self.assign_add(self.sums[index], gradient)
        self.assign_add(self.squares[index], gradient**2)

    def mean_and_variance(self, variables):
        indices = [self._get_variable_index(variable) for variable in variables]
        mean, square = (
            np.concatenate([totals[i].numpy() for i in indices]) / self.iterations.numpy()
            for totals in (self.sums, self.squares)
        )
        return mean, square - mean**2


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
        for layer, kernel in zip(self.denses, KERNELS, strict=True):
            layer.kernel.assign(np.array(kernel))
        self.model = BayesianModel(
            network,
            estimator=estimator,
            prior_std=PRIOR_STD,
            entropy_weight=ENTROPY_WEIGHT,
            num_examples=N,
        )

    def logits(self):
        return np.concatenate(
            [ops.convert_to_numpy(x.logits()) for x in self.dropouts], dtype=float
        )

    def exact_loss(self, logits, weights):
        keep = expit(logits)
        first, second, third = (layer.kernel.numpy().astype(float) for layer in self.denses)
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
        """The mean and variance of the logits' gradient, over `draws` steps of `fit`."""
        rows = np.tile(X, (copies, 1)), np.tile(Y, copies), np.tile(weights, copies)
        self.model.compile(Recorder(), jit_compile=keras.backend.backend() == "jax")
        batches = (rows for _ in itertools.count())
        if keras.distribution.distribution():  # processes can share out only a `tf.data` set
            import tensorflow as tf

            batches = tf.data.Dataset.from_tensor_slices(rows).batch(len(rows[0])).cache().repeat()
        self.model.fit(batches, steps_per_epoch=draws, shuffle=False, verbose=0)
        mean, variance = self.model.optimizer.mean_and_variance([x.offsets for x in self.dropouts])
        slope = OFFSET_GAIN * (1 - (self.logits() / LOGIT_BOUND) ** 2)  # of logits by offsets
        return mean / slope, variance / slope**2

    def assert_unbiased(self, weights, copies, draws, within):
        mean, variance = self.sampled_gradients(weights, copies, draws)
        exact, error = self.exact_gradient(weights), np.sqrt(variance / draws)
        assert error.max() < within * np.abs(exact).max(), "too noisy to show anything"
        np.testing.assert_array_less(np.abs(mean - exact), 4 * error)


def noisy_model(num_examples=100):
    """A mask, then other noise, BatchNorm and a penalty."""
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(4),
            Dropout(0.4, seed=1),
            keras.layers.GaussianNoise(1.0, seed=2),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dense(4, activity_regularizer=keras.regularizers.L2(0.1)),
            keras.layers.Dense(2),
        ]
    )
    return BayesianModel(network, estimator="arm", num_examples=num_examples)


def assert_twin_shares_other_noise(model, *data, **options):
    """With the masks' effect cut off, only unshared noise could make the two losses differ."""
    model.entropy_weight = 0.0
    model.prior_std = 1e9
    model.network.layers[0].kernel.assign(np.zeros((3, 4)))
    model.compile(Recorder(), jit_compile=keras.backend.backend() == "jax")
    model.fit(*data, verbose=0, **options)
    mean, _ = model.optimizer.mean_and_variance([model.network.layers[1].offsets])
    np.testing.assert_allclose(mean, 0, atol=1e-6)
