"""Learns which units a network can do without, and makes the smaller network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import keras
import numpy as np
from keras import layers, ops

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.pruning import KeptFeatures, PruningMask
from keras_lbd.models.bayesian import BayesianModel

WITH_KERNELS = (layers.Dense, layers.Conv2D)


@dataclass(frozen=True)
class Site:
    """The units or channels that enter one kernel, or those of all outputs.

    Attributes:
        name: Of the layer that makes them, or `inputs`.
        place: How many of the body's layers lie before their mask.
        rank: Of the tensor there.
        kernel_size: How many weights join one of them to one unit of the next site.
    """

    name: str
    place: int
    rank: int
    units: int
    kernel_size: int


@dataclass(frozen=True)
class Chain:
    """An MLP or a convnet.

    Attributes:
        heads: The last layer of each output, by its name.
        first_weights: For each unit of the first site, the weights that lead to it.
    """

    name: str
    input_shape: tuple[int, ...]
    body: Sequence[keras.Layer]
    heads: dict[str, keras.Layer]
    sites: Sequence[Site]
    first_weights: int

    @classmethod
    def of(cls, model: BayesianModel) -> Self:
        """Finds the sites. An image's colours are none, and an MLP's inputs are one."""
        graph, heads = model.runner.graph, model.runner.heads
        body = [step for step in graph.steps if all(step is not x.last for x in heads)]
        sites, maker, first_weights = [], "inputs", 0
        for place, step in enumerate([*body, heads[0].last]):
            if not isinstance(layer := step.operation, WITH_KERNELS):
                continue
            per_output = math.prod(layer.kernel.shape[:-1])
            if maker == "inputs" and isinstance(layer, layers.Conv2D):
                first_weights = per_output
            else:
                if maker != "inputs" and isinstance(body[place - 1].operation, layers.Flatten):
                    place, step = place - 1, body[place - 1]  # a channel goes at all positions
                shape = step.inputs[0].shape
                sites.append(Site(maker, place, len(shape), shape[-1], per_output // shape[-1]))
            maker = layer.name
        outputs = {head.name: head.last.operation for head in heads}
        operations = [step.operation for step in body]
        return cls(
            model.network.name, graph.inputs.shape[1:], operations, outputs, sites, first_weights
        )

    def weights(self, units: Sequence[Any]) -> Any:
        """Counts the kernels' weights, if each site has that many units."""
        following = [*units[1:], sum(head.units for head in self.heads.values())]
        each = zip(self.sites, units, following, strict=True)
        return self.first_weights * units[0] + sum(x.kernel_size * a * b for x, a, b in each)

    def share(self, units: Sequence[Any]) -> Any:
        """Gives the share of the weights that are then left."""
        return self.weights(units) / self.weights([site.units for site in self.sites])

    def network(self, body: Sequence[keras.Layer], heads: Sequence[keras.Layer]) -> keras.Model:
        """Makes a network of the same kind from other layers."""
        inputs = keras.Input(self.input_shape)
        if not heads[1:]:
            return keras.Sequential([inputs, *body, *heads], name=self.name)
        features = reduce(lambda x, layer: layer(x), body, inputs)
        outputs = {name: head(features) for name, head in zip(self.heads, heads, strict=True)}
        return keras.Model(inputs, outputs, name=self.name)


_LOGIT_STEP = 0.15  # under Adam
_STIFFNESS = 10.0  # in nats, for the square of the log of the share over its aim
_SHRINKING_SHARE = 0.6  # of the steps; the others let the network settle
_MIN_UNITS = 2


