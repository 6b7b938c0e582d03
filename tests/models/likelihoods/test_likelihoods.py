"""Each likelihood against SciPy."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import stats
from scipy.special import expit, log_softmax

from keras_lbd.layers import LearnableBernoulliDropout as Dropout
from keras_lbd.models import BayesianModel

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(100, 3)).astype("float32")
Y = X.argmax(axis=1)


def network(*last_layers):
    return keras.Sequential([keras.Input((3,)), layers.Dense(8, "relu"), Dropout(), *last_layers])


def nll_of(model, y, **options):
    model.num_examples = 100
    model.compile(run_eagerly=True)
    return model.evaluate(X, y, batch_size=100, return_dict=True, verbose=0, **options)["nll"]


@pytest.mark.parametrize("shape", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]])
def test_categorical_likelihood(shape):
    model = BayesianModel(network(layers.Dense(3)))
    expected = -log_softmax(model.network(X), axis=1)[range(100), Y].mean()
    assert nll_of(model, shape(Y)) == pytest.approx(expected, rel=1e-5)


def test_bernoulli_likelihood_with_sample_weights():
    model, y, weights = (
        BayesianModel(network(layers.Dense(1)), "bernoulli"),
        Y == 0,
        np.abs(X[:, 0]),
    )
    expected = -np.mean(weights * stats.bernoulli(expit(model.network(X)[:, 0])).logpmf(y))
    assert nll_of(model, y, sample_weight=weights) == pytest.approx(expected, rel=1e-5)


def test_gaussian_likelihoods():
    constant = BayesianModel(network(layers.Dense(1)), "gaussian")
    expected = -stats.norm(constant.network(X)[:, 0], 1).logpdf(X[:, 0]).mean()
    assert nll_of(constant, X[:, 0]) == pytest.approx(expected, rel=1e-3)

    varying = BayesianModel(network(layers.Dense(2)), "heteroscedastic")
    mean, noise = np.transpose(varying.network(X))
    expected = -stats.norm(mean, np.logaddexp(0, noise) + 1e-4).logpdf(X[:, 0]).mean()
    assert nll_of(varying, X[:, 0]) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(varying(X)[:, 0], mean, atol=1e-6)


@pytest.mark.slow
def test_input_dependent_noise_is_learned():
    x = RANDOM.uniform(-1, 1, (4000, 3)).astype("float32")
    y = x[:, 0] + RANDOM.normal(size=4000) * np.where(x[:, 1] > 0, 1.0, 0.2)
    model = BayesianModel(network(layers.Dense(2)), "heteroscedastic")
    model.compile(keras.optimizers.Adam(0.005))
    model.fit(x, y, epochs=20, verbose=0)
    std = model.predict_distribution([[0, 0.7, 0], [0, -0.7, 0]]).std
    np.testing.assert_allclose(std, [1.0, 0.2], rtol=0.25)


def test_a_final_sigmoid_keeps_its_saturated_logits():
    model = BayesianModel(
        network(
            layers.Dense(
                1,
                "sigmoid",
                bias_initializer=keras.initializers.Constant(60),
                kernel_initializer="zeros",
            )
        ),
        "bernoulli",
    )
    assert nll_of(model, np.zeros(100)) == pytest.approx(60)
