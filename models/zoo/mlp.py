"""The zoo's multilayer perceptrons."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import keras

from keras_lbd.layers.gates import ColumnGates
from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD
from keras_lbd.models.arguments import require
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.export.files import signature_names
from keras_lbd.models.likelihoods import OneLikelihood, make_likelihood
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.zoo.blocks import Activation, Scaling, as_shape, dense, dense_body

_ENTROPY_WEIGHT_OF_ONE_INPUT = 0.1
_FEW_INPUTS = 3


def mlp_classifier(
    input_shape: int | Sequence[int],
    num_classes: int,
    *,
    hidden: Sequence[int] = (128, 128),
    activation: Activation = "relu",
    dropout: str = "lbd",
    rate: float = 0.2,
    input_rate: float = 0.0,
    l2: float = 0.0,
    standardise: Scaling | None = None,
    estimator: str = "disarm",
    prior_std: float = DEFAULT_PRIOR_STD,
    entropy_weight: float | str = DEFAULT_ENTROPY_WEIGHT,
    num_examples: int | None = None,
    **kwargs: Any,
) -> BayesianModel:
    """Builds an MLP that predicts one probability for each class.

    It ends in a softmax, or for two classes in one sigmoid unit.

    Args:
        input_shape: The shape of one example. Images are flattened.
        num_classes: How many classes there are; at least 2.
        hidden: The width of each hidden layer.
        activation: Any Keras activation. The initial weights match it.
        dropout: The strategy, which is applied after each hidden layer.
        rate: The initial or fixed dropout rate.
        input_rate: The same for a dropout layer on the inputs, which 0 leaves out.
        l2: Adds `l2 * ||W||^2` to the loss, on top of the weight decay in the KL term.
        standardise: The `(mean, std)` that the model subtracts from raw inputs and divides by.
        estimator, prior_std, entropy_weight, num_examples: These are as in `BayesianModel`.
        **kwargs: Keras's own arguments, such as `name` and `dtype`.

    Returns:
        An uncompiled model from `(rows, *input_shape)` to probabilities `(rows, num_classes)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import mlp_classifier
        >>> x = np.random.default_rng(0).normal(size=(64, 3))
        >>> model = mlp_classifier(3, num_classes=3, hidden=(8,))
        >>> model.compile(optimizer="adam", metrics=["accuracy"])
        >>> history = model.fit(x, x.argmax(axis=1), epochs=2, verbose=0)
        >>> model.predict_distribution(x[:5]).mean.shape
        (5, 3)
    """
    require("num_classes", num_classes, num_classes >= 2, "at least 2")
    stack = dense_body(input_shape, standardise, hidden, activation, l2, dropout, rate, input_rate)
    stack.append(
        dense(1 if num_classes == 2 else num_classes, None, l2, "output", "glorot_uniform")
    )
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    return BayesianModel(keras.Sequential(stack, name="mlp"), estimator=estimator, **kwargs)


def mlp_regressor(
    input_shape: int | Sequence[int],
    num_targets: int = 1,
    *,
    likelihood: str | NumberLikelihood = "gaussian",
    hidden: Sequence[int] = (128, 128),
    activation: Activation = "relu",
    dropout: str = "lbd",
    rate: float = 0.2,
    input_rate: float = 0.0,
    l2: float = 0.0,
    standardise: Scaling | None = None,
    estimator: str = "disarm",
    prior_std: float = DEFAULT_PRIOR_STD,
    entropy_weight: float | str | None = None,
    num_examples: int | None = None,
    spread_biases: bool = True,
    **kwargs: Any,
) -> BayesianModel:
    """Builds an MLP that predicts numbers. The other arguments are as in `mlp_classifier`.

    Args:
        input_shape: The shape of one example.
        num_targets: How many values it predicts.
        likelihood: `"gaussian"` learns a constant noise, and `"heteroscedastic"` one that depends
            on the input. `"student_t"` resists outliers, and `"negative_binomial"` is for counts.
            `"quantile"` learns quantiles that never cross, for noise of any shape.
        entropy_weight: By default it is 4 for seven inputs or more, and `0.1 * inputs**2` for
            fewer. There the rows lie close together, so dropout blurs the fit and prevents little.
        spread_biases: Whether the first layer starts with random biases, for up to three inputs.

    Returns:
        An uncompiled model from `(rows, *input_shape)` to `(rows, num_targets)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import mlp_regressor
        >>> x = np.random.default_rng(0).normal(size=(64, 3))
        >>> model = mlp_regressor(3, likelihood="heteroscedastic", hidden=(8,))
        >>> model.compile(optimizer="adam")
        >>> history = model.fit(x, x.sum(axis=1), epochs=2, verbose=0)
        >>> lower, upper = model.predict_distribution(x[:5]).interval(0.9)
        >>> lower.shape
        (5,)
    """
    family: Any = make_likelihood(likelihood)
    is_for_numbers = isinstance(family, NumberLikelihood)
    require("likelihood", likelihood, is_for_numbers, "one for numbers, such as 'gaussian'")
    stack = dense_body(input_shape, standardise, hidden, activation, l2, dropout, rate, input_rate)
    inputs = math.prod(as_shape(input_shape))
    if entropy_weight is None:
        entropy_weight = min(_ENTROPY_WEIGHT_OF_ONE_INPUT * inputs**2, DEFAULT_ENTROPY_WEIGHT)
    if spread_biases and hidden and inputs <= _FEW_INPUTS:
        # With biases of 0, all units would bend at the origin, and take long to move apart.
        first = next(layer for layer in stack if isinstance(layer, keras.layers.Dense))
        first.bias_initializer = keras.initializers.RandomNormal(stddev=math.sqrt(2))
    outputs = num_targets * family.outputs_per_target
    stack.append(dense(outputs, None, l2, "output", family.output_initializer))
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    network = keras.Sequential(stack, name="mlp")
    return BayesianModel(network, family, estimator=estimator, **kwargs)


def mlp_for_targets(
    input_shape: Sequence[int],
    targets: Mapping[str, int | NumberLikelihood],
    *,
    hidden: Sequence[int],
    activation: Activation,
    dropout: str,
    rate: float = 0.2,
    input_rate: float = 0.0,
    l2: float = 0.0,
    standardise: Scaling | None = None,
    **kwargs: Any,
) -> BayesianModel:
    """Builds an MLP with an output for each target: a count of classes, or a likelihood."""
    stack = dense_body(input_shape, standardise, hidden, activation, l2, dropout, rate, input_rate)
    inputs, *body = stack
    features = reduce(lambda x, layer: layer(x), body, inputs)
    outputs, likelihoods = {}, dict[str, OneLikelihood]()
    names = signature_names(targets).values()
    for number, (name, target) in enumerate(zip(names, targets.values(), strict=True), start=1):
        if isinstance(target, int):
            width, initializer = (1 if target == 2 else target), "glorot_uniform"
        else:
            width, initializer = target.outputs_per_target, target.output_initializer
        outputs[name] = dense(width, None, l2, f"output_{number}", initializer)(features)
        likelihoods[name] = "categorical" if isinstance(target, int) else target
    return BayesianModel(keras.Model(inputs, outputs, name="mlp"), likelihoods, **kwargs)


def gated(model: BayesianModel, owners: Sequence[int]) -> BayesianModel:
    """Returns a model of the same layers behind gates. `owners` has each feature's gate index."""
    inputs, gates = keras.Input((len(owners),)), ColumnGates(owners, name="gates")
    if isinstance(model.network, keras.Sequential):
        network = keras.Sequential([inputs, gates, *model.network.layers], name="mlp")
    else:
        network = keras.Model(inputs, model.network(gates(inputs)), name="gated_mlp")
    return model.with_network(network)
