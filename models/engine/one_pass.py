"""Predicts in one pass, by carrying means and variances through the network in place of samples.

Units are taken to be independent, and normal where they enter a ReLU (Wang and Manning, 2013).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import KerasTensor, activations, layers, ops, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.gates import ColumnGates
from keras_lbd.layers.graph import Step, Values
from keras_lbd.layers.noise import Pass, Tensor
from keras_lbd.models.backend.arithmetic import erf
from keras_lbd.models.engine.dropout_warnings import STOCK_DROPOUT
from keras_lbd.models.engine.heads import OutputHead, without_activation

ONE_PASS_DRAWS = 32  # the fixed points that replace each member's samples in one pass

_MAX_JOINT_OUTPUTS = ONE_PASS_DRAWS // 2  # more cannot be given uncorrelated points
_MIN_PIVOT = 1e-5  # of the largest variance; a smaller one is float32's rounding


@dataclass(frozen=True)
class Moments:
    """The mean and variance of one tensor over all dropout masks.

    Attributes:
        independent: The part of each unit's variance that is independent of the others, or None.
        shared: The standard deviation that all positions of a channel share, since one mask drops
            them all, or None.
        channels: The number of those channels, once the positions have been flattened.
        source: For the output of a dense layer, its input's variance and its kernel.
    """

    mean: Tensor
    independent: Tensor | None = None
    shared: Tensor | None = None
    channels: int = 0
    source: tuple[Tensor, Tensor] | None = None

    @property
    def variance(self) -> Tensor:
        """Each unit's total variance."""
        if self.shared is None:
            return ops.zeros_like(self.mean) if self.independent is None else self.independent
        return _add(self.independent, ops.square(self.shared))


Rule = Callable[[Any, Any], Moments]  # from a layer and the moments of its input, or inputs


def obstacle(
    steps: Sequence[Step], heads: Sequence[OutputHead], may_have_padding: bool
) -> str | None:
    """Returns the name of the first step that has no rule, or None if all have one."""
    for step in steps:
        layer = step.operation
        name = f"{layer.name!r} ({type(layer).__name__})"
        if _rule(step, heads) is None:
            return name
        if may_have_padding and isinstance(layer, keras.layers.GlobalAveragePooling1D):
            return f"{name} over padded steps"
        if not _is_supported_activation(activation := _activation(step, heads)):
            return f"the {getattr(activation, '__name__', 'custom')} activation of {name}"
    return None


def output_moments(
    steps: Sequence[Step], values: Values, heads: Sequence[OutputHead]
) -> tuple[list[tuple[Tensor, Tensor]], Values]:
    """Returns each raw output's mean and spread, from the `values` that no mask reaches.

    Up to the first ReLU behind a mask, the means are also the values of a pass without dropout. It
    returns those too, so that such a pass need not compute them again.
    """
    carried: dict[int, Moments] = {}
    unmasked: Values = {}
    exact = set(values)  # the tensors whose mean is their value without dropout

    def moments_of(x: KerasTensor) -> Moments:
        return carried.get(id(x)) or Moments(ops.cast(values[id(x)], "float32"))

    with Pass():
        for step in steps:
            rule, given = _rule(step, heads), (*step.args, *step.kwargs.values())[0]
            assert rule is not None
            result = rule(step.operation, tree.map_structure(moments_of, given))
            has_relu = _activation(step, heads) is keras.activations.relu
            if rule in _KEEP_THE_MEAN and _is_plain_inner_step(step, heads) and id(given) in exact:
                unmasked[id(step.outputs)] = ops.relu(result.mean) if has_relu else result.mean
                exact |= set() if has_relu else {id(step.outputs)}
            carried[id(step.outputs)] = _relu_rule(None, result) if has_relu else result
    outputs = (carried.get(id(x.output)) or Moments(x.raw(values)) for x in heads)
    return [(x.mean, _spread(x)) for x in outputs], unmasked


def _is_plain_inner_step(step: Step, heads: Sequence[OutputHead]) -> bool:
    """Returns whether a rule calls the step's layer just as a pass without dropout does."""
    is_last = any(step is head.last for head in heads)
    return step.outputs.dtype == "float32" and not (is_last or step.kwargs.get("training"))


def _spread(x: Moments) -> Tensor:
    """Returns the standard deviations, or for a few outputs their covariance's Cholesky factor.

    A softmax depends on the differences between logits, so their correlation matters.
    """
    width = x.mean.shape[-1]
    if x.source is None or not 1 < width <= _MAX_JOINT_OUTPUTS:
        return ops.sqrt(x.variance)
    variance, kernel = x.source
    products = ops.reshape(ops.expand_dims(kernel, 2) * ops.expand_dims(kernel, 1), (-1, width**2))
    # The rows go last, since broadcasting along a short last axis is slow.
    flat, columns = ops.transpose(ops.matmul(variance, products)), []
    rest, diagonal = ops.reshape(flat, (width, width, -1)), flat[:: width + 1]
    floor = _MIN_PIVOT * ops.max(diagonal, axis=0, keepdims=True) + 1e-30
    for index in range(width):  # Cholesky's method, which ONNX and LiteRT lack
        column = rest[0] * ops.rsqrt(ops.maximum(diagonal[index : index + 1], floor))
        # In a nearly singular covariance, rounding errors would grow past what is left to explain.
        left = ops.sqrt(ops.relu(diagonal))
        columns.append(column := ops.minimum(ops.maximum(column, -left), left))
        if index + 1 < width:
            rest = rest[1:] - column[index + 1 :, None] * column
            diagonal = diagonal - ops.square(column)
    return ops.transpose(ops.stack(columns), (2, 1, 0))


