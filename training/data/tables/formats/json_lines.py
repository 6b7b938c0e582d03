"""The rows of a JSON Lines file."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data import limits
from keras_lbd.training.data.tables.formats.text import read_lines
from keras_lbd.training.data.tables.table import Origin, Table
from keras_lbd.training.errors import UserError


def read_chunks(path: Path, encoding: str | None, chunk_cells: int) -> Iterator[Table]:
    """Gives at least one chunk. A first pass finds the columns, since a row may leave some out."""
    origin, names = Origin(path.name, "line"), dict[str, Any]()
    for _, row in _objects(path, encoding, origin):
        names |= row
        limits.check_width(len(names), path.name)
    if not names:
        raise UserError(f"{path.name} is empty. It needs a JSON object on each line.")
    objects = _objects(path, encoding, origin)
    while chunk := list(islice(objects, chunk_cells // len(names) + 1)):
        lines, rows = zip(*chunk, strict=True)
        yield Table(
            pd.DataFrame(list(rows), columns=list(names), dtype=object), np.array(lines), origin
        )


def _objects(path: Path, encoding: str | None, origin: Origin) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding, origin), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UserError(
                f'{origin.place(number)} is no JSON object. Write a row like {{"a": 1}}.'
            )
        yield number, row
