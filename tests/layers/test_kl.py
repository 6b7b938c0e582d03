"""The KL term against NumPy, for each way that a mask can reach a kernel."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.stats import bernoulli, norm

from keras_lbd.layers import LearnableBernoulliDropout as Dropout
from keras_lbd.layers import kl_divergence, make_dropout


def scatter(*dropouts):
    """Assigns every unit its own rate, and returns the keep probabilities."""
    random = np.random.default_rng(0)
    for dropout in dropouts:
        for weight in dropout.trainable_weights:
            weight.assign(random.normal(0, 0.3 if weight.ndim else 0.02, weight.shape))
    return [1 - dropout.rate.astype("float64") for dropout in dropouts]


def squares(layer, axis=None):
    kernel = np.square(np.asarray(getattr(layer, "kernel", layer), "float64"))
    return kernel.sum(axis=axis)


def assert_weight_term(network, expected):
    assert float(kl_divergence(network, 1.0, 0.0)) == pytest.approx(expected / 2, rel=1e-4)


@pytest.mark.parametrize("strategy", ["lbd", "mc", "concrete", "standard", "gaussian", "none"])
@pytest.mark.parametrize("sharing", ["unit", "layer"])
def test_mlp(strategy, sharing):
    first, dropout, last = (
        layers.Dense(5),
        make_dropout(strategy, 0.3, rate_sharing=sharing),
        layers.Dense(2),
    )
    network = keras.Sequential([keras.Input((3,)), first, dropout, last])
    keep = np.broadcast_to(scatter(dropout)[0], 5)
    noise = (
        norm(1, np.sqrt(np.minimum(1 / keep - 1, 1))) if strategy == "gaussian" else bernoulli(keep)
    )
    expected = (squares(first) + (squares(last, 1) / keep).sum()) / (2 * 0.5**2)
    expected -= 3 * noise.entropy().sum()
    assert (keep == 1).all() == (strategy == "none")
    assert float(kl_divergence(network, 0.5, 3)) == pytest.approx(expected, rel=1e-4)


def test_gaussian_noise_earns_no_entropy_beyond_variance_one():
    layer = make_dropout("gaussian", 0.9)
    layer.build((None, 1))
    assert float(layer.total_entropy()) == pytest.approx(norm().entropy())


def test_channels_through_normalisation_pooling_and_flattening():
    dropout, dense = Dropout(noise_shape=(None, 1, 1, None)), layers.Dense(2)
    between = [layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D(), layers.Flatten()]
    network = keras.Sequential([keras.Input((4, 4, 3)), dropout, *between, dense])
    keep = scatter(dropout)[0].ravel()
    weights = (squares(dense, 1).reshape(4, 3) / keep).sum() / 2
    assert float(kl_divergence(network, 1, 1)) == pytest.approx(
        weights - bernoulli(keep).entropy().sum(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: layers.Conv2D(6, 2), lambda x: squares(x, (0, 1, 3))),
        (lambda: layers.Conv2DTranspose(6, 2), lambda x: squares(x, (0, 1, 2))),
        (lambda: layers.DepthwiseConv2D(2), lambda x: squares(x, (0, 1, 3))),
        (
            lambda: layers.Conv2D(6, 2, groups=2),
            lambda x: np.r_[
                squares(x.kernel[..., :3], (0, 1, 3)), squares(x.kernel[..., 3:], (0, 1, 3))
            ],
        ),
    ],
)
def test_convolutions(make, rows):
    dropout, convolution = Dropout(rate_sharing="channel"), make()
    network = keras.Sequential([keras.Input((3, 3, 4)), dropout, convolution])
    assert_weight_term(network, (rows(convolution) / scatter(dropout)[0]).sum())


def test_sums_over_consumers_through_addition_and_concatenation():
    x, dropout = keras.Input((3,)), Dropout()
    branch, joined, other = layers.Dense(3), layers.Dense(2), layers.Dense(2)
    masked = dropout(x)
    residual = masked + branch(masked) + keras.ops.tanh(masked)
    network = keras.Model(x, joined(layers.Concatenate()([x, masked])) + other(residual))
    (keep,) = scatter(dropout)
    masked_rows = squares(branch, 1) + squares(other, 1) + squares(joined, 1)[3:]
    assert_weight_term(network, (masked_rows / keep).sum() + squares(joined, 1)[:3].sum())


def test_across_nested_models():
    dropout, dense = Dropout(), layers.Dense(2)
    x = keras.Input((3,))
    inner = keras.Sequential([keras.Input((3,)), keras.Sequential([dropout])])
    network = keras.Sequential([keras.Input((3,)), inner, keras.Model(x, dense(x))])
    assert_weight_term(network, (squares(dense, 1) / scatter(dropout)[0]).sum())


def test_recurrent_and_attention_layers():
    x, dropout = keras.Input((None, 3)), Dropout()
    gru, attention = layers.GRU(2), layers.MultiHeadAttention(2, 2)
    masked = dropout(x)
    network = keras.Model(x, [gru(masked), attention(x, masked)])
    rows = (
        squares(gru.cell, 1)
        + squares(attention.key_dense, (1, 2))
        + squares(attention.value_dense, (1, 2))
    )
    bare = (
        squares(gru.cell.recurrent_kernel)
        + squares(attention.query_dense)
        + squares(attention.output_dense)
    )
    assert_weight_term(network, (rows / scatter(dropout)[0]).sum() + bare)


def test_frozen_kernels_count_only_behind_a_mask():
    first, dropout, last = (
        layers.Dense(4, trainable=False),
        Dropout(),
        layers.Dense(2, trainable=False),
    )
    network = keras.Sequential([keras.Input((3,)), first, dropout, last])
    assert_weight_term(network, (squares(last, 1) / scatter(dropout)[0]).sum())


class Silent(keras.Model):
    def __init__(self):
        super().__init__()
        self.dropout, self.dense = Dropout(), layers.Dense(2)

    def call(self, x):
        return self.dense(self.dropout(x))


class Declaring(Silent):
    def dropout_consumers(self):
        return [(self.dropout, self.dense)]


def test_a_subclassed_network_names_its_consumers():
    network = Declaring()
    network(np.ones((1, 3)))
    assert_weight_term(network, (squares(network.dense, 1) / scatter(network.dropout)[0]).sum())


def test_a_mask_with_no_known_consumer_is_warned_of():
    network = Silent()
    network(np.ones((1, 3)))
    with pytest.warns(UserWarning, match="dropout_consumers"):
        assert_weight_term(network, squares(network.dense))
