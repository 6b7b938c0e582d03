"""Matches a network's outputs with their likelihoods, targets, weights and metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
from keras import metrics, ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.heads import OutputHead
from keras_lbd.models.engine.runner import NetworkRunner, padding_mask_of, with_padding_mask
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.likelihoods.joint import Joint

# On one sigmoid unit, these compare the label with the probability of the second class.
_BINARY = (
    metrics.AUC, metrics.BinaryAccuracy, metrics.BinaryCrossentropy, metrics.BinaryIoU,
    metrics.FalseNegatives, metrics.FalsePositives, metrics.FBetaScore, metrics.MeanAbsoluteError,
    metrics.MeanSquaredError, metrics.Precision, metrics.PrecisionAtRecall, metrics.Recall,
    metrics.RecallAtPrecision, metrics.RootMeanSquaredError, metrics.SensitivityAtSpecificity,
    metrics.SpecificityAtSensitivity, metrics.TrueNegatives, metrics.TruePositives,
)  # fmt: skip
_BINARY_FUNCTIONS = (
    metrics.binary_accuracy, metrics.binary_crossentropy, metrics.mean_absolute_error,
    metrics.mean_squared_error,
)  # fmt: skip


def attach_likelihood(runner: NetworkRunner, likelihood: BaseLikelihood) -> None:
    """Puts the runner's outputs in the likelihood's order, and checks that each suits its own."""
    heads = {head.name: head for head in runner.heads}
    is_named = isinstance(likelihood, Joint) and likelihood.is_named
    # A dict of outputs has no order that a list could follow.
    is_unordered = len(heads) > 1 and isinstance(runner.graph.structure, dict)
    if isinstance(likelihood, Joint) and not is_named and not is_unordered:
        likelihood.names = tuple(heads) if len(heads) == len(likelihood.names) else ()
    given = set(likelihood.names) if isinstance(likelihood, Joint) else set(list(heads)[:1])
    if given != set(heads):
        example = dict.fromkeys(heads, "gaussian") if len(heads) > 1 else "gaussian"
        raise ValueError(
            f"The network has the outputs {list(heads)}, and each needs one likelihood, as in "
            f"`likelihood={example!r}`."
        )
    if isinstance(likelihood, Joint):
        runner.heads = [heads[name] for name in likelihood.names]
    for head, part in zip(runner.heads, likelihood.parts(), strict=True):
        _attach(head, part)


def _attach(head: OutputHead, likelihood: BaseLikelihood) -> None:
    likelihood.attach(head.output.shape)
    if likelihood.final_activation is None:
        head.keep_final_activation()  # a regressor may well bound its prediction
    elif head.final_activation not in (None, likelihood.final_activation):
        raise ValueError(
            f"The network's {likelihood.width} output(s) end in a {head.final_activation}, which "
            f"does not suit the {likelihood.kind!r} likelihood. Remove the activation, or use "
            "'categorical' for one class out of several and 'bernoulli' for yes-or-no outputs."
        )


def for_each_output(weights: Any, heads: Sequence[OutputHead], default: Any = None) -> list[Tensor]:
    """Returns sample or loss weights as a list by output, from a dict, a list or one value."""
    names = [head.name for head in heads]
    if isinstance(weights, Mapping) and set(weights) <= set(names):
        return [weights.get(name, default) for name in names]
    if isinstance(weights, list | tuple) and len(weights) == len(names):
        return list(weights)
    if isinstance(weights, Mapping | list | tuple):
        raise ValueError(f"Weights must match the outputs, {names}. Received: {weights!r}")
    return [default if weights is None else weights] * len(names)


def adapt_metrics(given: Any, likelihood: BaseLikelihood, runner: NetworkRunner | None) -> Any:
    """Adapts binary metrics to the categorical outputs, which predict two probabilities."""
    parts = likelihood.parts()
    if len(parts) == 1:
        is_categorical = parts[0].kind == "categorical" and not isinstance(given, dict)
        return for_two_classes(given) if is_categorical else given
    if not (given and runner):
        return given
    kinds = {x.name: part.kind for x, part in zip(runner.heads, parts, strict=True)}
    if not isinstance(given, dict):
        if len(given) != len(parts):
            return given  # Keras says what is wrong
        given = dict(zip(runner.output_names, given, strict=True))
    return {
        name: for_two_classes(entry) if kinds.get(name) == "categorical" else entry
        for name, entry in given.items()
    }


def for_two_classes(given: Any) -> Any:
    """Wraps the binary ones among the metrics for one output, which are given as to `compile`."""
    if isinstance(given, list | tuple):
        return [for_two_classes(each) for each in given]
    if given is None or str(given).lower() in ("acc", "accuracy"):
        return given
    metric = metrics.get(given)
    if metric in _BINARY_FUNCTIONS:
        metric = metrics.MeanMetricWrapper(metric, name=metric.__name__)
    elif not isinstance(metric, _BINARY):
        return given
    return OfSecondClass(metric, given if isinstance(given, str) else metric.name)


@keras.saving.register_keras_serializable("keras_lbd")
class OfSecondClass(keras.Metric):
    """Passes a binary metric only the second class's probability, unless targets are one-hot."""

    def __init__(self, metric: keras.Metric, name: str) -> None:
        super().__init__(name=name)
        self.metric = metric

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        is_one_hot = len(y_true.shape) == len(y_pred.shape) and y_true.shape[-1] == 2
        if y_pred.shape[-1] == 2 and not is_one_hot:
            y_pred = with_padding_mask(y_pred[..., 1:], padding_mask_of(y_pred))
            y_true = ops.reshape(ops.cast(y_true, y_pred.dtype), ops.shape(y_pred))
        self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": keras.saving.serialize_keras_object(self.metric), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(keras.saving.deserialize_keras_object(config["metric"]), config["name"])
