"""The user's own network, as far as it can be tested without tracking a run."""

from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from PIL import Image

from keras_lbd.layers.converted import prior_mean_of
from keras_lbd.layers.graph import dropout_layers, nested_layers
from keras_lbd.models import BayesianModel, mlp_regressor
from keras_lbd.training.config.run_config import logged_path, with_logged_paths
from keras_lbd.training.data.dataset import data_tags
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.encoding import encode_rows
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request
from keras_lbd.training.warm_start import Growth, grown

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(120, 4)) * [1, 10, 100, 1] + [0, 50, 1000, 0]).astype("float32")
CLASSES, VALUES = (X[:, 0] > -0.5).astype(int) + (X[:, 0] > 0.5), 500 + 30.0 * X[:, 0] + X[:, 1]
IMAGES = RANDOM.integers(256, size=(120, 6, 6), dtype="uint8")
TABLE = pd.DataFrame(X.astype("float64"), columns=list("abcd")).assign(y=VALUES)


def network(shape, *stack, outputs=3, end=None):
    start = [keras.Input(shape)] if shape else []
    last = [layers.Dense(8, "relu", name="hidden"), layers.Dense(outputs, end, name="last")]
    return keras.Sequential([*start, *stack, *last])


def planned(model, data=(X, CLASSES), **settings):
    if isinstance(data, pd.DataFrame):
        settings = {"data": "DataFrame", "target": "y"} | settings
    frame = None if isinstance(data, str) else data
    named = {"data": data if frame is None else "arrays", "model": model}
    request = Request(named | settings, frame=frame)
    config = request.config()
    return make_plan(config, request.load(config, Observer())[0])


def layer_of(model, name):
    return next(each for each in nested_layers(model) if each.name == name)


def predicted(plan):
    test, encoder = plan.dataset.test, plan.rows.encoder
    x = encode_rows(encoder, test) if encoder else test.x.astype("float32")
    return np.asarray(plan.build()(x))


def test_learned_weights_are_drawn_afresh_and_the_others_are_kept():
    scaling, seeded = layers.Normalization(name="scaling"), keras.initializers.HeNormal(seed=1)
    scaling.adapt(X)
    frozen, half = layers.Dense(5, name="frozen", trainable=False), layers.Dense(5, name="half")
    batch_norm = layers.BatchNormalization(name="batch_norm")
    model = network((4,), scaling, frozen, half, batch_norm, layers.Dense(5, None, True, seeded))
    half.kernel.trainable = False
    model.set_weights([each + 1 for each in model.get_weights()])
    before = model.get_weights()

    plan = planned(model)
    first, second = plan.build(), plan.build()
    for name in ("scaling", "frozen"):
        np.testing.assert_equal(
            layer_of(first, name).get_weights(), layer_of(model, name).get_weights()
        )
    np.testing.assert_equal(layer_of(first, "half").kernel.numpy(), half.kernel.numpy())
    assert not layer_of(first, "half").kernel.trainable
    assert not layer_of(first, "half").bias.numpy().any()
    assert not layer_of(first, "batch_norm").moving_mean.numpy().any()
    for name in (layer.name for layer in model.layers[4:]):
        kernels = {layer_of(each, name).kernel.numpy().tobytes() for each in (model, first, second)}
        assert len(kernels) == 3
    np.testing.assert_equal(model.get_weights(), before)
    assert plan.dataset.network.inputs == "raw"


@pytest.mark.parametrize("divisor", [1, 255])
def test_fine_tuning_finds_the_scale_of_pixels_that_the_weights_were_trained_on(divisor):
    y = (IMAGES[:, 0, 0] > 127).astype(int)
    model = network((6, 6, 1), layers.Flatten(), outputs=1, end="sigmoid")
    hidden = np.zeros((36, 8))
    hidden[0, 0] = divisor / 255
    model.set_weights([hidden, np.zeros(8), np.full((8, 1), 40.0), np.array([-20.0])])
    plan = planned(model, (IMAGES, y), fine_tune=True)
    expected = model(plan.dataset.test.x[..., None] / divisor)
    np.testing.assert_allclose(predicted(plan)[:, 1:], expected, atol=1e-5)


def test_a_fine_tuned_regressor_gets_a_table_as_it_is_and_predicts_as_before():
    table = TABLE.assign(c=TABLE.c.mask(TABLE.index % 9 == 0), d=7.0, e=TABLE.d > 0)
    model = network((5,), outputs=1)
    hidden = np.zeros((5, 8))
    hidden[:, 0] = [30, 1, 0, 1, 2]
    model.set_weights([hidden, np.full(8, 100.0), np.eye(8, 1), np.array([393.0])])
    plan = planned(model, table, fine_tune=True)
    x = plan.dataset.test.x
    expected = 493 + 30 * x["a"] + x["b"] + 7 + 2 * (x["e"] == "true")
    np.testing.assert_allclose(predicted(plan)[:, 0], expected, rtol=1e-5)


