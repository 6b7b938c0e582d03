"""All that differs between Keras's backends. Only the module of the one in use is imported."""

from pkgutil import resolve_name

import keras

from keras_lbd.models.backend.base import Backend

_CLASSES = {
    "tensorflow": "tensorflow:TensorFlowBackend",
    "jax": "jax:JaxBackend",
    "torch": "torch:TorchBackend",
}

backend: Backend = resolve_name(
    f"{__name__}.{_CLASSES.get(keras.backend.backend(), 'base:Backend')}"
)()
