"""The standard normal distribution: through a ReLU, and as a few points."""

import math

import numpy as np
from keras import ops
from scipy.special import ndtri

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference.arithmetic import erf


def rectified(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the mean and variance of `relu(x)` for a normal `x`, and how likely it is above 0."""
    std = ops.sqrt(variance + 1e-30)
    z = ops.clip(mean / std, -6.0, 6.0)
    above = erf(z * math.sqrt(0.5)) * 0.5 + 0.5
    density = ops.exp(ops.square(z) * -0.5 - math.log(2 * math.pi) / 2)
    standard_mean = z * above + density
    # In standard units, so that no two large numbers cancel.
    standard_variance = above + standard_mean * (z - standard_mean)
    return mean * above + std * density, variance * ops.relu(standard_variance), above


def spread_points(count: int, width: int, seed: int) -> np.ndarray:
    """Gives `(count, width)` points that stand for independent standard normals.

    Each column has exactly mean 0 and variance 1. Columns are uncorrelated, if there are few.
    """
    random, half = np.random.default_rng(seed), count // 2
    sizes = ndtri(0.5 + (np.arange(half) + 0.5) / count)
    points = random.permuted(np.tile(sizes[:, None], width), axis=0)
    points *= random.choice([-1, 1], points.shape)
    if width <= half:
        left, _, right = np.linalg.svd(points, full_matrices=False)
        points = left @ right
    points = np.concatenate([points, -points])
    return (points / points.std(axis=0)).astype("float32")
