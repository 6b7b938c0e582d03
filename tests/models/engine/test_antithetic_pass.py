"""The antithetic pass must see the real pass's noise, and leave no trace."""

import keras
import numpy as np
import pytest
from exact_gradients import assert_twin_shares_other_noise, noisy_model

from keras_lbd.layers import LearnableBernoulliDropout, kl_divergence
from keras_lbd.models import BayesianModel

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = np.arange(16) % 2

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf


def nll(logits):
    return float(keras.losses.SparseCategoricalCrossentropy(from_logits=True)(Y, logits))


@pytest.mark.filterwarnings("ignore:The dropout rates")
def test_a_step_has_the_loss_and_state_of_one_ordinary_pass():
    model, plain = noisy_model(), noisy_model().network
    loss = model.compute_loss(X, Y, model(X, training=True))
    expected = nll(plain(X, training=True)) + sum(plain.losses) + kl_divergence(plain) / 100

    assert len(plain.losses) == 1
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    for ours, theirs in zip(model.network.variables, plain.variables, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, err_msg=ours.path)  # seeds too


def test_both_passes_see_the_same_other_noise():
    assert_twin_shares_other_noise(noisy_model(), X, Y)


def test_validation_uses_no_masks_and_reports_both_terms():
    model = noisy_model()
    model.compile(metrics=["accuracy"])
    logs = model.evaluate(X, Y, return_dict=True, verbose=0)
    logits = model.network(X)
    assert logs["nll"] == pytest.approx(nll(logits), rel=1e-5)
    assert logs["kl"] == pytest.approx(float(kl_divergence(model.network)) / 100, rel=1e-5)
    penalty = float(sum(model.network.losses))
    assert logs["loss"] == pytest.approx(logs["nll"] + logs["kl"] + penalty, rel=1e-5)


def test_sampling_leaves_batch_norm_and_other_noise_in_inference_mode():
    model = noisy_model()
    model.network.layers[1].shared.assign(10.0)  # keeps all but one unit in 20,000
    before = [variable.numpy() for variable in model.network.variables]
    np.testing.assert_allclose(model.predict_distribution(X, 5).mean, model(X), atol=1e-3)
    for variable, value in zip(model.network.variables, before, strict=True):
        np.testing.assert_array_equal(variable, value)


@pytest.mark.parametrize("is_functional", [False, True])
def test_noise_and_augmentation_are_on_only_in_training(is_functional):
    """The two layers have opposite defaults for `training`."""
    images = np.random.default_rng(0).random((8, 4, 4, 1), "float32")
    for layer in (keras.layers.GaussianNoise(1.0), keras.layers.RandomFlip(seed=0)):
        head = [keras.layers.Flatten(), keras.layers.Dense(2)]
        network = keras.Sequential([keras.Input((4, 4, 1)), layer, *head])
        if is_functional:
            network = keras.Model(network.inputs[0], network.outputs[0])
        model, unchanged = BayesianModel(network), keras.ops.softmax(head[1](head[0](images)))
        np.testing.assert_allclose(model(images), unchanged, atol=1e-6)
        assert not np.allclose(model(images, training=True), unchanged, atol=1e-3)


def test_a_layer_called_with_training_off_stays_off():
    inputs, norm = keras.Input((3,)), keras.layers.BatchNormalization()
    model = BayesianModel(keras.Model(inputs, keras.layers.Dense(2)(norm(inputs, training=False))))
    model(X, training=True)
    np.testing.assert_array_equal(norm.moving_mean, 0)


class Counting(keras.layers.Layer):
    """Counts how often it runs, in a way that the antithetic pass cannot discard."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def call(self, x):
        tf.numpy_function(lambda: self.calls.append(1), [], [])
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It counts with a TF op")
def test_what_lies_before_the_first_mask_runs_once():
    before, after = Counting(), Counting()
    inner = keras.Sequential([before, LearnableBernoulliDropout(), after, keras.layers.Dense(2)])
    model = BayesianModel(keras.Sequential([keras.Input((3,)), inner]))
    model(X, training=True)
    assert (len(before.calls), len(after.calls)) == (1, 2)
    model.predict_distribution(X, samples=7)
    assert (len(before.calls), len(after.calls)) == (2, 9)


def needed_by(operation):
    """Finds the operations whose values it is computed from."""
    found, waiting = set(), list(operation.inputs)
    while waiting:
        tensor = waiting.pop()
        if tensor.op.type == "IdentityN":  # it only bundles the gradients, and is optimised away
            waiting.append(tensor.op.inputs[tensor.value_index])
        elif tensor.op not in found and tensor.op.type != "Shape":
            found.add(tensor.op)
            waiting += tensor.op.inputs
    return found


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It reads a TF graph")
def test_no_weight_is_updated_before_the_antithetic_pass_has_read_it():
    """The graph optimiser may drop any order that is not one of values."""
    head = keras.layers.Dense(2, name="head")
    network = keras.Sequential([keras.Input((3,)), LearnableBernoulliDropout(), head])
    model = BayesianModel(network, num_examples=16)
    model.compile(keras.optimizers.SGD())
    graph = tf.function(model.train_step).get_concrete_function((X, Y)).graph
    products = {x for x in graph.get_operations() if x.type == "MatMul" and "grad" not in x.name}
    updates = [x for x in graph.get_operations() if x.type == "AssignSubVariableOp"]
    assert (len(products), len(updates)) == (2, len(model.trainable_weights))
    for update in updates:
        assert products <= needed_by(update), update.name
