"""Draws a network's learned weights afresh, and keeps those that are frozen or were adapted."""

import random
from typing import Any

import keras
from keras import layers

from keras_lbd.layers.graph import Graph, nested_layers


def learned_weights(network: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that training changes. The others are frozen, or were adapted."""
    statistics = {
        id(weight)
        for layer in nested_layers(network)
        if isinstance(layer, layers.BatchNormalization) and layer.trainable and layer.built
        for weight in (layer.moving_mean, layer.moving_variance)
    }
    return [weight for weight in network.weights if weight.trainable or id(weight) in statistics]


def reinitialise(network: keras.Model) -> None:
    """Draws the learned weights afresh, in place, from each layer's own initializers."""
    for step in {id(step.operation): step for step in Graph(network).steps}.values():
        layer = step.operation
        if isinstance(layer, keras.Layer) and (learned := set(map(id, learned_weights(layer)))):
            fresh = type(layer).from_config(_with_new_seeds(layer.get_config()))
            fresh(*step.args, **step.kwargs)  # builds it
            for weight, drawn in zip(layer.weights, fresh.weights, strict=True):
                if id(weight) in learned:
                    weight.assign(drawn)


def _with_new_seeds(config: Any) -> Any:
    """Replaces each fixed seed, which would give all members and all runs the same weights."""
    if isinstance(config, dict):
        is_fixed = isinstance(config.get("seed"), int)
        seed = {"seed": random.randrange(10**9)} if is_fixed else {}
        return {key: _with_new_seeds(value) for key, value in config.items()} | seed
    return list(map(_with_new_seeds, config)) if isinstance(config, list) else config