class Search(BayesianModel):
    """Shares `model`'s layers, with a pruning mask at each site in place of its dropout.

    The masks' gradient comes from the model's estimator. The KL term gives way to a penalty on the
    expected share of weights in use, above an aim that falls from 1 to `share`.

    Args:
        share: Of the weights, that should be left.
        steps: How long the search will train.
        learning_rate: Adam's, at the start.
    """

    def __init__(
        self, model: BayesianModel, share: float, steps: int, learning_rate: float
    ) -> None:
        chain = Chain.of(model)
        body, masks = list(chain.body), list[PruningMask]()
        for site in reversed(chain.sites):
            noise_shape = (None, *[1] * (site.rank - 2), None)
            gain = _LOGIT_STEP / learning_rate
            masks.insert(0, PruningMask(gain, rate_sharing="channel", noise_shape=noise_shape))
            body.insert(site.place, masks[0])
        # Ordinary dropout would reward spare units, which is what the search is against.
        body = [x for x in body if x in masks or not isinstance(x, BayesianDropout)]
        network = chain.network(body, list(chain.heads.values()))
        options = {"estimator": model.estimator, "num_examples": model.num_examples}
        super().__init__(network, model.likelihood, **options)  # type: ignore[arg-type]
        self.chain, self.share, self._steps = chain, share, steps

    @property
    def masks(self) -> list[PruningMask]:
        """One for each site."""
        return [layer for layer in self.network.layers if isinstance(layer, PruningMask)]

    def units_left(self) -> list[int]:
        """Counts the units of each site that are more likely kept than dropped."""
        return [int((mask.rate < 0.5).sum()) for mask in self.masks]

    def best_widths(self) -> list[int]:
        """Gives the widths, under one threshold for all logits, that come nearest to the share."""
        logits = [np.sort(ops.convert_to_numpy(mask.logits())) for mask in self.masks]
        thresholds = np.unique(np.concatenate(logits))
        widths = [
            np.maximum(len(own) - np.searchsorted(own, thresholds), min(_MIN_UNITS, len(own)))
            for own in logits
        ]
        best = np.abs(self.chain.share(widths) - self.share).argmin()
        return [int(own[best]) for own in widths]

    def _kl(self) -> Tensor:
        done = ops.cast(self.optimizer.iterations, "float32") / (_SHRINKING_SHARE * self._steps)
        log_aim = math.log(self.share) * ops.minimum(done, 1.0)
        share = self.chain.share([ops.sum(mask.keep_probability()) for mask in self.masks])
        return _STIFFNESS * ops.square(ops.relu(ops.log(share) - log_aim)) * self.num_examples


Copy = tuple[keras.Layer, list[np.ndarray] | None]  # with its weights, unless it starts afresh


def cut(model: BayesianModel, search: Search, widths: Sequence[int]) -> BayesianModel:
    """Keeps each site's likeliest units, scaled by their keep probabilities.

    The result has `model`'s dropout and settings, and shares no layer with it.
    """
    chain, logits = search.chain, [ops.convert_to_numpy(mask.logits()) for mask in search.masks]
    kept = [np.sort(np.argsort(-x, kind="stable")[:n]) for x, n in zip(logits, widths, strict=True)]
    keeps = [1 - mask.rate for mask in search.masks]
    site, copies = -1 if chain.first_weights else 0, list[Copy]()

    def shrunk(layer: keras.Layer, columns: np.ndarray | None) -> Copy:
        kernel, *bias = layer.get_weights()
        if site >= 0:
            by_unit = kernel.reshape(-1, len(keeps[site]), kernel.shape[-1]) * keeps[site][:, None]
            kernel = by_unit[:, kept[site]].reshape(*kernel.shape[:-2], -1, kernel.shape[-1])
        if columns is None:
            return _copy(layer), [kernel, *bias]
        size = {"units" if isinstance(layer, layers.Dense) else "filters": len(columns)}
        return _copy(layer, **size), [weight[..., columns] for weight in (kernel, *bias)]

    has_all_inputs = site == 0
    for layer in chain.body:
        if has_all_inputs and isinstance(layer, (BayesianDropout, *WITH_KERNELS)):
            copies.append((KeptFeatures(widths[0], name="kept_inputs"), [kept[0]]))
            has_all_inputs = False
        if isinstance(layer, WITH_KERNELS):
            copies.append(shrunk(layer, kept[site + 1]))
            site += 1
        elif isinstance(layer, layers.BatchNormalization):
            copies.append((_copy(layer), [weight[kept[site]] for weight in layer.get_weights()]))
        else:
            is_dropout = isinstance(layer, BayesianDropout)
            copies.append((_copy(layer), None if is_dropout else layer.get_weights()))
    if has_all_inputs:  # it has no hidden layer
        copies.append((KeptFeatures(widths[0], name="kept_inputs"), [kept[0]]))
    heads = [shrunk(head, None) for head in chain.heads.values()]

    network = chain.network([layer for layer, _ in copies], [layer for layer, _ in heads])
    small = model.with_network(network, _copy(model.likelihood))
    for layer, weights in (*copies, *heads, (small.likelihood, model.likelihood.get_weights())):
        if weights:
            layer.set_weights(weights)
    return small


def _copy(layer: keras.Layer, **changes: int) -> keras.Layer:
    return type(layer).from_config(layer.get_config() | changes)
