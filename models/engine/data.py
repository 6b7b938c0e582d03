"""Reads the data that users give to `fit` and `predict_distribution`: batches, counts and checks.

Data comes as arrays, or as batches from a `tf.data.Dataset`, a PyTorch `DataLoader`, a `PyDataset`
or an iterator.
"""

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
from keras import tree
from scipy.sparse import issparse

from keras_lbd.models.likelihoods.base import BaseLikelihood

_BATCH_VALUES = 2**20  # per batch of inputs, by default
_MAX_BATCH_ROWS = 2048
MISSING_COUNT_MESSAGE = (
    "The KL term is divided by the number of training examples, which {reason}. "
    "Give it as `BayesianModel(..., num_examples=N)`."
)


def is_arrays(x: Any) -> bool:
    """Returns whether `x` is an array or a structure of arrays, and not a stream of batches."""
    return all(hasattr(leaf, "shape") for leaf in tree.flatten(x))


def is_endless(stream: Any) -> bool:
    """Returns whether a stream is known never to end."""
    if _is_tf_dataset(stream):
        return bool(stream.cardinality() == sys.modules["tensorflow"].data.INFINITE_CARDINALITY)
    return isinstance(stream, keras.utils.PyDataset) and stream.num_batches is None


def _is_tf_dataset(x: Any) -> bool:
    # Every backend takes one, but whoever has made one has imported TensorFlow already.
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(x, tensorflow.data.Dataset)


def _is_data_loader(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.utils.data.DataLoader)


def on_host(data: Any) -> Any:
    """Returns the data with arrays for PyTorch's tensors, which NumPy cannot read from a GPU."""
    if (torch := sys.modules.get("torch")) is None:
        return data
    if not any(map(torch.is_tensor, tree.flatten(data))):
        return data
    return tree.map_structure(lambda x: x.numpy(force=True) if torch.is_tensor(x) else x, data)


def read_stream(stream: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yields `(x, y, sample_weight)` for each batch of a stream."""
    if isinstance(stream, keras.utils.PyDataset) and stream.num_batches:
        stream = map(stream.__getitem__, range(stream.num_batches))
    return map(keras.utils.unpack_x_y_sample_weight, map(on_host, stream))


def batches(x: Any, batch_size: int | None, max_rows: int | None = None) -> Iterator[Any]:
    """Yields batches of inputs from arrays or a stream. `max_rows` bounds the default size."""
    if isinstance(x, list) and all(not hasattr(row, "shape") and np.ndim(row) <= 1 for row in x):
        x = np.asarray(x)  # rows typed by hand, not several inputs
    if not is_arrays(x):
        yield from (batch[0] for batch in read_stream(x))
        return
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1. Received: {batch_size!r}")
    x = x.tocsr() if issparse(x) else tree.map_structure(np.asarray, on_host(x))
    leaves = tree.flatten(x)
    row_values = sum(np.prod(leaf.shape[1:], dtype=int) for leaf in leaves)
    size = batch_size or min(rows_per_batch(row_values), max_rows or _MAX_BATCH_ROWS)
    for start in range(0, max(leaves[0].shape[0], 1), size):
        batch = tree.map_structure(operator.itemgetter(slice(start, start + size)), x)
        yield batch.toarray() if issparse(batch) else batch


def rows_per_batch(row_values: int) -> int:
    """Returns the default batch size for rows of that many values."""
    return int(np.clip(_BATCH_VALUES // row_values, 1, _MAX_BATCH_ROWS))


def conform(batch: Any, specs: Any) -> Any:
    """Returns the batch in the structure, ranks and dtypes of `specs`."""
    if isinstance(batch, dict) and isinstance(specs, dict):
        batch = {name: batch[name] for name in specs if name in batch}
    elif isinstance(batch, dict):
        batch = [batch.get(spec.name) for spec in tree.flatten(specs)]
    leaves, flat_specs = [x for x in tree.flatten(batch) if x is not None], tree.flatten(specs)
    if len(leaves) != len(flat_specs):
        raise ValueError(f"The model takes the inputs {[spec.name for spec in flat_specs]}.")
    arrays = []
    for leaf, spec in zip(leaves, flat_specs, strict=True):
        array = np.asarray(leaf, _numpy_dtype(spec))
        if array.ndim == len(spec.shape) - 1 and spec.shape[-1] == 1:
            array = array[..., None]
        shape = tuple(spec.shape)
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(wanted not in (None, size) for wanted, size in sizes):
            raise ValueError(f"`x` must have the shape {shape}. Received: {array.shape}")
        arrays.append(array)
    return tree.pack_sequence_as(specs, arrays)


def _numpy_dtype(spec: Any) -> Any:
    name = keras.backend.standardize_dtype(spec.dtype)
    return object if name == "string" else name


def to_array(output: Any) -> np.ndarray:
    """Returns a tensor's values, with text as `str` where TensorFlow has bytes."""
    array = keras.ops.convert_to_numpy(output)
    if array.dtype != object:
        return array
    return np.array([text.decode(errors="replace") for text in array], object)


def subsample(data: Any, max_rows: int) -> tuple[Any, Any] | None:
    """Returns evenly spaced rows of arrays or a stream's first rows; None for an iterator."""
    if isinstance(data, tuple | list) and is_arrays(data[0]):
        count = tree.flatten(data[0])[0].shape[0]
        rows = np.linspace(0, count - 1, min(max_rows, count)).astype(int)
        return tree.map_structure(lambda values: _rows_of(values, rows), on_host((*data, None)[:2]))
    if data is None or hasattr(data, "__next__"):
        return None
    batches, shapes, rows_read = [], [], 0
    for x, y, _ in read_stream(data):
        shapes.append([np.shape(part)[1:] for part in tree.flatten((x, y))])
        if shapes[-1] == shapes[0]:  # batches padded to other lengths cannot be joined
            batches.append((x, y))
        if (rows_read := rows_read + len(tree.flatten(x)[0])) >= max_rows:
            break
    return tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts)[:max_rows], *batches
    )


