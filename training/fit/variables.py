"""Reads and writes many of a model's variables in one call.

Keras takes a tenth of a millisecond for each. Over a small table's epochs, that adds up to a third
of the time that the training steps take.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf


class Variables:
    """Some variables, whose reading and writing are each traced when they are first needed."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = [variable.value for variable in variables]

    def read(self) -> list[np.ndarray]:
        """Returns a copy of each one's value."""
        return [value.numpy() for value in self._read()]

    def write(self, values: Sequence[np.ndarray]) -> None:
        """Assigns a value to each."""
        self._write(*map(tf.constant, values))

    def trace(self) -> None:
        """Traces both now, and changes nothing."""
        _ = self._read, self._write

    @cached_property
    def _read(self) -> Any:
        variables = self._variables
        read = tf.function(lambda: [each.value() for each in variables], autograph=False)
        return read.get_concrete_function()

    @cached_property
    def _write(self) -> Any:
        variables = self._variables

        def write(*values: tf.Tensor) -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value, read_value=False)

        specs = (tf.TensorSpec(each.shape, each.dtype) for each in variables)
        return tf.function(write, autograph=False).get_concrete_function(*specs)


_by_model: WeakKeyDictionary[keras.Model, dict[tuple[int, ...], Variables]] = WeakKeyDictionary()


def variables_of(model: keras.Model, variables: Sequence[keras.Variable]) -> Variables:
    """Returns the same object to all callbacks of all members, so that it is traced only once."""
    known, key = _by_model.setdefault(model, {}), tuple(id(each.value) for each in variables)
    if key not in known:
        known[key] = Variables(variables)
    return known[key]
