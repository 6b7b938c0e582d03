"""`convert` on transformers, custom layers and pretrained weights. It runs on every backend."""

import pickle
import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_lbd.layers import LearnableBernoulliDropout, kl_divergence
from keras_lbd.layers.converted import layers_in
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import BayesianModel, convert

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 4, 6)).astype("float32")
Y = np.arange(8) % 2
as_array = ops.convert_to_numpy
pytestmark = pytest.mark.filterwarnings("error:No kernel", "error:Keras's own dropout")


class Block(layers.Layer):
    """As users write one: unregistered, with no `build` and no `get_config`."""

    def __init__(self, width, rate=0.2, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(2, 3, dropout=rate)
        self.feed_forward = keras.Sequential([layers.Dense(5, "relu"), layers.Dropout(rate)])
        self.parts = [layers.Dropout(rate), layers.Dense(width)]

    def call(self, x):
        return x + self.parts[1](self.parts[0](self.feed_forward(self.attention(x, x))))


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.dropout, self.head = Block(6), layers.Dropout(0.3), layers.Dense(2)

    def call(self, x):
        return self.head(self.dropout(ops.mean(self.block(x), axis=1)))


def classifier(body):
    inputs = keras.Input((None, 6))
    pooled = layers.GlobalAveragePooling1D()(body(inputs))
    return keras.Model(inputs, layers.Dense(2, name="head")(pooled))


def as_if_trained(model):
    for weight in model.weights:
        weight.assign(as_array(weight) + RANDOM.normal(0, 0.05, weight.shape).astype("float32"))
    return model


def stock_dropouts(model):
    return [x for x in layers_in(model) if isinstance(x, layers.Dropout) and x.rate]


def converted(model, x=X, **options):
    """The copy, once it has been seen to predict as the original, which has not changed."""
    expected, kinds = as_array(model(x)), list(map(type, layers_in(model)))
    copy = convert(model, **options)
    np.testing.assert_allclose(as_array(copy(x)), expected, atol=1e-5)
    assert not set(map(id, copy.weights)) & set(map(id, model.weights))
    assert list(map(type, layers_in(model))) == kinds
    return copy


def reloaded(model, folder):
    model.save(folder / "model.keras")
    classes = {"Block": Block, "Subclassed": Subclassed}
    return keras.saving.load_model(folder / "model.keras", classes)


def fitted(network, x=X, y=Y):
    model = BayesianModel(network)
    model.compile(keras.optimizers.Adam(0.003), run_eagerly=True)
    model.fit(x, y, verbose=0)
    return model


def assert_all_have_learned(model, count):
    assert len(dropout_layers(model)) == count
    assert not stock_dropouts(model)
    assert all(abs(x.rate - x.initial_rate).max() > 1e-4 for x in dropout_layers(model))


def assert_alike(model, other, x=X):
    one, two = (each.predict_distribution(x, samples=2) for each in (model, other))
    np.testing.assert_allclose(one.mean, two.mean, atol=1e-6)
    assert one.mutual_information.max() > 0
    kl = [as_array(kl_divergence(each.network)) for each in (model, other)]
    assert kl[0] == pytest.approx(kl[1], rel=1e-5)


@pytest.mark.parametrize(("make", "count"), [(lambda: classifier(Block(6)), 3), (Subclassed, 4)])
def test_dropout_in_a_custom_layer_learns_and_is_saved(make, count, tmp_path):
    (original := make())(X)
    original.weights[0].trainable = False
    model = fitted(converted(as_if_trained(original)))
    assert_all_have_learned(model, count)
    assert sorted(x.rate.size for x in dropout_layers(model))[:3] == [2, 5, 5]  # 2 heads
    assert_alike(model, loaded := reloaded(model, tmp_path))
    assert not loaded.weights[0].trainable


def test_a_block_keeps_the_dtype_policy_that_it_was_made_under():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = classifier(Block(6))
    finally:
        keras.config.set_dtype_policy("float32")
    copy = convert(model)
    assert {x.compute_dtype for x in dropout_layers(copy)} == {"bfloat16"}
    np.testing.assert_array_equal(*(as_array(ops.cast(x(X), "float32")) for x in (copy, model)))


def test_a_converted_layer_can_be_reused_pickled_and_converted_again(tmp_path):
    copy = converted(classifier(lambda x: layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x)))
    dropout_layers(copy)[0].shared.assign(-0.01)
    (rate,) = (x.rate for x in dropout_layers(copy))
    reused = classifier(lambda x: copy.layers[1](x, x))
    for other in (reloaded(reused, tmp_path), pickle.loads(pickle.dumps(copy)), converted(copy)):
        np.testing.assert_allclose(dropout_layers(other)[0].rate, rate, rtol=1e-5)


