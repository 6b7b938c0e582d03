"""What a model needs of its backend beyond `keras.ops`, with defaults that work on any."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
from keras import ops

from keras_lbd.layers.noise import Tensor

Function = Callable[..., Any]


class Backend:
    """The operations that each backend may do in its own way."""

    # Whether `fit` leaves the optimizer's and the metrics' variables to the first step.
    builds_state_lazily = False
    # Whether XLA compiles again for each batch size, and must be chosen model by model.
    xla_is_optional = False
    # Whether `steps_per_execution` may be above 1.
    takes_several_steps = True
    # Whether XLA compiles a sparse batch again for each number of entries, as it stays sparse.
    keeps_batches_sparse = False
    # Whether `shared_trace` saves time.
    shares_traces = False
    # The widest float that the backend computes in by default.
    widest_float = "float32"

    def spec(self, shape: Sequence[int | None], dtype: Any, name: str | None = None) -> Any:
        """Describes a tensor. The result has a `shape`, a `dtype` and a `name`."""
        return keras.KerasTensor(tuple(shape), dtype, name=name)

    def trace(self, function: Function, specs: Sequence[Any], model: keras.Model) -> Function:
        """Returns the function as one graph that serves all arguments of those specs.

        The result takes NumPy arrays, and sees the weights that `model` has when it is called. Its
        first argument is the rows. A single int32 is a count, and a single int64 is a seed.
        """
        return function

    def untraced(self, function: Function, specs: Sequence[Any], model: keras.Model) -> Function:
        """Returns what `trace` does, in the form that is fastest if it is called only once."""
        return self.trace(function, specs, model)

    def shared_trace(self, function: Function) -> Function:
        """Returns the function as a part of the graph that is traced once for all its calls."""
        return function

    def stack_map(self, function: Function, count: Tensor, outputs: int) -> Any:
        """Calls the function with each index below `count`, and stacks its float32 outputs."""
        return ops.map(function, ops.arange(count, dtype="int32"))

    def sum_map(self, function: Function, count: Tensor) -> tuple[Tensor, Tensor]:
        """Calls the function with each index below `count`, and sums its two float32 outputs."""

        def add(index: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            first, second = function(index)
            return sums[0] + first, sums[1] + second

        return ops.fori_loop(1, count, add, function(0))

    def log_gamma(self, x: Tensor) -> Tensor:
        """Returns the log of the gamma function, which `keras.ops` lacks."""
        raise NotImplementedError(f"The {keras.backend.backend()} backend cannot model counts.")

    def final_activation(self, function: Function, inputs: Sequence[Any]) -> str | None:
        """Returns `"softmax"` or `"sigmoid"` if that is the function's last operation."""
        return None

    def portable_config(self, config: Any) -> Any:
        """Returns a serialized config in a form that every backend can read."""
        return config

    def gpu_name(self) -> str | None:
        """Returns the name of the GPU that training runs on, or None on the CPU."""
        return None

    def compiles_with_xla(self, model: keras.Model, inputs: Any) -> bool:
        """Returns whether XLA can translate the training pass and its gradient. Runs neither."""
        return True

    def fuse_steps(self, model: keras.Model, train_function: Function, state: Any) -> Function:
        """Returns a `train_function` that takes the same steps in fewer launches of XLA.

        `state` is the model's `FitState`. Its `while_compiling` is called while XLA compiles the
        steps in another thread.
        """
        return train_function

    def with_dense_batches(self, step_function: Function) -> Function:
        """Returns a `train_function` or `test_function` that sparse batches do not slow down."""
        return step_function

    def zero_targets(self, x: Any, y: Any) -> Any:
        """Returns one row of zeros shaped like `fit`'s targets, or None if that is not known."""
        return None

    def compilation_scope(self) -> AbstractContextManager[Any]:
        """Returns the scope in which to compile a new training step, so that it leaks no memory."""
        return nullcontext()

    def distribution_scope(self, model: keras.Model) -> AbstractContextManager[Any]:
        """Returns the scope that the model was made in, since `fit` may be called outside it."""
        return nullcontext()

    def has_replicas(self, model: keras.Model) -> bool:
        """Returns whether each device runs the training step on its own part of the batch."""
        return False

    def replica_share(self, loss: Tensor, rows: Tensor) -> Tensor:
        """Returns this replica's part of the batch's loss, from the `loss` of its own `rows`."""
        return loss
