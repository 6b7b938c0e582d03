"""Swaps the dropout inside custom layers for ours, and keeps the record of a conversion.

A custom layer has no graph to read, so it is traced to see what each dropout layer is given.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import keras
from keras import layers, ops

from keras_lbd.layers.base import MAX_START, MIN_START, BayesianDropout, Shape
from keras_lbd.layers.converted import (
    ANY_DROPOUT,
    has_lora,
    keep_changes,
    layer_paths,
    layers_in,
    may_consume,
    swap,
)
from keras_lbd.layers.graph import Graph, Step, is_graph_model
from keras_lbd.layers.noise import Pass, Tensor
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.engine.dropout_warnings import drops_by_itself

DEFAULT_RATE = 0.1

_SPATIAL_AXES = {layers.SpatialDropout1D: 1, layers.SpatialDropout2D: 2, layers.SpatialDropout3D: 3}
_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)
_LOOPS = (layers.RNN, layers.TimeDistributed)
# The batch size, and the length of other unknown axes. A layer may refuse long or short inputs.
_TRIAL_SIZES = ((3, 8), (5, 16), (7, 64), (11, 128), (13, 2), (17, 4))
_MAX_NAMED = 8

Path = tuple[keras.Layer, ...]  # from the model to a layer


@dataclass
class Changes:
    """Makes the dropout layers of a conversion, and records what was done.

    Attributes:
        made: Each new layer, and the name of the layer that follows it if it was inserted.
        left: The names of the layers whose dropout stays as it is, by the reason.
        notes: Further sentences for the summary.
    """

    strategy: str
    rate: float | None
    num_examples: int | None
    made: list[tuple[BayesianDropout, str | None]] = field(default_factory=list)
    left: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    @property
    def replacements(self) -> list[BayesianDropout]:
        """The new layers that took the place of a dropout layer."""
        return [layer for layer, before in self.made if before is None]

    def make(self, name: str, rate: float, like: Any, **options: Any) -> BayesianDropout:
        """Returns a layer that starts at `rate`, unless the user gave one.

        If it stands for one of our layers, `like`, it keeps the settings of that one's KL term.
        """
        start = min(max(rate, MIN_START), MAX_START) if self.rate is None else self.rate
        if isinstance(like, BayesianDropout):
            options |= {
                x: getattr(like, x) for x in ("num_examples", "entropy_weight", "prior_std")
            }
        options["num_examples"] = self.num_examples or options.get("num_examples")
        return make_dropout(self.strategy, start, name=name, **options)

    def summary(self) -> str:
        """Says what was added, and what was left."""
        inserted = [before for _, before in self.made if before is not None]
        places = {"in place of": [x.name for x in self.replacements], "before": inserted}
        added = [
            f"Added {len(names)} dropout layer{'s' * (len(names) != 1)}, {where} {_listed(names)}."
            for where, names in places.items()
            if names
        ]
        return "\n".join([*added, *self._left_sentences(), *self.notes])

    def refusal(self, can_insert: bool) -> str:
        """Says why no dropout could be added."""
        cause = (
            "The model has no hidden layer for dropout to follow, but in frozen parts. Add one."
            if can_insert
            else "This subclassed model has no dropout layer to replace, and `convert` cannot add "
            "one to its `call`. Use `keras.layers.Dropout` or `LearnableBernoulliDropout` there."
        )
        return " ".join([cause, *self._left_sentences()])

    def _left_sentences(self) -> list[str]:
        return [f"Left the dropout of {_listed(x)}: {reason}." for reason, x in self.left.items()]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def rate_of(dropout: keras.Layer) -> float:
    """Returns the mean rate of a dropout layer, ours or Keras's."""
    return float(dropout.rate.mean() if isinstance(dropout, BayesianDropout) else dropout.rate)


def noise_shape_of(layer: keras.Layer) -> Shape | None:
    """Returns a dropout layer's noise shape, or the one that drops a convolution's channels."""
    spatial_axes = _SPATIAL_AXES.get(type(layer), len(getattr(layer, "kernel_size", ())))
    if not spatial_axes:
        return getattr(layer, "noise_shape", None)
    shared = (1,) * spatial_axes
    channels_first = getattr(layer, "data_format", None) == "channels_first"
    return (None, None, *shared) if channels_first else (None, *shared, None)


