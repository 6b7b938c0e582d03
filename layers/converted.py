"""Changes to a built layer that its config would not rebuild, and how they are saved with it.

A custom layer makes its own dropout layers, so loading it would bring back Keras's. Such a layer
therefore joins a subclass of its class, whose config also lists the changes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_lbd.layers.base import BayesianDropout

STOCK_DROPOUT = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout)
ANY_DROPOUT = (*STOCK_DROPOUT, BayesianDropout)
PRIOR_MEAN = "prior_mean"

_register = keras.saving.register_keras_serializable("keras_lbd", "Converted")
_GRAPH_LINKS = ("_inbound_nodes", "_outbound_nodes")


def layer_paths(root: keras.Layer) -> list[tuple[keras.Layer, ...]]:
    """Returns the path from `root` to each layer in it, in the same order on every backend."""
    found: dict[int, tuple[keras.Layer, ...]] = {}

    def visit(*path: keras.Layer) -> None:
        if id(path[-1]) not in found:
            found[id(path[-1])] = path
            for child in path[-1]._flatten_layers(include_self=False, recursive=False):  # noqa: SLF001
                visit(*path, child)

    visit(root)
    return list(found.values())


def layers_in(root: keras.Layer) -> list[keras.Layer]:
    """Returns `root` and each layer in it, in the order of `layer_paths`."""
    return [path[-1] for path in layer_paths(root)]


def kernels_in(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that have a prior."""
    return [weight for weight in layer.weights if weight.name.endswith("kernel")]


def network_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's weights, but for prior means."""
    return [weight for weight in layer.weights if not weight.name.startswith(PRIOR_MEAN)]


def has_lora(layer: keras.Layer) -> bool:
    """Returns whether the layer, or one in it, has a LoRA adapter."""
    return any(getattr(inner, "lora_enabled", False) for inner in layers_in(layer))


def prior_mean_of(kernel: keras.Variable) -> keras.Variable | None:
    """Returns the centre of a kernel's prior, or None for zero. A frozen kernel is its own."""
    return getattr(kernel, PRIOR_MEAN, None)


@dataclass(frozen=True)
class _Swapped:
    """Marks a dropout layer that was swapped in. Keras tracks nothing in a plain object."""

    consumers: Sequence[keras.Layer]


def swap(place: keras.Layer, dropout: keras.Layer, consumers: Sequence[keras.Layer] = ()) -> None:
    """Exchanges the class and state of two built dropout layers. A second call undoes it.

    Attributes, lists and graph nodes that refer to `place` then all refer to the new dropout.
    """
    old, new, classes = dict(vars(place)), dict(vars(dropout)), (type(dropout), type(place))
    links = [{name: state[name] for name in _GRAPH_LINKS} for state in (old, new)]
    # Keras binds `build` to the object. The owner's own `build` may still call it.
    new |= {"build": lambda *args, **kwargs: None, "swapped": _Swapped(consumers)}
    for layer, cls, state, own in zip((place, dropout), classes, (new, old), links, strict=True):
        object.__setattr__(layer, "__class__", cls)
        vars(layer).clear()
        vars(layer).update(state | own)


def keep_changes(root: keras.Layer) -> None:
    """Makes `root`, and each custom layer around a swapped dropout, save what was changed in it."""
    owners = [x for path in layer_paths(root) if _is_swapped(path[-1]) for x in path[1:-1]]
    for layer in {id(x): x for x in (root, *owners)}.values():
        cls: Any = type(layer)
        if not isinstance(layer, Converted) and (layer is root or not is_stock_model(layer)):
            object.__setattr__(layer, "__class__", _converted_class(cls))
        if keras.backend.backend() == "torch":  # or `zero_grad` would miss the new rates
            layer.torch_params.update({x.path: x.value for x in layer.trainable_weights})


def is_stock_model(layer: Any) -> bool:
    """Returns whether it is a model of one of Keras's own classes, whose config is its graph."""
    return isinstance(layer, keras.Model) and type(layer).__module__.startswith("keras.")


def original_class(layer: Any) -> type:
    """Returns the layer's class, as it was before any conversion."""
    return type(layer).__bases__[-1] if isinstance(layer, Converted) else type(layer)


def centre_prior(network: keras.Layer, kernels: Iterable[keras.Variable]) -> None:
    """Centres the prior of these kernels on their present values. See `store_prior_means`."""
    for kernel in kernels:
        setattr(kernel, PRIOR_MEAN, kernel)
    keep_changes(network)


def store_prior_means(network: keras.Layer) -> None:
    """Copies each trainable kernel that is still its own prior mean.

    The copies are weights that never train, so they are saved and restored as the others are.
    Frozen kernels get none until they are unfrozen, which spares the memory.
    """
    for layer in layers_in(network):
        if isinstance(layer, Converted):
            for index, kernel in enumerate(kernels_in(layer)):
                if kernel.trainable and prior_mean_of(kernel) is kernel:
                    layer.add_prior_mean(index, kernel)