def test_inputs_are_standardised_unless_the_network_scales_them():
    own = {
        "standardised": [layers.Flatten(), layers.Dropout(0.1)],
        "raw": [layers.Flatten(), layers.Rescaling(1 / 255)],
    }
    for scaling, stack in own.items():
        assert planned(network((6, 6), *stack), (IMAGES, CLASSES)).dataset.network.inputs == scaling
    ids = network((36,), layers.Embedding(256, 2), layers.Flatten())
    assert planned(ids, (IMAGES, CLASSES)).dataset.network.inputs == "raw"


@pytest.mark.parametrize("shape", [(36,), (6, 6, 1), (None, None, 1), None])
def test_images_are_reshaped_for_the_network(shape):
    stack = [] if shape == (36,) else [layers.Conv2D(2, 3), layers.GlobalAveragePooling2D()]
    plan = planned(network(shape, *stack, end="softmax"), (IMAGES, CLASSES))
    np.testing.assert_allclose(predicted(plan).sum(axis=1), 1, rtol=1e-5)


def test_a_network_with_no_input_keeps_its_adapted_scaling():
    scaling = layers.Normalization(name="scaling")
    scaling.adapt(X)
    model = network(None, scaling, outputs=1)
    plan = planned(model, TABLE.assign(a=TABLE.a.mask(TABLE.index < 9)))
    np.testing.assert_equal(layer_of(plan.build(), "scaling").get_weights(), scaling.get_weights())
    assert not model.built


def test_a_new_category_at_a_refit_widens_the_first_layer():
    towns = TOWNS.assign(d=TOWNS.d.mask(TOWNS.index >= 110, "west"), b=TOWNS.index * 1.5)
    plan = planned(network((6,), outputs=1), towns, split_by="b")
    everything = replace(plan.dataset, train=plan.dataset.train.followed_by(plan.dataset.test))
    assert make_plan(plan.config, everything).build().input_shape == (None, 7)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.drop = layers.Dense(8, name="hidden"), layers.Dropout(0.3)
        self.last = layers.Dense(3)

    def call(self, x):
        return self.last(self.drop(self.hidden(x)))


@pytest.mark.parametrize("is_built", [False, True])
def test_a_subclassed_model_is_converted_and_drawn_afresh(is_built):
    model = Subclassed()
    if is_built:
        model(X)
    plan = planned(model)
    first, second = plan.build(), plan.build()
    assert len(dropout_layers(first)) == 1
    kernels = [layer_of(each, "hidden").kernel.numpy() for each in (first, second)]
    assert (kernels[0] != kernels[1]).all()


def test_the_prior_is_centred_on_the_weights_only_for_fine_tuning():
    model = network((4,))
    model.set_weights([each + 3 for each in model.get_weights()])
    for fine_tune in (False, True):
        kernel = layer_of(planned(model, fine_tune=fine_tune).build(), "last").kernel
        assert (prior_mean_of(kernel) is not None) == fine_tune


def test_an_update_keeps_vocabularies_and_single_frozen_variables():
    x, lookup = (
        IMAGES[:, 0, :2].astype(int) // 64 * 7,
        layers.IntegerLookup(output_mode="multi_hot"),
    )
    lookup.adapt(x)
    model = network((2,), lookup)
    model.get_layer("hidden").kernel.trainable = False
    old = planned(model, (x, CLASSES)).build()
    new = grown(old, Growth([0]))
    np.testing.assert_allclose(new(x.astype("float32")), old(x.astype("float32")))
    assert not layer_of(new, "hidden").kernel.trainable


def test_a_folder_is_read_at_the_network_s_size(tmp_path):
    for number, image in enumerate(IMAGES[:60]):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    plan = planned(network((10, 12, 3), layers.Flatten(), outputs=2), str(tmp_path))
    assert plan.dataset.array.shape[1:] == (12, 12, 1)
    assert predicted(plan).shape == (12, 2)


def test_dropout_layers_keep_their_rates_unless_one_is_given():
    model = network((4,), layers.Dense(8), layers.Dropout(0.4))
    for settings, rate in (({}, 0.4), ({"dropout": "mc", "rate": 0.05}, 0.05)):
        (layer,) = dropout_layers(planned(model, input_rate=0, **settings).build())
        assert layer.rate.mean() == pytest.approx(rate, rel=1e-3)


def test_only_a_dense_classifier_gets_dropout_on_its_inputs():
    assert planned(network((4,)), rate=0.3).config.input_rate == 0.15
    assert planned(network((4,), layers.Dropout(0.1))).config.input_rate is None
    assert planned(network((4,), outputs=1), (X, VALUES)).config.input_rate is None
    convnet = network((6, 6, 1), layers.Conv2D(2, 3), layers.Flatten())
    assert planned(convnet, (IMAGES, CLASSES)).config.input_rate is None


