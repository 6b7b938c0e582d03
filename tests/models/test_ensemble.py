"""An ensemble's plain call, which averages its members without dropout."""

import numpy as np
from keras import tree

from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.likelihoods.regression import Gaussian
from keras_lbd.models.zoo.mlp import mlp_for_targets


def test_calling_an_ensemble_averages_each_of_several_outputs():
    options = {"hidden": (4,), "activation": "relu", "dropout": "lbd"}
    members = [mlp_for_targets((2,), {"kind": 3, "size": Gaussian()}, **options) for _ in range(2)]
    x = np.random.default_rng(0).normal(size=(5, 2)).astype("float32")
    first, second = (tree.map_structure(np.asarray, member(x)) for member in members)
    predicted = Ensemble(members).predict(x, verbose=0)
    assert set(predicted) == {"kind", "size"}
    for name, values in predicted.items():
        np.testing.assert_allclose(values, (first[name] + second[name]) / 2, atol=1e-6)
