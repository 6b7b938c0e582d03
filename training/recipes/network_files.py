"""Saves, opens and identifies the user's own network, and finds what inputs it takes."""

import hashlib
import io
import json
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras import layers, ops, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.graph import Graph, inputs_of, is_graph_model, nested_layers
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.dropout_warnings import STOCK_DROPOUT
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.fresh_weights import learned_weights
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import writing_to

# Keras stores whether a layer is trainable, but not whether each of its variables is.
_TRAINABLE_FILE = "keras_lbd_trainable.json"
_MAX_REASON, _MAX_NAMED = 300, 4

# The starts of the names of layers and operations that work alike on inputs of any scale.
_SCALE_FREE = (
    "Add", "AlphaDropout", "Average", "Cast", "CenterCrop", "Concatenate", "Cropping", "Dropout",
    "ExpandDims", "Flatten", "Gaussian", "GetItem", "Global", "Identity", "MaxPooling", "Permute",
    "RandomCrop", "RandomFlip", "RandomRotation", "RandomTranslation", "RandomZoom", "Reshape",
    "Resizing", "SpatialDropout", "Squeeze", "Transpose", "UpSampling", "ZeroPadding",
)  # fmt: skip
_SCALERS = (layers.Rescaling, layers.Normalization)

Shape = tuple[int | None, ...]


def packed(model: Any) -> bytes:
    """Returns a model in memory as the content of a `.keras` file."""
    if not isinstance(model, keras.Model):
        raise UserError(
            "`model` must be a Keras model, the path of a .keras file, or one of `lbd models`; got "
            f"{type(model).__name__}."
        )
    _network_of(model, "The model")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        try:
            with writing_to(file := Path(folder, "network.keras")):
                model.save(file)
        except (TypeError, NotImplementedError) as error:
            raise UserError(
                f"Keras cannot save the model ({reason_of(error)}). Give each custom layer a "
                "get_config method that returns its arguments."
            ) from error
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(_TRAINABLE_FILE, json.dumps([w.trainable for w in model.weights]))
        return file.read_bytes()


def opened(content: bytes, name: str) -> tuple[keras.Model, str | None]:
    """Loads a new copy in safe mode. Returns its network, and a `BayesianModel`'s likelihood."""
    with tempfile.TemporaryDirectory() as folder:
        with writing_to(file := Path(folder, "network.keras")):
            file.write_bytes(content)
        try:
            model = keras.saving.load_model(file, compile=False, safe_mode=True)
        except Exception as error:  # each layer fails in its own way
            raise UserError(_cannot_open(error, name)) from error
    network = _network_of(model, name)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if _TRAINABLE_FILE in archive.namelist():
            flags = json.loads(archive.read(_TRAINABLE_FILE))
            for weight, is_trainable in zip(model.weights, flags, strict=True):
                weight.trainable = is_trainable
        else:  # a loaded layer's flag has not reached the sublayers that its `build` made
            for layer in nested_layers(network):
                if not (layer.trainable or isinstance(layer, keras.Model)):
                    layer.trainable = False
    return network, model.likelihood.kind if isinstance(model, BayesianModel) else None


def _network_of(model: keras.Model, name: str) -> keras.Model:
    if isinstance(model, Ensemble) or (isinstance(model, BayesianModel) and model.encoder):
        raise UserError(
            f"{name} is the finished model of a run, and not one network. To train it further, use "
            "`lbd update`. To train it anew, use `lbd train --config RUN`."
        )
    network = model.network if type(model) is BayesianModel else model
    if isinstance(network, BayesianModel):
        raise UserError(
            f"{name} is a {type(network).__name__}, and no classifier or regressor. Choose one of "
            "`lbd models`, or train it with its own `fit`."
        )
    return network


def _cannot_open(error: BaseException, name: str) -> str:
    if unknown := re.findall(r"Could not locate (class|function) '([^']*)'", str(error)):
        kind, missing = unknown[-1]
        return (
            f"{name} uses the {kind} {missing!r}, which Keras does not know. Decorate it with "
            "@keras.saving.register_keras_serializable(), and train from Python, where it is "
            "defined: keras_lbd.train(data, model=network)."
        )
    return (
        f"Keras cannot open {name} in safe mode ({reason_of(error)}). Check that "
        "keras.saving.load_model opens it, and save it again."
    )


def reason_of(error: BaseException) -> str:
    """Returns the start of the innermost message, since Keras puts a whole config before it."""
    text = str(error).rpartition("Exception encountered: ")[2]
    return " ".join(text.split())[:_MAX_REASON].rstrip(".") or type(error).__name__


