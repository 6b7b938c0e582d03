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

_LOGIT_STEP = 0.15  # how far Adam moves a mask's logit in one step
_PENALTY_WEIGHT = 10.0  # in nats, on the squared log of the share over its target
_PRUNING_PHASE = 0.6  # the share of the steps that prune; the others let the network settle
_MIN_UNITS = 2

Copy = tuple[keras.Layer, list[np.ndarray] | None]  # with its weights, unless it starts afresh


@dataclass(frozen=True)
class Site:
    """A place where units can be pruned: the units or channels that enter one kernel.

    Attributes:
        name: The name of the layer that produces them, or `inputs`.
        place: The number of the body's layers that lie before their mask.
        rank: The rank of the tensor there.
        units: The number of units or channels.
        kernel_size: The number of weights that join one of them to one unit of the next site.
    """

    name: str
    place: int
    rank: int
    units: int
    kernel_size: int


@dataclass(frozen=True)
class Chain:
    """The layers of an MLP or a convnet, and the sites where it can be pruned.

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
        """Finds a model's sites. An MLP's inputs are a site, but an image's channels are not."""
        graph, heads = model.runner.graph, model.runner.heads
        body = [step for step in graph.steps if all(step is not x.last for x in heads)]
        sites, producer, first_weights = [], "inputs", 0
        for place, step in enumerate([*body, heads[0].last]):
            if not isinstance(layer := step.operation, WITH_KERNELS):
                continue
            per_output = math.prod(layer.kernel.shape[:-1])
            if producer == "inputs" and isinstance(layer, layers.Conv2D):
                first_weights = per_output
            else:
                if producer != "inputs" and isinstance(body[place - 1].operation, layers.Flatten):
                    place, step = place - 1, body[place - 1]  # to prune whole channels
                shape = step.inputs[0].shape
                sites.append(Site(producer, place, len(shape), shape[-1], per_output // shape[-1]))
            producer = layer.name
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
        """Returns the share of the weights that is left if each site has that many units."""
        return self.weights(units) / self.weights([site.units for site in self.sites])

    def network(self, body: Sequence[keras.Layer], heads: Sequence[keras.Layer]) -> keras.Model:
        """Makes a network of the same kind from other layers."""
        inputs = keras.Input(self.input_shape)
        if len(heads) == 1:
            return keras.Sequential([inputs, *body, *heads], name=self.name)
        features = reduce(lambda x, layer: layer(x), body, inputs)
        outputs = {name: head(features) for name, head in zip(self.heads, heads, strict=True)}
        return keras.Model(inputs, outputs, name=self.name)


class Search(BayesianModel):
    """A model that learns which of `model`'s units to prune. It shares that model's layers.

    Each site gets a pruning mask in place of dropout, whose gradient comes from the model's
    estimator. The KL term is replaced by a penalty on the expected share of weights in use, where
    that exceeds a target which falls from 1 to `share`.

    Args:
        share: The share of the weights that should be left.
        steps: The number of steps that the search will train for.
        learning_rate: Adam's initial learning rate.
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
        # Ordinary dropout would reward spare units, which the search is to remove.
        body = [x for x in body if x in masks or not isinstance(x, BayesianDropout)]
        network = chain.network(body, list(chain.heads.values()))
        options = {"estimator": model.estimator, "num_examples": model.num_examples}
        super().__init__(network, model.likelihood, **options)  # type: ignore[arg-type]
        self.chain, self.share, self._steps = chain, share, steps

    @property
    def masks(self) -> list[PruningMask]:
        """The pruning masks, one for each site."""
        return [layer for layer in self.network.layers if isinstance(layer, PruningMask)]

    def units_left(self) -> list[int]:
        """Counts the units of each site that are more likely kept than dropped."""
        return [int((mask.rate < 0.5).sum()) for mask in self.masks]

    def best_widths(self) -> list[int]:
        """Returns the widths that come nearest to `share`, with one threshold for all logits."""
        logits = [np.sort(ops.convert_to_numpy(mask.logits())) for mask in self.masks]
        thresholds = np.unique(np.concatenate(logits))
        widths = [
            np.maximum(
                len(site_values) - np.searchsorted(site_values, thresholds),
                min(_MIN_UNITS, len(site_values)),
            )
            for site_values in logits
        ]
        best = np.abs(self.chain.share(widths) - self.share).argmin()
        return [int(site_values[best]) for site_values in widths]

    def _kl(self) -> Tensor:
        steps = self.optimizer.iterations
        if keras.backend.backend() == "jax":
            # There the loss cannot read that count, but a mask is drawn once in each step. A run's
            # members share that seed state, so it will not do on TensorFlow.
            steps = ops.maximum(self.masks[0].seed_generator.state[1], 1) - 1
        done = ops.cast(steps, "float32") / (_PRUNING_PHASE * self._steps)
        log_target = math.log(self.share) * ops.minimum(done, 1.0)
        share = self.chain.share([ops.sum(mask.keep_probability()) for mask in self.masks])
        return (
            _PENALTY_WEIGHT * ops.square(ops.relu(ops.log(share) - log_target)) * self.num_examples
        )


def cut(model: BayesianModel, search: Search, widths: Sequence[int]) -> BayesianModel:
    """Returns a smaller model of each site's likeliest units, scaled by their keep probabilities.

    The result has `model`'s dropout and settings, and shares no layer with it.
    """
    chain, logits = search.chain, [ops.convert_to_numpy(mask.logits()) for mask in search.masks]
    kept_units = [
        np.sort(np.argsort(-x, kind="stable")[:n]) for x, n in zip(logits, widths, strict=True)
    ]
    keep_probabilities = [1 - mask.rate for mask in search.masks]
    site, copies = -1 if chain.first_weights else 0, list[Copy]()

    def shrunk(layer: keras.Layer, columns: np.ndarray | None) -> Copy:
        kernel, *bias = layer.get_weights()
        if site >= 0:
            by_unit = (
                kernel.reshape(-1, len(keep_probabilities[site]), kernel.shape[-1])
                * keep_probabilities[site][:, None]
            )
            kernel = by_unit[:, kept_units[site]].reshape(*kernel.shape[:-2], -1, kernel.shape[-1])
        if columns is None:
            return _copy(layer), [kernel, *bias]
        size = {"units" if isinstance(layer, layers.Dense) else "filters": len(columns)}
        return _copy(layer, **size), [weight[..., columns] for weight in (kernel, *bias)]

    has_all_inputs = site == 0
    for layer in chain.body:
        if has_all_inputs and isinstance(layer, (BayesianDropout, *WITH_KERNELS)):
            copies.append((KeptFeatures(widths[0], name="kept_inputs"), [kept_units[0]]))
            has_all_inputs = False
        if isinstance(layer, WITH_KERNELS):
            copies.append(shrunk(layer, kept_units[site + 1]))
            site += 1
        elif isinstance(layer, layers.BatchNormalization):
            copies.append(
                (_copy(layer), [weight[kept_units[site]] for weight in layer.get_weights()])
            )
        else:
            is_dropout = isinstance(layer, BayesianDropout)
            copies.append((_copy(layer), None if is_dropout else layer.get_weights()))
    if has_all_inputs:  # it has no hidden layer
        copies.append((KeptFeatures(widths[0], name="kept_inputs"), [kept_units[0]]))
    heads = [shrunk(head, None) for head in chain.heads.values()]

    network = chain.network([layer for layer, _ in copies], [layer for layer, _ in heads])
    small = model.with_network(network, _copy(model.likelihood))
    for layer, weights in (*copies, *heads, (small.likelihood, model.likelihood.get_weights())):
        if weights:
            layer.set_weights(weights)
    return small


def _copy(layer: keras.Layer, **changes: int) -> keras.Layer:
    return type(layer).from_config(layer.get_config() | changes)