@pytest.fixture(scope="module")
def task():
    keras_hub = pytest.importorskip("keras_hub")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = keras_hub.models.BertTokenizer(words)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = as_if_trained(keras_hub.models.BertBackbone(8, 1, 2, 8, 8, max_sequence_length=16))
    return keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)


TEXTS = ["good film", "bad film", "good", "bad"]


def test_a_keras_hub_task_stays_one(task, tmp_path, capsys):
    tokens = task.preprocessor(TEXTS)
    copy = converted(task, tokens)
    report = capsys.readouterr().err
    assert "Added 5 dropout layers" in report
    assert "7 of the 8 kernels" in report  # all but the new head's
    assert isinstance(copy, type(task))
    assert copy.preprocessor is not task.preprocessor
    np.testing.assert_allclose(copy.predict(TEXTS, verbose=0), as_array(task(tokens)), atol=1e-5)
    model = fitted(copy, TEXTS, Y[:4])
    assert_all_have_learned(model, 5)
    loaded = reloaded(model, tmp_path)
    assert_alike(model, loaded, tokens)
    of_text = loaded.predict_distribution(np.array(TEXTS), samples=2).mean
    np.testing.assert_allclose(of_text, model.predict_distribution(tokens, 2).mean, atol=1e-6)


def test_a_task_learns_its_rates_under_its_own_fit(task):
    task.compile(keras.optimizers.Adam(0.003), run_eagerly=True)
    copy = convert(task, num_examples=4)
    copy.fit(TEXTS, Y[:4], verbose=0)
    assert_all_have_learned(copy, 5)


@pytest.mark.parametrize("is_nested", [False, True])
def test_lora_survives_and_its_blocks_learn_their_rates(task, is_nested):
    backbone = as_if_trained(type(task.backbone).from_config(task.backbone.get_config()))
    backbone.enable_lora(2)
    as_if_trained(backbone)
    head = layers.Dense(2)(layers.Dropout(0.1)(backbone(backbone.input)["pooled_output"]))
    model = keras.Model(backbone.input, head) if is_nested else type(task)(backbone, 2)
    copy = converted(model, task.preprocessor(TEXTS))
    assert len(dropout_layers(copy)) == 5
    rates = {id(w) for x in dropout_layers(copy) for w in x.weights}
    others = [w.name for w in copy.trainable_weights if id(w) not in rates]
    assert others == [w.name for w in model.trainable_weights]
    assert len(copy.trainable_weights) == len(others) + len(rates)
    assert len(copy.weights) == len(model.weights) + len(rates)  # frozen kernels are not copied


@pytest.mark.parametrize("pack", [list, lambda x: {"a": x[0], "b": x[1]}])
def test_a_nested_model_with_several_inputs_is_as_a_flat_one(pack):
    def build(is_nested):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((3,), name=name) for name in "ab"]
        hidden = layers.Dense(4)(layers.Dense(4)(layers.Concatenate()(inputs)))
        if is_nested:
            base = keras.Model(pack(inputs), hidden)
            hidden = base(pack(inputs := [keras.Input((3,), name=name) for name in "ab"]))
        return keras.Model(inputs, layers.Dense(2)(hidden))

    flat, nested = (converted(build(each), [X[:, 0, :3], X[:, 1, :3]]) for each in (False, True))
    assert len(dropout_layers(nested)) == 2
    for layer, other in zip(nested.trainable_weights, flat.trainable_weights, strict=True):
        layer.assign(as_array(other))
    assert as_array(kl_divergence(nested)) == pytest.approx(as_array(kl_divergence(flat)))


def test_a_layer_that_is_also_used_inside_another_stays_shared():
    shared = layers.Dense(6)
    model = classifier(lambda x: layers.TimeDistributed(shared)(layers.Dropout(0.1)(shared(x))))
    assert len(converted(model).weights) == len(model.weights) + 2


def test_the_kl_finds_the_kernel_that_a_custom_layer_gives_its_dropout_to():
    class Head(layers.Layer):
        def __init__(self, rate, **kwargs):
            super().__init__(**kwargs)
            self.dropout, self.dense = layers.Dropout(rate), layers.Dense(2)

        def call(self, x):
            return self.dense(self.dropout(x))

        def get_config(self):
            return {"rate": self.dropout.rate}

    copy = converted(keras.Sequential([keras.Input((6,)), Head(0.75)]), X[:, 0])
    squares = np.square(as_array(copy.layers[0].dense.kernel)).sum()
    assert as_array(kl_divergence(copy, 1, 0)) == pytest.approx(squares / (2 * 0.25), rel=1e-4)
    assert copy.layers[0].get_config()["rate"] == 0.75


