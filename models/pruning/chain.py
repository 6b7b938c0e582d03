"""A zoo network as a chain of layers, and the places in it where units can be removed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import keras
from keras import layers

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
        graph, endings = model._runner.graph, model._runner.endings
        body = [step for step in graph.steps if all(step is not x.last for x in endings)]
        sites, maker, first_weights = [], "inputs", 0
        for place, step in enumerate([*body, endings[0].last]):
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
        heads = {ending.name: ending.last.operation for ending in endings}
        operations = [step.operation for step in body]
        return cls(
            model.network.name, graph.inputs.shape[1:], operations, heads, sites, first_weights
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
