"""Warnings about networks that would have little or no epistemic uncertainty."""

import warnings
from collections.abc import Iterable

import keras
import numpy as np

from keras_lbd.layers.converted import ANY_DROPOUT, STOCK_DROPOUT, Converted
from keras_lbd.layers.graph import Graph, dropout_layers, nested_layers

_COLLAPSE_THRESHOLD = 0.002


class CollapsedRatesWarning(UserWarning):
    """Every learned dropout rate has gone to 0."""


def warn_of_unsampled_dropout(graph: Graph) -> None:
    """Warns of Keras's own dropout layers, except in a frozen base if the network has ours too."""
    has_ours = bool(dropout_layers([step.operation for step in graph.steps]))
    steps = [
        step
        for step in graph.steps
        if any(
            _drops_unsampled(x) and (x.trainable or not has_ours)
            for x in nested_layers(step.operation)
        )
        and not (has_ours and (step.is_inference_only or not step.operation.trainable))
    ]
    if not steps:
        return
    names = dict.fromkeys(repr(step.operation.name) for step in steps)
    # In a network that has our dropout, the rest may be just what `convert` could not reach.
    is_converted = any(isinstance(x, Converted) for x in nested_layers(graph.network))
    is_plain = any(isinstance(step.operation, STOCK_DROPOUT) for step in steps)
    can_convert = not has_ours or (is_plain and not is_converted)
    warnings.warn(
        f"Keras's own dropout in {', '.join(names)} neither learns nor is sampled, so "
        f"{'it adds' if has_ours else 'the network has'} no epistemic uncertainty. Use "
        "`LearnableBernoulliDropout` in its place, or before and after a recurrent layer."
        + " `convert` does that for you."
        * can_convert,
        stacklevel=2,
    )


def warn_of_unapplied_preprocessor(network: keras.Layer) -> None:
    """Warns of a keras-hub task's image or audio converter, which its own `fit` would apply."""
    preprocessor = getattr(network, "preprocessor", None)
    if any(getattr(preprocessor, f"{kind}_converter", None) for kind in ("image", "audio")):
        warnings.warn(
            "`BayesianModel` applies a task's preprocessor only to text, since it cannot tell raw "
            "arrays from prepared ones. Give it `network.preprocessor(x)`.",
            stacklevel=2,
        )


def have_collapsed(rates: Iterable[np.ndarray]) -> bool:
    """Returns whether there are layers, and the median rate of each is nearly 0."""
    return max((float(np.median(rate)) for rate in rates), default=1) < _COLLAPSE_THRESHOLD


def warn_of_collapse(network: keras.Layer) -> None:
    """Warns if the network learns its dropout rates, and all have fallen to nearly 0."""
    masks = dropout_layers(network)
    learns = any(layer.learns for layer in masks)
    if learns and have_collapsed(layer.rate for layer in masks):
        warnings.warn(
            "The dropout rates collapsed towards 0, so there is almost no epistemic uncertainty. "
            'To keep dropout, give the model `entropy_weight="auto"` or a larger number. '
            "`model.calibrate(x, y)` mends the coverage, and flags unfamiliar rows.",
            CollapsedRatesWarning,
            stacklevel=3,
        )


def _drops_unsampled(layer: keras.Layer) -> bool:
    return layer.rate > 0 if isinstance(layer, STOCK_DROPOUT) else drops_by_itself(layer)


def drops_by_itself(layer: keras.Layer) -> bool:
    """Returns whether the layer has a dropout rate and no dropout layer, as an LSTM does."""
    rates = (getattr(layer, name, 0) for name in ("dropout", "recurrent_dropout"))
    has_rate = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return has_rate and not any(isinstance(x, ANY_DROPOUT) for x in nested_layers(layer))
