"""Copies a layer, with all that its config leaves out, and tells trained weights from fresh."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_lbd.layers.converted import (
    ANY_DROPOUT,
    kernels_in,
    layer_paths,
    layers_in,
    network_weights,
    original_class,
)

_LOOKUPS = (layers.StringLookup, layers.IntegerLookup)
_VECTORS = ("bias", "beta", "gamma", "scale")
_SPREAD_TOLERANCE = 1.3  # as a ratio, before sampling error


def rebuilt(original: Any, shared: Mapping[keras.Layer, keras.Layer]) -> Any:
    """Returns a new layer or operation from the original's config. `copy_state` freezes it.

    Args:
        original: What to copy.
        shared: The copies to use for those of its sublayers that are also used elsewhere.
    """
    inside = layers_in(original) if isinstance(original, keras.Layer) else []
    classes = {keras.saving.get_registered_name(x): x for x in map(original_class, inside)}
    # Where a config names a custom object, Keras puts that very object.
    names = {f"shared>{x.name}": copy for x, copy in shared.items()}

    def relinked(value: Any) -> Any:
        if isinstance(value, keras.Layer):  # the copy must not hold the original's own layer
            return shared[value] if value in shared else rebuilt(value, shared)
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(relinked, value))
        if not isinstance(value, dict):
            return value
        if value.get("trainable") is False:
            # On TensorFlow, a variable that starts out frozen may get no gradient once unfrozen.
            value = value | {"trainable": True}
        if "converted" in value:  # an earlier conversion's prior is not the copy's
            value = value | {"converted": value["converted"] | {"pretrained": [], "centred": []}}
        if "class_name" in value and isinstance(value.get("config"), dict):
            name = f"shared>{value['config'].get('name')}"
            if name in names:
                return name
        return {key: relinked(item) for key, item in value.items()}

    # The code of a `Lambda` in memory is the user's own, so there is nothing to guard against.
    options = {"safe_mode": False} if isinstance(original, layers.Lambda) else {}
    # A custom layer's sublayers take the global dtype policy, which may have changed since.
    policy = keras.config.dtype_policy()
    if inner := Counter(x.dtype_policy.name for x in inside[1:] if not x.quantization_mode):
        with suppress(ValueError):  # a map of policies cannot be the global one
            keras.config.set_dtype_policy(inner.most_common(1)[0][0])
    try:
        config = original.get_config()
        with keras.saving.custom_object_scope(classes | names):
            return type(original).from_config(relinked(config), **options)
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"`convert` copies each layer from its config, and {original.name!r} cannot be rebuilt "
            f"from its own. Give {type(original).__name__} a `get_config` that returns the "
            "arguments of its constructor, as saving it needs too."
        ) from error
    finally:
        keras.config.set_dtype_policy(policy)


def copy_state(original: keras.Layer, copy: keras.Layer, keeps_own_flag: bool = False) -> None:
    """Copies weights, LoRA adapters, vocabularies and every `trainable` flag to a built copy."""
    pairs = list(zip(_stateful(original), _stateful(copy), strict=True))
    for source, target in pairs:
        if source.quantization_mode and not target.quantization_mode and hasattr(source, "kernel"):
            target.quantize(source.quantization_mode)
        if getattr(source, "lora_enabled", False) and not target.lora_enabled:
            target.enable_lora(source.lora_rank, lora_alpha=source.lora_alpha)
        if isinstance(source, _LOOKUPS):
            is_weighted = source.output_mode == "tf_idf"
            weights = {"idf_weights": source.idf_weights.numpy()} if is_weighted else {}
            target.set_vocabulary(source.get_vocabulary(), **weights)
        # Outer layers come first, because setting a layer's flag overwrites those inside it.
        if not (keeps_own_flag and target is copy):
            target.trainable = source.trainable
    for source, target in zip(network_weights(original), network_weights(copy), strict=True):
        target.assign(np.array(ops.convert_to_numpy(source)))  # so that they share no buffer
        target.trainable = source.trainable
    for _, target in pairs:
        if isinstance(target, layers.Normalization):
            target.finalize_state()  # it caches its statistics
    if isinstance(getattr(original, "preprocessor", None), keras.Layer):
        _copy_assets(original.preprocessor, copy.preprocessor)


def _copy_assets(original: keras.Layer, copy: keras.Layer) -> None:
    """Copies what a tokenizer keeps in files, such as its vocabulary."""
    with_assets = ([x for x in layers_in(r) if hasattr(x, "save_assets")] for r in (original, copy))
    for source, target in zip(*with_assets, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            source.save_assets(folder)
            target.load_assets(folder)


def _stateful(root: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that have weights or a vocabulary, or are dropout, outermost first."""
    kinds = (*ANY_DROPOUT, *_LOOKUPS)
    return [x for x in layers_in(root) if x is root or isinstance(x, kinds) or network_weights(x)]


def pretrained_kernels(model: keras.Layer) -> list[keras.Variable]:
    """Returns the kernels that have been trained, judged by their values.

    Training moves biases and normalisation off their initial values at once. A kernel without
    those beside it is judged by the rest of the model's. One that has another spread than its
    initializer gives has been trained, or set, in any case.
    """
    own: dict[int, tuple[keras.Layer, keras.Variable]] = {}
    for path in sorted(layer_paths(model), key=len):  # so that the innermost layer is the owner
        own.update({id(weight): (path[-1], weight) for weight in path[-1].weights})
    moved: dict[int, bool] = {}
    for layer, weight in own.values():
        if weight.name in _VECTORS:
            moved[id(layer)] = moved.get(id(layer), False) or _has_moved(layer, weight)
    owned = (own[id(kernel)] for kernel in kernels_in(model))
    return [
        kernel
        for layer, kernel in owned
        if moved.get(id(layer), any(moved.values())) or _has_moved(layer, kernel)
    ]


def _has_moved(layer: keras.Layer, weight: keras.Variable) -> bool:
    """Returns whether the weight's values are unlike those that its initializer gives."""
    values = np.asarray(ops.convert_to_numpy(weight), "float32")
    is_vector = weight.name in _VECTORS
    if is_vector and np.isin(values, (0, 1)).all():
        return False
    stem = weight.name.removesuffix("_kernel")  # `recurrent_kernel` has `recurrent_initializer`
    initializer = getattr(layer, f"{stem}_initializer", None)
    if not isinstance(initializer, keras.Initializer):
        return is_vector and bool(np.ptp(values))
    is_scaled = isinstance(initializer, keras.initializers.VarianceScaling)
    if is_scaled and isinstance(layer, layers.EinsumDense):  # it counts the fans in its own way
        return False
    drawn = ops.convert_to_numpy(initializer(weight.shape, dtype="float32"))
    if not np.ptp(drawn) and (is_vector or drawn.size > 1):
        return not np.allclose(values, drawn, rtol=1e-2, atol=0)
    tolerance = _SPREAD_TOLERANCE * np.exp(8 / np.sqrt(values.size))
    spread, expected = np.linalg.norm(values), np.linalg.norm(drawn)
    return not expected / tolerance <= spread <= expected * tolerance
