"""Makes the smaller network that a search has found."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers, ops

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.kept import KeptFeatures
from keras_lbd.models.bayesian import BayesianModel, like
from keras_lbd.models.pruning.chain import WITH_KERNELS
from keras_lbd.models.pruning.search import Search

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
    small = like(model, network, _copy(model.likelihood))
    for layer, weights in (*copies, *heads, (small.likelihood, model.likelihood.get_weights())):
        if weights:
            layer.set_weights(weights)
    return small


def _copy(layer: keras.Layer, **changes: int) -> keras.Layer:
    return type(layer).from_config(layer.get_config() | changes)