def _rule(step: Step, heads: Sequence[OutputHead]) -> Rule | None:
    is_activation = type(step.operation).__name__ in ("Softmax", "Sigmoid")
    if is_activation and _is_final_activation(step, heads):
        return _identity_rule
    return _rule_for_layer(step.operation)


def _activation(step: Step, heads: Sequence[OutputHead]) -> object:
    return (
        None if _is_final_activation(step, heads) else getattr(step.operation, "activation", None)
    )


def _is_final_activation(step: Step, heads: Sequence[OutputHead]) -> bool:
    """Returns whether the step ends in a softmax or sigmoid that the likelihood applies."""
    return any(step is head.last and head.final_activation for head in heads)


# The rules: how each kind of layer transforms the moments of its input.


def _rule_for_layer(operation: keras.Operation) -> Rule | None:
    """Returns the rule for a layer without its activation. A user's subclass has none."""
    if isinstance(operation, BayesianDropout):
        return _dropout_rule
    is_quantized_or_lora = getattr(operation, "quantization_mode", None) or getattr(
        operation, "lora_rank", 0
    )
    is_plain_relu = not isinstance(operation, layers.ReLU) or not (
        operation.max_value is not None or operation.negative_slope or operation.threshold
    )
    return _RULES.get(type(operation)) if is_plain_relu and not is_quantized_or_lora else None


def _is_supported_activation(activation: Any) -> bool:
    """Returns whether moments can be propagated through the activation."""
    return activation in (None, activations.linear, activations.relu)


def _relu_rule(_: Any, x: Moments) -> Moments:
    """Applies a ReLU. The shared standard deviation is scaled by the mean slope."""
    mean, variance, slope = relu_moments(x.mean, x.variance)
    if x.shared is None:
        return Moments(mean, variance)
    shared = x.shared * slope
    return Moments(mean, ops.relu(variance - ops.square(shared)), shared, x.channels)


def relu_moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean and variance of `relu(x)` for a normal `x`, and how likely it is above 0."""
    std = ops.sqrt(variance + 1e-30)
    z = ops.clip(mean / std, -6.0, 6.0)
    above = erf(z * math.sqrt(0.5)) * 0.5 + 0.5
    density = ops.exp(ops.square(z) * -0.5 - math.log(2 * math.pi) / 2)
    standard_mean = z * above + density
    # In standard units, so that no two large numbers cancel.
    standard_variance = above + standard_mean * (z - standard_mean)
    return mean * above + std * density, variance * ops.relu(standard_variance), above


def _identity_rule(_: Any, x: Moments) -> Moments:
    """Returns the moments unchanged, for a layer that does nothing at prediction."""
    return x


def _dropout_rule(layer: BayesianDropout, x: Moments) -> Moments:
    if not layer.samples_at_prediction:
        return x
    noise = 1 / layer.keep_probability() - 1  # the mask's variance
    *positions, channels = layer.units_shape
    drops_channels = layer.noise_shape and positions and math.prod(positions) == 1 and channels > 1
    if not drops_channels or x.shared is not None:
        square = ops.square(x.mean) if x.independent is x.shared is None else x.mean**2 + x.variance
        return replace(x, independent=_add(x.independent, noise * square), source=None)
    independent = None if x.independent is None else x.independent * (1 + noise)
    return Moments(x.mean, independent, x.mean * ops.sqrt(noise))


def _linear_rule(layer: keras.Layer, x: Moments) -> Moments:
    """Passes the variances through the same layer, with its kernels squared and no bias."""
    squared = [
        (
            weight,
            ops.square(weight) if weight.name.endswith("kernel") else ops.zeros_like(weight.value),
        )
        for weight in layer.weights
    ]
    is_flattened = bool(x.channels) and isinstance(layer, layers.Dense)
    input_variance = x.independent if is_flattened else x.variance
    with without_activation(layer):
        mean = _call(layer, x.mean)
        with keras.StatelessScope(squared):
            variance = None if input_variance is None else _call(layer, input_variance)
    if not is_flattened:
        is_flat = isinstance(layer, layers.Dense) and len(mean.shape) == 2
        return Moments(mean, variance, source=(input_variance, layer.kernel) if is_flat else None)
    shared = ops.reshape(x.shared, (-1, layer.kernel.shape[0] // x.channels, x.channels))
    kernel = ops.reshape(layer.kernel, (-1, x.channels, layer.units))
    by_channel = ops.matmul(ops.transpose(shared, (2, 0, 1)), ops.transpose(kernel, (1, 0, 2)))
    return Moments(mean, _add(variance, ops.sum(ops.square(by_channel), axis=0)))


def _affine_rule(layer: keras.Layer, x: Moments) -> Moments:
    """Propagates through a layer that shifts and scales each unit separately."""
    row = ops.zeros((1, *(size or 1 for size in x.mean.shape[1:])))
    slope = _call(layer, row + 1) - _call(layer, row)
    independent = None if x.independent is None else x.independent * ops.square(slope)
    shared = None if x.shared is None else x.shared * slope
    return Moments(_call(layer, x.mean), independent, shared, x.channels)


def _layer_norm_rule(layer: layers.LayerNormalization, x: Moments) -> Moments:
    """Takes the layer's statistics to be their expected values."""
    axes = tuple(axis % len(x.mean.shape) for axis in layer.axis)
    centred = x.mean - ops.mean(x.mean, axes, keepdims=True)
    square = ops.mean(ops.square(centred) + x.variance, axes, keepdims=True)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.mean.shape)]
    slope = ops.rsqrt(square + layer.epsilon)
    slope = slope if layer.gamma is None else slope * ops.reshape(layer.gamma, shape)
    shift = 0.0 if layer.beta is None else ops.reshape(layer.beta, shape)
    return Moments(centred * slope + shift, x.variance * ops.square(slope))


