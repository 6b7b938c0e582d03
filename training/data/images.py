"""Finds the images in a folder and their classes, and decodes them into one array."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import prod
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageMode, ImageOps

from keras_lbd.training.data.arrays import MAX_ARRAY_BYTES, Arrays, encode_targets
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.formats.suffixes import is_table
from keras_lbd.training.errors import UserError, check_limit

COMMON_SIDE, _LARGEST_OWN_SIDE = 64, 128
_BACKBONE_SIDES = 224, 256  # the same, for a pretrained network
# Named, because some of Pillow's other formats are read by running another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB"}
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
_WHITE_16_BIT = 2**16 - 1
_log = logging.getLogger(__name__)

# HEIC and DICOM cannot be read. They are listed so as to get a message, and not be passed over.
_SUFFIX = re.compile(r"(?i)\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgpn]m|avif|hei[cf]|dcm)$")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SPLITS = {
    "train": "train(ing)?",
    "val": "val|valid|validation|dev|eval|evaluation",
    "test": "test(ing)?|holdout",
}


def common_shape(
    files: Sequence[Path], side: int | None, for_backbone: bool = False
) -> tuple[int, int, int]:
    """Returns the images' own size if they agree and are small, and one channel if all are grey."""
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
    """Decodes images to uint8 arrays of `shape`: `(height, width)`, or that with 1 or 3 channels.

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
    """Returns an image's pixels, and whether it is a 16-bit file that uses 14 bits at most."""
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
    """Scales a 16-bit image to 8 bits. Pillow's own conversion clips, which turns it white."""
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


def names_images(path: str | Path) -> bool:
    """Returns whether the path is a folder, or is named as an image is."""
    is_folder = bool(str(path)) and Path(path).expanduser().is_dir() and not is_table(path)
    return is_folder or _SUFFIX.search(str(path)) is not None


def read_images(
    path: str | Path, shape: Sequence[int], exact: bool = False
) -> tuple[list[str], np.ndarray]:
    """Reads one image, or all under a folder, and returns their relative names and pixels."""
    names, files = list_images(path)
    return names, decode(files, shape, exact)


def list_images(path: str | Path) -> tuple[list[str], list[Path]]:
    """Returns the relative names and the paths of one image, or of all under a folder."""
    path = Path(path).expanduser()
    files, root = (_some_images(path), path) if path.is_dir() else ([path], path.parent)
    return _names_within(root, files), files


def list_labelled(
    folder: str | Path, class_names: Sequence[str]
) -> tuple[list[str], list[Path], np.ndarray]:
    """Returns the images of every split, and their classes' indices."""
    folder = Path(folder).expanduser()
    parts = map(labelled_files, find_splits(folder).values()) if folder.is_dir() else ()
    pairs = [pair for part in parts for pair in zip(*part, strict=True)] or [(folder, "")]
    files, labels = [file for file, _ in pairs], [label for _, label in pairs]
    check_labelled(files, labels)
    y = encode_targets(np.asarray(as_targets(labels, class_names)), class_names)
    return _names_within(folder, files), files, y


def read_labelled(
    folder: str | Path, shape: Sequence[int], class_names: Sequence[str], exact: bool = False
) -> Rows:
    """Reads the images in a subfolder for each class, or in those of `test/`."""
    x, y = read_test(folder, shape, class_names, needs_labels=True, exact=exact)
    return Rows(x, encode_targets(np.asarray(y), class_names))


def read_test(
    folder: str | Path,
    shape: Sequence[int],
    class_names: Sequence[str],
    needs_labels: bool,
    exact: bool = False,
) -> Arrays:
    """Reads images and their classes' names, matched to `class_names` regardless of case."""
    folder = Path(folder).expanduser()
    files, labels = [folder], [""]
    if folder.is_dir():
        parts = find_splits(folder)
        files, labels = labelled_files(parts.get("test") or parts.get("val") or parts["train"])
    if needs_labels:
        check_labelled(files, labels)
    return decode(files, shape, exact), as_targets(labels, class_names)


