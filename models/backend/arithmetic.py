"""Functions that ONNX or LiteRT lack, with versions in basic operations for those exports."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from keras import ops

from keras_lbd.layers.noise import Tensor

# Formula 7.1.26 of Abramowitz and Stegun (1964), which is off by at most 1.5e-7.
_SHRINK = 0.3275911
_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_SMALL = 0.03  # below this, three terms of a series beat `exp(x) - 1` in float32

_is_plain = ContextVar("keras_lbd_plain_arithmetic", default=False)


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Makes these functions use only basic operations inside the block."""
    token = _is_plain.set(True)
    try:
        yield
    finally:
        _is_plain.reset(token)


def is_plain() -> bool:
    """Returns whether the caller is inside `plain_arithmetic`."""
    return _is_plain.get()


def erf(x: Tensor) -> Tensor:
    """Returns the error function."""
    if not is_plain():
        return ops.erf(x)
    t, series = 1 / (1 + _SHRINK * ops.abs(x)), 0.0
    for coefficient in _COEFFICIENTS:
        series = (series + coefficient) * t
    size = 1 - series * ops.exp(-ops.square(x))
    return ops.where(x < 0, -size, size)


def expm1(x: Tensor) -> Tensor:
    """Returns `exp(x) - 1`, precisely near 0 too."""
    if not is_plain():
        return ops.expm1(x)
    return ops.where(ops.abs(x) < _SMALL, x * (1 + x / 2 * (1 + x / 3)), ops.exp(x) - 1)
