"""Opens a backbone, and embeds a data set's images with it."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_lbd.models.zoo.pretrained import Preparation, feature_extractor, fine_tuning_rate, packed
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Backbone, Dataset, Inputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.observer import Observer
from keras_lbd.training.recipes.backbone import EXAMPLE

_USUAL_SIZE = (224, 224)

_BATCH_ROWS = 16


def open_backbone(
    source: Path | str, shape: tuple[int, ...], side: int | None
) -> tuple[keras.Model, str]:
    """Returns the feature extractor for images of that shape, and a note on how it prepares them.

    `side` overrules the size of a backbone that takes any.
    """
    try:
        if isinstance(source, Path) and source.is_file():
            backbone = keras.saving.load_model(source.resolve(), compile=False, safe_mode=True)
            wanted = Preparation((shape[0], shape[1]))
        else:
            backbone, wanted = _open_preset(str(source))
        own_size = tuple(backbone.inputs[0].shape[1:3])
        size = own_size if all(own_size) else (side, side) if side else wanted.size
        extractor = feature_extractor(backbone, replace(wanted, size=size), (*shape, 1)[:3])
    except Exception as error:  # each format, and each kind of model, fails in its own way
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
        raise UserError(
            f"Cannot use {source} as a backbone ({reason.rstrip('.')}). Name an image model, such "
            f"as {EXAMPLE}."
        ) from error
    pixels = "with pixels from 0 to 255" if wanted.scale == 1 else "scaled as its preset says"
    features = extractor.output_shape[-1]
    return extractor, (
        f"The backbone sees images {size[1]} wide and {size[0]} high, {pixels}, and gives "
        f"{features:,} features."
    )


def _open_preset(preset: str) -> tuple[keras.Model, Preparation]:
    import keras_hub

    try:
        converter = keras_hub.layers.ImageConverter.from_preset(preset)
    except (FileNotFoundError, ValueError):  # it has none, or its backbone will fail too
        converter = None
    if converter is None:
        wanted = _from_processor(Path(preset, "preprocessor_config.json"))
        needs_shape = "dinov2" in _read(Path(preset, "config.json")).get("model_type", "")
        options = {"image_shape": (*wanted.size, 3)} if needs_shape else {}
        return keras_hub.models.Backbone.from_preset(preset, **options), wanted
    given = converter.get_config()
    scaling = {name: given[name] for name in ("scale", "offset") if given[name] is not None}
    height, width = given["image_size"] or _USUAL_SIZE
    wanted = Preparation((height, width), **scaling)
    return keras_hub.models.Backbone.from_preset(preset), wanted


def _from_processor(file: Path) -> Preparation:
    """Reads what a Transformers model says of its images."""
    processor = _read(file)
    if "image_mean" not in processor:
        return Preparation(_USUAL_SIZE)
    mean, std = np.array(processor["image_mean"]), np.array(processor["image_std"])
    return Preparation(_USUAL_SIZE, (1 / (255 * std)).tolist(), (-mean / std).tolist())


def _read(file: Path) -> dict:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def with_backbone(
    source: Path | str,
    config: RunConfig,
    dataset: Dataset,
    ood_inputs: Inputs | None,
    observer: Observer,
) -> tuple[Dataset, Inputs | None]:
    """Embeds each image once, for any number of runs. `ood_inputs` become features too."""
    images = dataset.array
    extractor, note = open_backbone(source, images.shape[1:], config.image_size)
    observer.noted([note])
    backbone = Backbone(packed(extractor))
    if not config.fine_tune:
        parts = [x for x in (images, dataset.test.x, ood_inputs) if x is not None]
        with observer.counting("Embedding the images", sum(map(len, parts))) as advance:
            train, test, *other = _embedded(extractor, parts, advance)
        backbone, ood_inputs = Backbone(backbone.content, train, test), next(iter(other), None)
    elif config.keep_pretrained:
        with observer.counting("Embedding the images", len(images)) as advance:
            (train,) = _embedded(extractor, [images], advance)
        backbone = Backbone(backbone.content, train, learning_rate=fine_tuning_rate(extractor))
    dataset = dataset.with_spec(image_shape=list(images.shape[1:]), exact_decoding=True)
    return replace(dataset, backbone=backbone, notes=(*dataset.notes, note)), ood_inputs


def _embedded(
    extractor: keras.Model, parts: list[Any], advance: Callable[[int], None]
) -> list[np.ndarray]:
    spec = tf.TensorSpec(extractor.input_shape)
    embed = tf.function(lambda x: extractor(x, training=False), [spec], autograph=False)
    features = [np.empty((len(x), extractor.output_shape[-1]), "float32") for x in parts]
    for images, embedded in zip(parts, features, strict=True):
        for start in range(0, len(images), _BATCH_ROWS):
            batch = images[start : start + _BATCH_ROWS].astype("float32")
            embedded[start : start + _BATCH_ROWS] = embed(np.reshape(batch, (*batch.shape[:3], -1)))
            advance(len(batch))
    if not all(np.isfinite(each).all() for each in features):
        raise UserError("The backbone gives NaN for some of these images. Choose another.")
    return features
