"""Warnings about a network whose sampled predictions would not disagree."""

import warnings
from collections.abc import Iterable

import keras
import numpy as np
from keras import layers

from keras_lbd.layers.base import LearnableDropout
from keras_lbd.layers.graph import Graph, dropout_layers, nested_layers

STOCK_DROPOUT = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout)
_COLLAPSED_BELOW = 0.002


class CollapsedRatesWarning(UserWarning):
    """Every learned dropout rate has gone to 0."""


def warn_of_unsampled_dropout(graph: Graph) -> None:
    """Names Keras's own dropout. Beside ours, that of a frozen base is left in peace."""
    has_ours = bool(dropout_layers([step.operation for step in graph.steps]))
    names = [
        repr(step.operation.name)
        for step in graph.steps
        if any(map(_drops_unsampled, nested_layers(step.operation)))
        and not (has_ours and (step.never_trains or not step.operation.trainable))
    ]
    if names:
        warnings.warn(
            f"Keras's own dropout in {', '.join(dict.fromkeys(names))} neither learns nor is "
            f"sampled, so {'it adds' if has_ours else 'the network has'} no epistemic uncertainty. "
            "Use `LearnableBernoulliDropout` in its place, or before and after a recurrent or "
            "attention layer. `convert` does that for you.",
            stacklevel=2,
        )


def have_collapsed(rates: Iterable[np.ndarray]) -> bool:
    """Says whether there are layers, and the usual unit of each is all but never dropped."""
    return max((float(np.median(rate)) for rate in rates), default=1) < _COLLAPSED_BELOW


def warn_of_collapse(network: keras.Layer) -> None:
    """Warns if all of the network's dropout is learned, and has gone."""
    masks = dropout_layers(network)
    learns = any(isinstance(layer, LearnableDropout) and layer.trainable for layer in masks)
    if learns and have_collapsed(layer.rate for layer in masks):
        warnings.warn(
            "The dropout rates collapsed towards 0, so there is almost no epistemic uncertainty. "
            'To keep dropout, give the model `entropy_weight="auto"` or a larger number. '
            "`model.calibrate(x, y)` mends the coverage, and flags unfamiliar rows.",
            CollapsedRatesWarning,
            stacklevel=3,
        )


def _drops_unsampled(layer: keras.Layer) -> bool:
    names = ("rate",) if isinstance(layer, STOCK_DROPOUT) else ("dropout", "recurrent_dropout")
    return any(isinstance(rate := getattr(layer, name, 0), float) and rate > 0 for name in names)
