"""Warnings about networks that would have little or no epistemic uncertainty."""

import warnings
from collections.abc import Iterable

import keras
import numpy as np
from keras import layers

from keras_lbd.layers.base import LearnableDropout
from keras_lbd.layers.graph import Graph, dropout_layers, nested_layers

STOCK_DROPOUT = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout)
_COLLAPSE_THRESHOLD = 0.002


class CollapsedRatesWarning(UserWarning):
    """Every learned dropout rate has gone to 0."""


def warn_of_unsampled_dropout(graph: Graph) -> None:
    """Warns of Keras's own dropout layers, except in a frozen base if the network has ours too."""
    has_ours = bool(dropout_layers([step.operation for step in graph.steps]))
    names = [
        repr(step.operation.name)
        for step in graph.steps
        if any(map(_drops_unsampled, nested_layers(step.operation)))
        and not (has_ours and (step.is_inference_only or not step.operation.trainable))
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
    """Returns whether there are layers, and the median rate of each is nearly 0."""
    return max((float(np.median(rate)) for rate in rates), default=1) < _COLLAPSE_THRESHOLD


def warn_of_collapse(network: keras.Layer) -> None:
    """Warns if the network learns its dropout rates, and all have fallen to nearly 0."""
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
