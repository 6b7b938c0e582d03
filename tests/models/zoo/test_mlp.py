import keras
import numpy as np
import pytest

from keras_lbd.models import mlp_classifier, mlp_regressor
from keras_lbd.models.optimizers import NormalizedGradientDescent


def test_two_classes_end_in_one_sigmoid_unit():
    model = mlp_classifier((64, 64, 3), 2, hidden=(3, 2), dropout="none")
    assert model.count_params() == 36_878
    x = np.random.default_rng(0).normal(size=(3, 64, 64, 3))
    np.testing.assert_allclose(model(x)[:, 1:], keras.ops.sigmoid(model.network(x)), rtol=1e-5)


@pytest.mark.parametrize(
    ("activation", "variance"), [("relu", 2 / 400), ("sigmoid", 1 / 400), ("tanh", 2 / 500)]
)
def test_initial_weights_match_the_activation(activation, variance):
    kernel = mlp_regressor(400, hidden=[100], activation=activation).network.layers[0].kernel
    assert np.var(kernel.numpy()) == pytest.approx(variance, rel=0.05)


def test_l2_and_standardisation():
    scaling = np.array([10.0, 0.0]), np.array([2.0, 0.5])
    model = mlp_regressor(2, hidden=(), l2=0.1, standardise=scaling)
    kernel = model.network.get_layer("output").kernel.numpy()
    np.testing.assert_allclose(model(np.array([[12.0, 1.0]])), [[1.0, 2.0]] @ kernel, rtol=1e-5)
    assert float(sum(model.losses)) == pytest.approx(0.1 * np.square(kernel).sum())


def test_normalised_gradient_descent_takes_steps_of_one_length():
    variable = keras.Variable([1.0, 1.0])
    NormalizedGradientDescent(0.5).apply([keras.ops.array([300.0, -400.0])], [variable])
    np.testing.assert_allclose(variable.numpy(), [0.7, 1.4], rtol=1e-6)
