"""Carries means and variances through the steps that masks reach, in place of samples."""

from collections.abc import Sequence

import keras
from keras import KerasTensor, ops, tree

from keras_lbd.layers.graph import Step, Values
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.passes import Pass
from keras_lbd.models.engine import moments
from keras_lbd.models.engine.endings import Ending
from keras_lbd.models.engine.moments import Moments
from keras_lbd.models.inference.sampling import ONE_PASS_DRAWS

_MOST_JOINT_OUTPUTS = ONE_PASS_DRAWS // 2  # more cannot be given uncorrelated points
_LEAST_PIVOT = 1e-5  # of the largest variance; a smaller one is float32's rounding


def obstacle(steps: Sequence[Step], endings: Sequence[Ending], may_pad: bool) -> str | None:
    """Names the first of the steps that moments cannot pass, if there is one."""
    for step in steps:
        layer = step.operation
        name = f"{layer.name!r} ({type(layer).__name__})"
        if _rule(step, endings) is None:
            return name
        if may_pad and isinstance(layer, keras.layers.GlobalAveragePooling1D):
            return f"{name} over padded steps"
        if not moments.has_rule(activation := _activation(step, endings)):
            return f"the {getattr(activation, '__name__', 'own')} activation of {name}"
    return None


def output_moments(
    steps: Sequence[Step], values: Values, endings: Sequence[Ending]
) -> list[tuple[Tensor, Tensor]]:
    """Gives each raw output's mean and spread, from the `values` that no mask reaches."""
    carried: dict[int, Moments] = {}

    def of(x: KerasTensor) -> Moments:
        return carried.get(id(x)) or Moments(ops.cast(values[id(x)], "float32"))

    with Pass():
        for step in steps:
            rule, given = _rule(step, endings), (*step.args, *step.kwargs.values())[0]
            assert rule is not None
            result = rule(step.operation, tree.map_structure(of, given))
            if _activation(step, endings) is keras.activations.relu:
                result = moments.relu(None, result)
            carried[id(step.outputs)] = result
    outputs = (carried.get(id(x.output)) or Moments(x.raw(values)) for x in endings)
    return [(x.mean, _spread(x)) for x in outputs]


def _spread(x: Moments) -> Tensor:
    """Gives the standard deviations, or for a few outputs a root of their covariance.

    What matters of logits is how they differ, and that depends on how they vary together.
    """
    width = x.mean.shape[-1]
    if x.source is None or not 1 < width <= _MOST_JOINT_OUTPUTS:
        return ops.sqrt(x.variance)
    variance, kernel = x.source
    products = ops.reshape(ops.expand_dims(kernel, 2) * ops.expand_dims(kernel, 1), (-1, width**2))
    rest, columns = ops.reshape(ops.matmul(variance, products), (-1, width, width)), []
    floor = _LEAST_PIVOT * ops.max(rest, axis=(1, 2), keepdims=True) + 1e-30
    for index in range(width):  # Cholesky's method, which ONNX and LiteRT lack
        column = rest[:, :, index : index + 1]
        columns.append(column * ops.rsqrt(ops.maximum(column[:, index : index + 1], floor)))
        rest -= columns[-1] * ops.reshape(columns[-1], (-1, 1, width))
    return ops.concatenate(columns, axis=2)


def _rule(step: Step, endings: Sequence[Ending]) -> moments.Rule | None:
    is_squash = type(step.operation).__name__ in ("Softmax", "Sigmoid")
    if is_squash and _ends_in_squash(step, endings):
        return moments.unchanged
    return moments.rule_for(step.operation)


def _activation(step: Step, endings: Sequence[Ending]) -> object:
    return None if _ends_in_squash(step, endings) else getattr(step.operation, "activation", None)


def _ends_in_squash(step: Step, endings: Sequence[Ending]) -> bool:
    """A final softmax or sigmoid is the likelihood's to apply."""
    return any(step is ending.last and ending.squash for ending in endings)
