"""Lets Keras's binary metrics score a model that predicts a probability for both classes."""

from typing import Any, Self

import keras
from keras import metrics, ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.padding import kept_of, with_padding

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


@keras.saving.register_keras_serializable("keras_lbd")
class OfSecondClass(keras.Metric):
    """Shows a metric only the second of two probabilities, unless the targets are one-hot."""

    def __init__(self, metric: keras.Metric, name: str) -> None:
        super().__init__(name=name)
        self.metric = metric

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        is_one_hot = len(y_true.shape) == len(y_pred.shape) and y_true.shape[-1] == 2
        if y_pred.shape[-1] == 2 and not is_one_hot:
            y_pred = with_padding(y_pred[..., 1:], kept_of(y_pred))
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
