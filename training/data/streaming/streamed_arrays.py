"""Arrays that stay on disk. A sample decides the task."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from keras_lbd.training.data.arrays import labelled
from keras_lbd.training.data.arrays.in_memory import to_dataset
from keras_lbd.training.data.arrays.labelled import Arrays
from keras_lbd.training.data.arrays.npz import read_test
from keras_lbd.training.data.splits import hold_out
from keras_lbd.training.data.streaming import stream
from keras_lbd.training.data.streaming.stream import Reader, SpooledStream
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.zoo import model_of


def load_streamed(
    reader: Reader, test: Arrays | None, config: RunConfig, names: Sequence[str] | None
) -> Dataset:
    """Samples of the training and test rows, and a stream of the other training rows."""
    has_test = test is not None or config.test is not None
    pieces, sampled = stream.training_sample(reader, config, has_test, lambda rows: rows.y)
    x, y = joined(pieces)
    classes = (
        ()
        if not model_of(config).needs_labels
        else labelled.find_classes(y, config.task, bool(names))
    )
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
    x = labelled.checked_inputs(np.asarray(rows.x), "streamed")
    if not model_of(config).needs_labels:
        return Rows(x, np.zeros(len(x), "int32"))
    y = labelled.encode_targets(labelled.checked_targets(rows.y, len(x), "streamed"), classes)
    return stream.checked_for_transform(Rows(x, y), config)
