import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats
from scipy.special import softmax

from keras_lbd.layers import LearnableBernoulliDropout as Dropout
from keras_lbd.models import BayesianModel

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(100, 3)).astype("float32")
Y = X.argmax(axis=1)


def network(*last_layers):
    return keras.Sequential([keras.Input((3,)), layers.Dense(8, "relu"), Dropout(), *last_layers])


def classifier(**compile_options):
    model = BayesianModel(network(layers.Dense(3)))
    model.compile("adam", **compile_options)
    return model


@pytest.mark.parametrize(
    "last_layers",
    [
        lambda: [layers.Dense(3, "softmax")],
        lambda: [layers.Dense(3), layers.Softmax()],
        lambda: [layers.Dense(3, "softmax"), layers.Activation("linear", dtype="float32")],
        lambda: [
            layers.Reshape((1, 8)),
            layers.TimeDistributed(layers.Dense(3, "softmax")),
            layers.Flatten(),
        ],
        lambda: [layers.Dense(3), layers.Activation("softmax")],
        lambda: [keras.Sequential([layers.Dense(3, "softmax")])],
        lambda: [layers.Dense(3), layers.Lambda(lambda x: keras.ops.softmax(x))],
    ],
)
def test_a_final_softmax_is_not_applied_twice(last_layers):
    model = BayesianModel(network(*last_layers()))
    probabilities = np.asarray(model.network(X))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(model(X), probabilities, rtol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_regressor_keeps_its_final_sigmoid(tmp_path):
    model = BayesianModel(network(layers.Dense(1, "sigmoid")), "gaussian")
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(each(X), model.network(X), rtol=1e-6)


def test_a_padding_mask_reaches_the_layers_after_dropout():
    words = [keras.Input((None,), dtype="int32"), layers.Embedding(5, 4, mask_zero=True)]
    model = BayesianModel(keras.Sequential([*words, Dropout(), layers.GRU(3), layers.Dense(3)]))
    np.testing.assert_allclose(
        model(np.array([[1, 2, 0, 0]])), model(np.array([[1, 2]])), rtol=1e-6
    )


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.dropout, self.head = (
            layers.Dense(8),
            Dropout(),
            layers.Dense(3, "softmax"),
        )

    def call(self, x):
        return self.head(self.dropout(self.hidden(x)))

    def dropout_consumers(self):
        return [(self.dropout, self.head)]


@pytest.mark.slow
def test_a_subclassed_network_trains_on_tf_data():
    model = BayesianModel(Subclassed())
    model.compile(keras.optimizers.Adam(0.02), metrics=["accuracy"])
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)
    history = model.fit(batches, validation_data=batches, epochs=15, verbose=0).history
    assert model.num_examples == 100
    assert history["val_accuracy"][-1] > 0.85
    assert np.abs(model.network.dropout.rate - 0.2).max() > 0.02
    np.testing.assert_allclose(model(X), model.network(X), atol=1e-5)
    assert model.predict_distribution(batches).mutual_information.min() > 0


def test_named_inputs_of_mixed_types_and_precision():
    inputs = {
        "word": keras.Input((), dtype="int32", name="word"),
        "size": keras.Input((3,), name="size"),
    }
    joined = layers.Concatenate()([layers.Embedding(3, 4)(inputs["word"]), inputs["size"]])
    half = {"dtype": "mixed_float16"}
    outputs = layers.Dense(3, **half)(Dropout(**half)(layers.Dense(8, **half)(joined)))
    model = BayesianModel(keras.Model(inputs, outputs), **half)
    model.compile(keras.optimizers.Adam(0.02))
    x = {"size": X, "word": Y}
    model.fit(x, Y, epochs=10, validation_split=0.25, verbose=0)
    assert model.num_examples == 75
    assert (model.predict_distribution(x).mean.argmax(axis=1) == Y).mean() > 0.9


def test_stock_dropout_alone_is_warned_of():
    with pytest.warns(UserWarning, match="no epistemic uncertainty"):
        BayesianModel(keras.Sequential([keras.Input((3,)), layers.Dropout(0.2), layers.Dense(3)]))


def test_a_callback_can_predict_every_row():
    model, rows = classifier(jit_compile=False), []
    model.fit(X, Y, verbose=0)
    model.predict(X, verbose=0)
    count = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: rows.append(len(model.predict(X, verbose=0)))
    )
    model.fit(X, Y, callbacks=[count], verbose=0)
    assert rows == [100]


def test_a_stream_of_unknown_length_is_asked_for_its_size():
    endless = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10).repeat()
    with pytest.raises(ValueError, match="num_examples=N"):
        classifier().fit(endless, steps_per_epoch=2)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y + 1, "from 0 to 2"),
        (X, Y / 4, "whole numbers"),
        (X, Y.astype(str), "must hold numbers"),
        (np.where(X > 2, np.nan, X), Y, "NaN"),
        (X, None, "targets are missing"),
    ],
)
def test_bad_data_is_refused_before_training(x, y, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit(x, y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: classifier(loss="mse"), "takes no `loss`"),
        (lambda: BayesianModel(network(layers.Dense(3)), "poisson"), "`likelihood` must be"),
        (lambda: BayesianModel(network(layers.Dense(3)), estimator="rebar"), "`estimator`"),
        (lambda: BayesianModel(network(layers.Dense(3)), prior_std=0), "`prior_std`"),
        (lambda: BayesianModel(network(layers.Dense(3)), "heteroscedastic"), "two outputs"),
        (lambda: BayesianModel(network(layers.Dense(3, "softmax")), "bernoulli"), "does not suit"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.slow
def test_a_saved_model_opens_in_a_new_process_and_trains_on(tmp_path, shell):
    model = classifier(metrics=["accuracy"])
    model.fit(X, Y, epochs=2, verbose=0)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=X, y=Y, mean=model.predict_distribution(X).mean)
    script = """
import keras_lbd, keras, numpy as np
model, data = keras.saving.load_model("model.keras"), np.load("data.npz")
np.testing.assert_allclose(model.predict_distribution(data["x"]).mean, data["mean"], atol=1e-6)
assert (model.num_examples, int(model.optimizer.iterations)) == (100, 8)
assert "accuracy" in model.fit(data["x"][:64], data["y"][:64], verbose=0).history
assert (model.num_examples, int(model.optimizer.iterations)) == (64, 10)
"""
    shell(tmp_path, sys.executable, "-c", script)


def test_the_mean_is_of_probabilities_not_logits():
    head = layers.Dense(2, use_bias=False)
    model = BayesianModel(keras.Sequential([keras.Input((1,)), Dropout(0.5), head]))
    head.kernel.assign([[3.0, 0.0]])
    outcomes = softmax([[0.0, 0.0], [6.0, 0.0]], axis=1)
    result = model.predict_distribution(np.ones((1, 1)), samples=10_000)
    total = stats.entropy(outcomes.mean(axis=0))
    np.testing.assert_allclose(result.mean[0], outcomes.mean(axis=0), atol=0.008)
    assert result.entropy[0] == pytest.approx(total, abs=0.01)
    assert result.mutual_information[0] == pytest.approx(
        total - stats.entropy(outcomes, axis=1).mean(), abs=0.005
    )
