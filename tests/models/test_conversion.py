import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import BayesianModel, convert

RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error:No kernel")


def converted(model, x):
    """The copy, once it has been seen to predict as the original and to share nothing with it."""
    config, expected = model.get_config(), model(x, training=False)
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


def test_an_application_that_has_dropout():
    model = keras.applications.MobileNetV3Small(
        (32, 32, 3), minimalistic=True, weights=None, classes=4
    )
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):  # or an untrained net's signal dies out
            layer.moving_variance.assign(layer.moving_variance / 5)
    x = RANDOM.uniform(0, 255, (2, 32, 32, 3)).astype("float32")
    assert np.ptp(model(x)) > 1e-3
    assert len(dropout_layers(converted(model, x))) == 1


def test_an_application_that_has_none():
    model = keras.applications.DenseNet121(input_shape=(32, 32, 3), include_top=False, weights=None)
    first_block = model.get_layer("pool2_pool").output  # the other three are more of the same
    outputs = layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(first_block))
    model, x = keras.Model(model.input, outputs), RANDOM.random((2, 32, 32, 3), "float32")
    assert np.ptp(model(x)) > 1e-3
    convolutions = sum(isinstance(layer, layers.Conv2D) for layer in model.layers)
    shapes = [layer.rate.shape for layer in dropout_layers(converted(model, x))]
    assert len(shapes) == convolutions  # none before the first, and one before the head
    assert all(shape[:2] == (1, 1) for shape in shapes[:-1])


def test_a_frozen_base_stays_frozen():
    base = keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.BatchNormalization()])
    base.trainable = False
    inputs = keras.Input((3,))
    model = keras.Model(inputs, layers.Dense(2, "softmax", name="head")(base(inputs)))
    copy = converted(model, RANDOM.normal(size=(4, 3)))
    assert {weight.path.split("/")[0] for weight in copy.trainable_weights} == {
        "head",
        "head_dropout",
    }
    assert len(model.trainable_weights) == 2


def test_a_subclassed_model_gets_a_message():
    class Own(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match="subclassed"):
        convert(Own())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: layers.Bidirectional(layers.LSTM(4)), (5, 3)),
        (lambda: layers.Dense(4), (3,)),
    ],
)
def test_a_final_sigmoid_is_applied_once(layer, shape):
    stack = [keras.Input(shape), layer(), layers.Dropout(0.3), layers.Dense(2, "sigmoid")]
    model, x = keras.Sequential(stack), RANDOM.normal(size=(4, *shape)).astype("float32")
    y, expected = np.eye(4, 2), np.asarray(model(x))
    wrapped = BayesianModel(convert(model), "bernoulli", num_examples=4)
    wrapped.compile(run_eagerly=True)
    np.testing.assert_allclose(wrapped(x), expected, atol=1e-6)
    nll = -np.log(np.where(y, expected, 1 - expected)).sum(axis=1).mean()
    assert wrapped.evaluate(x, y, return_dict=True, verbose=0)["nll"] == pytest.approx(nll, 1e-5)


def test_nothing_is_added_inside_a_frozen_base_and_its_dropout_stays(capsys):
    inner, inputs = keras.Input((3,)), keras.Input((3,))
    branch = layers.Dense(3)(layers.Dropout(0.4)(layers.Dense(4)(inner)))
    base = keras.Model(inner, layers.Add()([inner, branch]), name="base")
    base.trainable = False
    head = layers.Dense(2, "softmax", name="head")
    model = keras.Model(inputs, head(base(inputs, training=False)))
    copy = converted(model, x := RANDOM.normal(size=(4, 3)))
    assert capsys.readouterr().err == "Added 1 dropout layer, before head.\n"
    assert not dropout_layers(copy.get_layer("base"))
    assert not copy.get_layer("base").trainable

    model.trainable = False
    (ours,) = dropout_layers(converted(keras.Model(inner, head(base.output), trainable=False), x))
    np.testing.assert_allclose(ours.rate, 0.4, rtol=1e-5)
    assert ours.trainable


