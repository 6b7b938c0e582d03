"""Writes a command's picture over no file but an earlier one. It imports nothing slow."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from keras_lbd.training.errors import UserError
from keras_lbd.training.files import replacing

_MARK = {"Software": "lbd"}  # in the picture's metadata


def check_plot(path: Path) -> Path:
    """Refuses a place that cannot take the picture, or that holds something else."""
    path = path.expanduser()
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise UserError(f"Cannot write {str(path)!r}. Name a .png file in a folder that exists.")
    if path.exists() and not _is_ours(path):
        raise UserError(f"{str(path)!r} exists and holds something else. Choose another --plot.")
    return path


def write_plot(figure: Any, path: Path) -> None:
    """Writes a Matplotlib figure, marked as ours."""
    with replacing(path) as draft:
        figure.savefig(draft, format="png", metadata=_MARK)


def _is_ours(path: Path) -> bool:
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return _MARK.items() <= image.info.items()
    return False
