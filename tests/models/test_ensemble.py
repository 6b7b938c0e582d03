"""An ensemble's plain call, and its predictions from members that share one trace."""

import keras
import numpy as np
import pytest
from keras import tree

from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.likelihoods.regression import Gaussian
from keras_lbd.models.zoo.mlp import mlp_classifier, mlp_for_targets, mlp_regressor


def test_calling_an_ensemble_averages_each_of_several_outputs():
    options = {"hidden": (4,), "activation": "relu", "dropout": "lbd"}
    members = [mlp_for_targets((2,), {"kind": 3, "size": Gaussian()}, **options) for _ in range(2)]
    x = np.random.default_rng(0).normal(size=(5, 2)).astype("float32")
    first, second = (tree.map_structure(np.asarray, member(x)) for member in members)
    predicted = Ensemble(members).predict(x, verbose=0)
    assert set(predicted) == {"kind", "size"}
    for name, values in predicted.items():
        np.testing.assert_allclose(values, (first[name] + second[name]) / 2, atol=1e-6)


X = np.random.default_rng(0).normal(size=(7, 3)).astype("float32")
on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="Only TensorFlow shares traces."
)


def with_random_weights(model, seed):
    random = np.random.default_rng(seed)
    model.network.set_weights(
        [random.normal(0, 0.05, x.shape) + x for x in model.network.get_weights()]
    )
    return model


def regressors(*options):
    made = (mlp_regressor(3, hidden=(8,), **{"input_rate": 0.2} | each) for each in options)
    return [with_random_weights(model, seed) for seed, model in enumerate(made)]


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"activation": "tanh"},
        {"rate": 0.6},
        {"dropout": "gaussian"},
        {"standardise": ([1, 2, 3], [2, 2, 2])},
    ],
    ids=str,
)
def test_each_member_is_sampled_with_its_own_layers_weights_and_masks(other):
    members = regressors({}, {}, other)
    sampled = Ensemble(members).predict_samples(X, samples=4, seed=3)
    for number, member in enumerate(members):
        alone = member.predict_samples(X, samples=12, seed=3)
        own = slice(4 * number, 4 * number + 4)
        np.testing.assert_allclose(sampled[own], alone[own], atol=1e-5)
        (outputs,) = member.predictor.sample_outputs(X, 4, seed=3, as_member=number)
        np.testing.assert_allclose(outputs[..., 0].T, alone[own], atol=1e-5)


def test_one_pass_takes_each_members_own_weights():
    members = regressors({}, {}, {})
    means = [member.predict_distribution(X, one_pass=True).mean for member in members]
    together = Ensemble(members).predict_distribution(X, one_pass=True)
    np.testing.assert_allclose(together.mean, np.mean(means, axis=0), atol=1e-5)


@on_tensorflow
def test_members_that_differ_only_in_weights_are_traced_once():
    def loops(members):
        model = Ensemble(members)
        model.predict_distribution(X)
        graph = model.predictor.traced("predict_step", None, ()).get_concrete_function().graph
        functions = graph.as_graph_def().library.function
        nodes = [*graph.as_graph_def().node, *(x for each in functions for x in each.node_def)]
        return sum(node.op.endswith("While") for node in nodes)

    assert loops(regressors({}, {}, {})) == 1
    assert loops(regressors({}, {}, {"activation": "tanh"})) == 3


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("one_pass", [False, True])
def test_an_untraced_prediction_is_the_traced_one(count, one_pass):
    members = [with_random_weights(mlp_classifier(3, 4, hidden=(8,)), i) for i in range(count)]
    model = Ensemble(members)
    with model.predictor.predicting_once():
        once = model.predict_distribution(X, seed=2, one_pass=one_pass)
    usual = Ensemble(members).predict_distribution(X, seed=2, one_pass=one_pass)
    np.testing.assert_allclose(once.mean, usual.mean, atol=1e-6)
    np.testing.assert_allclose(once.mutual_information, usual.mutual_information, atol=1e-6)


@on_tensorflow
def test_only_a_first_single_batch_goes_untraced():
    import tensorflow as tf

    model, were_eager = Ensemble(regressors({})), []

    def step(x, samples, seed, scales):
        were_eager.append(tf.executing_eagerly())
        return x

    with model.predictor.predicting_once():
        model.predictor.run(step, X)
        model.predictor.run(step, X)
    with model.predictor.predicting_once():
        np.testing.assert_array_equal(model.predictor.run(step, X, batch_size=2), X)
    of_images = mlp_classifier((3, 1), 2, hidden=(4,), standardise=(0.0, 1.0))
    with of_images.predictor.predicting_once():
        of_images.predictor.run(step, X)
    assert were_eager == [True, False, False]
