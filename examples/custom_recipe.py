"""Registers a network and a method of your own, and compares that method with learned dropout.

With arguments, this file is `lbd` with both added: `python custom_recipe.py train --model skip`.
"""

import sys

import keras_lbd
from keras_lbd.cli.app import main


def builder(config, dataset, setup):
    """Returns a function that builds an MLP with a skip connection."""
    import keras  # not at the top, so that `--help` and mistakes in flags show at once

    from keras_lbd.layers import make_dropout
    from keras_lbd.models import BayesianModel

    def build():
        inputs = keras.Input(setup.shape)
        scaled = keras.layers.Rescaling(1 / float(setup.features.std()))(inputs)
        first = keras.layers.Dense(64, "relu")(keras.layers.Flatten()(scaled))
        second = keras.layers.Dense(64, "relu")(make_dropout(config.dropout, config.rate)(first))
        logits = keras.layers.Dense(len(dataset.class_names))(keras.layers.Add()([first, second]))
        network = keras.Model(inputs, logits)
        return BayesianModel(network, num_examples=setup.options["num_examples"])

    return build


def defaults(config, dataset):
    return {"epochs": 5, "learning_rate": 0.01, "folds": 1}


keras_lbd.register_recipe(
    keras_lbd.Recipe(
        "skip", "An MLP with a skip connection.", ("classification",), builder, defaults
    )
)
keras_lbd.register_method(keras_lbd.Method("pair", {"dropout": "none", "folds": 2}))

if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.argv += [
            "compare",
            "digits",
            "--model",
            "skip",
            "--dropout",
            "lbd,pair",
            "--seeds",
            "1",
        ]
    main()