def test_a_positive_output_can_reach_targets_below_their_mean():
    plan = planned(network((4,), outputs=1, end="softplus"), (X, VALUES))
    last = layer_of(model := plan.build(), "last")
    for bias, (low, high) in {-30: (0, VALUES.min()), 0.5: (500, 600)}.items():
        last.set_weights([np.zeros((8, 1)), np.array([bias])])
        assert low <= float(model(X[:1])[0, 0]) < high


def test_a_bayesian_model_gives_its_network_and_its_likelihood():
    plan = planned(mlp_regressor(4, likelihood="heteroscedastic", hidden=(8,)), (X, VALUES))
    assert type(model := plan.build()) is BayesianModel
    assert model.likelihood.kind == plan.config.likelihood == "heteroscedastic"


def test_several_targets_take_named_outputs_or_share_one():
    table, inputs = TABLE.assign(z=np.array(list("pqr"))[CLASSES]), keras.Input((4,))
    hidden = layers.Dense(8)(inputs)
    named = keras.Model(inputs, {"y": layers.Dense(1)(hidden), "z": layers.Dense(3)(hidden)})
    for model in (named, network((4,), outputs=4)):
        shapes = planned(model, table, target=["z", "y"]).build().output_shape
        assert shapes == {"z": (None, 3), "y": (None, 1)}


def test_a_segmenter_is_checked_against_the_masks():
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Conv2D(4, 1), layers.Conv2D(2, 1)])
    assert predicted(planned(model, (IMAGES, (IMAGES > 99).astype(int)))).shape[1:] == (6, 6, 2)


def test_the_digest_follows_what_a_run_keeps():
    def digest(model, **settings):
        return data_tags(planned(model, **settings).dataset)["network"]

    first, second = (network((4,), layers.Dense(3), layers.Dropout(0.1)) for _ in range(2))
    assert digest(first) == digest(second)
    assert digest(first) != digest(network((4,), layers.Dense(3), layers.Dropout(0.2)))
    assert digest(first, fine_tune=True) != digest(second, fine_tune=True)


def test_a_path_keeps_its_case_and_is_not_logged(tmp_path):
    network((4,)).save(path := tmp_path / "MyNet.keras")
    config = planned(path).config
    assert config.model == str(path)
    assert with_logged_paths(config.to_json())["model"] == logged_path(str(path)) == "MyNet.keras"


class Unregistered(layers.Layer):
    def call(self, x):
        return x


def two_inputs():
    inputs = [keras.Input((2,)), keras.Input((2,))]
    return keras.Model(inputs, network((4,))(layers.Concatenate()(inputs)))


TOWNS = TABLE.assign(d=np.array(["north", "south", "east"])[CLASSES % 2 + (X[:, 3] > 0)])
MISTAKES = {
    r"shape \(5,\), but the data's have the shape \(4,\)": lambda: planned(network((5,))),
    r"\(4, 9\), but .* \(6, 6\)": lambda: planned(network((4, 9)), (IMAGES, CLASSES)),
    r"\(4,\), but .* \(6,\) once encoded: 'd' has 3": lambda: planned(network((4,)), TOWNS),
    r"\(5,\), but the data needs \(3,\)": lambda: planned(network((4,), outputs=5)),
    "--task regression": lambda: planned(network((4,), outputs=1)),
    "--likelihood heteroscedastic": lambda: planned(network((4,), outputs=2), (X, VALUES)),
    "end in a sigmoid": lambda: planned(network((4,), end="sigmoid")),
    "cannot give targets": lambda: planned(network((4,), outputs=1, end="sigmoid"), (X, VALUES)),
    "your encoding": lambda: planned(network((6,), outputs=1), TOWNS, fine_tune=True),
    "Python lambda": lambda: planned(network((4,), layers.Lambda(lambda x: x))),
    "class 'Unregistered'.*register_keras": lambda: planned(network((4,), Unregistered())),
    "no weights to fine-tune": lambda: planned(network(None), fine_tune=True),
    "single numeric Input": lambda: planned(two_inputs()),
    "must be a Keras model": lambda: planned(network),
    "--hidden is for the zoo": lambda: planned(network((4,)), hidden=(8,)),
    "--prune is for": lambda: planned(network((4,)), prune=0.5),
    "HDF5": lambda: planned("old.h5"),
    "There is no file": lambda: planned("absent.keras"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_before_training(message):
    with pytest.raises(UserError, match=message):
        MISTAKES[message]()


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    network((4,)).save(path := tmp_path / "cut.keras")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        planned(path)
