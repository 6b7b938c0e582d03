import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import convnet, mlp_classifier
from keras_lbd.models.likelihoods.regression import Gaussian
from keras_lbd.models.pruning import Search, cut
from keras_lbd.models.zoo.mlp import gated, mlp_for_targets

SEVERAL = {"hidden": (6,), "activation": "relu", "dropout": "lbd"}
NETWORKS = {
    "mlp": lambda: mlp_classifier((3, 3), 4, hidden=(7, 5), input_rate=0.1, standardise=(1, 2)),
    "linear": lambda: mlp_classifier(6, 3, hidden=()),
    "several": lambda: gated(
        mlp_for_targets((4,), {"a": 3, "b": Gaussian()}, **SEVERAL), [0, 0, 1, 2]
    ),
    "convnet": lambda: convnet((20, 20, 3), 3, hidden=(4, 5, 6)),
}


def kernel_weights(model):
    return sum(np.prod(weight.shape) for weight in model.weights if weight.name == "kernel")


@pytest.mark.parametrize("name", NETWORKS)
def test_the_cut_network_computes_what_the_masked_one_did(name, tmp_path):
    model, random = NETWORKS[name](), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name != "kernel":
            weight.assign(random.uniform(0.1, 0.9, weight.shape))
    search = Search(model, 0.5, steps=1, learning_rate=0.15)
    for mask in search.masks:
        is_open = random.permutation(mask.offsets.shape[0]) % 2 == 0
        mask.offsets.assign(np.where(is_open, random.uniform(-1, 1, len(is_open)), -1e3))
    small = cut(model, search, widths := search.units_left())

    assert kernel_weights(small) == search.chain.weights(widths) < 0.7 * kernel_weights(model)
    assert [x.name for x in dropout_layers(small)] == [x.name for x in dropout_layers(model)]
    small.save(tmp_path / "small.keras")
    x = random.normal(size=(5, *model.input_shape[1:])).astype("float32")
    loaded = keras.saving.load_model(tmp_path / "small.keras")
    for ours, masked in zip(*map(keras.tree.flatten, (loaded(x), search(x))), strict=True):
        np.testing.assert_allclose(ours, masked, atol=2e-3)  # a closed mask lets 0.0003 through


def test_the_masks_gradient_matches_enumeration():
    model = mlp_classifier(3, 2, hidden=(), num_examples=1)
    search = Search(model, share=1.0, steps=1, learning_rate=0.15)
    search.compile()
    (mask,), row = search.masks, np.array([1.0, -2.0, 3.0], "float32")
    mask.offsets.assign([-2.0, -1.0, 0.5])
    x = np.tile(row, (200_000, 1))
    with tf.GradientTape() as tape:
        loss = search.compute_loss(x, np.ones(len(x)), search(x, training=True))

    kernel = model.network.layers[-1].kernel.numpy()[:, 0]
    choices = np.array(list(itertools.product([0, 1], repeat=3)))

    def expected_loss(offsets):
        keep = expit(8 * np.tanh((2 + offsets) / 8))
        weights = np.where(choices, keep, 1 - keep).prod(axis=1)
        return weights @ np.logaddexp(0, -(choices * row) @ kernel)

    start = mask.offsets.numpy().astype("float64")
    exact = [(expected_loss(start + h) - expected_loss(start - h)) / 2e-5 for h in np.eye(3) * 1e-5]
    np.testing.assert_allclose(tape.gradient(loss, mask.offsets), exact, atol=1e-3)
    assert np.abs(exact).max() > 0.02