def _average_pool_rule(layer: keras.Layer, x: Moments) -> Moments:
    if hasattr(layer, "pool_size"):
        count = math.prod(layer.pool_size)
    else:
        sizes = ops.shape(x.mean)
        positions = sizes[2:] if layer.data_format == "channels_first" else sizes[1:-1]
        count = ops.cast(math.prod(positions), "float32")
    independent = None if x.independent is None else _call(layer, x.independent) / count
    shared = None if x.shared is None else _call(layer, x.shared)
    return Moments(_call(layer, x.mean), independent, shared)


def _max_pool_rule(layer: keras.Layer, x: Moments) -> Moments:
    """Pools one standard deviation above the mean and one below, as neighbours move together."""
    std = ops.sqrt(x.variance)
    high, low = _call(layer, x.mean + std), _call(layer, x.mean - std)
    mean, std = (high + low) / 2, (high - low) / 2
    return Moments(mean, None, std) if x.independent is None else Moments(mean, ops.square(std))


def _flatten_rule(layer: layers.Flatten, x: Moments) -> Moments:
    if x.shared is None or layer.data_format == "channels_first":
        return _reshape_rule(layer, x)
    independent = None if x.independent is None else _call(layer, x.independent)
    channels = x.channels or x.mean.shape[-1]
    return Moments(_call(layer, x.mean), independent, _call(layer, x.shared), channels)


def _reshape_rule(layer: keras.Layer, x: Moments) -> Moments:
    return Moments(_call(layer, x.mean), _call(layer, x.variance))


def _merge_rule(layer: keras.Layer, parts: list[Moments]) -> Moments:
    means, variances = [x.mean for x in parts], [x.variance for x in parts]
    return Moments(_call(layer, means), _call(layer, variances))


def _call(layer: keras.Layer, x: Any) -> Tensor:
    return ops.cast(layer(x, training=False), "float32")


def _add(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


def _layer_classes(*stems: str) -> list[type]:
    names = (stem.format(f"{rank}D") for stem in stems for rank in (1, 2, 3))
    return [getattr(layers, name) for name in names if hasattr(layers, name)]


_CONVOLUTIONS = _layer_classes("Conv{}", "Conv{}Transpose", "DepthwiseConv{}", "SeparableConv{}")
_CROPS_AND_PADS = _layer_classes("Cropping{}", "ZeroPadding{}")
_LAYERS_BY_RULE: dict[Rule, list[type]] = {
    _linear_rule: [layers.Dense, layers.EinsumDense, *_CONVOLUTIONS],
    _affine_rule: [layers.BatchNormalization, layers.Normalization, layers.Rescaling, ColumnGates],
    _layer_norm_rule: [layers.LayerNormalization],
    _average_pool_rule: _layer_classes("AveragePooling{}", "GlobalAveragePooling{}"),
    _max_pool_rule: _layer_classes("MaxPooling{}", "GlobalMaxPooling{}"),
    _flatten_rule: [layers.Flatten],
    _reshape_rule: [layers.Reshape, layers.Permute, *_CROPS_AND_PADS],
    _merge_rule: [layers.Concatenate, layers.Add],
    _relu_rule: [layers.ReLU],
    _identity_rule: [
        layers.Activation, layers.Identity, layers.GaussianNoise, *STOCK_DROPOUT,
        *_layer_classes("SpatialDropout{}"),
    ],
}  # fmt: skip
_KEEP_THE_MEAN = (_dropout_rule, _linear_rule, _affine_rule)
_RULES = {kind: rule for rule, kinds in _LAYERS_BY_RULE.items() for kind in kinds}
