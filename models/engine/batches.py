"""Cuts inputs into batches for prediction."""

import operator
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree
from scipy.sparse import issparse

_BATCH_VALUES = 2**20  # per batch of inputs, by default
_MAX_BATCH_ROWS = 2048


def read_stream(stream: Any) -> Iterator[tuple[Any, Any, Any]]:
    """`(x, y, sample_weight)` for each batch of a `tf.data.Dataset`, `PyDataset` or iterator."""
    if isinstance(stream, keras.utils.PyDataset) and stream.num_batches:
        stream = map(stream.__getitem__, range(stream.num_batches))
    return map(keras.utils.unpack_x_y_sample_weight, stream)


def batches(x: Any, batch_size: int | None, most_rows: int | None = None) -> Iterator[Any]:
    """Batches of inputs from arrays or a stream. `most_rows` bounds the default size."""
    if isinstance(x, list) and all(np.ndim(row) <= 1 and not hasattr(row, "shape") for row in x):
        x = np.asarray(x)  # rows typed by hand, not several inputs
    if not is_arrays(x):
        yield from (batch[0] for batch in read_stream(x))
        return
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size!r}")
    x = x.tocsr() if issparse(x) else tree.map_structure(np.asarray, x)
    leaves = tree.flatten(x)
    row_values = sum(np.prod(leaf.shape[1:], dtype=int) for leaf in leaves)
    size = batch_size or min(rows_per_batch(row_values), most_rows or _MAX_BATCH_ROWS)
    for start in range(0, max(leaves[0].shape[0], 1), size):
        batch = tree.map_structure(operator.itemgetter(slice(start, start + size)), x)
        yield batch.toarray() if issparse(batch) else batch


def rows_per_batch(row_values: int) -> int:
    """As many rows of that size as are predicted at once, unless the user says."""
    return int(np.clip(_BATCH_VALUES // row_values, 1, _MAX_BATCH_ROWS))


def conform(batch: Any, specs: Any) -> Any:
    """The batch in the structure, ranks and dtypes of `specs`."""
    if isinstance(batch, dict) and isinstance(specs, dict):
        batch = {name: batch[name] for name in specs if name in batch}
    elif isinstance(batch, dict):
        batch = [batch.get(spec.name) for spec in tree.flatten(specs)]
    leaves, flat_specs = [x for x in tree.flatten(batch) if x is not None], tree.flatten(specs)
    if len(leaves) != len(flat_specs):
        raise ValueError(f"The model takes the inputs {[spec.name for spec in flat_specs]}.")
    arrays = []
    for leaf, spec in zip(leaves, flat_specs, strict=True):
        array = np.asarray(leaf, spec.dtype.as_numpy_dtype)
        if array.ndim == len(spec.shape) - 1 and spec.shape[-1] == 1:
            array = array[..., None]
        if not spec.shape.is_compatible_with(array.shape):
            raise ValueError(f"`x` must have the shape {spec.shape}. Received: {array.shape}")
        arrays.append(array)
    return tree.pack_sequence_as(specs, arrays)


def is_arrays(x: Any) -> bool:
    """Whether `x` is an array or a structure of arrays, rather than a stream of batches."""
    return all(hasattr(leaf, "shape") for leaf in tree.flatten(x))


def is_endless(stream: Any) -> bool:
    """Says whether a stream is known never to end."""
    if isinstance(stream, tf.data.Dataset):
        return bool(stream.cardinality() == tf.data.INFINITE_CARDINALITY)
    return isinstance(stream, keras.utils.PyDataset) and stream.num_batches is None


def to_array(output: Any) -> np.ndarray:
    """Gives a tensor's values, with text as `str` where TensorFlow has bytes."""
    array = keras.ops.convert_to_numpy(output)
    if array.dtype != object:
        return array
    return np.array([text.decode(errors="replace") for text in array], object)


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
