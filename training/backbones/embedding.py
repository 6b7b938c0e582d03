"""Gives a data set its backbone, and the features of its images if that stays frozen."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_lbd.models.zoo.pretrained import packed
from keras_lbd.training.backbones.opening import open_backbone
from keras_lbd.training.dataset import Backbone, Dataset, Inputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.observer import Observer
from keras_lbd.training.settings.config import RunConfig

_BATCH_ROWS = 16


def with_backbone(
    source: Path | str,
    config: RunConfig,
    dataset: Dataset,
    other_inputs: Inputs | None,
    observer: Observer,
) -> tuple[Dataset, Inputs | None]:
    """Embeds each image once, for any number of runs. `other_inputs` become features too."""
    images: Any = dataset.train.x
    extractor, note = open_backbone(source, images.shape[1:], config.image_size)
    observer.noted([note])
    backbone = Backbone(packed(extractor))
    if not config.fine_tune:
        parts = [x for x in (images, dataset.test.x, other_inputs) if x is not None]
        with observer.counting("Embedding the images", sum(map(len, parts))) as advance:
            train, test, *other = _embedded(extractor, parts, advance)
        backbone, other_inputs = Backbone(backbone.content, train, test), next(iter(other), None)
    about = dataset.metadata | {"image_shape": list(images.shape[1:]), "exact_decoding": True}
    notes = (*dataset.notes, note)
    return replace(dataset, backbone=backbone, notes=notes, metadata=about), other_inputs


def _embedded(
    extractor: keras.Model, parts: list[Any], advance: Callable[[int], None]
) -> list[np.ndarray]:
    spec = tf.TensorSpec(extractor.input_shape)
    embed = tf.function(lambda x: extractor(x, training=False), [spec], autograph=False)
    features = [np.empty((len(x), extractor.output_shape[-1]), "float32") for x in parts]
    for images, own in zip(parts, features, strict=True):
        for start in range(0, len(images), _BATCH_ROWS):
            batch = images[start : start + _BATCH_ROWS].astype("float32")
            own[start : start + _BATCH_ROWS] = embed(np.reshape(batch, (*batch.shape[:3], -1)))
            advance(len(batch))
    if not all(np.isfinite(each).all() for each in features):
        raise UserError("The backbone gives NaN for some of these images. Choose another.")
    return features
