"""Runs a network for its raw outputs and their padding masks.

The layers before the first dropout mask give the same values in every pass, so they run only once.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.graph import Graph, Step, Values, nested_layers
from keras_lbd.layers.noise import Pass, Tensor
from keras_lbd.models.engine import one_pass
from keras_lbd.models.engine.heads import output_heads, without_activation

_MAX_HIDDEN_LAYERS, _MAX_UNITS = 4, 512


class NetworkRunner:
    """Computes a network's logits or regression outputs in float32: one tensor, or a tuple.

    Attributes:
        graph: The network's steps.
        heads: Its outputs, in the order in which they are given.
    """

    def __init__(self, network: keras.Layer, input_shape: Any) -> None:
        self.graph = Graph(network, input_shape)
        self.heads = output_heads(self.graph, network)

    def prepare(
        self, x: Any, training: bool, is_random: Callable[[BayesianDropout], bool], copies: int = 1
    ) -> "CachedPrefix":
        """Runs the steps that no random mask reaches. Each call of the result runs the rest.

        The rest sees `copies` of the batch, one after another.
        """
        fixed, random = self.graph.split(is_random)
        values = self.run(fixed, self.graph.feed(x), training)
        return CachedPrefix(self, random, values, training).copied(copies)

    def run(self, steps: Sequence[Step], values: Values, training: bool) -> Values:
        """Runs the steps, and adds their outputs to `values`."""
        for step in steps:
            skips = any(step is head.last and head.skips_activation for head in self.heads)
            with without_activation(step.operation) if skips else nullcontext():
                step.run(values, training)
        return values

    def raw_outputs(self, values: Values) -> Any:
        """Picks the outputs from the values of a whole pass."""
        outputs = tuple(head.raw(values) for head in self.heads)
        return outputs if len(outputs) > 1 else outputs[0]

    def padding_masks(self, values: Values) -> list[Tensor | None]:
        """Returns each output's padding mask, which is true at real positions, or None."""
        return [padding_mask_of(values[id(head.output)]) for head in self.heads]

    @property
    def output_names(self) -> list[str]:
        """The outputs' names, in the order in which the network gives them."""
        return tree.flatten(self.pack_outputs([head.name for head in self.heads]))

    @property
    def may_have_padding(self) -> bool:
        """Whether a layer makes padding masks, which may then reach an output."""
        parts = nested_layers([step.operation for step in self.graph.steps])
        return any(isinstance(x, keras.layers.Masking) or getattr(x, "mask_zero", 0) for x in parts)

    @property
    def embeds_inputs(self) -> bool:
        """Whether the network has an embedding, so that its inputs are likely ids."""
        parts = nested_layers([step.operation for step in self.graph.steps])
        return any(isinstance(layer, keras.layers.Embedding) for layer in parts)

    def one_pass_obstacle(self) -> str | None:
        """Returns the name of a layer that prevents one-pass prediction, or None."""
        _, random = self.graph.split(is_sampled)
        return one_pass.obstacle(random, self.heads, self.may_have_padding)

    def pack_outputs(self, parts: Sequence[Any]) -> Any:
        """Packs one value for each head into the structure of the network's outputs."""
        by_output = {id(x.output): part for x, part in zip(self.heads, parts, strict=True)}
        packed = tree.map_structure(lambda x: by_output[id(x)], self.graph.structure)
        return packed if len(parts) > 1 else parts[0]

    def unpack_outputs(self, structure: Any) -> list[Any]:
        """Undoes `pack_outputs`."""
        by_output = dict(zip(map(id, self.graph.outputs), tree.flatten(structure), strict=True))
        return [by_output[id(head.output)] for head in self.heads]

    def hidden_features(self, values: Values) -> list[Tensor]:
        """Returns the pooled inputs of the last few layers with kernels, except the first one's.

        A nested model with several inputs counts as one layer. Stored detectors depend on that.
        """
        branches, last = self.graph.branches, self.heads[0].last
        steps = [x for x in self.graph.steps if hasattr(x.operation, "kernel")]
        chosen = [x for x in steps if id(x) not in branches][1:] or [branches.get(id(last), last)]
        read = list(dict.fromkeys(id(step.inputs[0]) for step in chosen))[-_MAX_HIDDEN_LAYERS:]
        layers = (pooled(values[key], padding_mask_of(values[key])) for key in read)
        return [units[:, :: math.ceil(units.shape[1] / _MAX_UNITS)] for units in layers]


def tokenized(network: keras.Layer, x: Any) -> Any:
    """Returns text as a keras-hub task's preprocessor encodes it, and other inputs as they are.

    `x` is a list or array of strings, a tuple of those, or a `tf.data.Dataset` of batches.
    """
    preprocessor = getattr(network, "preprocessor", None)
    if not callable(preprocessor):
        return x
    if hasattr(x, "element_spec"):
        is_text = _is_text(keras.utils.unpack_x_y_sample_weight(x.element_spec)[0])
        return x.map(lambda inputs, *rest: _with_rest(preprocessor(inputs), rest)) if is_text else x
    x = x.to_numpy() if hasattr(x, "to_numpy") else x
    if not _is_text(x):
        return x
    return tree.map_structure(ops.convert_to_numpy, preprocessor(_as_lists(x)))


