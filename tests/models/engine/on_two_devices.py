"""Checks under `MirroredStrategy`. A script, since devices are set before TensorFlow starts."""

import keras
import numpy as np
import tensorflow as tf
from exact_gradients import WEIGHTS, Tiny, assert_twin_shares_other_noise, noisy_model

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.layers.noise import Sampling, Training
from keras_lbd.models import BayesianModel, vae

halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
X = np.random.default_rng(0).random((32, 3), "float32")
Y = np.arange(32) % 2


def on_each_replica(function):
    return STRATEGY.experimental_local_results(STRATEGY.run(function))


def replicas_draw_their_own_masks():
    def draw(layer, kind, *arguments):
        with kind(*arguments):
            return layer(np.ones((4, 50), "float32"))

    with STRATEGY.scope():
        layer = LearnableBernoulliDropout(0.5, seed=1)
        layer.build((None, 50))
    first, second = on_each_replica(lambda: draw(layer, Training))
    later, _ = on_each_replica(lambda: draw(layer, Training))
    np.testing.assert_array_equal(first, draw(LearnableBernoulliDropout(0.5, seed=1), Training))
    for other in (first, later):
        assert 0.35 < np.mean(second == other) < 0.65
    np.testing.assert_array_equal(*on_each_replica(lambda: draw(layer, Sampling, 0, 0)))


def the_rates_gradient_is_that_of_enumeration():
    with STRATEGY.scope():
        Tiny("disarm").assert_unbiased(WEIGHTS, copies=2000, draws=100, within=0.02)
        assert_twin_shares_other_noise(noisy_model(), X, Y, batch_size=16)


def steps_are_those_of_one_device():
    def make():
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.1))
        norm = keras.layers.BatchNormalization(momentum=0.5, synchronized=True)
        model = BayesianModel(keras.Sequential([dense, norm, keras.layers.Dense(2)]))
        model.compile(keras.optimizers.SGD(0.5), jit_compile=False)
        return model

    # The replicas get 8 and 8 rows, then 8 and 3, then 5 and none.
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    data = rows.take(27).batch(16).concatenate(rows.skip(27).batch(16))
    with STRATEGY.scope():
        mirrored = make()
    histories, weights = [], []
    for model in (mirrored, make()):
        keras.utils.set_random_seed(0)  # `fit` builds it
        histories.append(model.fit(data, shuffle=False, verbose=0).history)
        weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_allclose(*weights, atol=1e-5)
    for name in ("loss", "nll", "kl"):
        np.testing.assert_allclose(histories[0][name], histories[1][name], rtol=1e-5)


def a_vae_trains_predicts_saves_and_exports():
    with STRATEGY.scope():
        model = vae(3, latent=2, hidden=[4])
        model.compile()
    assert np.isfinite(model.fit(X, batch_size=16, verbose=0).history["loss"])
    assert not np.allclose(*on_each_replica(lambda: model._training_state.noise(X, training=True)))

    expected = model.predict_distribution(X).mean
    model.save("model.keras")
    loaded = keras.models.load_model("model.keras")
    np.testing.assert_allclose(loaded.predict_distribution(X).mean, expected, atol=1e-6)
    model.export("exported")
    exported = tf.saved_model.load("exported")
    np.testing.assert_allclose(exported.serve(X)["mean"], expected, atol=1e-6)


replicas_draw_their_own_masks()
the_rates_gradient_is_that_of_enumeration()
steps_are_those_of_one_device()
a_vae_trains_predicts_saves_and_exports()