def _rows_of(values: Any, rows: np.ndarray) -> np.ndarray | None:
    if issparse(values):
        return values.tocsr()[rows].toarray()
    return None if values is None else np.asarray(values)[rows]


def input_shape(x: Any) -> Any:
    """Returns the shape of a batch of inputs, or None if only reading a batch would tell."""
    if _is_tf_dataset(x):
        x = keras.utils.unpack_x_y_sample_weight(x.element_spec)[0]
    return tree.map_structure(lambda leaf: (None, *leaf.shape[1:]), x) if is_arrays(x) else None


def count_examples(x: Any, validation_split: float) -> int:
    """Returns the number of examples that `fit` will train on."""
    if is_arrays(x):
        return math.floor(_rows(x) * (1 - validation_split))
    if _is_tf_dataset(x) and x.cardinality() > 0:
        shape = sys.modules["tensorflow"].shape
        return int(x.reduce(0, lambda count, batch: count + shape(tree.flatten(batch)[0])[0]))
    if isinstance(x, keras.utils.PyDataset) and x.num_batches:
        return _rows(x[0]) * (x.num_batches - 1) + _rows(x[x.num_batches - 1])
    if _is_data_loader(x) and hasattr(x.dataset, "__len__"):
        return _loader_rows(x)
    raise ValueError(
        MISSING_COUNT_MESSAGE.format(reason="a stream of unknown length does not tell")
    )


def _loader_rows(loader: Any) -> int:
    """Returns the number of examples that a `DataLoader` draws from, on all processes."""
    if loader.batch_sampler is None:  # its data set gives whole batches
        return sum(map(_rows, loader))
    if loader.batch_size is None:  # the user's own sampler makes the batches
        return len({index for batch in loader.batch_sampler for index in batch})
    sampler, count = loader.sampler, len(loader.dataset)
    # A sampler with weights, or a number of samples, may draw any row, however few it draws.
    if hasattr(sampler, "num_samples") or not hasattr(sampler, "__len__"):
        return count
    return min(len(sampler), count)


def validation_rows(x: Any, y: Any, validation_split: float, validation_data: Any) -> Any:
    """Returns the data that `fit` will validate on, as arrays `(x, y)` or a stream, or None."""
    if validation_data is not None or not validation_split or not is_arrays(x):
        return validation_data
    start = count_examples(x, validation_split)
    return tree.map_structure(lambda values: None if values is None else values[start:], (x, y))


def _rows(batch: Any) -> int:
    return int(tree.flatten(batch)[0].shape[0])


def check_finite(name: str, arrays: Any) -> None:
    """Refuses values that would otherwise show only as a NaN loss."""
    for values in tree.flatten(arrays):
        if type(values).__name__ in ("SparseTensor", "RaggedTensor"):
            continue
        values = np.asarray(values)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0][0]
            raise ValueError(f"`{name}` has a NaN or infinite value in row {row}. Fill or drop it.")


def check_targets(y: Any, likelihood: BaseLikelihood, padding_masks: Sequence[Any] = ()) -> None:
    """Refuses targets that the likelihood cannot have produced. Padding may hold anything."""
    if y is None:
        raise ValueError("The targets are missing: pass `y`, or a data set of `(x, y)` batches.")
    for part, given, mask in zip_longest(likelihood.parts(), likelihood.split(y), padding_masks):
        targets = np.asarray(given)
        if targets.dtype.kind not in "biuf":
            raise ValueError(f"`y` must hold numbers. Received values such as {targets.flat[0]!r}")
        if mask is not None and targets.shape[: mask.ndim] == mask.shape:
            targets = targets[mask]
        check_finite("y", targets)
        if part.built:
            part.check_targets(targets)


def data_shards() -> int:
    """Returns the number of processes among which the user has split the training set."""
    distribution = keras.distribution.distribution()
    is_whole = distribution is None or distribution.auto_shard_dataset
    return 1 if is_whole else min(distribution.num_model_replicas, distribution.num_processes)