def fingerprint(network: keras.Model, content: bytes, fine_tune: bool) -> str:
    """Returns a digest of all that a run takes from the network.

    A script that builds the same network again gets the same digest, although its layers have
    other names and other initial weights.
    """
    names: dict[str, int] = {}

    def without_names(item: Any) -> Any:
        if isinstance(item, dict):
            if len(item) > 1 and isinstance(item.get("name"), str):  # a dtype has only a name
                names.setdefault(item["name"], len(names))
            return {k: without_names(x) for k, x in item.items() if k != "shared_object_id"}
        if isinstance(item, list | tuple):
            return list(map(without_names, item))
        return names.get(item, item) if isinstance(item, str) else item

    config = keras.saving.serialize_keras_object(network)["config"]
    digest = hashlib.sha256(json.dumps(without_names(config), default=str).encode())
    redrawn = set() if fine_tune else set(map(id, learned_weights(network)))
    for weight in network.weights:
        digest.update(b"trainable" if weight.trainable else b"frozen")
        if id(weight) not in redrawn:
            digest.update(ops.convert_to_numpy(weight).tobytes())
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in sorted(x for x in archive.namelist() if x.startswith("assets")):  # vocabularies
            digest.update(archive.read(name))
    return digest.hexdigest()[:16]


def wanted_shape(network: keras.Model, name: str) -> Shape | None:
    """Returns the shape of one row of its input, or None if it does not say."""
    if not is_graph_model(network):
        shape = ((network.built and network.get_build_config()) or {}).get("input_shape")
        is_one = isinstance(shape, list | tuple) and not any(map(tree.is_nested, shape))
        return tuple(shape[1:]) if shape and is_one else None
    inputs = tree.flatten(inputs_of(network))
    if len(inputs) > 1 or inputs[0].dtype == "string":
        takes = ", ".join(f"{x.dtype} {x.shape[1:]}" for x in inputs[:_MAX_NAMED])
        raise UserError(
            f"{name} takes {takes}, but a run gives it one array of numbers. Give it a single "
            "numeric Input, or train it yourself in a BayesianModel."
        )
    return tuple(inputs[0].shape[1:])


def is_scale_free(operation: Any) -> bool:
    """Returns whether a layer or operation works alike on values of any scale."""
    if isinstance(operation, layers.Normalization):  # one that was never adapted does nothing
        mean, variance = map(ops.convert_to_numpy, (operation.mean, operation.variance))
        return not mean.any() and bool((variance == 1).all())
    if isinstance(operation, layers.Pipeline):
        return all(map(is_scale_free, operation.layers))
    is_dropout = isinstance(operation, BayesianDropout)
    return is_dropout or type(operation).__name__.startswith(_SCALE_FREE)


def takes_features(network: keras.Model) -> bool:
    """Returns whether the inputs go straight to Keras's own layers with kernels or BatchNorm.

    Other layers and operations may scale the inputs themselves, or read them as ids.
    """
    return all(
        type(layer).__module__.startswith("keras.")
        and bool(getattr(layer, "weights", ()))
        and not any(isinstance(x, (*_SCALERS, layers.Embedding)) for x in nested_layers(layer))
        for layer in _first_layers(network)
    )


def is_fitted_to_inputs(network: keras.Model) -> bool:
    """Returns whether the inputs meet a scaling or frozen weights first."""
    return any(
        isinstance(x, _SCALERS) or (getattr(x, "weights", ()) and not x.trainable_weights)
        for x in _first_layers(network)
    )


def starts_dense(network: keras.Model) -> bool:
    """Returns whether the inputs go to Dense layers alone, with no dropout on the way."""
    dropout = (*STOCK_DROPOUT, BayesianDropout)
    first = _first_layers(network, lambda x: is_scale_free(x) and not isinstance(x, dropout))
    return all(isinstance(layer, layers.Dense) for layer in first)


def _first_layers(network: keras.Model, passes: Callable[[Any], bool] = is_scale_free) -> list[Any]:
    """Returns the first layers or operations on each path from the inputs that do not pass."""
    graph, first = Graph(network), []
    unscaled = set(map(id, tree.flatten(graph.inputs)))
    for step in graph.steps:
        if any(id(x) in unscaled for x in step.inputs):
            if passes(step.operation):
                unscaled.update(map(id, tree.flatten(step.outputs)))
            else:
                first.append(step.operation)
    return first
