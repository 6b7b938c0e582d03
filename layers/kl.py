"""The KL term of the objective."""

import math

import keras
from keras import ops

from keras_lbd.layers.base import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD
from keras_lbd.layers.consumers import deviation, find_consumers, warn_of_unconsumed_masks
from keras_lbd.layers.graph import Graph, is_graph_model, nested_layers
from keras_lbd.layers.kl_tracking import counted_once
from keras_lbd.layers.noise import Tensor


def kl_divergence(
    network: keras.Layer,
    prior_std: float = DEFAULT_PRIOR_STD,
    entropy_weight: float = DEFAULT_ENTROPY_WEIGHT,
) -> Tensor:
    """Computes the KL divergence of a built network's posterior from its prior, up to a constant:

        sum_k ( ||W[k, :]||^2 / (2 * prior_std^2 * p_k)  -  entropy_weight * H(p_k) )

    `W[k, :]` is the slice of each kernel that consumes unit `k`, which is kept with probability
    `p_k`. Trainable kernels with no mask before them count with `p = 1`. The result is not divided
    by the number of examples. Gradients reach both the kernels and the rates. In a pretrained
    network from `convert`, `W` is a kernel's change since then, and the rates are held near their
    pretrained values in place of 0.5, so the term starts at 0.

    Args:
        network: A built Keras model or layer.
        prior_std: The standard deviation of the Gaussian prior on each kernel weight.
        entropy_weight: The weight of the masks' entropy, which pulls the rates towards 0.5.

    Returns:
        A scalar tensor, in nats.

    Example:
        >>> import keras
        >>> from keras_lbd.layers import LearnableBernoulliDropout, kl_divergence
        >>> dense = keras.layers.Dense(1, kernel_initializer="ones")
        >>> network = keras.Sequential([keras.Input((4,)), LearnableBernoulliDropout(0.5), dense])
        >>> kl = kl_divergence(network, prior_std=1.0, entropy_weight=1.0)
        >>> round(float(kl), 2)  # 4 * (1 - log 2)
        1.23
    """
    if not network.built:
        raise ValueError("`network` must be built: give it a `keras.Input`, or call it once.")
    shape = None if is_graph_model(network) else network.get_build_config()["input_shape"]
    graph = Graph(network, shape)
    warn_of_unconsumed_masks(graph)
    trackers = [mask.kl_tracker for mask in graph.training_masks()]
    kl = graph_kl(graph, prior_std, entropy_weight)
    return counted_once(kl, trackers, "kl_divergence", announce=True)


def graph_kl(graph: Graph, prior_std: float, entropy_weight: float) -> Tensor:
    """Returns `kl_divergence` for a network whose `Graph` has been built already."""
    operations = [step.operation for step in graph.steps]
    entropy = sum((mask.total_entropy() for mask in graph.training_masks()), ops.zeros(()))
    if prior_std == math.inf:
        return -entropy_weight * entropy
    unmasked = {
        id(weight): weight
        for layer in nested_layers(operations)
        for weight in layer.trainable_weights
        if weight.name.endswith("kernel")
    }
    square_norm = ops.zeros((), "float32")
    for kernel, moments in find_consumers(graph):
        total = sum(moments.values())
        bare_rows = 0.0 if unmasked.pop(id(kernel.variable), None) is None else 1.0
        square_norm += kernel.weighted_square_norm(ops.where(total > 0, total, bare_rows))
    for weight in unmasked.values():
        square_norm += ops.sum(ops.square(deviation(weight)))
    return square_norm / (2 * prior_std**2) - entropy_weight * entropy
