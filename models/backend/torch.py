"""The PyTorch backend. It runs everything eagerly, on the device that Keras has chosen."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import ops, tree
from torch.overrides import TorchFunctionMode

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend.base import Backend, Function

_OPTIMIZERS = "keras.src.backend.torch.optimizers."
_RESHAPES = (
    "clone", "contiguous", "flatten", "float", "reshape", "squeeze", "to", "type", "view",
    "empty_like",  # with which Keras copies a tensor that holds no values
)  # fmt: skip


class TorchBackend(Backend):
    """Adds what needs PyTorch itself."""

    takes_several_steps = False

    @property
    def widest_float(self) -> str:  # type: ignore[override]
        """Apple's GPUs have no float64."""
        return "float32" if _device().type == "mps" else "float64"

    def trace(self, function: Function, specs: Sequence[Any], model: keras.Model) -> Function:
        def on_device(leaf: Any) -> Any:
            is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype != object
            return ops.convert_to_tensor(leaf) if is_numeric else leaf

        @torch.no_grad()  # or every sampled network's activations would be kept
        def run(x: Any, *arguments: Any) -> Any:
            if len(tree.flatten(x)[0]):
                return function(*tree.map_structure(on_device, (x, *arguments)))
            # Keras can neither reshape nor reduce an empty tensor here, so one row stands in.
            row = tree.map_structure(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), x)
            return tree.map_structure(lambda output: output[:0], run(row, *arguments))

        return run

    def stack_map(self, function: Function, count: Tensor, outputs: int) -> Any:
        each = [function(index) for index in range(count)]
        return tree.map_structure(lambda *samples: torch.stack(samples), *each)

    def log_gamma(self, x: Tensor) -> Tensor:
        return torch.lgamma(x)

    def final_activation(self, function: Function, inputs: Sequence[Any]) -> str | None:
        # Keras infers shapes on tensors that hold no values, and leaves no state behind.
        probe = _Probe(function)
        probe.compute_output_spec(*inputs)
        return probe.final_activation

    def portable_config(self, config: Any) -> Any:
        # Keras stores an optimizer as its subclass for PyTorch, which no one else can import.
        if isinstance(config, list):
            return list(map(self.portable_config, config))
        if not isinstance(config, dict):
            return config
        if str(config.get("module")).startswith(_OPTIMIZERS):
            config = config | {"module": "keras.optimizers", "registered_name": None}
        return {key: self.portable_config(value) for key, value in config.items()}

    def gpu_name(self) -> str | None:
        device = _device()
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        return None if device.type == "cpu" else device.type


def _device() -> torch.device:
    return ops.zeros(()).device


class _Probe(keras.Operation):
    """Calls a function, and notes whether its output came from a softmax or a sigmoid."""

    final_activation: str | None = None

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def call(self, *inputs: Tensor) -> Tensor:
        with _ActivationRecorder() as recorder:
            output = self.function(*inputs)
        self.final_activation = recorder.activation_of(output)
        return output


class _ActivationRecorder(TorchFunctionMode):
    """Watches PyTorch's operations, and follows a softmax or sigmoid through reshapes and casts."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[Tensor, str | None]] = {}  # holding a tensor keeps its id

    def activation_of(self, tensor: Tensor) -> str | None:
        """Returns the activation that made the tensor, or None if another operation did."""
        return self._made.get(id(tensor), (None, None))[1]

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), getattr(function, "__name__", "")
        if isinstance(result, torch.Tensor):
            activation = None
            if name in _RESHAPES and args:
                activation = self.activation_of(args[0])
            elif name == "softmax":
                axis = args[1] if len(args) > 1 else kwargs.get("dim")
                activation = name if axis in (-1, result.ndim - 1) else None
            elif name == "sigmoid":
                activation = name
            self._made[id(result)] = result, activation
        return result
