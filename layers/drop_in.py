"""Dropout outside a `BayesianModel`: in a stock `fit`, or in a training loop of the user's.

There is no second pass here, so Bernoulli rates get their gradient from DARN. With `num_examples`,
the first dropout layer to run adds the whole network's KL term to its losses.
"""

import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import keras
from keras import ops

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.consumers import warn_of_unconsumed_masks
from keras_lbd.layers.graph import Graph, Step, dropout_layers, is_graph_model, nested_layers
from keras_lbd.layers.kl import graph_kl
from keras_lbd.layers.kl_tracking import counted_once, fixed_without_kl, never_left_out
from keras_lbd.layers.noise import Pass, Tensor

_CALLS = ("__call__", "call", "stateless_call")


def masked(layer: BayesianDropout, inputs: Tensor) -> Tensor:
    """Returns the layer's output in training, and adds the KL term if that falls to this layer."""
    network = _network_around(layer)
    scaled = [mask for mask in network.masks if mask.num_examples and mask.trainable]
    uses_sgd = bool(scaled) and network.is_compiled_with_sgd
    for mask in network.masks:
        mask.kl_tracker.uses_sgd = uses_sgd
    keep = layer.keep_probability()
    if scaled and network.may_add_losses:
        if layer in network.may_add_losses and network.is_built and not network.has_added_kl:
            keep = keep + _add_kl(layer, network, scaled)
    elif layer.learns:
        keep = fixed_without_kl(keep, layer.kl_tracker, _why_fixed(layer, bool(scaled)))
    return layer.apply_noise(inputs, layer.draw_noise(inputs), keep, darn_keep=keep)


class _Network:
    """The outermost layer or model of a call, and what the KL term needs to know of it."""

    def __init__(self, root: keras.Layer) -> None:
        self.root = root
        self.layers = _direct_layers(root)
        self.masks = [mask for mask in dropout_layers(root) if mask.initial_rate]
        looped = dropout_layers([x for x in nested_layers(root) if _is_symbolic_loop(x)])
        self.may_add_losses = [mask for mask in self.masks if mask not in looped]

    @property
    def is_built(self) -> bool:
        """False during the call that builds a subclassed model, when kernels are still missing."""
        declaring = [x for x in nested_layers(self.root) if hasattr(x, "dropout_consumers")]
        if not all(x.built or x is self.root for x in declaring):
            return False
        return all(part.built for x in declaring for pair in x.dropout_consumers() for part in pair)

    @property
    def is_compiled_with_sgd(self) -> bool:
        """Whether the optimizer's steps are proportional to the gradient."""
        optimizer = getattr(self.root, "optimizer", None)
        return isinstance(getattr(optimizer, "inner_optimizer", optimizer), keras.optimizers.SGD)

    @property
    def has_added_kl(self) -> bool:
        """Whether the losses of the current call hold the KL term already."""
        return any(loss is mask.kl_tracker.added for mask in self.masks for loss in mask.losses)

    @cached_property
    def graph(self) -> Graph:
        """The network's steps."""
        if not is_graph_model(self.root):
            graph: Graph = _SingleStep(self.root)
        else:
            # Keras keeps the state of a call, such as `training`, for each thread. Tracing the
            # network on another one leaves the call that is under way untouched.
            with ThreadPoolExecutor(1) as thread:
                graph = thread.submit(_graph_without_masks, self.root).result()
        warn_of_unconsumed_masks(graph)
        return graph


class _SingleStep(Graph):
    """A subclassed model or a layer as one step. It is not traced, so any arguments will do."""

    def __init__(self, root: keras.Layer) -> None:
        self.network = root
        self.steps = [Step(root, (), {}, None)]

    def training_masks(self) -> list[BayesianDropout]:
        return [mask for mask in super().training_masks() if mask.built]


def _graph_without_masks(model: keras.Model) -> Graph:
    with Pass():
        return Graph(model)


def _network_around(layer: BayesianDropout) -> _Network:
    """Returns the outermost model or layer that holds `layer`, and is being called.

    Keras does not tell a layer which model it is in, so this reads Python's call stack.
    """
    callers: list[keras.Layer] = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in _CALLS and isinstance(frame.f_locals.get("self"), keras.Layer):
            callers.append(frame.f_locals["self"])
        frame = frame.f_back
    known = layer.kl_tracker.network
    for root in reversed(callers):
        if known is not None and known.root is root and known.layers == _direct_layers(root):
            return known
        if layer in dropout_layers(root):
            break
    network = _Network(root)
    for mask in network.masks:
        mask.kl_tracker.network = network
    return network


def _direct_layers(root: keras.Layer) -> list[keras.Layer]:
    """Returns what `Sequential.add` and `pop` change."""
    return root.layers if isinstance(root, keras.Sequential) else []


def _is_symbolic_loop(layer: keras.Layer) -> bool:
    """Returns whether the layer calls others in a loop that `add_loss` cannot leave."""
    if isinstance(layer, keras.layers.TimeDistributed) and layer.built:
        return layer.get_build_config()["input_shape"][1] is None
    return isinstance(layer, keras.layers.RNN)


def _add_kl(layer: BayesianDropout, network: _Network, scaled: list[BayesianDropout]) -> Tensor:
    """Adds the network's KL term to the layer's losses. Returns the zero of `never_left_out`."""
    first, masks = scaled[0], network.graph.training_masks()
    if len({(mask.num_examples, mask.prior_std) for mask in scaled}) > 1:
        warnings.warn(
            "A network has one KL term, but its dropout layers differ in `num_examples` or "
            f"`prior_std`. Those of {first.name!r} are used: {first.num_examples} and "
            f"{first.prior_std}.",
            stacklevel=2,
        )
    entropy = sum((mask.entropy_weight * mask.total_entropy() for mask in masks), ops.zeros(()))
    kl = (graph_kl(network.graph, first.prior_std, 0.0) - entropy) / float(first.num_examples or 1)
    trackers = [mask.kl_tracker for mask in network.masks]
    kl, zero = never_left_out(kl, trackers)
    layer.kl_tracker.added = counted_once(kl, trackers, "model.losses")
    layer.add_loss(layer.kl_tracker.added)
    return zero


def _why_fixed(layer: BayesianDropout, is_looped: bool) -> str:
    fix = (
        "A layer in a recurrent cell, or in `TimeDistributed` over any number of steps, cannot add "
        "that term itself. Add `kl_divergence(model) / num_examples` to the loss"
        if is_looped
        else "Give the layer `num_examples=`, the size of the training set"
    )
    return (
        f"The dropout rates of {layer.name!r} cannot learn without the KL term, so they stay "
        f"fixed. {fix}, or train `keras_lbd.models.BayesianModel(network, likelihood=...)`. To "
        "keep the rates, set `trainable=False` on the layer."
    )
