"""Takes a capped sample of the validation data, which is cheap to score after every epoch."""

from typing import Any

import numpy as np
from keras import tree
from scipy.sparse import issparse

from keras_lbd.models.inference.batches import is_arrays, read_stream


def subsample(data: Any, most_rows: int) -> tuple[Any, Any] | None:
    """Evenly spaced rows of arrays, or a stream's first rows. None if looking would use it up."""
    if isinstance(data, tuple | list) and is_arrays(data[0]):
        count = tree.flatten(data[0])[0].shape[0]
        rows = np.linspace(0, count - 1, min(most_rows, count)).astype(int)
        return tree.map_structure(lambda values: _rows_of(values, rows), (*data, None)[:2])
    if data is None or hasattr(data, "__next__"):
        return None
    batches, shapes, rows_read = [], [], 0
    for x, y, _ in read_stream(data):
        shapes.append([np.shape(part)[1:] for part in tree.flatten((x, y))])
        if shapes[-1] == shapes[0]:  # batches padded to other lengths cannot be joined
            batches.append((x, y))
        if (rows_read := rows_read + len(tree.flatten(x)[0])) >= most_rows:
            break
    return tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts)[:most_rows], *batches
    )


def _rows_of(values: Any, rows: np.ndarray) -> np.ndarray | None:
    if issparse(values):
        return values.tocsr()[rows].toarray()
    return None if values is None else np.asarray(values)[rows]