def is_frozen(layer: keras.Layer) -> bool:
    """Returns whether it is set not to train, and nothing in it does. LoRA's blocks do train."""
    return not layer.trainable and not any(weight.trainable for weight in layer.weights)


def swap_inner_dropout(
    copy: keras.Model,
    graph: Graph,
    changes: Changes,
    is_all_frozen: bool,
    may_raise_a_zero: bool = False,
) -> None:
    """Swaps the dropout layers that are left in a copy, in place.

    Args:
        copy: The model to change.
        graph: Its steps.
        changes: Makes the new layers, and is told of those that stay.
        is_all_frozen: Whether frozen parts are changed too, since there are no others.
        may_raise_a_zero: Whether the last layer of rate 0 is swapped if there is no other.
    """
    steps = [x for x in graph.steps if isinstance(x.operation, keras.Layer)]
    steps = [step for step in steps if is_all_frozen or not step.is_inference_only]
    paths = _candidates(copy, steps, changes, is_all_frozen)
    uses: dict[int, _Use] = defaultdict(_Use)
    steps = [step for step in steps if any(id(x) in paths for x in layers_in(step.operation))]
    for step in steps:
        _trace(step, paths, uses)
    chosen = [key for key in uses if changes.rate is not None or rate_of(paths[key][-1]) > 0]
    if may_raise_a_zero and not chosen:
        chosen = list(uses)[-1:]
    replaced = {}
    for key in chosen:
        path, use = paths[key], uses[key]
        if use.obstacle:
            changes.left[use.obstacle].append(_name(path))
        else:
            replaced[key] = _replacement(path, use.shapes, changes)
            swap(path[-1], replaced[key], list(use.consumers.values()))
    for step in steps:
        inside = [id(x) for x in layers_in(step.operation) if id(x) in replaced]
        if inside and not any(_runs(step, *sizes) for sizes in _TRIAL_SIZES):
            for key in inside:
                swap(paths[key][-1], replaced.pop(key))
                changes.left["the layer around it needs Keras's own"].append(_name(paths[key]))
    changes.made += [(paths[key][-1], None) for key in replaced]
    if replaced:
        keep_changes(copy)


def _candidates(
    copy: keras.Model, steps: Sequence[Step], changes: Changes, is_all_frozen: bool
) -> dict[int, Path]:
    """Returns the paths of the dropout layers that may be swapped, and reports the others."""
    called = {id(layer) for step in steps for layer in layers_in(step.operation)}
    called -= {id(layer) for layer, _ in changes.made}
    paths = {}
    for path in (path for path in layer_paths(copy) if id(path[-1]) in called):
        layer, is_looped = path[-1], any(isinstance(x, _LOOPS) for x in path[:-1])
        if not isinstance(layer, ANY_DROPOUT):
            if drops_by_itself(layer) and not any(map(drops_by_itself, path[:-1])):
                changes.left["it is an argument, and no layer to replace"].append(_name(path))
            continue
        # Enabling LoRA on a backbone sets every layer not to train, its dropout too.
        reason = None
        if not is_all_frozen and any(map(is_frozen, path[:-1] if has_lora(path[-2]) else path)):
            reason = "it is in a frozen part"
        elif is_looped:
            reason = "it runs in a loop over time steps"
        if reason is None:
            paths[id(layer)] = path
        elif rate_of(layer):
            changes.left[reason].append(_name(path))
    return paths


def _name(path: Path) -> str:
    """Returns a name for the last layer that tells it from its likes in other blocks."""
    owners = [layer.name for layer in path[1:-1] if not is_graph_model(layer)]
    if not owners or path[-1].name.startswith(prefix := "_".join(owners)):
        return path[-1].name
    if not re.fullmatch(r"dropout(_\d+)?", path[-1].name):
        return f"{prefix}_{path[-1].name}"
    # Keras numbers unnamed layers as a process makes them, which differs from run to run.
    owner = next(layer for layer in reversed(path[:-1]) if not is_graph_model(layer))
    peers = [layer for layer in layers_in(owner) if isinstance(layer, ANY_DROPOUT)]
    return f"{prefix}_dropout" + f"_{peers.index(path[-1]) + 1}" * (len(peers) > 1)


