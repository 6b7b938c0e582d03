"""The objective with a padding mask and two outputs, against enumeration of all masks."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from exact_gradients import Recorder
from keras import layers
from scipy import stats
from scipy.special import expit, log_softmax

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.layers.base import LOGIT_BOUND, OFFSET_GAIN
from keras_lbd.models import BayesianModel

TOKENS = np.array([[1, 2], [3, 0], [2, 0], [0, 0]], "int32")
KEPT = TOKENS > 0
TAGS = np.where(KEPT, [[0, 1], [1, 0], [0, 0], [0, 0]], -100)
SIZES = np.where(KEPT, [[0.5, -1.0], [2.0, 0], [-0.3, 0], [0, 0]], np.nan).astype("float32")
SIZE_WEIGHT, EXAMPLES, ENTROPY_WEIGHT = 0.4, 20, 2.0
MASKS = np.array(list(itertools.product([0.0, 1.0], repeat=4))).reshape(-1, 1, 2, 2)


def tagger(with_sizes, **options):
    keras.utils.set_random_seed(1)
    tokens, start = keras.Input((2,), dtype="int32"), keras.initializers.RandomNormal(0, 1, seed=2)
    embedded = layers.Embedding(4, 2, start, mask_zero=True, name="words")(tokens)
    hidden = LearnableBernoulliDropout(0.3, name="dropout")(embedded)
    tags = layers.Dense(2, "softmax", name="tag")(hidden)
    if not with_sizes:
        return BayesianModel(keras.Model(tokens, tags), **options)
    network = keras.Model(tokens, [layers.Dense(1, name="size")(hidden), tags])
    return BayesianModel(network, {"tag": "categorical", "size": "gaussian"}, **options)


def exact_loss(network, logits, with_sizes):
    """Only the three rows that have steps count, and only at those steps."""
    keep = expit(logits)
    words = np.asarray(network.get_layer("words").embeddings, "float64")[TOKENS]
    hidden, kernels = words * MASKS / keep, [np.asarray(network.get_layer("tag").kernel, "float64")]
    chosen = np.eye(2)[np.where(KEPT, TAGS, 0)]
    nll = -(log_softmax(hidden @ kernels[0], axis=-1) * chosen).sum(axis=-1)
    if with_sizes:
        kernels.append(np.asarray(network.get_layer("size").kernel, "float64"))
        nll -= SIZE_WEIGHT * stats.norm.logpdf(SIZES, (hidden @ kernels[1])[..., 0], 1.0001)
    chance = np.where(MASKS, keep, 1 - keep).prod(axis=(1, 2, 3))
    squares = np.square(np.hstack(kernels)).sum(axis=1) * (1 / keep).mean(axis=0)
    kl = squares.sum() / 2 - ENTROPY_WEIGHT * stats.bernoulli(keep).entropy().sum()
    return chance @ np.where(KEPT, nll, 0).sum(axis=(1, 2)) / 3 + kl / EXAMPLES


@pytest.mark.parametrize("with_sizes", [False, True], ids=["padding", "and two outputs"])
def test_the_rates_gradient_matches_enumeration(with_sizes):
    model = tagger(with_sizes, num_examples=EXAMPLES, entropy_weight=ENTROPY_WEIGHT)
    dropout, draws = model.network.get_layer("dropout"), 100
    logits = np.asarray(dropout.logits(), "float64")
    steps = 1e-5 * np.eye(4).reshape(4, 2, 2)
    ahead, behind = (
        np.array([exact_loss(model.network, logits + sign * x, with_sizes) for x in steps])
        for sign in (1, -1)
    )
    exact = (ahead - behind).reshape(2, 2) / 2e-5

    rows = TOKENS, {"tag": TAGS, "size": SIZES} if with_sizes else TAGS
    rows = keras.tree.map_structure(lambda x: np.tile(x, (2000, 1)), rows)
    weights = {"size": SIZE_WEIGHT} if with_sizes else None
    model.compile(Recorder(), loss_weights=weights, jit_compile=keras.backend.backend() == "jax")
    batches = tf.data.Dataset.from_tensors(rows).repeat()
    model.fit(batches, steps_per_epoch=draws, shuffle=False, verbose=0)
    mean, variance = model.optimizer.mean_and_variance([dropout.offsets])
    slope = OFFSET_GAIN * (1 - (logits / LOGIT_BOUND) ** 2)
    error = np.sqrt(variance / draws) / slope
    assert error.max() < 0.02 * np.abs(exact).max(), "too noisy to show anything"
    np.testing.assert_array_less(np.abs(mean / slope - exact), 4 * error)


def test_rows_that_are_all_padding_are_no_examples():
    model = tagger(with_sizes=False)
    model.compile("sgd", metrics=["accuracy"], run_eagerly=True)
    model.fit(TOKENS, TAGS, verbose=0)
    assert model.num_examples == 3
    whole, without = (
        model.evaluate(TOKENS[:rows], TAGS[:rows], verbose=0, return_dict=True) for rows in (4, 3)
    )
    assert whole == pytest.approx(without)
    with pytest.raises(ValueError, match="Received: -100"):
        model.fit(TOKENS + 1, TAGS, verbose=0)


def test_dropout_in_a_base_that_is_called_for_inference_is_off_in_training():
    base = keras.Sequential([keras.Input((3,)), layers.Dense(8), LearnableBernoulliDropout(0.5)])
    inputs, x = keras.Input((3,)), np.ones((4, 3), "float32")
    model = BayesianModel(keras.Model(inputs, layers.Dense(2)(base(inputs, training=False))))
    np.testing.assert_allclose(model(x, training=True), model(x))
    model.compile("adam", run_eagerly=True)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        model.fit(x, np.ones(4), verbose=0)
    np.testing.assert_allclose(base.layers[-1].rate, 0.5)
