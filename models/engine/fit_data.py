"""What `fit` must know about its data before the first step."""

import inspect
import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_lbd.models.engine.batches import is_arrays
from keras_lbd.models.likelihoods.base import BaseLikelihood

ASK_FOR_COUNT = (
    "The KL term is divided by the number of training examples, which {reason}. "
    "Give it as `BayesianModel(..., num_examples=N)`."
)


def named_arguments(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by name, defaults included."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def input_shape(x: Any) -> Any:
    """The shape of a batch of inputs, or None if only reading a batch would tell."""
    if isinstance(x, tf.data.Dataset):
        x = keras.utils.unpack_x_y_sample_weight(x.element_spec)[0]
    return tree.map_structure(lambda leaf: (None, *leaf.shape[1:]), x) if is_arrays(x) else None


def zero_targets(x: Any, y: Any) -> Any:
    """One row of zeros in the form of the targets, or None if only reading a batch would tell."""
    if isinstance(x, tf.data.Dataset):
        y = keras.utils.unpack_x_y_sample_weight(x.element_spec)[1]

    def spec_of(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        # Keras casts arrays of floats in the same way.
        dtype = keras.config.floatx() if leaf.dtype.kind == "f" else leaf.dtype
        return tf.TensorSpec(leaf.shape, dtype)

    specs = tree.map_structure(spec_of, y)
    for spec in tree.flatten(specs):
        if not (isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()):
            return None
    return tree.map_structure(lambda spec: tf.zeros((1, *spec.shape[1:]), spec.dtype), specs)


def count_examples(x: Any, validation_split: float) -> int:
    """The number of examples that `fit` will train on."""
    if is_arrays(x):
        return math.floor(_rows(x) * (1 - validation_split))
    if isinstance(x, tf.data.Dataset) and x.cardinality() > 0:
        return int(x.reduce(0, lambda count, batch: count + tf.shape(tree.flatten(batch)[0])[0]))
    if isinstance(x, keras.utils.PyDataset) and x.num_batches:
        return _rows(x[0]) * (x.num_batches - 1) + _rows(x[x.num_batches - 1])
    raise ValueError(ASK_FOR_COUNT.format(reason="a stream of unknown length does not tell"))


def check_finite(name: str, arrays: Any) -> None:
    """Refuses values that would otherwise show only as a NaN loss."""
    for values in tree.flatten(arrays):
        if isinstance(values, tf.SparseTensor | tf.RaggedTensor):
            continue
        values = np.asarray(values)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0][0]
            raise ValueError(f"`{name}` has a NaN or infinite value in row {row}. Fill or drop it.")


def check_targets(y: Any, likelihood: BaseLikelihood, kept: Sequence[Any] = ()) -> None:
    """Refuses targets that the likelihood cannot have produced. Padding may hold anything."""
    if y is None:
        raise ValueError("The targets are missing: pass `y`, or a data set of `(x, y)` batches.")
    for part, given, counts in zip_longest(likelihood.parts(), likelihood.split(y), kept):
        targets = np.asarray(given)
        if targets.dtype.kind not in "biuf":
            raise ValueError(f"`y` must hold numbers. Received values such as {targets.flat[0]!r}")
        if counts is not None and targets.shape[: counts.ndim] == counts.shape:
            targets = targets[counts]
        check_finite("y", targets)
        if part.built:
            part.check_targets(targets)


def check_file_name(path: Any) -> None:
    """Refuses Keras's old format, which it would write and then fail to read."""
    if str(path).endswith((".h5", ".hdf5")) and not str(path).endswith(".weights.h5"):
        raise ValueError(
            "The old .h5 format cannot hold this model. End the name in .keras, or in .weights.h5 "
            f"for `save_weights`. Received: {str(path)!r}"
        )


def held_out(x: Any, y: Any, validation_split: float, validation_data: Any) -> Any:
    """The data that `fit` will validate on, as arrays `(x, y)` or a stream, or None."""
    if validation_data is not None or not validation_split or not is_arrays(x):
        return validation_data
    start = count_examples(x, validation_split)
    return tree.map_structure(lambda values: None if values is None else values[start:], (x, y))


def _rows(batch: Any) -> int:
    return int(tree.flatten(batch)[0].shape[0])