@dataclass
class _Use:
    """What a dropout layer's calls in training were seen to be."""

    shapes: list[Shape] = field(default_factory=list)
    consumers: dict[int, keras.Layer] = field(default_factory=dict)
    obstacle: str | None = None


def _trace(step: Step, paths: dict[int, Path], uses: dict[int, _Use]) -> None:
    """Runs the step at two sizes, to tell fixed axes from others, and adds to `uses`."""
    inside = layers_in(step.operation)
    dropouts = [layer for layer in inside if id(layer) in paths]
    seen: list[tuple[int, Shape, Tensor]] = []

    def as_dropout(layer: keras.Layer) -> Callable[..., Tensor]:
        def call(inputs: Tensor, training: bool = False) -> Tensor:
            outputs = ops.copy(inputs)
            if training or step.is_inference_only:
                seen.append((id(layer), tuple(inputs.shape), outputs))
            return outputs

        return call

    def as_consumer(layer: keras.Layer, own: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            for key in (key for key, _, outputs in seen if args and outputs is args[0]):
                uses[key].consumers[id(layer)] = layer
            return own(*args, **kwargs)

        return call

    def traces() -> Iterator[int]:
        for rows, length in _TRIAL_SIZES:
            seen.clear()
            if _runs(step, rows, length):
                yield step.inputs[0].shape[0] or rows

    calls = {x: as_consumer(x, x.call) for x in inside if may_consume(x)}
    batches = []
    with _calls_replaced(calls | {layer: as_dropout(layer) for layer in dropouts}):
        for batch in islice(traces(), 2):
            batches.append(batch)
            for key, shape, _ in seen:
                uses[key].shapes.append(shape)
                if not shape or shape[0] not in (batch, None):
                    # The rates' gradient pairs each row of a mask with an example's loss.
                    uses[key].obstacle = "its first axis is not the batch"
    for layer in dropouts if not batches else ():
        uses[id(layer)].obstacle = "the layer around it cannot be traced"


@contextmanager
def _calls_replaced(calls: dict[keras.Layer, Callable[..., Any]]) -> Iterator[None]:
    for layer, call in calls.items():
        vars(layer)["call"] = call
    try:
        yield
    finally:
        for layer in calls:
            del vars(layer)["call"]


class _StepCall(keras.Operation):
    """Makes Keras trace a step's own code, which a layer that knows its output shape would skip."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step

    def call(self, *inputs: Tensor) -> Tensor:
        with Pass():
            self._step.run(dict(zip(map(id, self._step.inputs), inputs, strict=True)), True)
        return inputs[0]


def _runs(step: Step, rows: int, length: int) -> bool:
    """Traces the step on a batch of that size, and returns whether it worked."""
    inputs = [
        keras.KerasTensor(
            [size or (length if axis else rows) for axis, size in enumerate(x.shape)], x.dtype
        )
        for x in step.inputs
    ]
    with suppress(Exception):  # it is the user's code, on each backend's tensors
        _StepCall(step).compute_output_spec(*inputs)
        return True
    return False


def _replacement(path: Path, shapes: Sequence[Shape], changes: Changes) -> BayesianDropout:
    """Returns our layer for a dropout layer that is given those shapes, built."""
    original, noise_shape = path[-1], noise_shape_of(path[-1])
    shape: list[int | None] = [None]  # a single rate suits inputs of several ranks
    if len(set(map(len, shapes))) == 1:
        axes = list(zip(*shapes, strict=True))[1:]
        shape += [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    if noise_shape is None:
        # Each channel has a rate, or each head of attention. Positions share them, at any length.
        is_attention = isinstance(path[-2], _ATTENTION) or (len(shape) == 4 and not shape[-1])
        kept = 1 if is_attention else len(shape) - 1
        shape = [size if axis == kept else None for axis, size in enumerate(shape)]
    else:
        is_attention = False
    layer = changes.make(
        _name(path),
        rate_of(original) or DEFAULT_RATE,
        original,
        rate_sharing="unit" if is_attention or noise_shape else "channel",
        noise_shape=noise_shape,
        dtype=original.dtype_policy,
    )
    layer.build(tuple(shape))
    return layer
