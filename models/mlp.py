"""The zoo's multilayer perceptrons."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_lbd.models.arguments import require
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.blocks import as_shape, dense, dense_body
from keras_lbd.models.likelihoods import LIKELIHOODS, Gaussian, Likelihood


def mlp_classifier(
    input_shape: int | Sequence[int], num_classes: int, **options: Any
) -> BayesianModel:
    """An MLP that ends in a softmax over `num_classes`, or in one sigmoid unit for two classes.

    Either way it predicts one probability per class.

    Args:
        input_shape: Of one example. Images are flattened.
        num_classes: At least 2.
        hidden: The width of each hidden layer; `(128, 128)` by default.
        activation: Any Keras activation; `"relu"` by default. The initial weights match it.
        dropout: The strategy, applied after each hidden layer; `"lbd"` by default.
        rate: The initial or fixed dropout rate; 0.2 by default.
        input_rate: If above 0, the same for a dropout layer on the inputs.
        l2: Adds `l2 * ||W||^2` to the loss, on top of the weight decay in the KL term.
        standardise: `(mean, std)` of the raw inputs, to subtract and divide by inside the model.
        **options: The rest go to `BayesianModel`.
    """
    require("num_classes", num_classes, num_classes >= 2, "at least 2")
    return _mlp(input_shape, 1 if num_classes == 2 else num_classes, "categorical", **options)


def mlp_regressor(
    input_shape: int | Sequence[int],
    num_targets: int = 1,
    *,
    likelihood: str | Gaussian = "gaussian",
    **options: Any,
) -> BayesianModel:
    """An MLP that ends in one linear unit per target. Takes the options of `mlp_classifier`.

    Args:
        input_shape: Of one example.
        num_targets: How many values it predicts.
        likelihood: `"gaussian"` for constant noise, `"heteroscedastic"` for input-dependent noise.
    """
    kind = likelihood if isinstance(likelihood, str) else likelihood.kind
    is_gaussian = issubclass(LIKELIHOODS.get(kind, Likelihood), Gaussian)
    require("likelihood", likelihood, is_gaussian, "'gaussian' or 'heteroscedastic'")
    outputs = num_targets * (2 if kind == "heteroscedastic" else 1)
    return _mlp(input_shape, outputs, likelihood, **options)


def _mlp(
    input_shape: int | Sequence[int],
    outputs: int,
    likelihood: str | Likelihood,
    *,
    hidden: Sequence[int] = (128, 128),
    activation: Any = "relu",
    dropout: str = "lbd",
    rate: float = 0.2,
    input_rate: float = 0.0,
    l2: float = 0.0,
    standardise: tuple[Any, Any] | None = None,
    **model_options: Any,
) -> BayesianModel:
    shape = as_shape(input_shape)
    layers = dense_body(shape, standardise, hidden, activation, l2, dropout, rate, input_rate)
    # A noise output that began near zero would give a first loss so large that Adam stalls.
    has_noise_output = getattr(likelihood, "kind", likelihood) == "heteroscedastic"
    start = "zeros" if has_noise_output else "glorot_uniform"
    layers.append(dense(outputs, None, l2, "output", start))
    return BayesianModel(keras.Sequential(layers, name="mlp"), likelihood, **model_options)