def read_like(
    folder: str, train: Arrays, names: Sequence[str] | None, needs_labels: bool, exact: bool = False
) -> Arrays:
    """Reads test images in the form of the training arrays, whose labels may have `names`."""
    check_like_images(x := np.asarray(train[0]), "--test")
    labels = np.asarray(train[1])
    classes = names or (np.unique(labels).tolist() if labels.dtype.kind == "U" else ())
    x, y = read_test(folder, x.shape[1:], classes, needs_labels, exact)
    if not names:
        return x, y
    return x, encode_targets(np.asarray(y), names) if needs_labels else None


def check_like_images(x: np.ndarray, flag: str) -> None:
    """Refuses to set image files beside inputs that may be on another scale."""
    if x.dtype != "uint8":
        raise UserError(
            f"Image files have pixels from 0 to 255, but the training inputs are {x.dtype}. "
            f"Save those as uint8, or give {flag} an .npz file that is scaled as they are."
        )


def find_splits(folder: Path) -> dict[str, Path]:
    """Returns the folders of `train`, and of `val` and `test` if there are any."""
    inner = subfolders(folder)
    pattern = r"(?i)(.*[-_ ])?({})([-_ ]?(set|data|images))?"
    found = {
        split: paths
        for split, words in _SPLITS.items()
        if (paths := [path for path in inner if re.fullmatch(pattern.format(words), path.name)])
    }
    if "train" in found and len(found) > 1:
        for split, paths in found.items():
            if len(paths) > 1:
                raise UserError(
                    f"Both {paths[0]} and {paths[1]} look like the {split} images. Merge them, or "
                    "move one away."
                )
        return {split: _unwrapped(paths[0]) for split, paths in found.items()}
    for train in found.get("train", ()):  # beside car/ and bus/ it is a class, and holds images
        if len(inner) > 1 and subfolders(train) and not _has_own_images(train):
            raise UserError(
                f"Is {train} a class, or the training images? For a class, put its images "
                "directly in it. Otherwise train on that folder, and give another as --test."
            )
    return {"train": folder} if _unwrapped(folder) == folder else find_splits(inner[0])


def labelled_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Returns every image, and the name of its subfolder, which is empty if it has none."""
    files = _some_images(folder)
    parts = (file.relative_to(folder).parts for file in files)
    return files, [_text(first) if rest else "" for first, *rest in parts]


def check_labelled(files: list[Path], labels: list[str]) -> None:
    """Refuses images that have no class."""
    if "" in labels:
        raise UserError(
            f"{files[labels.index('')]} is in no class's subfolder. Move each image into a "
            "subfolder named after its class. Only --model vae needs none."
        )


def as_targets(labels: list[str], class_names: Sequence[str]) -> np.ndarray | None:
    """Returns the labels as an array, or None unless every image has one."""
    spellings = {name.casefold(): name for name in class_names} | {n: n for n in class_names}
    spelled = [spellings.get(text) or spellings.get(text.casefold(), text) for text in labels]
    return None if "" in labels else np.array(spelled)


def subfolders(folder: Path) -> list[Path]:
    """Returns a folder's subfolders in order, without hidden and system ones."""
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _some_images(folder: Path) -> list[Path]:
    """Returns the images at any depth, in order, and refuses a folder that has none."""
    if files := find_images(folder):
        return files
    raise UserError(f"There are no images in {folder}. Add PNG or JPEG files, or check the path.")


def find_images(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Returns the images at any depth, in order. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return []
    files = []
    for entry in _entries(folder):
        if entry.is_dir():
            files += find_images(Path(entry), (*above, real))
        elif _SUFFIX.search(entry.name):
            files.append(Path(entry))
    return files


def _unwrapped(folder: Path) -> Path:
    """Steps into the lone folder that unpacking an archive leaves around the classes."""
    inner = subfolders(folder)
    is_wrapper = len(inner) == 1 and not _has_own_images(folder) and subfolders(inner[0])
    return inner[0] if is_wrapper else folder


def _has_own_images(folder: Path) -> bool:
    return any(_SUFFIX.search(entry.name) for entry in _entries(folder))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder} ({error.strerror}). Check its access.") from error
    return [x for x in entries if not x.name.startswith(".") and x.name not in _SYSTEM_FOLDERS]


def _names_within(folder: Path, files: list[Path]) -> list[str]:
    return [_text(file.relative_to(folder).as_posix()) for file in files]


def _text(name: str) -> str:
    """Normalises a file name, which macOS decomposes and old archives may not store as Unicode."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
