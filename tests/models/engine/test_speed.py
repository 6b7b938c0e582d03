"""The fast paths must take the same steps as the slow one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel
from keras_lbd.models.backend import tensorflow as tensorflow_backend

X = np.random.default_rng(0).normal(size=(325, 3)).astype("float32")
Y = X.argmax(axis=1)


def make(*extra, **compile_options):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(8, "relu"), LearnableBernoulliDropout(seed=0), *extra]
    network = keras.Sequential([keras.Input((3,)), *hidden, keras.layers.Dense(3)])
    model = BayesianModel(network, num_examples=len(X))
    model.compile("adam", metrics=["accuracy"], **compile_options)
    return model


@pytest.mark.parametrize("batch_size", [5, 8])  # 65 full batches; 40 and a short one
def test_fused_steps_give_the_weights_of_single_steps(batch_size, monkeypatch):
    fast, slow = make(), make(jit_compile=False, steps_per_execution=1)
    options = {
        "batch_size": batch_size,
        "epochs": 2,
        "shuffle": False,
        "sample_weight": X[:, 0] ** 2,
    }
    fused, make_runner = [], tensorflow_backend._step_runner

    def counting_runner(*arguments):
        run = make_runner(*arguments)
        return lambda rows, span: fused.append(int(span[1])) or run(rows, span)

    monkeypatch.setattr(tensorflow_backend, "_step_runner", counting_runner)
    histories = [model.fit(X, Y, verbose=0, **options).history for model in (fast, slow)]
    assert (max(fused), sum(fused)) == (32, int(fast.optimizer.iterations))
    assert int(fast.optimizer.iterations) == 2 * np.ceil(len(X) / batch_size)
    for name, values in histories[1].items():
        np.testing.assert_allclose(histories[0][name], values, rtol=1e-4)
    for ours, theirs in zip(fast.get_weights(), slow.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_step_limits_are_kept_exactly():
    model = make()
    endless = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(4)
    model.fit(endless, steps_per_epoch=10, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == 20
    model.fit(endless, steps_per_epoch=37, verbose=0)
    assert int(model.optimizer.iterations) == 57
    assert model.evaluate(endless, steps=2, verbose=0) == pytest.approx(
        model.evaluate(X[:8], Y[:8], verbose=0)
    )


def test_a_batch_callback_sees_every_batch():
    seen = []
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(batch)
    )
    make().fit(X, Y, batch_size=50, callbacks=[watcher], verbose=0)
    assert seen == list(range(7))


class NotForXla(keras.layers.Layer):
    def call(self, x):
        return x * tf.ensure_shape(tf.numpy_function(lambda: np.float32(1), [], "float32"), ())


def test_a_layer_that_xla_cannot_compile_still_trains():
    model = make(NotForXla())
    losses = model.fit(X, Y, epochs=3, verbose=0).history["nll"]
    assert not model.jit_compile
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_fitting_many_models_draws_no_warning_about_retracing(caplog):
    """TensorFlow warns at the fifth trace of one piece of code, whichever models they are for."""
    for _ in range(5):
        model = BayesianModel(keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)]))
        model.compile("sgd", jit_compile=True)
        model.fit(np.zeros((2, 1)), np.arange(2), verbose=0)
    assert "retracing" not in caplog.text
