"""What works on a `keras.Model` works on a `BayesianModel`, or is refused with the fix.

Each use is run on both, around equal networks. With no dropout and no prior, the two have the
same loss, and so must give the same numbers.
"""

import copy
import math
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import callbacks, layers

from keras_lbd.layers import LearnableBernoulliDropout, make_dropout
from keras_lbd.models import BayesianModel

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 4)).astype("float32")
Y = (X[:, 0] + RANDOM.normal(size=48) > 0).astype("int32")
WEIGHTS = RANDOM.uniform(0.5, 2, 48).astype("float32")
TOKENS = np.where(np.arange(5) < RANDOM.integers(1, 6, (48, 1)), RANDOM.integers(1, 7, (48, 5)), 0)
QUIET = {"verbose": 0, "shuffle": False, "batch_size": 24}


def one_unit():
    hidden = [layers.Dense(5, "tanh"), make_dropout("none")]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1, "sigmoid")])


def frozen_residual_base():
    inner, outer = keras.Input((4,)), keras.Input((4,))
    branch = layers.BatchNormalization()(layers.Dense(4)(inner))
    base = keras.Model(inner, layers.Add()([inner, branch]))
    base.trainable = False
    return keras.Model(outer, layers.Dense(1, "sigmoid")(base(outer, training=False)))


def named_inputs():
    inputs = {"left": keras.Input((2,), name="left"), "right": keras.Input((2,), name="right")}
    joined = layers.Concatenate()(list(inputs.values()))
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(joined))


def tagger():
    embedding = layers.Embedding(7, 3, mask_zero=True)
    reader = layers.GRU(3, return_sequences=True)
    return keras.Sequential([keras.Input((5,)), embedding, reader, layers.Dense(1, "sigmoid")])


def two_outputs():
    inputs = keras.Input((4,))
    hidden = layers.Dense(5, "tanh")(inputs)
    return keras.Model(inputs, [layers.Dense(1, "sigmoid", name=x)(hidden) for x in ("b", "a")])


def compiled(make_network, is_ours, metrics=None, **options):
    keras.utils.set_random_seed(0)
    model, loss = make_network(), "binary_crossentropy"
    several = len(model.outputs) > 1
    if is_ours:
        likelihood = {"a": "bernoulli", "b": "categorical"} if several else "categorical"
        model, loss = BayesianModel(model, likelihood, prior_std=math.inf, num_examples=48), None
    elif several:
        loss = {"a": loss, "b": loss}
    model.compile(keras.optimizers.SGD(0.5), loss, metrics=metrics, run_eagerly=True, **options)
    return model


def trained(model, *data, **options):
    """Returns the losses and the weights after a fit."""
    losses = model.fit(*data or (X, Y), **QUIET | options).history["loss"]
    return losses, model.get_weights()


def scores(model, *data, **options):
    found = model.evaluate(*data or (X, Y), verbose=0, return_dict=True, **options)
    return {name: x for name, x in found.items() if not name.endswith(("loss", "nll", "kl"))}


def of_yes(model, x=X):
    return model.predict(x, verbose=0)[..., -1]


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(24)


def with_callbacks(make, folder):
    model = make(one_unit)
    stops = callbacks.EarlyStopping(min_delta=9, patience=1, restore_best_weights=True)
    slows = callbacks.ReduceLROnPlateau(min_delta=9, patience=0)
    saves = [callbacks.ModelCheckpoint(folder / "best.keras"), callbacks.CSVLogger(folder / "log")]
    fit = trained(model, epochs=5, validation_split=0.25, callbacks=[stops, slows, *saves])
    loaded = keras.saving.load_model(folder / "best.keras")
    return (
        fit,
        of_yes(loaded),
        pd.read_csv(folder / "log")["val_loss"],
        model.optimizer.learning_rate,
    )


def through_a_weights_file(make, folder):
    first, second = make(one_unit), make(one_unit)
    trained(first)
    first.save_weights(folder / "model.weights.h5")
    second.load_weights(folder / "model.weights.h5")
    return of_yes(second)


def saved_with_metrics(make, folder):
    model = make(one_unit, ["AUC", keras.metrics.Precision(0.4)])
    trained(model)
    model.save(folder / "model.keras")
    return list(scores(keras.saving.load_model(folder / "model.keras")).values())


