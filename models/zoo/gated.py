"""Puts a gate for each column before an MLP."""

from collections.abc import Sequence

import keras

from keras_lbd.layers.gates import ColumnGates
from keras_lbd.models.bayesian import BayesianModel


def gated(model: BayesianModel, owners: Sequence[int]) -> BayesianModel:
    """Gives a model of the same layers, behind gates. `owners` numbers each feature's gate."""
    stack = [keras.Input((len(owners),)), ColumnGates(owners, name="gates"), *model.network.layers]
    names = ("estimator", "prior_std", "entropy_weight", "num_examples")
    options = {name: getattr(model, name) for name in names}
    return BayesianModel(keras.Sequential(stack, name="mlp"), model.likelihood, **options)
