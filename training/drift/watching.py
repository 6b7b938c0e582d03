"""Turns a model's inputs into the columns that are watched for drift."""

import numpy as np

from keras_lbd.models.serving.columns import ColumnEncoding
from keras_lbd.models.serving.encoders import Encoder
from keras_lbd.models.serving.table_encoder import TableEncoder, TableValues
from keras_lbd.models.serving.vocabulary import MISSING, gap_code
from keras_lbd.training.dataset import Inputs
from keras_lbd.training.drift.histograms import GAP, OTHER, Levels

Columns = dict[str, np.ndarray | Levels]

_MOST_FEATURES, _MOST_CHANNELS = 5000, 4


def columns_of(x: Inputs, encoder: Encoder | None, values: TableValues | None) -> Columns:
    """Gives a table's columns, a flat array's features, or each image's brightness and contrast."""
    if isinstance(encoder, TableEncoder) and values is not None:
        numbers = zip(encoder.measured, np.asarray(values.numbers).T, strict=True)
        codes = zip(encoder.coded, np.asarray(values.codes).T, strict=True)
        columns: Columns = {column.name: cells for column, cells in numbers}
        return columns | {column.name: _levels(column, cells) for column, cells in codes}
    x = np.asarray(x)
    if x.ndim <= 2 and x[0].size <= _MOST_FEATURES:
        return {f"feature {index}": cells for index, cells in enumerate(x.reshape(len(x), -1).T)}
    flat = x.reshape(len(x), -1)
    # Row by row, so that a large batch of bytes is never all turned into floats.
    columns = {"brightness": flat.mean(1, "float64"), "contrast": np.array(list(map(np.std, flat)))}
    if x.ndim > 2 and 1 < x.shape[-1] <= _MOST_CHANNELS:
        means = x.reshape(len(x), -1, x.shape[-1]).mean(1, "float64")
        columns |= {f"channel {index}": cells for index, cells in enumerate(means.T)}
    return columns


def _levels(column: ColumnEncoding, codes: np.ndarray) -> Levels:
    names = [GAP, OTHER, *(level[0] for level in column.levels)]
    return Levels(np.where(codes == gap_code(column), 0, codes - MISSING), names)
