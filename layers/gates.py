"""Learned gates that scale each column of a table, for feature selection."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor

_START = 1.0  # the initial logit; stored weights are offsets from it
_LOW_START = -4.0


@keras.saving.register_keras_serializable("keras_lbd")
class ColumnGates(keras.layers.Layer):
    """Multiplies a column's features by their keep probability. Nothing is sampled.

    The training loss would open every gate, so the gates are not trainable weights. They are
    trained on held-out rows instead, and the layer stores that optimizer's moments so that
    checkpoints include them.

    Args:
        owners: For each feature, the index of its gate.
    """

    def __init__(self, owners: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.owners = np.array(owners, "int32")
        count = int(self.owners.max()) + 1
        self.offsets = self.add_weight((count,), "zeros", trainable=False, name="offsets")
        self.moments = self.add_weight((2, count), "zeros", trainable=False, name="moments")
        self.built = True

    def keep(self) -> Tensor:
        """Returns each feature's keep probability."""
        return ops.take(ops.sigmoid(_START + self.offsets), self.owners)

    def nearly_close(self, features: np.ndarray) -> None:
        """Starts the gates of the features in a mask low, from where they can still open."""
        offsets = ops.convert_to_numpy(self.offsets).copy()
        offsets[self.owners[features]] = _LOW_START - _START
        self.offsets.assign(offsets)

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.keep()

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"owners": self.owners.tolist()}


def inherit_gates(model: Any, earlier: Sequence[Any]) -> None:
    """Starts a network's gates, if it has any, at the mean of those that earlier ones learned."""
    if earlier and (gates := gates_of(model)):
        learned = [x.offsets.numpy() for x in map(gates_of, earlier) if x]
        gates.offsets.assign(np.mean(learned, axis=0))


def gates_of(model: Any) -> ColumnGates | None:
    """Returns the gates of a model's network, or None if it has none."""
    layers = getattr(model.network, "layers", ())
    return next((layer for layer in layers if isinstance(layer, ColumnGates)), None)