def _is_text(x: Any) -> bool:
    first = next(iter(tree.flatten(x)), None)
    if isinstance(first, np.ndarray):
        first = next(first.flat, None)
    dtype = getattr(first, "dtype", None)
    return isinstance(first, str | bytes) or getattr(dtype, "name", None) == "string"


def _as_lists(x: Any) -> Any:
    return tree.map_structure(lambda part: part.tolist() if hasattr(part, "tolist") else part, x)


def _with_rest(inputs: Any, rest: tuple[Any, ...]) -> Any:
    return (inputs, *rest) if rest else inputs


@dataclass(frozen=True)
class CachedPrefix:
    """A batch's `values` before the first mask, and the `steps` that are left to run."""

    runner: NetworkRunner
    steps: Sequence[Step]
    values: Values
    training: bool
    # What `moments` has computed on its way. A copy starts without it.
    _unmasked: Values = field(default_factory=dict, init=False)

    @property
    def max_width(self) -> float:
        """The most values that a remaining step outputs for one row, or infinity if that varies."""
        outputs = (x for step in self.steps for x in tree.flatten(step.outputs) if x is not None)
        return max(
            (math.prod(size or math.inf for size in x.shape[1:]) for x in outputs), default=1
        )

    def run_remaining(self) -> Values:
        """Runs the remaining steps, and returns the values of all tensors."""
        return self.runner.run(self.steps, dict(self.values), self.training)

    def copied(self, copies: int) -> "CachedPrefix":
        """Returns the prefix of several copies of the batch, one after another."""
        if copies == 1:
            return self
        heads = self.runner.heads
        read = [x for step in (*self.steps, *(x.last for x in heads)) for x in step.inputs]
        needed = set(map(id, [*read, *(x.output for x in heads)])) & set(self.values)
        values = {key: _repeated(x, copies) for key, x in self.values.items() if key in needed}
        return replace(self, values=values)

    def moments(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each raw output's mean and spread over all masks, in one pass."""
        moments, unmasked = one_pass.output_moments(self.steps, self.values, self.runner.heads)
        if not self.runner.may_have_padding:  # the means carry no padding masks
            self._unmasked.update(unmasked)
        return moments

    def __call__(self) -> Any:
        """Runs the remaining steps, and returns the raw outputs."""
        return self.runner.raw_outputs(self.run_remaining())

    def outputs_and_masks(self) -> tuple[Any, list[Tensor | None]]:
        """Runs the remaining steps, and returns the raw outputs and their padding masks."""
        values = self.run_remaining()
        return self.runner.raw_outputs(values), self.runner.padding_masks(values)

    def padding_masks(self) -> list[Tensor | None]:
        """Returns only the outputs' padding masks. A traced function drops the rest of the pass."""
        with Pass():
            return self.outputs_and_masks()[1]

    def unmasked(self) -> tuple[Any, list[Tensor]]:
        """Runs the other steps without dropout, and returns the outputs and hidden features."""
        steps = [step for step in self.steps if id(step.outputs) not in self._unmasked]
        with Pass():
            values = self.runner.run(steps, self.values | self._unmasked, self.training)
        return self.runner.raw_outputs(values), self.runner.hidden_features(values)


def is_sampled(layer: BayesianDropout) -> bool:
    """Returns whether the layer's mask is random at prediction."""
    return layer.samples_at_prediction


def _repeated(x: Tensor, copies: int) -> Tensor:
    return ops.concatenate([x] * copies)


def pooled(x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
    """Averages over the positions that are not padding. Returns `(rows, channels)` in float32."""
    x, positions = ops.cast(x, "float32"), tuple(range(1, x.ndim - 1))
    if not positions:
        return x
    if padding_mask is None:
        return ops.mean(x, axis=positions)
    share = ops.mean(aligned(ops.cast(padding_mask, "float32"), x), axis=positions)
    return ops.divide_no_nan(ops.mean(apply_mask(x, padding_mask), axis=positions), share)


# Keras's padding masks. Only a layer has a public way to read or set one, hence these two layers.


class _MaskReader(keras.Layer):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return mask

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None


class _MaskSetter(keras.Layer):
    def call(self, inputs: list[Tensor]) -> Tensor:
        return ops.copy(inputs[0])

    def compute_mask(self, inputs: list[Tensor], previous_mask: Tensor | None) -> Tensor:
        return inputs[1]


_MASK_READER, _MASK_SETTER = (
    _MaskReader(name="reader", autocast=False),
    _MaskSetter(name="marker", autocast=False),
)


def padding_mask_of(x: Tensor) -> Tensor | None:
    """Returns the Keras mask of `x`, which is true at real positions, or None if it has none."""
    return _MASK_READER(x)


def with_padding_mask(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """Returns `x` with the padding mask attached, so that Keras's metrics obey it."""
    return x if padding_mask is None else _MASK_SETTER([x, padding_mask])


def aligned(padding_mask: Tensor, like: Tensor) -> Tensor:
    """Adds axes to a mask or to weights, until they broadcast to `like`."""
    if len(padding_mask.shape) > len(like.shape):
        padding_mask = ops.squeeze(padding_mask, -1)
    while len(padding_mask.shape) < len(like.shape):
        padding_mask = ops.expand_dims(padding_mask, -1)
    return padding_mask


def apply_mask(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """Returns `x` with 0 at the padded positions, even where they held NaN."""
    return (
        x
        if padding_mask is None
        else ops.where(aligned(ops.cast(padding_mask, "bool"), x), x, ops.zeros_like(x))
    )
