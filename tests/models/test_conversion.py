import keras
import numpy as np
import pytest
from keras import layers

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import BayesianModel, convert

RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error:No kernel")


def converted(model, x):
    """The copy, once it has been seen to predict as the original and to share nothing with it."""
    config, expected = model.get_config(), model(x)
    copy = convert(model)
    np.testing.assert_allclose(BayesianModel(copy)(x), expected, atol=1e-6)
    assert not {id(weight) for weight in copy.weights} & {id(weight) for weight in model.weights}
    assert model.get_config() == config
    return copy


def test_dropout_layers_are_swapped_in_nested_models():
    x = RANDOM.normal(3, 2, (8, 4, 4, 2))
    scaling = layers.Normalization()
    scaling.adapt(x)
    base = keras.Sequential([layers.Conv2D(3, 2), layers.SpatialDropout2D(0.3), layers.Flatten()])
    head = [
        layers.Dense(5),
        layers.Dropout(0.5),
        layers.Lambda(lambda x: 2 * x),
        layers.Dense(3, "softmax"),
    ]
    copy = converted(keras.Sequential([keras.Input((4, 4, 2)), scaling, base, *head]), x)
    spatial, plain = dropout_layers(copy)
    assert isinstance(spatial, LearnableBernoulliDropout)
    np.testing.assert_allclose(spatial.rate, np.full((1, 1, 3), 0.3), rtol=1e-5)
    np.testing.assert_allclose(plain.rate, np.full(5, 0.5), rtol=1e-5)


def test_dropout_is_inserted_among_shared_recurrent_and_attention_layers():
    first, second, shared = keras.Input((5, 3)), keras.Input((5, 3)), layers.Dense(4)
    query, value = shared(first), shared(second)
    mixed = query + layers.MultiHeadAttention(2, 2)(query, value)
    outputs = layers.Dense(3, "softmax", name="head")(layers.GRU(4, name="reader")(mixed))
    x = list(RANDOM.normal(size=(2, 8, 5, 3)).astype("float32"))
    copy = converted(keras.Model([first, second], outputs), x)
    assert [layer.name for layer in dropout_layers(copy)] == ["reader_dropout", "head_dropout"]


def test_an_application():
    model = keras.applications.MobileNetV3Small(
        (32, 32, 3), minimalistic=True, weights=None, classes=4
    )
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):  # or an untrained net's signal dies out
            layer.moving_variance.assign(layer.moving_variance / 5)
    x = RANDOM.uniform(0, 255, (2, 32, 32, 3)).astype("float32")
    assert np.ptp(model(x)) > 1e-3
    assert len(dropout_layers(converted(model, x))) == 1


def test_a_subclassed_model_gets_a_message():
    class Own(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match="subclassed"):
        convert(Own())