def in_a_wrapper(make, folder):
    def build(X, y):  # noqa: N803
        return make(lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")]))

    wrapper = keras.wrappers.SKLearnClassifier(build, fit_kwargs=QUIET | {"epochs": 0})
    return wrapper.fit(X, Y).predict(X)


BINARY = ["accuracy", "binary_accuracy", "AUC", "Precision", "Recall", "mse"]
USES = {
    "fit": lambda make, _: trained(make(one_unit), epochs=2),
    "sample weights": lambda make, _: trained(make(one_unit), sample_weight=WEIGHTS),
    "class weights": lambda make, _: trained(make(one_unit), class_weight={0: 3.0, 1: 0.5}),
    "a loss weight": lambda make, _: trained(make(one_unit, loss_weights=0.3)),
    "a data set": lambda make, _: trained(make(one_unit), batches(), batch_size=None),
    "pandas": lambda make, _: trained(make(one_unit), pd.DataFrame(X), pd.Series(Y)),
    "named inputs": lambda make, _: trained(
        make(named_inputs), {"right": X[:, 2:], "left": X[:, :2]}, Y
    ),
    "one batch": lambda make, _: [
        np.ravel(step(X, Y))[0]
        for m in [make(one_unit)]
        for step in (m.train_on_batch, m.test_on_batch)
    ],
    "a frozen base": lambda make, _: trained(make(frozen_residual_base)),
    "binary metrics": lambda make, _: scores(make(one_unit, BINARY)),
    "a column of labels": lambda make, _: scores(make(one_unit, BINARY), X, Y[:, None]),
    "weighted metrics": lambda make, _: scores(
        make(one_unit, weighted_metrics=["AUC"]), sample_weight=WEIGHTS
    ),
    "padding": lambda make, _: scores(make(tagger, BINARY[:2]), TOKENS, TOKENS[..., None] % 2),
    "two outputs": lambda make, _: trained(
        make(two_outputs, loss_weights={"a": 2.0, "b": 0.5}), X, {"a": 1 - Y, "b": Y}
    ),
    "metrics by output": lambda make, _: scores(
        make(two_outputs, {"a": ["AUC"], "b": ["AUC", "accuracy"]}), X, {"a": 1 - Y, "b": Y}
    ),
    "callbacks": with_callbacks,
    "a weights file": through_a_weights_file,
    "saved metrics": saved_with_metrics,
    "pickle": lambda make, _: of_yes(pickle.loads(pickle.dumps(make(one_unit)))),
    "deep copy": lambda make, _: of_yes(copy.deepcopy(make(one_unit))),
    "clone": lambda make, _: keras.models.clone_model(make(one_unit)).count_params(),
    "shapes": lambda make, _: (make(one_unit).input_shape[1:], len(make(one_unit).output_shape)),
    "scikit-learn's wrapper": in_a_wrapper,
}


@pytest.mark.parametrize("use", USES)
def test_it_behaves_as_a_keras_model_does(use, tmp_path):
    theirs, ours = (
        USES[use](lambda net, *a, b=is_ours, **k: compiled(net, b, *a, **k), tmp_path)
        for is_ours in (False, True)
    )
    keras.tree.assert_same_structure(ours, theirs)
    for actual, expected in zip(*map(keras.tree.flatten, (ours, theirs)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


REFUSED = {
    r"End the name in \.keras": lambda model, folder: model.save(folder / "model.h5"),
    r"old \.h5 format": lambda model, folder: model.fit(
        X, Y, callbacks=[callbacks.ModelCheckpoint(str(folder / "model.h5"))]
    ),
    "Name a folder": lambda model, folder: model.export(folder / "model.xml"),
    "no use for opset": lambda model, folder: model.export(folder / "saved", opset=13),
    "must fit the inputs": lambda model, folder: model.export(
        folder / "saved", input_signature=[tf.TensorSpec((None, 9))]
    ),
    "give `likelihood=`": lambda model, _: model.compile("adam", "mse"),
    "must match the outputs": lambda model, _: model.compile(loss_weights={"other": 2.0}),
    "each needs one likelihood": lambda *_: BayesianModel(two_outputs(), "bernoulli"),
}


@pytest.mark.parametrize("fix", REFUSED)
def test_what_cannot_work_is_refused_before_anything_is_written(fix, tmp_path):
    with pytest.raises(ValueError, match=fix):
        REFUSED[fix](compiled(one_unit, is_ours=True), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_export_has_the_signature_that_was_asked_for(tmp_path):
    model, spec = compiled(one_unit, is_ours=True), tf.TensorSpec((1, 4), "float64", "features")
    model.export(tmp_path, input_signature=[spec])
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    assert serve.structured_input_signature[1] == {"features": spec}
    np.testing.assert_allclose(serve(features=np.float64(X[:1]))["mean"], model(X[:1]), atol=1e-6)


def test_metrics_written_for_two_probabilities_still_get_both():
    def second(y_true, y_pred):
        return y_pred[:, 1]

    model = compiled(one_unit, True, ["sparse_categorical_accuracy", "binary_accuracy", second])
    found = scores(model)
    assert found["sparse_categorical_accuracy"] == found["binary_accuracy"]
    assert found["second"] == pytest.approx(of_yes(model).mean())
    assert model.predict(X, verbose=0).shape == (48, 2)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_fit_with_metrics_traces_its_step_once(as_dataset):
    x, y, traces = np.eye(4, dtype="float32")[np.arange(32) % 4], np.arange(32) % 4, []
    stack = [keras.Input((4,)), LearnableBernoulliDropout(), keras.layers.Dense(4)]
    model = BayesianModel(keras.Sequential(stack))
    model.compile(keras.optimizers.SGD(0.0), metrics=["accuracy"], jit_compile=False)
    step = model.train_step
    model.train_step = lambda batch: traces.append(batch) or step(batch)
    data = [tf.data.Dataset.from_tensor_slices((x, y)).batch(8)] if as_dataset else [x, y]
    history = model.fit(*data, validation_data=(x, y), shuffle=False, verbose=0).history
    assert len(traces) == 1
    assert history["val_accuracy"] == [np.mean(np.argmax(model(x), axis=1) == y)]