def test_what_cannot_be_converted_is_reported_and_not_advised_again(capsys):
    class Awkward(layers.Layer):
        def __init__(self, reads_rate, **kwargs):
            super().__init__(**kwargs)
            self.reads_rate, self.dropout = reads_rate, layers.Dropout(0.1, name="dropout")

        def call(self, x):
            if self.reads_rate:
                return self.dropout(x) if self.dropout.rate > 0 else x
            return ops.swapaxes(self.dropout(ops.swapaxes(x, 0, 1)), 0, 1)

    frozen = Block(6, name="frozen")
    stack = [Awkward(True, name="reads"), Awkward(False, name="turns"), frozen, layers.Dropout(0.1)]
    recurrent = layers.GRU(2, dropout=0.1, name="gru")
    model = keras.Sequential([keras.Input((4, 6)), *stack, recurrent, layers.Dense(2)])
    frozen.trainable = False
    copy, report = converted(model), capsys.readouterr().err
    assert len(dropout_layers(copy)) == 1
    assert "reads_dropout: the layer around it needs Keras's own" in report
    assert "turns_dropout: its first axis is not the batch" in report
    assert "gru: it is an argument" in report
    assert "it is in a frozen part" in report
    with warnings.catch_warnings(record=True, action="always") as caught:
        BayesianModel(copy)
    messages = " ".join(str(x.message) for x in caught)
    assert "'reads', 'turns', 'gru' neither learns" in messages
    assert "convert" not in messages


def small_network():
    hidden = [layers.Dense(40, name="first"), layers.Dropout(0.2), layers.Dense(2, name="second")]
    return keras.Sequential([keras.Input((6,)), *hidden])


def test_the_prior_is_centred_on_trained_weights_and_rates(tmp_path):
    copy = converted(as_if_trained(small_network()), X[:, 0])
    assert as_array(kl_divergence(copy)) == pytest.approx(0, abs=1e-4)
    for name in ("first", "second"):
        copy.get_layer(name).kernel.assign_add(ops.full(copy.get_layer(name).kernel.shape, 0.1))
    expected = (6 * 40 + 40 * 2 / 0.8) * 0.1**2 / (2 * 0.5**2)
    for network in (copy, reloaded(copy, tmp_path), keras.Sequential([keras.Input((6,)), copy])):
        assert as_array(kl_divergence(network, 0.5)) == pytest.approx(expected, rel=1e-3)


def test_fresh_weights_keep_the_prior_at_zero(tmp_path):
    recurrent = layers.Bidirectional(layers.LSTM(8, return_sequences=True))
    unbiased = layers.SeparableConv1D(6, 1, use_bias=False)
    odd = layers.Dense(6, bias_initializer="random_normal", kernel_initializer="zeros")
    fresh = classifier(lambda x: Block(6)(odd(layers.LayerNormalization()(unbiased(recurrent(x))))))
    trained = as_if_trained(small_network())
    for model, options in ((reloaded(fresh, tmp_path), {}), (trained, {"pretrained": False})):
        copy = convert(model, "none", **options)
        squares = sum(np.square(as_array(w)).sum() for w in model.weights if "kernel" in w.name)
        assert as_array(kl_divergence(copy)) == pytest.approx(squares / 2, rel=1e-4)


def test_a_base_that_is_unfrozen_later_is_centred_too():
    model = as_if_trained(small_network())
    model.get_layer("first").trainable = False
    copy = converted(model, X[:, 0])
    before = as_array(model.get_layer("first").kernel)
    copy.get_layer("first").trainable = True
    fitted(copy, X[:, 0])
    copy.get_layer("second").kernel.assign(as_array(model.get_layer("second").kernel))
    moved = np.square(as_array(copy.get_layer("first").kernel) - before).sum()
    assert moved > 0
    assert as_array(kl_divergence(copy, 1, 0)) == pytest.approx(moved / 2, rel=1e-3)


def test_a_layer_without_a_config_gets_a_message():
    class Holder(layers.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    stack = [keras.Input((6,)), Holder(layers.Dense(2)), LearnableBernoulliDropout()]
    with pytest.raises(ValueError, match="Give Holder a `get_config`"):
        convert(keras.Sequential(stack))
