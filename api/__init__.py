"""Keras networks that learn their own dropout rates and say how sure they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from keras_lbd.notebook import compare, load, train
    from keras_lbd.training.comparison.methods import Method, register_method
    from keras_lbd.training.data.tables.column_types import ColumnType, register_column_type
    from keras_lbd.training.recipes import register_recipe
    from keras_lbd.training.recipes.base import Recipe

__all__ = [
    "ColumnType",
    "Method",
    "Recipe",
    "compare",
    "load",
    "register_column_type",
    "register_method",
    "register_recipe",
    "train",
]

# Each is imported on first use, so that `import keras_lbd` is fast.
_MODULES = {
    "compare": "notebook",
    "load": "notebook",
    "train": "notebook",
    "Method": "training.comparison.methods",
    "register_method": "training.comparison.methods",
    "ColumnType": "training.data.tables.column_types",
    "register_column_type": "training.data.tables.column_types",
    "Recipe": "training.recipes",
    "register_recipe": "training.recipes",
}

# `import keras_lbd` must let Keras open our files, yet `lbd --help` must not wait for TensorFlow.
# So the layers and models register themselves as soon as anyone imports Keras, and no sooner.
register_post_import_hook(lambda _: import_module("keras_lbd.models"), "keras")
# Likewise the column types that are one class, as soon as a table's model is built or opened.
register_post_import_hook(
    lambda _: import_module("keras_lbd.training.data.tables.column_types").registered_types(),
    "keras_lbd.models.tabular.columns",
)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        import_module("keras_lbd.training.libraries").require_full_install(f"`keras_lbd.{name}`")
        return getattr(import_module(f"keras_lbd.{_MODULES[name]}"), name)
    if name in ("layers", "models", "sklearn", "training"):
        return import_module(f"keras_lbd.{name}")
    raise AttributeError(f"module 'keras_lbd' has no attribute {name!r}")
