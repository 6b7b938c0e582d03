"""Saves, opens and identifies the user's own network, and draws fresh weights for it."""

import hashlib
import io
import json
import random
import re
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import keras
from keras import layers, ops

from keras_lbd.layers.graph import Graph, is_graph_model, nested_layers
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.training.errors import UserError
from keras_lbd.training.files import writing_to

# Keras stores whether a layer is trainable, but not whether each of its variables is.
_TRAINABLE_FILE = "keras_lbd_trainable.json"
_MAX_REASON = 300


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
                f"Keras cannot save the model ({_reason(error)}). Give each custom layer a "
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
    is_unbuilt = type(network) is keras.Sequential and network.layers and not network.built
    if not (is_unbuilt or is_graph_model(network)):
        raise UserError(
            f"{name} is a {type(network).__name__} whose layers cannot be followed. Build it as a "
            "Sequential or functional model, or train it yourself in a BayesianModel."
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
        f"Keras cannot open {name} in safe mode ({_reason(error)}). Check that "
        "keras.saving.load_model opens it, and save it again."
    )


def _reason(error: BaseException) -> str:
    """Returns the start of the innermost message, since Keras puts a whole config before it."""
    text = str(error).rpartition("Exception encountered: ")[2]
    return " ".join(text.split())[:_MAX_REASON].rstrip(".") or type(error).__name__


def learned_weights(network: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that training changes. The others are frozen, or were adapted."""
    statistics = {
        id(weight)
        for layer in nested_layers(network)
        if isinstance(layer, layers.BatchNormalization) and layer.trainable and layer.built
        for weight in (layer.moving_mean, layer.moving_variance)
    }
    return [weight for weight in network.weights if weight.trainable or id(weight) in statistics]


def reinitialise(network: keras.Model) -> None:
    """Draws the learned weights afresh, in place, from each layer's own initializers."""
    for step in {id(step.operation): step for step in Graph(network).steps}.values():
        layer = step.operation
        if isinstance(layer, keras.Layer) and (learned := set(map(id, learned_weights(layer)))):
            fresh = type(layer).from_config(_with_new_seeds(layer.get_config()))
            fresh(*step.args, **step.kwargs)  # builds it
            for weight, drawn in zip(layer.weights, fresh.weights, strict=True):
                if id(weight) in learned:
                    weight.assign(drawn)


def _with_new_seeds(config: Any) -> Any:
    """Replaces each fixed seed, which would give all members and all runs the same weights."""
    if isinstance(config, dict):
        is_fixed = isinstance(config.get("seed"), int)
        seed = {"seed": random.randrange(10**9)} if is_fixed else {}
        return {key: _with_new_seeds(value) for key, value in config.items()} | seed
    return list(map(_with_new_seeds, config)) if isinstance(config, list) else config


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