@_register
class Converted:
    """The base of layers with swapped dropout or centred kernels, beside their original class."""

    _centred: tuple[int, ...] = ()  # the kernel of each prior mean among its own weights
    _pending: dict[str, Any] | None = None  # loaded changes to sublayers that do not exist yet

    @property
    def weights(self) -> list[keras.Variable]:
        """The weights, with the prior means last, so that the others keep their places."""
        return sorted(super().weights, key=lambda x: x.name.startswith(PRIOR_MEAN))  # type: ignore[misc]

    def dropout_consumers(self: Any) -> Iterator[tuple[BayesianDropout, keras.Layer]]:
        """Yields each dropout layer with a layer that was seen to read its output."""
        yield from getattr(super(), "dropout_consumers", tuple)()
        for layer in filter(_is_swapped, layers_in(self)):
            yield from ((layer, consumer) for consumer in layer.swapped.consumers)

    def add_prior_mean(self: Any, index: int, kernel: keras.Variable) -> None:
        """Adds a weight with the values of its `index`-th kernel, as that kernel's prior mean."""
        tracker, was_locked = self._tracker, self._tracker.locked
        tracker.unlock()
        name = f"{PRIOR_MEAN}_{index}"
        mean = self.add_weight(
            kernel.shape, "zeros", kernel.dtype, trainable=False, autocast=False, name=name
        )
        if was_locked:
            tracker.lock()
        mean.assign(np.array(ops.convert_to_numpy(kernel)))  # so that they share no buffer
        setattr(kernel, PRIOR_MEAN, mean)
        vars(self)["_centred"] = (*self._centred, index)

    def get_config(self: Any) -> dict[str, Any]:
        config = super().get_config()  # type: ignore[misc]
        swapped = list(filter(_is_swapped, layers_in(self)))
        for name, value in config.items():
            if isinstance(value, np.ndarray):  # as from `{"rate": self.dropout.rate}`
                rates = (x.initial_rate for x in swapped if np.array_equal(x.rate, value))
                config[name] = next(rates, value)
        return config | {"converted": self._pending or self._changes()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Layer:
        config = dict(config)
        changes = config.pop("converted")
        known = {keras.saving.get_registered_name(x): x for x in cls.__bases__[1:]}
        layer = keras.saving.deserialize_keras_object(
            changes["class"] | {"config": config}, known | (custom_objects or {})
        )
        keep_changes(layer)
        vars(layer)["_pending"] = changes
        Converted._apply_pending(layer)
        return layer

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)  # type: ignore[misc]
        self._apply_pending()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)  # type: ignore[misc]
        if self._pending is not None:
            self._apply_pending()
        return outputs

    def __reduce__(self) -> Any:
        # Keras pickles a method of the class, and this class cannot be imported by its name.
        load, arguments = keras.Layer.__reduce__(self)
        return getattr(keras.Model, load.__name__), arguments

    def _changes(self: Any) -> dict[str, Any]:
        """Describes the changes. Layers and kernels go by position, since names are not stable."""
        cls, parts, kernels = original_class(self), _parts(self), kernels_in(self)
        positions = {id(part): index for index, part in enumerate(parts)}
        public = [x for x in ("layers", "models") if hasattr(getattr(keras, x), cls.__name__)]
        is_public = bool(public) and cls.__module__.startswith("keras.")
        return {
            "class": {
                "module": f"keras.{public[0]}" if is_public else cls.__module__,
                "class_name": cls.__name__,
                "registered_name": keras.saving.get_registered_name(cls),
            },
            "counts": [len(parts), len(kernels)],
            "dropouts": [
                {
                    "position": positions[id(part)],
                    "layer": keras.saving.serialize_keras_object(part),
                    "consumers": [
                        positions[id(x)] for x in part.swapped.consumers if id(x) in positions
                    ],
                }
                for part in filter(_is_swapped, parts)
            ],
            "pretrained": [i for i, x in enumerate(kernels) if prior_mean_of(x) is not None],
            "centred": list(self._centred),
            # Keras stores no variable's own flag. Under LoRA it saves no adapter to train.
            "trainable": [] if has_lora(self) else [x.trainable for x in network_weights(self)],
        }

    def _apply_pending(self: Any) -> None:
        """Makes the loaded changes, once the layer has made all of its sublayers and kernels."""
        changes = self._pending
        if changes is None:
            return
        parts, kernels = _parts(self), kernels_in(self)
        if [len(parts), len(kernels)] != list(changes["counts"]):
            return
        vars(self)["_pending"] = None
        for each in changes["dropouts"]:
            place = parts[each["position"]]
            if not _is_swapped(place):
                dropout = keras.saving.deserialize_keras_object(each["layer"])
                swap(place, dropout, [parts[index] for index in each["consumers"]])
        pretrained = (kernels[index] for index in changes["pretrained"])
        centre_prior(self, [kernel for kernel in pretrained if prior_mean_of(kernel) is None])
        for index in changes["centred"]:
            self.add_prior_mean(index, kernels[index])
        weights = network_weights(self)
        if len(weights) == len(changes["trainable"]):
            for weight, is_trainable in zip(weights, changes["trainable"], strict=True):
                weight.trainable = is_trainable


@cache
def _converted_class(cls: Any) -> type:
    """Returns the subclass for a layer class. It has the same name, which weights' paths hold."""

    @wraps(cls.get_config)  # Keras writes a config itself only if this has its default's mark
    def get_config(self: Converted) -> dict[str, Any]:
        return Converted.get_config(self)

    members = {"get_config": get_config, "__module__": cls.__module__, "__doc__": cls.__doc__}
    subclass = _register(type(cls)(cls.__name__, (Converted, cls), members))
    _register(Converted)  # all are saved under one name, which must load through the base class
    return subclass


def _is_swapped(layer: keras.Layer) -> bool:
    return isinstance(layer, BayesianDropout) and "swapped" in vars(layer)


def _parts(root: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that a change can refer to: dropout, and those that may consume it."""
    return [x for x in layers_in(root) if isinstance(x, ANY_DROPOUT) or may_consume(x)]


def may_consume(layer: keras.Layer) -> bool:
    """Returns whether the layer is of a kind that has kernels, be it built or not."""
    return hasattr(layer, "kernel_initializer") or hasattr(layer, "depthwise_initializer")
