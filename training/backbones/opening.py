"""Opens a backbone, together with its own resizing and scaling."""

import json
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from keras_lbd.models.zoo.pretrained import Preparation, feature_extractor
from keras_lbd.training.backbones.locating import EXAMPLE
from keras_lbd.training.errors import UserError

_USUAL_SIZE = (224, 224)


def open_backbone(
    source: Path | str, shape: tuple[int, ...], side: int | None
) -> tuple[keras.Model, str]:
    """Gives the feature extractor for images of that shape, and a note on how it prepares them.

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
    said = _read(file)
    if "image_mean" not in said:
        return Preparation(_USUAL_SIZE)
    mean, std = np.array(said["image_mean"]), np.array(said["image_std"])
    return Preparation(_USUAL_SIZE, (1 / (255 * std)).tolist(), (-mean / std).tolist())


def _read(file: Path) -> dict:
    return json.loads(file.read_bytes()) if file.is_file() else {}
