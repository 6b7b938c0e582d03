"""Opens a backbone, and embeds a data set's images or texts with it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_lbd.models.tabular.embedder import POOLING_MODES, TextEmbedder, tokenizer_text
from keras_lbd.models.zoo.pretrained import Preparation, feature_extractor, fine_tuning_rate, packed
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Backbone, Dataset, Inputs, TextBackbone
from keras_lbd.training.data.tables.column_types import text_names
from keras_lbd.training.errors import UserError
from keras_lbd.training.observer import Observer
from keras_lbd.training.recipes.backbone import EXAMPLE, TEXT_EXAMPLE

_USUAL_SIZE = (224, 224)

_BATCH_ROWS = 16

_TEXT_INPUTS = ("token_ids", "padding_mask", "segment_ids")
_POOLING_NAMES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}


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
        raise _unusable(source, error, f"an image model, such as {EXAMPLE}") from error
    pixels = "with pixels from 0 to 255" if wanted.scale == 1 else "scaled as its preset says"
    features = extractor.output_shape[-1]
    return extractor, (
        f"The backbone sees images {size[1]} wide and {size[0]} high, {pixels}, and gives "
        f"{features:,} features."
    )


def _unusable(source: Path | str, error: Exception, wanted: str) -> UserError:
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
    return UserError(f"Cannot use {source} as a backbone ({reason.rstrip('.')}). Name {wanted}.")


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


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def with_backbone(
    source: Path | str,
    config: RunConfig,
    dataset: Dataset,
    ood_inputs: Inputs | None,
    observer: Observer,
) -> tuple[Dataset, Inputs | None]:
    """Embeds each image or text once, for any number of runs. `ood_inputs` of images do too."""
    if dataset.is_table:
        return _with_text_backbone(source, dataset, observer), ood_inputs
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


# Texts.


def open_text_backbone(source: Path | str) -> TextEmbedder:
    """Returns a text encoder that cuts, pools and normalises as its own files say."""
    import keras_hub

    folder = Path(source)
    try:
        tokenizer, (pooling, normalize) = _word_pieces(source), _pooling(folder)
        network = keras_hub.models.Backbone.from_preset(str(source))
        if not {"token_ids", "padding_mask"} <= set(network.input) <= {*_TEXT_INPUTS}:
            raise ValueError(f"It takes {', '.join(network.input)}")
        activation = _read(folder / "config.json").get("hidden_act", "gelu")
        if not activation.startswith("gelu"):
            raise ValueError(f"keras-hub would run its {activation} as a GELU")
        lengths = (
            _read(folder / "sentence_bert_config.json").get("max_seq_length"),
            _read(folder / "tokenizer_config.json").get("model_max_length"),
        )
        max_tokens = min(next(filter(None, lengths), np.inf), network.max_sequence_length)
        return TextEmbedder(network, tokenizer, int(max_tokens), pooling, normalize)
    except Exception as error:  # each format, and each kind of model, fails in its own way
        wanted = f"a BERT or DistilBERT text model, such as {TEXT_EXAMPLE}"
        raise _unusable(source, error, wanted) from error


def embed_texts(
    embedder: TextEmbedder, texts: Sequence[np.ndarray], observer: Observer
) -> dict[str, np.ndarray]:
    """Returns the embedding of each distinct text in the columns, and shows the progress."""
    distinct = sorted({text for column in texts for text in column} - {""})
    with observer.counting("Embedding the texts", len(distinct)) as advance:
        embeddings = embedder.embedded(distinct, advance)
    if not np.isfinite(embeddings).all():
        raise UserError("The backbone gives NaN for some of these texts. Choose another.")
    return dict(zip(distinct, embeddings, strict=True))


def _with_text_backbone(source: Path | str, dataset: Dataset, observer: Observer) -> Dataset:
    embedder = open_text_backbone(source)
    note = (
        f"The backbone reads the first {embedder.max_tokens:,} tokens of each text, and gives "
        f"{embedder.width:,} features."
    )
    observer.noted([note])
    parts = [rows.x[name] for rows in (dataset.train, dataset.test) for name in text_names(dataset)]
    backbone = TextBackbone(packed(embedder), embed_texts(embedder, parts, observer))
    return replace(dataset, text_backbone=backbone, notes=(*dataset.notes, note))


def _word_pieces(source: Path | str) -> str:
    """Reads a WordPiece tokenizer, from Hugging Face's files if it has them."""
    import keras_hub

    settings, whole = (_read(Path(source, f"{x}.json")) for x in ("tokenizer_config", "tokenizer"))
    if whole and whole["model"].get("continuing_subword_prefix") == "##":
        vocabulary, rules = whole["model"]["vocab"], whole.get("normalizer") or {}
        lowercase = settings.get("do_lower_case", rules.get("lowercase", False))
        strips = settings.get("strip_accents", rules.get("strip_accents"))
    else:
        tokenizer = None if whole else keras_hub.tokenizers.Tokenizer.from_preset(str(source))
        if not isinstance(tokenizer, keras_hub.tokenizers.WordPieceTokenizer):
            raise ValueError("Its tokenizer is not WordPiece")
        vocabulary = {piece: index for index, piece in enumerate(tokenizer.get_vocabulary())}
        lowercase = tokenizer.lowercase
        strips = settings.get("strip_accents") if settings else tokenizer.strip_accents
    strips = lowercase if strips is None else strips
    lowercase |= _read(Path(source, "sentence_bert_config.json")).get("do_lower_case", False)
    return tokenizer_text(vocabulary, lowercase, strips)


def _pooling(folder: Path) -> tuple[list[str], bool]:
    """Reads how sentence-transformers pools, and whether it normalises. By default, it averages."""
    steps = {x["type"].rpartition(".")[2]: x["path"] for x in _read(folder / "modules.json")}
    settings = _read(folder / steps.get("Pooling", "1_Pooling") / "config.json")
    prefix = "pooling_mode_"
    modes = [k.removeprefix(prefix) for k, x in settings.items() if x and k.startswith(prefix)]
    if named := settings.get("pooling_mode"):  # as newer versions write it
        modes = [_POOLING_NAMES.get(x, x) for x in ([named] if isinstance(named, str) else named)]
    if unknown := {*steps, *modes} - {"Transformer", "Pooling", "Normalize", *POOLING_MODES}:
        raise ValueError(f"It pools with {min(unknown)}, which is not supported")
    ordered = modes if named else sorted(modes, key=POOLING_MODES.index)
    return ordered or ["mean_tokens"], "Normalize" in steps
