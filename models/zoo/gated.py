"""Puts a gate for each column before an MLP."""

from collections.abc import Sequence

import keras

from keras_lbd.layers.gates import ColumnGates
from keras_lbd.models.bayesian import BayesianModel, like


def gated(model: BayesianModel, owners: Sequence[int]) -> BayesianModel:
    """Gives a model of the same layers, behind gates. `owners` numbers each feature's gate."""
    inputs, gates = keras.Input((len(owners),)), ColumnGates(owners, name="gates")
    if isinstance(model.network, keras.Sequential):
        network = keras.Sequential([inputs, gates, *model.network.layers], name="mlp")
    else:
        network = keras.Model(inputs, model.network(gates(inputs)), name="gated_mlp")
    return like(model, network)
