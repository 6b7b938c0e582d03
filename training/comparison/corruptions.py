"""Corrupts test rows at five strengths, to measure a model under distribution shift.

Sizes follow the training rows, so no corruption depends on the inputs' units or pixel range. One
kind uses the same random draws at every strength, so that only the strength differs between them.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from keras_lbd.training.data.dataset import Inputs, count_rows, take

STRENGTHS = (1, 2, 3, 4, 5)

_PIXEL_NOISE = (0.1, 0.2, 0.3, 0.4, 0.5)  # standard deviations, as shares of the pixel range
_BLUR = (0.5, 0.9, 1.3, 1.7, 2.1)  # standard deviations, in pixels of an image of `_BLUR_SIDE`
_BLUR_SIDE = 28
_DEGREES = (10, 20, 30, 45, 60)
_CONTRAST = (0.75, 0.6, 0.45, 0.3, 0.15)

_NOISE = (0.2, 0.4, 0.6, 0.8, 1.0)  # in standard deviations of each column
_REDRAWN = (0.05, 0.1, 0.15, 0.2, 0.25)  # the share of the cells that are not numbers
_GAPS = (0.1, 0.2, 0.3, 0.4, 0.5)
_SCALE = (1.25, 1.5, 2.0, 2.5, 3.0)

_MAX_REFERENCE_ROWS, _MAX_REFERENCE_VALUES = 10_000, 2**22
_MIN_SIDE, _MAX_ASPECT, _MAX_CHANNELS = 6, 2, 4
_MIN_CORRELATION_GAIN = 0.15


class Corruptions:
    """The kinds of corruption that suit some training inputs. `corruptions_for` makes one."""

    kinds: tuple[str, ...]

    def apply(self, x: Inputs, kind: str, strength: int, seed: int = 0) -> Inputs:
        """Returns a corrupted copy of `x`, in the same shape and type. `strength` is 1 to 5."""
        random = np.random.default_rng([seed, self.kinds.index(kind)])
        return self._corrupted(x, kind, STRENGTHS.index(strength), random)

    def each(self, x: Inputs, seed: int = 0) -> Iterator[tuple[str, int, Inputs]]:
        """Yields every kind and strength, with its copy of `x`."""
        for kind in self.kinds:
            for strength in STRENGTHS:
                yield kind, strength, self.apply(x, kind, strength, seed)

    def _corrupted(self, x: Inputs, kind: str, level: int, random: np.random.Generator) -> Inputs:
        raise NotImplementedError


def corruptions_for(train: Inputs, untouched: Collection[str] = ()) -> Corruptions:
    """Returns the corruptions for images, flat or shaped, or else those for columns.

    Args:
        train: The training inputs, as an array or as a table's columns by name.
        untouched: Columns of a table that are never corrupted, such as an id.
    """
    rows = count_rows(train)
    step = math.ceil(rows / _MAX_REFERENCE_ROWS)
    if isinstance(train, np.ndarray):
        step = max(step, math.ceil(train.size / _MAX_REFERENCE_VALUES))
    reference = take(train, slice(None, None, step))
    if isinstance(reference, np.ndarray) and (layout := _image_layout(reference)):
        return ImageCorruptions(reference, layout)
    return ColumnCorruptions(reference, untouched)


class ImageLayout(NamedTuple):
    """How one row's values make an image."""

    height: int
    width: int
    channels: int = 1
    channels_first: bool = False

    def images(self, x: np.ndarray) -> np.ndarray:
        """Returns the rows as `(rows, height, width, channels)`."""
        if self.channels_first:
            return np.moveaxis(x.reshape(-1, self.channels, self.height, self.width), 1, -1)
        return x.reshape(-1, self.height, self.width, self.channels)

    def rows(self, images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Undoes `images`."""
        return (np.moveaxis(images, -1, 1) if self.channels_first else images).reshape(shape)


class ImageCorruptions(Corruptions):
    """Gaussian noise, Gaussian blur, rotation either way, and lower contrast."""

    kinds = ("noise", "blur", "rotation", "contrast")

    def __init__(self, reference: np.ndarray, layout: ImageLayout) -> None:
        self.layout = layout
        images = layout.images(reference)
        self._low, self._high = (f(images, axis=(0, 1, 2)).astype(float) for f in (np.min, np.max))

    def _corrupted(self, x: Inputs, kind: str, level: int, random: np.random.Generator) -> Inputs:
        assert isinstance(x, np.ndarray)
        images = self.layout.images(x)
        corrupted = np.empty(images.shape, x.dtype)
        for index, image in enumerate(images):  # one at a time, so that floats never pile up
            corrupted[index] = _as_type(
                self._one(image.astype(float), kind, level, random), x.dtype
            )
        return self.layout.rows(corrupted, x.shape)

    def _one(
        self, image: np.ndarray, kind: str, level: int, random: np.random.Generator
    ) -> np.ndarray:
        if kind == "noise":
            std = _PIXEL_NOISE[level] * (self._high - self._low)
            return np.clip(image + std * random.normal(size=image.shape), self._low, self._high)
        if kind == "blur":
            std = _BLUR[level] * math.sqrt(min(image.shape[:2]) / _BLUR_SIDE)
            return ndimage.gaussian_filter(image, (std, std, 0), mode="nearest")
        if kind == "rotation":
            degrees = _DEGREES[level] * random.choice([-1, 1])
            return ndimage.rotate(image, degrees, reshape=False, order=1, mode="nearest")
        mean = image.mean(axis=(0, 1))
        return mean + _CONTRAST[level] * (image - mean)


class ColumnCorruptions(Corruptions):
    """Noise, gaps and a wider scale, in a table's columns or an array's features.

    A column that is no number, or has only two values, takes its noise as cells that are drawn
    again from the training rows. An array cannot hold a gap, so it gets the training mean there.
    """

    def __init__(self, reference: Inputs, untouched: Collection[str] = ()) -> None:
        self._is_table = isinstance(reference, dict)
        columns = {k: cells for k, cells in _columns(reference).items() if k not in untouched}
        self._reference = columns
        self._moments = {
            name: (np.nanmean(cells, dtype=float), np.nanstd(cells, dtype=float))
            for name, cells in columns.items()
            if cells.dtype.kind in "iuf" and len(np.unique(cells[~np.isnan(cells)])) > 2
        }
        self.kinds = ("noise", "gaps", "scale")[: 3 if self._moments else 2 if columns else 0]

    def _corrupted(self, x: Inputs, kind: str, level: int, random: np.random.Generator) -> Inputs:
        columns = _columns(x)
        for name in self._reference:
            cells = columns[name]
            columns[name] = _as_type(self._one(name, cells, kind, level, random), cells.dtype)
        if isinstance(x, dict):
            return columns
        return np.column_stack(list(columns.values())).reshape(x.shape)

    def _one(
        self, name: str, cells: np.ndarray, kind: str, level: int, random: np.random.Generator
    ) -> np.ndarray:
        reference = self._reference[name]
        if kind == "gaps":
            is_number = cells.dtype.kind == "f"
            gap = (np.nan if is_number else "") if self._is_table else reference.mean(dtype=float)
            return np.where(random.random(len(cells)) < _GAPS[level], gap, cells)
        if name in self._moments:
            mean, std = self._moments[name]
            if kind == "scale":
                return mean + _SCALE[level] * (cells - mean)
            return cells + _NOISE[level] * std * random.normal(size=len(cells))
        if kind == "scale":
            return cells
        is_redrawn = random.random(len(cells)) < _REDRAWN[level]
        return np.where(is_redrawn, random.choice(reference, len(cells)), cells)


def _columns(x: Inputs) -> dict[str, np.ndarray]:
    if isinstance(x, dict):
        return dict(x)
    return {str(index): cells for index, cells in enumerate(x.reshape(len(x), -1).T)}


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values > 0.5 if dtype.kind == "b" else values.astype(dtype)


def _image_layout(x: np.ndarray) -> ImageLayout | None:
    """Returns the layout of the rows if they are images, and None for features or sequences."""
    shape = x.shape[1:]
    if len(shape) == 3:
        is_first = shape[0] <= _MAX_CHANNELS < shape[2]
        layout = ImageLayout(*shape[1:], shape[0], True) if is_first else ImageLayout(*shape)
        return layout if min(layout.height, layout.width) > 1 else None
    if len(shape) == 2 and min(shape) >= _MIN_SIDE:
        layout = ImageLayout(*shape)
        is_plain = x.dtype == "uint8" or shape[0] == shape[1]
        return layout if is_plain or _correlation_gain(x, layout) > _MIN_CORRELATION_GAIN else None
    if len(shape) != 1:
        return None
    gains = {layout: _correlation_gain(x, layout) for layout in _layouts_of_size(shape[0])}
    likely = [layout for layout, gain in gains.items() if gain > _MIN_CORRELATION_GAIN]
    return max(likely, key=lambda each: _correlation(each.images(x), 0, 1), default=None)


def _layouts_of_size(size: int) -> Iterator[ImageLayout]:
    for width in range(_MIN_SIDE, math.isqrt(size * _MAX_ASPECT) + 1):
        if size % width == 0 and _MIN_SIDE <= size // width <= width * _MAX_ASPECT:
            yield ImageLayout(size // width, width)
        if size == 3 * width**2:
            yield from (ImageLayout(width, width, 3, is_first) for is_first in (False, True))


def _correlation_gain(x: np.ndarray, layout: ImageLayout) -> float:
    """Returns by how much neighbours, both ways, correlate more than values half a row apart.

    That tells an image from a smooth signal, whose correlation only falls with distance.
    """
    images = layout.images(x)
    near = min(_correlation(images, axis, 1) for axis in (0, 1))
    return near - _correlation(images, 1, layout.width // 2)


def _correlation(images: np.ndarray, axis: int, distance: int) -> float:
    """Returns the correlation over the rows of pixels that lie `distance` apart along an axis."""
    centred = np.moveaxis(images - images.mean(axis=0, dtype=float), axis + 1, 0)
    first, second = centred[:-distance], centred[distance:]
    sizes = np.sqrt(np.square(first).sum(axis=1) * np.square(second).sum(axis=1)).sum()
    return float((first * second).sum() / sizes) if sizes else 0.0
