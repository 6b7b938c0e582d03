"""What each column of a table has been seen to hold."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_lbd.models.serving.table_encoder import TableValues
from keras_lbd.models.serving.vocabulary import MISSING, UNSEEN

_SURPRISE = 1.4  # the distance of one unseen category or unexpected gap


@dataclass(frozen=True)
class ColumnLimits:
    """Columns come in the order of `TableValues`: the measured ones, then the coded ones.

    Attributes:
        low, high: For each measured column, the range of its training values.
        floor, ceiling: Beyond these, a value is far out of that range.
        is_timeline: Whether it tells the time, so that nothing short of far counts.
        is_closed: For each coded column, whether a new category is a surprise.
        gap_codes: For each coded column, the code that a missing cell has.
        level_shares: The share of rows with each code, from `MISSING` up; `(columns, codes)`.
        has_gaps: For every column, whether any training row lacked it.
        most_gaps: The most cells that one training row lacked.
    """

    low: np.ndarray
    high: np.ndarray
    floor: np.ndarray
    ceiling: np.ndarray
    is_timeline: np.ndarray
    is_closed: np.ndarray
    gap_codes: np.ndarray
    level_shares: np.ndarray
    has_gaps: np.ndarray
    most_gaps: np.ndarray

    def distances(self, values: TableValues) -> tf.Tensor:
        """Gives 0 for a cell like those in training, and above 1 for a surprise."""
        above = (values.numbers - self.high) / (self.ceiling - self.high)
        below = (self.low - values.numbers) / (self.low - self.floor)
        outside = tf.nn.relu(tf.cast(tf.maximum(above, below), "float32"))
        outside = tf.where((outside <= 1) & self.is_timeline, 0.0, outside)
        is_new = tf.equal(values.codes, UNSEEN) & self.is_closed
        present = tf.concat([outside, tf.where(is_new, _SURPRISE, 0.0)], axis=1)

        gaps = self.gaps(values)
        usual_gaps = tf.math.count_nonzero(gaps & self.has_gaps, axis=1, keepdims=True)
        is_unexpected = (usual_gaps > self.most_gaps) | ~self.has_gaps
        return tf.where(gaps, tf.where(is_unexpected, _SURPRISE, 0.0), present)

    def gaps(self, values: TableValues) -> tf.Tensor:
        """Says which cells are missing."""
        return find_gaps(values, self.gap_codes)

    def rarities(self, values: TableValues) -> tf.Tensor:
        """Says how rare each category is, in the standard deviations of a number as rare."""
        columns, width = self.level_shares.shape
        places = values.codes - MISSING + width * np.arange(columns, dtype="int32")
        rarity = np.sqrt(-2 * np.log(np.clip(self.level_shares, 1e-4, 1)))
        return tf.gather(rarity.ravel().astype("float32"), places)


def find_gaps(values: TableValues, gap_codes: np.ndarray) -> tf.Tensor:
    """Says which cells are missing; `(rows, columns)`."""
    return tf.concat([tf.math.is_nan(values.numbers), tf.equal(values.codes, gap_codes)], axis=1)
