"""Finds the kernels that each dropout mask reaches, for the KL term.

It propagates the mask's mean square, `1 / p`, through the graph. These "moments" hold one number
for each element of a tensor, which is 0 for elements that the mask does not cover.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import keras
from keras import KerasTensor, layers, ops, tree

from keras_lbd.layers.base import BayesianDropout, Shape
from keras_lbd.layers.converted import Converted, kernels_in, prior_mean_of
from keras_lbd.layers.graph import Graph, Step, dropout_layers, nested_layers
from keras_lbd.layers.noise import Tensor

Moments = dict[BayesianDropout, Tensor]  # each broadcasts to the tensor that it describes

# Operations are recognised by name, since the classes behind `keras.ops` functions are not public.
_REARRANGING = {
    "Concatenate", "ExpandDims", "Flatten", "GetItem", "Permute", "RepeatVector", "Reshape",
    "Squeeze", "Stack", "Transpose",
}  # fmt: skip


@dataclass(frozen=True)
class Kernel:
    """A kernel, with the axes along which it and its input hold the input channels."""

    layer: keras.Layer
    row_axis: int
    channel_axis: int = -1
    groups: int = 1

    @property
    def variable(self) -> keras.Variable:
        """The layer's first kernel, which is the one that reads its input."""
        return kernels_in(self.layer)[0]

    def weighted_square_norm(self, moments: Tensor) -> Tensor:
        """Returns `sum_k moments[k] * ||row k - its prior mean||^2`."""
        has_adapter = getattr(self.layer, "lora_enabled", False)
        squares = ops.square(deviation(self.variable, self.layer.kernel if has_adapter else None))
        if self.groups > 1:  # each group of filters reads its own block of channels
            rows, filters = squares.shape[-2:]
            blocks = ops.reshape(squares, (-1, rows, self.groups, filters // self.groups))
            return ops.sum(moments * ops.ravel(ops.transpose(ops.sum(blocks, axis=(0, 3)))))
        return ops.sum(moments * ops.sum(squares, axis=_other_axes(squares, self.row_axis)))


def deviation(kernel: keras.Variable, values: Tensor | None = None) -> Tensor:
    """Returns a kernel less its prior mean, in float32. `values` stand in for the kernel's own."""
    values, mean = ops.cast(kernel if values is None else values, "float32"), prior_mean_of(kernel)
    return values if mean is None else values - ops.cast(mean, "float32")


def find_consumers(graph: Graph) -> list[tuple[Kernel, Moments]]:
    """Returns every kernel that a mask reaches, with each mask's moments on the kernel's rows."""
    carried: dict[int, Moments] = defaultdict(dict)
    consumed: dict[int, tuple[Kernel, Moments]] = {}

    def consume(kernel: Kernel, moments: Moments) -> None:
        for mask, moment in moments.items():
            rows = ops.mean(moment, axis=_other_axes(moment, kernel.channel_axis))
            _merge(consumed.setdefault(id(kernel.variable), (kernel, {}))[1], mask, rows)

    for step in graph.steps:
        for mask, consumer in _declared_consumers(step.operation):
            for kernel in kernels_of(consumer):
                consume(kernel, {mask: _fit_rows(_mask_moment(mask), kernel)})
        if kernel_inputs := list(_kernel_inputs(step)):
            for kernel, x in kernel_inputs:
                consume(kernel, carried[id(x)])
        else:
            for output in tree.flatten(step.outputs):
                carried[id(output)] = _carry(step, output, carried)
    return list(consumed.values())


def warn_of_unconsumed_masks(graph: Graph) -> None:
    """Warns of every mask that reaches no kernel we can identify."""
    found = {mask for _, moments in find_consumers(graph) for mask in moments}
    # `convert` has traced its own, and the user cannot add a method to another library's block.
    found.update(
        dropout_layers([x for x in nested_layers(graph.network) if isinstance(x, Converted)])
    )
    for mask in graph.training_masks():
        if mask not in found and mask.initial_rate > 0:
            warnings.warn(
                f"No kernel that consumes the output of {mask.name!r} was found, so the KL term "
                "treats the kernels after it as unmasked. In a subclassed model or custom layer, "
                "define `dropout_consumers(self)` to return pairs of (dropout, consuming layer).",
                stacklevel=2,
            )


def _declared_consumers(
    operation: keras.Operation,
) -> Iterator[tuple[BayesianDropout, keras.Layer]]:
    for layer in nested_layers(operation):
        if hasattr(layer, "dropout_consumers"):
            yield from layer.dropout_consumers()


def kernels_of(layer: keras.Operation) -> list[Kernel]:
    """Returns the kernels that a layer applies to its first input."""
    channel_axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
    if getattr(layer, "quantization_mode", None) not in (None, "float8"):  # packed, and frozen
        return []
    match layer:
        case layers.Dense():
            return [Kernel(layer, 0)]
        case layers.Conv1D() | layers.Conv2D() | layers.Conv3D():
            return [Kernel(layer, -2, channel_axis, layer.groups)]
        case layers.DepthwiseConv1D() | layers.DepthwiseConv2D():
            return [Kernel(layer, -2, channel_axis)]
        case layers.SeparableConv1D() | layers.SeparableConv2D():
            return [Kernel(layer, -2, channel_axis)]
        case layers.Conv1DTranspose() | layers.Conv2DTranspose() | layers.Conv3DTranspose():
            return [Kernel(layer, -1, channel_axis)]
        case layers.EinsumDense():
            inputs, kernel = layer.equation.split("->")[0].split(",")
            return [Kernel(layer, kernel.index(inputs[-1]))] if inputs[-1] in kernel else []
        case layers.LSTM() | layers.GRU() | layers.SimpleRNN():
            return [Kernel(layer.cell, 0)]
        case layers.Bidirectional():
            return kernels_of(layer.forward_layer) + kernels_of(layer.backward_layer)
        case layers.TimeDistributed() if (
            getattr(layer.layer, "data_format", "") != "channels_first"
        ):
            return kernels_of(layer.layer)
    return []


def _kernel_inputs(step: Step) -> Iterator[tuple[Kernel, KerasTensor]]:
    """Yields each kernel that the step applies, with the tensor that it is applied to."""
    layer = step.operation
    if isinstance(layer, layers.MultiHeadAttention):
        given = dict(zip(("query", "value", "key"), step.args, strict=False)) | step.kwargs
        for name in ("query", "value", "key"):
            x = given["value"] if given.get(name) is None else given[name]
            yield from ((kernel, x) for kernel in kernels_of(getattr(layer, f"{name}_dense")))
    else:
        yield from ((kernel, step.inputs[0]) for kernel in kernels_of(layer))


def _carry(step: Step, output: KerasTensor | None, carried: dict[int, Moments]) -> Moments:
    """Returns the moments on the output of a step that applies no known kernel."""
    operation, moments = step.operation, Moments()
    if output is None or _has_kernels(operation):
        return moments
    for mask in dict.fromkeys(mask for x in step.inputs for mask in carried[id(x)]):
        arriving = {id(x): carried[id(x)].get(mask) for x in step.inputs}
        if type(getattr(operation, "layer", operation)).__name__ in _REARRANGING:  # or it wraps one
            moved = [_rearrange(step, arriving)]
        else:
            masked = (x for x in step.inputs if arriving[id(x)] is not None)
            moved = [_pass_through(arriving[id(x)], x, output, operation) for x in masked]
        for moment in (moment for moment in moved if moment is not None):
            _merge(moments, mask, moment)
    if (
        isinstance(operation, BayesianDropout)
        and operation.initial_rate
        and not step.is_inference_only
    ):
        _merge(moments, operation, _mask_moment(operation, output.shape))
    return moments


def _pass_through(
    moment: Tensor, x: KerasTensor, output: KerasTensor, operation: keras.Operation
) -> Tensor | None:
    """Returns the moments after an elementwise step, or their channel means after pooling."""
    if x.shape[1:] == output.shape[1:]:
        return moment
    axis = 1 if getattr(operation, "data_format", None) == "channels_first" else -1
    if len(output.shape) < 2 or x.shape[axis] != output.shape[axis]:
        return None
    shape = [1] * len(output.shape)
    shape[axis] = -1
    return ops.reshape(ops.mean(moment, axis=_other_axes(moment, axis)), shape)


def _rearrange(step: Step, moments: dict[int, Tensor | None]) -> Tensor | None:
    """Moves the moments as the step moves the elements they describe."""
    filled = {}
    for x in step.inputs:
        moment = moments[id(x)]
        shape = [size or 1 for size in x.shape]
        filled[id(x)] = ops.broadcast_to(ops.zeros(()) if moment is None else moment, shape)
    args, kwargs = step.arguments(filled)
    kwargs.pop("training", None)
    try:
        return step.operation.call(*args, **kwargs)
    except Exception:  # it needs the real length of an axis that is unknown here
        return None


def _has_kernels(operation: keras.Operation) -> bool:
    return any("kernel" in weight.name for weight in getattr(operation, "weights", ()))


def _mask_moment(mask: BayesianDropout, shape: Shape | None = None) -> Tensor:
    """Returns the moments on an output of that shape, or by default of the one it was built for."""
    keep = mask.keep_probability() if shape is None else mask.keep_probability_for(shape)
    rank = 1 + len(mask.units_shape) if shape is None else len(shape)
    return ops.reshape(1 / keep, (1,) * (rank - len(keep.shape)) + tuple(keep.shape))


def _fit_rows(moment: Tensor, kernel: Kernel) -> Tensor:
    """Reshapes the moments to the kernel's rows, since a declared consumer may flatten first."""
    flattened = ops.reshape(moment, (1, -1))
    rows = kernel.variable.shape[kernel.row_axis]
    if flattened.shape[1] == rows:
        return flattened
    channels = moment.shape[kernel.channel_axis]
    if len(kernel.variable.shape) == 2 and rows > channels and rows % channels == 0:
        return ops.tile(ops.mean(moment, axis=_other_axes(moment, -1)), rows // channels)
    return moment


def _merge(moments: Moments, mask: BayesianDropout, moment: Tensor) -> None:
    """Adds a mask's moments. A mask that arrives by two paths still counts once."""
    known = moments.get(mask)
    moments[mask] = moment if known is None else ops.where(known > 0, known, moment)


def _other_axes(x: Tensor, axis: int) -> tuple[int, ...]:
    rank = len(x.shape)
    return tuple(other for other in range(rank) if other != axis % rank)
