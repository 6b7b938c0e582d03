"""What must hold on every backend. CI runs this file on JAX as well."""

import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel, mlp_classifier, mlp_regressor

X = np.random.default_rng(0).normal(size=(2400, 4)).astype("float32")


class Network(keras.Model):
    def __init__(self, activation, last_op):
        super().__init__()
        self.drop, self.last_op = LearnableBernoulliDropout(), last_op
        self.head = layers.Dense(3, activation)

    def call(self, x):
        return self.last_op(self.head(self.drop(x)))

    def dropout_consumers(self):
        return [(self.drop, self.head)]


@pytest.mark.parametrize(
    ("likelihood", "activation", "last_op", "is_missing"),
    [
        ("categorical", "softmax", lambda x: x, False),
        ("categorical", None, ops.softmax, False),
        ("categorical", "softmax", lambda x: ops.reshape(ops.cast(x, "float32"), (-1, 3)), False),
        ("bernoulli", "sigmoid", lambda x: x, False),
        ("bernoulli", None, ops.sigmoid, False),
        ("categorical", None, lambda x: x, True),
        ("categorical", "softmax", ops.log, True),
        ("categorical", None, lambda x: ops.exp(x) / ops.sum(ops.abs(x), -1, keepdims=True), True),
        ("bernoulli", "silu", lambda x: x, True),
    ],
)
def test_a_subclassed_networks_final_activation_is_applied_once(
    likelihood, activation, last_op, is_missing
):
    network = Network(activation, last_op)
    final = ops.softmax if likelihood == "categorical" else ops.sigmoid
    expected = final(network(X[:5])) if is_missing else network(X[:5])
    np.testing.assert_allclose(BayesianModel(network, likelihood)(X[:5]), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["classifier", "regressor"])
def test_a_calibrated_model_covers_with_and_without_sampling(kind, tmp_path):
    noisy = X[:, 0] + np.random.default_rng(1).normal(size=len(X))
    if kind == "classifier":
        model, y = mlp_classifier(4, 3, hidden=(8,)), np.digitize(noisy, [-0.5, 0.5])
    else:
        model, y = mlp_regressor(4, hidden=(8,)), noisy
    model.calibrate(X[:1200], y[:1200], level=0.8)
    model.save(tmp_path / "model.keras")
    model, x, y = keras.saving.load_model(tmp_path / "model.keras"), X[1200:], y[1200:]
    for one_pass in (False, True):
        result = model.predict_distribution(x, one_pass=one_pass)
        if kind == "classifier":
            covered = result.sets()[np.arange(len(y)), y]
        else:
            lower, upper = (np.ravel(bound) for bound in result.interval(0.8))
            covered = (lower <= y) & (y <= upper)
        assert covered.mean() == pytest.approx(0.8, abs=0.05)
        assert result.unfamiliar.mean() < 0.03
    assert model.predict_distribution(30 * x).unfamiliar.mean() > 0.9


WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None  # importing it now fails
import keras_lbd.layers, keras_lbd.models, keras, numpy as np

x = np.random.default_rng(0).normal(size=(200, 3)).astype("float32")
model = keras_lbd.models.mlp_regressor(3, hidden=(4,), entropy_weight="auto")
model.compile("adam")
model.fit(x, x[:, 0], batch_size=2, validation_split=0.2, verbose=0)
model.calibrate(x, x[:, 0])
model.save("model.keras")
print(keras.saving.load_model("model.keras").predict_distribution(x[:5]).interval()[0].shape)
"""


@pytest.mark.slow
def test_the_core_trains_and_predicts_on_jax_without_tensorflow(tmp_path, shell, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert shell(tmp_path, sys.executable, "-c", WITHOUT_TENSORFLOW).stdout.strip() == "(5,)"
