"""Decodes image files of any size and mode into one array."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageMode, ImageOps

from keras_lbd.training.data.arrays.labelled import MAX_ARRAY_BYTES
from keras_lbd.training.errors import UserError, check_limit

COMMON_SIDE, _LARGEST_OWN_SIDE = 64, 128
_BACKBONE_SIDES = 224, 256  # the same, for a pretrained network
# Named, because some of Pillow's other formats are read by running another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB"}
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
_WHITE_16_BIT = 2**16 - 1
_log = logging.getLogger(__name__)


def common_shape(
    files: Sequence[Path], side: int | None, for_backbone: bool = False
) -> tuple[int, int, int]:
    """The images' own size if they agree and are small, and one channel if all are grey."""
    sizes: set[tuple[int, int]] = set()
    channels = 1
    for file in files:
        with _opened(file) as image:
            if ImageMode.getmode(image.mode).basemode != "L":
                channels = 3
            # Asking a PNG for its EXIF data decodes it, so ask only where the answer counts.
            # A TIFF's size is upright already.
            matters = (
                image.format != "TIFF"
                and not side
                and image.width != image.height
                and len(sizes) < 2
            )
            turned = matters and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            sizes.add(image.size if turned else image.size[::-1])
    height, width = sizes.pop()
    common, largest = _BACKBONE_SIDES if for_backbone else (COMMON_SIDE, _LARGEST_OWN_SIDE)
    if side or sizes or max(height, width) > largest:
        height = width = side or common
    return height, width, channels


def decode(files: Sequence[Path], shape: Sequence[int], exact: bool = False) -> np.ndarray:
    """The images as uint8, each of `shape`: `(height, width)`, or that with 1 or 3 channels.

    Args:
        exact: Whether to decode a large JPEG in full, which is slower. A model that also resizes
            arrays needs this, so that a file and its array get the same answer.
    """
    shape = tuple(shape)
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        raise UserError(f"Rows of the shape {shape} are not grey or RGB images. Use an .npz file.")
    fix = "Use fewer images, or train with a smaller --image-size."
    check_limit(len(files) * prod(shape), MAX_ARRAY_BYTES, "bytes of decoded images", fix)
    x = np.empty((len(files), *shape), "uint8")

    def fill(row: int) -> bool:
        pixels, is_dim = _pixels(files[row], (shape[1], shape[0]), _MODES[prod(shape[2:])], exact)
        x[row] = pixels.reshape(shape)
        return is_dim

    with ThreadPoolExecutor(4) as pool:
        dim = np.flatnonzero(list(pool.map(fill, range(len(files)))))
    if len(dim) >= len(files) / 2 > 0:
        _log.warning(
            f"{len(dim):,} of the 16-bit images, such as {files[dim[0]]}, use only the darkest "
            "levels, as 12-bit data does, and most of their detail is lost in 8 bits. Scale them "
            "to reach 65,535, or save them in an .npz file."
        )
    return x


def _pixels(file: Path, size: tuple[int, int], mode: str, exact: bool) -> tuple[np.ndarray, bool]:
    """Also says whether the file has 16 bits, of which it uses 14 at most."""
    with _opened(file) as stored:
        if not exact:  # decodes a large JPEG at a fraction of its size and cost
            stored.draft(None, (2 * max(size),) * 2)
        # Pillow keeps only the high bytes of 16-bit colour, and only its tiles tell of the others.
        is_narrowed = any(f";16{order}" in str(stored.tile) for order in "BLN")
        upright = ImageOps.exif_transpose(stored)
        white_level = _WHITE_16_BIT if upright.mode[0] == "I" else 255 if is_narrowed else None
        is_dim = white_level is not None and np.asarray(upright).max() <= white_level // 4
        image = _in_8_bits(upright)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return resized(np.asarray(image.convert(mode)), size), is_dim


def resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Stretches one image to `(width, height)`. All sources use this, so that they agree."""
    if pixels.dtype == "uint8" and pixels.shape[2:] in ((), (3,)):
        return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    planes = np.moveaxis(pixels if pixels.dtype == "uint8" else pixels.astype("float32"), -1, 0)
    each = (Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in each]).astype(pixels.dtype)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns a 16-bit image white."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > _WHITE_16_BIT:
        raise ValueError("its pixels are not 8-bit or 16-bit levels")
    return Image.fromarray((values * (255 / _WHITE_16_BIT)).round().astype("uint8"))


@contextmanager
def _opened(file: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        # Given a path, Pillow maps a plain TIFF's pixels under its turned size, and garbles it.
        with file.open("rb") as stream, Image.open(stream, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read the image {file} ({error}). Remove it, or save it again as PNG or JPEG."
        ) from error
