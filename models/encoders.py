"""Encoders, which turn a model's raw inputs into its networks' features, and their configs."""

import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.backend import backend

# An export's further signatures, by name: each is a function of one input, and that input's spec.
Endpoints = dict[str, tuple[Callable[..., Any], Any]]


class Encoder(Protocol):
    """Turns raw inputs into the features that a model's networks take."""

    specs: Any

    @property
    def indicators(self) -> Sequence[bool]:
        """For each feature, whether it is only ever 0 or 1. It is empty if none is."""

    def encode(self, x: Any) -> Tensor:
        """Returns the features of raw rows, in float32."""

    def decode(self, features: np.ndarray) -> Any:
        """Returns the raw rows that are likeliest for these features."""

    def endpoints(self) -> Endpoints:
        """Returns the signatures that it adds to a SavedModel."""


class ArrayEncoder:
    """Subtracts large offsets in float64, since float32 would lose what varies around them."""

    indicators: Sequence[bool] = ()

    def __init__(self, shape: Sequence[int], offsets: ArrayLike) -> None:
        self.offsets = np.asarray(offsets, "float64")
        self.specs = backend.spec((None, *shape), "float64")

    def encode(self, x: Any) -> Tensor:
        """Returns the rows minus their offsets, in float32."""
        if isinstance(x, np.ndarray):  # JAX would round it to float32 first
            return ops.cast(x - self.offsets, "float32")
        return ops.cast(ops.cast(x, "float64") - ops.convert_to_tensor(self.offsets), "float32")

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Adds the offsets back."""
        return features + self.offsets

    def endpoints(self) -> Endpoints:
        """Adds nothing to an export."""
        return {}


class ImageEncoder:
    """A frozen backbone, which takes pixels from 0 to 255 in images of any size."""

    indicators: Sequence[bool] = ()

    def __init__(self, backbone: keras.Model) -> None:
        self.backbone, backbone.trainable = backbone, False
        self.specs = backend.spec(backbone.input_shape, "float32")

    def encode(self, x: Any) -> Tensor:
        """Returns each image's features."""
        return self.backbone(x, training=False)

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Raises a ValueError, since features cannot be turned back into images."""
        raise ValueError("A backbone's features cannot be decoded.")

    def endpoints(self) -> Endpoints:
        """Adds nothing to an export."""
        return {}


def encoder_config(encoder: Encoder | None) -> dict[str, Any]:
    """Describes the encoder as text, so that Keras builds nothing from the user's names."""
    if isinstance(encoder, ImageEncoder):
        return {"backbone": keras.saving.serialize_keras_object(encoder.backbone)}
    if isinstance(encoder, ArrayEncoder):
        return {"offsets": json.dumps([list(encoder.specs.shape[1:]), encoder.offsets.tolist()])}
    columns = [vars(each) | {"embedder": None} for each in getattr(encoder, "columns", [])]
    config = {"columns": json.dumps(columns)}
    if (embedder := getattr(encoder, "embedder", None)) is not None:
        config["embedder"] = keras.saving.serialize_keras_object(embedder)
    return config


def with_encoder(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's config with the encoder itself in place of its description."""
    config = dict(config)
    if "backbone" in config:
        config["encoder"] = ImageEncoder(
            keras.saving.deserialize_keras_object(config.pop("backbone"))
        )
    elif "offsets" in config:
        config["encoder"] = ArrayEncoder(*json.loads(config.pop("offsets")))
    elif columns := json.loads(config.pop("columns")):
        if find_spec("tensorflow") is None:
            raise ImportError(
                "This model was trained on a table, and reads its cells with TensorFlow's string "
                "operations. Install TensorFlow to open it. Models of arrays open without it."
            )
        from keras_lbd.models.tabular.columns import ColumnEncoding
        from keras_lbd.models.tabular.encoder import TableEncoder

        if "embedder" in config:
            from keras_lbd.models.tabular.embedder import TextEmbedder

            embedder = TextEmbedder.from_config(config.pop("embedder")["config"])
            columns = [x | {"embedder": embedder} if x["embedding"] else x for x in columns]
        config["encoder"] = TableEncoder([ColumnEncoding(**column) for column in columns])
    return config
