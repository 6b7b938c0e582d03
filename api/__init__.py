"""Keras networks that learn their own dropout rates and say how sure they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from keras_lbd.notebook import load, train

__all__ = ["load", "train"]

# `import keras_lbd` must let Keras open our files, yet `lbd --help` must not wait for TensorFlow.
# So the layers and models register themselves as soon as anyone imports Keras, and no sooner.
register_post_import_hook(lambda _: import_module("keras_lbd.models"), "keras")


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("keras_lbd.notebook"), name)
    if name in ("layers", "models", "sklearn", "training"):
        return import_module(f"keras_lbd.{name}")
    raise AttributeError(f"module 'keras_lbd' has no attribute {name!r}")
