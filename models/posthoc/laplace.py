"""The Laplace approximation of the posterior of a network's last layer (MacKay, 1992).

The posterior is a Gaussian around the trained weights. Its precision is the generalised
Gauss-Newton matrix (GGN) of the training rows plus that of an isotropic prior. The GGN is kept
whole while it is small, and otherwise as a Kronecker product (Ritter, Botev and Barber, 2018).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy  # which loads `optimize` only when it is used
from keras import ops
from scipy.special import expit, softmax

from keras_lbd.layers.base import BayesianDropout, Shape
from keras_lbd.layers.dropout import to_normal
from keras_lbd.layers.graph import Step, Values
from keras_lbd.layers.noise import Sampling, Tensor, current_pass
from keras_lbd.models.engine.heads import OutputHead
from keras_lbd.models.engine.runner import NetworkRunner
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.likelihoods.categorical import ClassLikelihood
from keras_lbd.models.likelihoods.distributions import Student
from keras_lbd.models.likelihoods.regression import NumberLikelihood

# The side of the largest matrix that is kept. A larger Kronecker factor keeps only its diagonal.
MAX_MATRIX_SIDE = 2048

_LOG_PRECISION_BOUNDS = (-20.0, 20.0)
_STEP = 1e-2  # of the finite differences, in float32
_STUDENT_INFORMATION = 10 / 7  # of its location, over that of a normal of the same variance


class Eigenbasis(NamedTuple):
    """A GGN over weights `W`, whose quadratic form is `sum(values * (left.T @ W @ right) ** 2)`.

    `W` is the kernel with the bias as a last row, reshaped to the shape of `values`. A side that
    is None is the identity.
    """

    left: np.ndarray | None
    values: np.ndarray
    right: np.ndarray | None


@keras.saving.register_keras_serializable("keras_lbd")
class WeightNoise(BayesianDropout):
    """Returns the change in a dense layer's outputs under one draw of its weights.

    It drops nothing. It is a `BayesianDropout` because those are the layers that get sampled.
    """

    def __init__(self, shape: Sequence[int], rotated: Sequence[bool], **kwargs: Any) -> None:
        super().__init__(0.0, rate_sharing="layer", dtype="float32", **kwargs)
        self._shape = tuple(shape)

        def zeros(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer="zeros", trainable=False)

        self.std = zeros("std", *shape)
        self.left = zeros("left", shape[0], shape[0]) if rotated[0] else None
        self.right = zeros("right", shape[1], shape[1]) if rotated[1] else None

    def mask_shape(self, inputs: Tensor) -> tuple[int, ...]:
        return (1, *self._shape)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        active = current_pass()
        if not isinstance(active, Sampling):
            return ops.zeros_like(inputs[:, :1])
        change = to_normal(ops.reshape(active.noise(self, inputs), self._shape)) * self.std
        if self.left is not None:
            change = ops.matmul(self.left, change)
        if self.right is not None:
            change = ops.matmul(change, ops.transpose(self.right))
        return ops.matmul(inputs, ops.reshape(change, (inputs.shape[-1], -1)))


@keras.saving.register_keras_serializable("keras_lbd")
class LaplaceDense(keras.layers.Dense):
    """A dense layer that draws its weights for each sampled network, and else uses their mean.

    Args:
        units: As in `keras.layers.Dense`.
        noise_shape: The shape of the `values` of its `Eigenbasis`.
        rotated: Whether that has a `left` and a `right`.
    """

    def __init__(
        self, units: int, noise_shape: Sequence[int], rotated: Sequence[bool], **kwargs: Any
    ) -> None:
        super().__init__(units, **kwargs)
        self._layout = {"noise_shape": list(noise_shape), "rotated": list(rotated)}
        self.weight_noise = WeightNoise(noise_shape, rotated, name=f"{self.name}_posterior")

    @classmethod
    def of(cls, dense: keras.layers.Dense, basis: Eigenbasis) -> "LaplaceDense":
        """Returns a copy of the layer, whose posterior has no width until `set_precision`."""
        rotated = [side is not None for side in (basis.left, basis.right)]
        same = {name: getattr(dense, name) for name in ("activation", "use_bias", "name")}
        layer = cls(dense.units, basis.values.shape, rotated, dtype=dense.dtype_policy, **same)
        layer.build((None, dense.kernel.shape[0]))
        noise = layer.weight_noise
        pairs = [(layer.kernel, dense.kernel), (layer.bias, dense.bias)]
        for variable, value in (*pairs, (noise.left, basis.left), (noise.right, basis.right)):
            if variable is not None:
                variable.assign(ops.cast(value, variable.dtype))
        return layer

    def set_precision(self, precision: np.ndarray) -> None:
        """Sets the posterior's precision along each direction of the eigenbasis."""
        self.weight_noise.std.assign(precision.astype("float32") ** -0.5)

    def build(self, input_shape: Shape) -> None:
        self.weight_noise.build((None, (input_shape[-1] or 0) + self.use_bias))
        super().build(input_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        outputs, features = ops.matmul(inputs, self.kernel), inputs
        if self.use_bias:
            outputs = outputs + self.bias
            features = ops.concatenate([inputs, ops.ones_like(inputs[:, :1])], axis=1)
        return self.activation(outputs + ops.cast(self.weight_noise(features), self.compute_dtype))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._layout


def last_dense(runner: NetworkRunner, head: OutputHead) -> list[Step]:
    """Returns the step of the dense layer that makes an output, and any that follow it."""
    producers = {id(step.outputs): step for step in runner.graph.steps}
    steps = [head.last]
    while not isinstance((first := steps[0]).operation, keras.layers.Dense):
        weights = getattr(first.operation, "weights", ())
        if len(first.inputs) != 1 or id(first.inputs[0]) not in producers:
            break
        if any("kernel" in weight.name for weight in weights):
            break
        steps.insert(0, producers[id(first.inputs[0])])
    layer = first.operation
    is_plain = type(layer) is keras.layers.Dense and not layer.quantization_mode
    if not (is_plain and tuple(first.outputs.shape[1:]) == tuple(head.output.shape[1:])):
        raise ValueError(
            "Last-layer Laplace needs a Sequential or functional network whose output comes from "
            f"a `Dense` layer. This one's comes from {layer.name!r} ({type(layer).__name__})."
        )
    if len(head.output.shape) != 2:
        raise ValueError(
            "Last-layer Laplace needs one prediction for each row, in the shape (rows, outputs). "
            f"Received: {head.output.shape}"
        )
    return steps


class Curvature:
    """Sums the GGN of one output's last layer over batches, in memory that does not grow.

    Attributes:
        dense: That layer.
        weights: Its kernel, with any bias as a last row.
    """

    def __init__(self, runner: NetworkRunner, head: OutputHead, likelihood: BaseLikelihood) -> None:
        self._runner, self._head, self._likelihood = runner, head, likelihood
        self._step, *self._tail = last_dense(runner, head)
        self.dense = self._step.operation
        parts = [self.dense.kernel, *[self.dense.bias] * self.dense.use_bias]
        self.weights = np.vstack([_array(part) for part in parts])
        self._is_whole = self.weights.size <= MAX_MATRIX_SIDE
        self._sums: list[Any] = [0.0, 0.0]
        self._rows = 0.0

    def add(self, values: Values, row_weights: np.ndarray) -> None:
        """Adds a batch, from the values of a whole pass without dropout."""
        features = _array(values[id(self._step.inputs[0])])
        if self.dense.use_bias:
            features = np.column_stack([features, np.ones(len(features))])
        diagonal, taken = self._output_hessian(values, features @ self.weights)
        roots = np.sqrt(row_weights)[:, None]
        if self._is_whole:
            self._sums[0] += _whole_ggn(features * roots, diagonal, taken)
        else:
            self._sums[0] += _gram(features * roots)
            self._sums[1] += _like_gram(row_weights @ diagonal) - _gram(taken * roots)
        self._rows += row_weights.sum()

    def eigenbasis(self) -> Eigenbasis:
        """Returns the GGN of all rows that were added."""
        if not all(np.isfinite(total).all() for total in self._sums):
            raise ValueError("The network gives NaN for some of these rows.")
        of_inputs, left = _eigen(self._sums[0])
        if self._is_whole:
            return Eigenbasis(left, of_inputs[:, None], None)
        of_outputs, right = _eigen(self._sums[1] / self._rows)
        return Eigenbasis(left, np.outer(of_inputs, of_outputs), right)

    def _output_hessian(self, values: Values, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's Fisher information in the layer's outputs `z`.

        It is `diag(diagonal) - outer(taken, taken)`, of which both parts are shaped like `z`.
        """
        likelihood, units = self._likelihood, z.shape[1]

        def raw(unit: int, step: float) -> np.ndarray:
            return self._raw_outputs(values, z + step * (np.arange(units) == unit))

        if isinstance(likelihood, NumberLikelihood):
            each = (_information(likelihood, raw(i, -_STEP), raw(i, _STEP)) for i in range(units))
            return np.column_stack(list(each)), np.zeros_like(z)
        assert isinstance(likelihood, ClassLikelihood)
        # Any layers after it are taken to scale all logits alike.
        logits = raw(0, 0)
        moved = raw(0, 1) - logits
        if units == 1 or likelihood.has_labels:
            return np.square(moved[:, :1]) * expit(logits) * expit(-logits), np.zeros_like(z)
        slope, probabilities = moved[:, :1] - moved[:, 1:2], softmax(logits, axis=1)
        return np.square(slope) * probabilities, slope * probabilities

    def _raw_outputs(self, values: Values, z: np.ndarray) -> np.ndarray:
        outputs = ops.convert_to_tensor(z.astype("float32"))
        if self._tail or not self._head.skips_activation:
            outputs = self.dense.activation(outputs)
        changed = self._runner.run(self._tail, values | {id(self._step.outputs): outputs}, False)
        return _array(self._head.raw(changed))


def best_prior_precision(curvatures: np.ndarray, squared_norm: float) -> float:
    """Returns the prior's precision that maximises the marginal likelihood.

    Args:
        curvatures: The GGN's eigenvalues.
        squared_norm: Of the trained weights.
    """

    def loss(log_precision: float) -> float:
        precision = math.exp(log_precision)
        return precision * squared_norm + float(np.log1p(curvatures / precision).sum())

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=_LOG_PRECISION_BOUNDS).x)


def _information(likelihood: NumberLikelihood, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Returns the Fisher information in one output, from the raw outputs at a step either side."""

    def moments(outputs: np.ndarray) -> list[np.ndarray]:
        parameters = likelihood.parameters(ops.convert_to_tensor(outputs.astype("float32")))
        return list(map(_array, likelihood.family.moments(*parameters)))

    (low_mean, low_std), (high_mean, high_std) = moments(below), moments(above)
    information = np.square(high_mean - low_mean) / (low_std * high_std)
    if isinstance(likelihood.family, Student):
        information *= _STUDENT_INFORMATION
    if likelihood.outputs_per_target > 1:  # the noise has outputs of its own
        information += 2 * np.square(np.log(high_std / low_std))
    return information.sum(axis=1) / (2 * _STEP) ** 2


def _whole_ggn(features: np.ndarray, diagonal: np.ndarray, taken: np.ndarray) -> np.ndarray:
    units = diagonal.shape[1]
    products = (features[:, :, None] * taken[:, None]).reshape(len(features), -1)
    ggn = -(products.T @ products)
    for unit in range(units):
        ggn[unit::units, unit::units] += (features * diagonal[:, unit, None]).T @ features
    return ggn


def _gram(x: np.ndarray) -> np.ndarray:
    """Returns `x.T @ x`, or only its diagonal if it would be too large."""
    return x.T @ x if x.shape[1] <= MAX_MATRIX_SIDE else np.square(x).sum(axis=0)


def _like_gram(diagonal: np.ndarray) -> np.ndarray:
    return np.diag(diagonal) if len(diagonal) <= MAX_MATRIX_SIDE else diagonal


def _eigen(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    values, vectors = np.linalg.eigh(gram) if gram.ndim == 2 else (gram, None)
    return np.maximum(values, 0), vectors


def _array(x: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(x, "float32")).astype("float64")
