"""Pretrained networks that turn raw photographs into features."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras
from keras import layers, tree

from keras_lbd.layers.resizing import AntialiasedResizing
from keras_lbd.models.bayesian import BayesianModel

_PREFERRED_OUTPUTS = ("pooled_output", "sequence_output")
_MAX_STAGES = 3
_MOMENTUM = 0.85  # low, since a short run has only a few dozen steps


@dataclass(frozen=True)
class Preparation:
    """What a backbone expects: images of that size, as `pixels * scale + offset`."""

    size: tuple[int, int]
    scale: float | Sequence[float] = 1.0
    offset: float | Sequence[float] = 0.0


def feature_extractor(
    backbone: keras.Model, wanted: Preparation, shape: Sequence[int]
) -> keras.Model:
    """Makes a model from pixels of 0 to 255, in images of any size, to a vector for each.

    Args:
        shape: The height, width and channels of the training images.
    """
    height, width, channels = shape
    if len(backbone.inputs) != 1 or len(backbone.inputs[0].shape) != 4:
        shapes = [x.shape for x in backbone.inputs]
        raise ValueError(f"It must take one batch of images, but it takes {shapes}")
    pooled = list(map(_pooled, _feature_maps(backbone)))
    features = layers.Concatenate()(pooled) if len(pooled) > 1 else pooled[0]
    # As a plain model, one of stock layers opens without keras-hub.
    core = keras.Model(backbone.inputs[0], features, name="pretrained")
    x = images = keras.Input((None, None, channels))
    # An image file is read at the training images' size, so an array must pass through it too.
    x = AntialiasedResizing(height, width, rounds=True)(x)
    if (height, width) != wanted.size:
        x = AntialiasedResizing(*wanted.size)(x)
    if channels == 1 and core.input_shape[-1] == 3:
        x = layers.Concatenate()([x] * 3)
    x = layers.Rescaling(wanted.scale, wanted.offset)(x)
    return keras.Model(images, core(x), name="backbone")


def _feature_maps(backbone: keras.Model) -> list[keras.KerasTensor]:
    """Returns the last few stages, since earlier ones depend less on the pretraining classes."""
    if stages := getattr(backbone, "pyramid_outputs", None):
        return list(stages.values())[-_MAX_STAGES:]  # keras-hub lists them from first to last
    outputs = backbone.outputs[-1] if isinstance(backbone, keras.Sequential) else backbone.output
    if isinstance(outputs, dict):
        outputs = next((outputs[x] for x in _PREFERRED_OUTPUTS if x in outputs), outputs)
    return tree.flatten(outputs)[-1:]


def _pooled(x: keras.KerasTensor) -> keras.KerasTensor:
    pooling = {3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}.get(x.ndim)
    return pooling()(x) if pooling else x


def fine_tunable(extractor: keras.Model, head: BayesianModel) -> BayesianModel:
    """Returns one model of the extractor and the head's layers, all of which are trainable."""
    extractor.trainable = True
    images = keras.Input(extractor.input_shape[1:])
    # Raw features are small and uneven, so a new head would learn slowly from them.
    standardised = layers.BatchNormalization(momentum=_MOMENTUM)
    stack = [images, extractor, standardised, *head.network.layers]
    return head.with_network(keras.Sequential(stack, name="fine_tuned"))


def packed(extractor: keras.Model) -> bytes:
    """Returns the extractor as the bytes of a `.keras` file, to send to other processes."""
    with tempfile.TemporaryDirectory() as folder:
        extractor.save(file := Path(folder, "backbone.keras"))
        return file.read_bytes()


def unpacked(content: bytes) -> keras.Model:
    """Loads a fresh copy of the extractor from the output of `packed`."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "backbone.keras")).write_bytes(content)
        return keras.saving.load_model(file, safe_mode=True)
