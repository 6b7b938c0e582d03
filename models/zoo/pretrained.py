"""Pretrained networks that turn raw photographs into features."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops, tree

from keras_lbd.layers.converted import centre_prior, kernels_in, layers_in, store_prior_means
from keras_lbd.layers.resizing import AntialiasedResizing
from keras_lbd.models.bayesian import BayesianModel

_PREFERRED_OUTPUTS = ("pooled_output", "sequence_output")
_MAX_STAGES = 3
_MOMENTUM = 0.85  # low, since a short run has only a few dozen steps
_FROZEN_SHARE = 1 / 16  # of the weights; in a ResNet, the first two of four stages
# Adam's step as a share of a typical weight. Batch normalisation absorbs much of each step.
_STEP_SHARE, _NORMALISED_STEP_SHARE = 0.001, 0.005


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


def standardising(head: BayesianModel) -> BayesianModel:
    """Returns a model of the head's layers behind batch normalisation of its inputs."""
    # Raw features are small and uneven, so a new head would learn slowly from them.
    first = [keras.Input(head.input_shape[1:]), layers.BatchNormalization(momentum=_MOMENTUM)]
    return head.with_network(keras.Sequential([*first, *head.network.layers]))


def fine_tunable(extractor: keras.Model, head: BayesianModel) -> BayesianModel:
    """Returns one model of the extractor and the head's layers, all of which are trainable."""
    extractor.trainable = True
    stack = [keras.Input(extractor.input_shape[1:]), extractor, *head.network.layers]
    return head.with_network(keras.Sequential(stack, name="fine_tuned"))


def keep_pretrained(network: keras.Model, extractor: keras.Model) -> None:
    """Centres the network's prior on the extractor's weights, and freezes its first layers.

    Those see edges and textures, which suit any photograph, and take much of a step's time.
    """
    parts, seen = [x for x in layers_in(extractor) if not isinstance(x, keras.Model)], set[int]()
    allowed = _FROZEN_SHARE * extractor.count_params()
    for layer in (part for part in parts if part.weights):
        allowed -= sum(np.prod(x.shape) for x in layer.weights if id(x) not in seen)
        seen.update(map(id, layer.weights))
        if allowed < 0:
            break
        layer.trainable = False
    centre_prior(network, kernels_in(extractor))
    store_prior_means(network)


def fine_tuning_rate(extractor: keras.Model) -> float | None:
    """Returns a learning rate for Adam that suits the size of the weights, if there are kernels.

    That size differs tenfold between pretrained networks of one architecture.
    """
    sizes = [np.std(ops.convert_to_numpy(x), dtype="float32") for x in kernels_in(extractor)]
    is_normalised = any(isinstance(x, layers.BatchNormalization) for x in layers_in(extractor))
    share = _NORMALISED_STEP_SHARE if is_normalised else _STEP_SHARE
    return float(f"{share * np.median(sizes):.1e}") if sizes else None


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
