"""Arrays that stay on disk. A sample decides the task."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from keras_lbd.training.config import RunConfig
from keras_lbd.training.data import arrays, stream
from keras_lbd.training.data.arrays import Arrays
from keras_lbd.training.data.dataset import Dataset, Rows
from keras_lbd.training.data.in_memory import to_dataset
from keras_lbd.training.data.npz import read_test
from keras_lbd.training.data.splits import hold_out
from keras_lbd.training.data.stream import Reader, SpooledStream


def load_streamed(
    reader: Reader, test: Arrays | None, config: RunConfig, names: Sequence[str] | None
) -> Dataset:
    """Samples of the training and test rows, and a stream of the other training rows."""
    has_test = test is not None or config.test is not None
    pieces, sampled = stream.training_sample(reader, config, has_test, lambda rows: rows.y)
    x, y = joined(pieces)
    classes = () if config.model == "vae" else arrays.find_classes(y, config.task, bool(names))
    if not has_test:
        kept, held = hold_out(Rows(x, y), 0.5, config.split_seed, stratify=bool(classes))
        x, y, test = x[kept], y[kept], (x[held], y[held])
    dataset = to_dataset((x, y), test or read_test(config, (x, y), names), config, names)
    parse = partial(_parse, classes, config)
    return stream.with_stream(dataset, SpooledStream(reader, sampled, parse))


def joined(pieces: Sequence[Rows]) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and the targets of all pieces."""
    x = np.concatenate([np.asarray(piece.x) for piece in pieces])
    return x, np.concatenate([piece.y for piece in pieces])


def _parse(classes: tuple[str, ...], config: RunConfig, rows: Rows) -> Rows:
    x = arrays.checked_inputs(np.asarray(rows.x), "streamed")
    if config.model == "vae":
        return Rows(x, np.zeros(len(x), "int32"))
    y = arrays.encode_targets(arrays.checked_targets(rows.y, len(x), "streamed"), classes)
    return stream.checked_for_transform(Rows(x, y), config)