@pytest.mark.parametrize("steps", [5, None])
def test_dropout_is_reached_under_wrappers_and_in_its_other_kinds(steps):
    each_step = keras.Sequential(
        [layers.Conv1D(2, 2), layers.SpatialDropout1D(0.1), layers.Flatten()]
    )
    stack = [
        keras.Input((steps, 3, 2)),
        layers.TimeDistributed(each_step),
        layers.Dense(4),
        layers.TimeDistributed(layers.Dropout(0.2)),
        layers.Dense(4),
        layers.Pipeline([layers.GaussianDropout(0.3), layers.Dense(4)]),
        layers.AlphaDropout(0.4),
        layers.Dense(2, "softmax"),
    ]
    x = RANDOM.normal(size=(4, 5, 3, 2)).astype("float32")
    copy = converted(keras.Sequential(stack), x)
    rates = [layer.rate.mean() for layer in dropout_layers(copy)]
    np.testing.assert_allclose(rates, [0.1, 0.2, 0.3, 0.4], rtol=1e-5)
    assert dropout_layers(copy)[0].mask_shape(np.zeros((4, 5, 2, 2))) == (4, 5, 1, 2)


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_an_adapted_vocabulary_is_kept(mode):
    texts = tf.constant([["red red blue"], ["green"], ["blue sky"]])
    words = layers.TextVectorization(
        output_mode=mode, output_sequence_length=3 if mode == "int" else None
    )
    words.adapt(texts)
    body = [layers.Embedding(9, 2), layers.Flatten()] if mode == "int" else [layers.Dense(3)]
    stack = [keras.Input((1,), dtype="string"), words, *body, layers.Dense(2, "softmax")]
    copy = converted(keras.Sequential(stack), texts)
    assert copy.layers[0].get_vocabulary() == words.get_vocabulary()
    assert BayesianModel(copy).predict_distribution(texts).mutual_information.min() > 0


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.LSTM(2, dropout=0.3, name="this"),
        lambda: layers.Bidirectional(layers.GRU(2, recurrent_dropout=0.3), name="this"),
        lambda: layers.GaussianDropout(0.3, name="this"),
        lambda: lambda x: layers.MultiHeadAttention(1, 2, dropout=0.3, name="this")(x, x),
    ],
)
def test_dropout_that_is_not_sampled_is_named(layer):
    inputs = keras.Input((4, 3))
    outputs = layers.Dense(2)(LearnableBernoulliDropout()(layer()(inputs)))
    with pytest.warns(UserWarning, match="dropout in 'this' neither learns nor is sampled"):
        BayesianModel(keras.Model(inputs, outputs))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: layers.LSTM(4, return_sequences=True)(x),
        lambda x: layers.Bidirectional(layers.GRU(2, return_sequences=True))(x),
        lambda x: layers.MultiHeadAttention(2, 2)(x, x),
        lambda x: layers.TimeDistributed(layers.Dense(4))(x),
    ],
)
@pytest.mark.parametrize("frozen", ["the base", "one variable", "all but one variable"])
def test_every_variable_keeps_its_own_trainable_flag(body, frozen):
    x = keras.Input((3, 4))
    base = keras.Model(x, layers.Flatten()(layers.BatchNormalization()(body(x))), name="base")
    base.trainable = frozen == "one variable"
    base.weights[1].trainable = frozen == "all but one variable"
    model = keras.Sequential([keras.Input((3, 4)), base, layers.Dropout(0.1), layers.Dense(2)])
    copy = convert(model, verbose=False)
    ours = copy.get_layer("base")
    assert [w.trainable for w in ours.weights] == [w.trainable for w in base.weights]
    assert [x.trainable for x in ours.layers[1:]] == [x.trainable for x in base.layers[1:]]
    rates = dropout_layers(copy)[0].weights
    assert len(copy.trainable_weights) == len(model.trainable_weights) + len(rates)


def test_one_of_our_layers_keeps_the_settings_of_its_kl_term():
    settings = {"num_examples": 200, "entropy_weight": 1.0, "prior_std": 3.0}
    stack = [keras.layers.Dense(4), LearnableBernoulliDropout(**settings), keras.layers.Dense(2)]
    (copy,) = dropout_layers(convert(keras.Sequential([keras.Input((3,)), *stack]), verbose=False))
    assert {name: getattr(copy, name) for name in settings} == settings
