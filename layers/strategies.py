"""Makes the layer of a strategy that `strategies.toml` names."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from keras_lbd.layers.base import BayesianDropout

_REGISTRY = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
STRATEGIES: dict[str, type[BayesianDropout]] = {
    name: resolve_name(f"{__package__}.{entry['layer']}") for name, entry in _REGISTRY.items()
}


def make_dropout(
    strategy: str,
    initial_rate: float = 0.2,
    *,
    rate_sharing: str = "unit",
    noise_shape: Sequence[int | None] | None = None,
    seed: int | None = None,
    **kwargs: Any,
) -> BayesianDropout:
    """Makes the dropout layer of a strategy.

    Args:
        strategy: One of `"lbd"`, `"mc"`, `"concrete"`, `"gaussian"`, `"standard"` and `"none"`.
        initial_rate, rate_sharing, noise_shape, seed: These are as in `LearnableBernoulliDropout`.
        **kwargs: That layer's other arguments, such as `num_examples` and `name`, and for
            `"concrete"` its `temperature`.

    Returns:
        A layer whose output has the shape of its input.

    Example:
        >>> import keras
        >>> from keras_lbd.layers import make_dropout
        >>> dropout = make_dropout("mc", 0.1, noise_shape=(None, 1, 1, None))  # drops channels
        >>> dropout(keras.Input((8, 8, 3))).shape
        (None, 8, 8, 3)
    """
    if strategy not in STRATEGIES:
        raise ValueError(
            f"The dropout strategy must be one of {tuple(STRATEGIES)}. Received: {strategy!r}"
        )
    kwargs.update(rate_sharing=rate_sharing, noise_shape=noise_shape, seed=seed)
    return STRATEGIES[strategy](initial_rate, **kwargs)
