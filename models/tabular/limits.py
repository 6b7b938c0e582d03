"""The range and the levels that each column had in training, and the text for cells outside them.

The limits are set so that few ordinary rows break them. That rate is estimated by leaving out one
group of training rows at a time.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_lbd.models.posthoc.distance import Distance
from keras_lbd.models.posthoc.limits import fit_ranges
from keras_lbd.models.posthoc.novelty import exceeded_by
from keras_lbd.models.tabular import parsing
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.vocabulary import MISSING, UNSEEN, gap_code

_UNSEEN_DISTANCE = 1.4  # the distance of one unseen category or unexpected gap

_MIN_YEARS = 20  # before or after its training rows, for a date or a year to be far
_MAX_NEW_SHARE = 0.05
_RANGE_PART, _CATEGORY_PART, _TEXT_PART = 0.25, 0.5, 0.6  # of the rows that may be flagged
_MIN_TEXT_MARGIN = 0.05  # above the median

_MAX_NAMED, _MAX_RAREST = 8, 3
_MAX_CHARACTERS = 60


@dataclass(frozen=True)
class ColumnLimits:
    """The limits of all columns, in the order of the encoder's `read_order`.

    Attributes:
        low, high: For each measured column, the range of its training values.
        floor, ceiling: Beyond these, a value is far out of that range.
        is_timeline: Whether it tells the time, so that only a value past those two counts.
        is_closed: For each coded column, whether a new category is flagged.
        gap_codes: For each coded column, the code that a missing cell has.
        level_shares: The share of rows with each code, from `MISSING` up; `(columns, codes)`.
        has_gaps: For every column, whether any training row lacked it.
        most_gaps: The most cells that one training row lacked.
        unseen_distances: For each coded column, the distance of a new category.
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
    unseen_distances: np.ndarray = field(default_factory=lambda: np.array(_UNSEEN_DISTANCE))

    def distances(self, values: TableValues) -> tf.Tensor:
        """Returns `(rows, columns)`: 0 for a cell like those in training, above 1 past a limit."""
        above = (values.numbers - self.high) / (self.ceiling - self.high)
        below = (self.low - values.numbers) / (self.low - self.floor)
        outside = tf.nn.relu(tf.cast(tf.maximum(above, below), "float32"))
        outside = tf.where((outside <= 1) & self.is_timeline, 0.0, outside)
        is_new = tf.equal(values.codes, UNSEEN) & self.is_closed
        unseen = tf.where(is_new, self.unseen_distances.astype("float32"), 0.0)
        present = tf.concat([outside, unseen], axis=1)

        gaps = self.gaps(values)
        usual_gaps = tf.math.count_nonzero(gaps & self.has_gaps, axis=1, keepdims=True)
        is_unexpected = (usual_gaps > self.most_gaps) | ~self.has_gaps
        return tf.where(gaps, tf.where(is_unexpected, _UNSEEN_DISTANCE, 0.0), present)

    def gaps(self, values: TableValues) -> tf.Tensor:
        """Returns whether each cell is missing, as `(rows, columns)`."""
        return find_gaps(values, self.gap_codes)

    def rarities(self, values: TableValues) -> tf.Tensor:
        """Returns each category's rarity, as the z-score of a number that is equally rare."""
        columns, width = self.level_shares.shape
        places = values.codes - MISSING + width * np.arange(columns, dtype="int32")
        rarity = np.sqrt(-2 * np.log(np.clip(self.level_shares, 1e-4, 1)))
        return tf.gather(rarity.ravel().astype("float32"), places)


class FittedLimits(NamedTuple):
    """The limits, and what fitting them showed about the training rows.

    Attributes:
        surprising: For each training row, whether it breaks the limits of the other rows.
        changing: The names of the columns in which new values are usual.
        as_new: The rows as they would read if they were new, with their own categories unseen.
            They have no cell features.
    """

    limits: ColumnLimits
    surprising: np.ndarray
    changing: set[str]
    as_new: TableValues


def fit_limits(
    encoder: TableEncoder,
    values: TableValues,
    groups: np.ndarray,
    share: float,
    timelines: Collection[str],
) -> FittedLimits:
    """Finds limits that fewer than `share` of ordinary rows break.

    Args:
        groups: Rows with the same number are alike, so they are left out together.
        timelines: The columns that tell the time.
    """
    numbers, codes = np.asarray(values.numbers), np.asarray(values.codes)
    is_timeline = np.array([column.name in timelines for column in encoder.measured], bool)
    year = np.array([column.encoder.year for column in encoder.measured])
    time_margins = is_timeline * _MIN_YEARS * year
    is_text = np.array([column.encoder.is_free_text for column in encoder.measured], bool)
    ranged = np.where(is_text, np.nan, numbers) if is_text.any() else numbers
    ranges, is_far = fit_ranges(ranged, groups, share * _RANGE_PART, time_margins)
    for index in np.flatnonzero(is_text):
        column: Any = encoder.measured[index]
        least = column.encoder.type.least_limit(column.state)
        own = _text_range(numbers[:, index], share * _TEXT_PART / is_text.sum(), least)
        for bounds, bound in zip(ranges, own, strict=True):
            bounds[index] = bound
        is_far |= numbers[:, index] > own[-1]

    gap_codes = np.array([gap_code(column) for column in encoder.coded], "int32")
    is_new = _new_levels(codes, groups) & (codes != gap_codes)
    is_new &= np.array([column.encoder.allows_unseen for column in encoder.coded], bool)
    is_closed = _closed_columns(is_new, share * _CATEGORY_PART)

    gaps = np.asarray(find_gaps(values, gap_codes))
    counts = gaps.sum(axis=1)
    is_only_gap = (gaps & (gaps.sum(axis=0) == 1)).any(axis=1)
    limits = ColumnLimits(
        *ranges,
        is_timeline,
        is_closed,
        gap_codes,
        _level_shares(codes),
        gaps.sum(axis=0) > 0,
        counts.max(),
        _unseen_distances([column.explained_share for column in encoder.coded]),
    )
    surprising = is_far | is_new[:, is_closed].any(axis=1) | is_only_gap
    surprising |= counts > np.sort(counts)[-2]

    is_changing = [*is_timeline, *(is_new.mean(axis=0) > _MAX_NEW_SHARE)]
    columns = zip(encoder.read_order, is_changing, strict=True)
    changing = {column.name for column, flag in columns if flag}
    as_new = TableValues(numbers, np.where(is_new, UNSEEN, codes))
    return FittedLimits(limits, surprising, changing, as_new)


def explain_unfamiliar(
    limits: ColumnLimits,
    table: Any,
    of_cells: tf.Tensor,
    unfamiliar: tf.Tensor,
    counted: np.ndarray,
    feature_errors: tf.Tensor | None,
) -> dict[str, tf.Tensor]:
    """Returns the outputs that say which cells make each row unfamiliar.

    Args:
        table: The batch's `encoder`, `cells` and `values`.
        of_cells: What `limits.distances` gave.
        counted: For each feature, whether it counts towards novelty; empty if all do.
        feature_errors: For a VAE, each feature's reconstruction error. That picks the columns to
            name where no cell breaks a limit; other models name the rarest cells.
    """
    encoder, values, owners = table.encoder, table.values, table.encoder.owners()
    if feature_errors is None:
        scores = rarities(encoder, limits, values)
    else:
        errors = tf.transpose(feature_errors)
        scores = tf.transpose(tf.math.unsorted_segment_sum(errors, owners, owners.max() + 1))
    if counted.size:
        scores = tf.where(np.bincount(owners, counted) > 0, scores, -1.0)
    blamed = blamed_cells(of_cells, scores, unfamiliar)
    because = _describe_unfamiliar(encoder, limits, table.cells, values, of_cells, blamed)
    return {"unfamiliar_because": because, "_blamed": blamed}


def find_gaps(values: TableValues, gap_codes: np.ndarray) -> tf.Tensor:
    """Returns whether each cell is missing, as `(rows, columns)`."""
    return tf.concat([tf.math.is_nan(values.numbers), tf.equal(values.codes, gap_codes)], axis=1)


def rarities(encoder: TableEncoder, limits: ColumnLimits, values: TableValues) -> tf.Tensor:
    """Returns each cell's squared z-score, which says how unusual it is by itself."""
    centres = np.array([column.centre for column in encoder.measured])
    scales = np.array([column.scale for column in encoder.measured])
    standard = tf.cast((values.numbers - centres) / scales, "float32")
    standard = tf.where(tf.math.is_nan(standard), 2.0, standard)
    return tf.square(tf.concat([standard, limits.rarities(values)], axis=1))


def blamed_cells(
    distances: tf.Tensor, column_scores: tf.Tensor, unfamiliar: tf.Tensor
) -> tf.Tensor:
    """Marks the cells past their limits, or else an unfamiliar row's highest-scoring cells."""
    broken = distances > 1
    top = tf.math.top_k(column_scores, min(_MAX_RAREST, column_scores.shape[1])).values
    highest = column_scores >= tf.maximum(top[:, -1:], top[:, :1] / 3)
    return tf.where(tf.reduce_any(broken, 1, keepdims=True), broken, highest & unfamiliar[:, None])


def _describe_unfamiliar(
    encoder: TableEncoder,
    limits: ColumnLimits,
    cells: Mapping[str, Any],
    values: TableValues,
    distances: tf.Tensor,
    blamed: tf.Tensor,
) -> tf.Tensor:
    """Returns `unfamiliar_because`, which names each row's blamed cells, the farthest first."""
    rank = tf.where(blamed, distances, -1.0)
    ranks, columns = tf.math.top_k(rank, min(_MAX_NAMED, rank.shape[1]))
    rows, places = tf.unstack(tf.where(ranks >= 0), axis=1)
    columns = tf.gather_nd(columns, tf.stack([rows, places], axis=1))
    chosen = tf.stack([tf.cast(rows, "int32"), columns], axis=1)

    names = tf.gather([column.name for column in encoder.read_order], columns)
    notes = tf.gather(_limit_notes(encoder, limits), columns)
    is_broken = tf.gather_nd(distances, chosen) > 1
    held = " = " + _format_cells(encoder, cells, values, chosen) + tf.where(is_broken, notes, "")
    phrases = names + tf.where(tf.gather_nd(limits.gaps(values), chosen), " is missing", held)
    count = tf.shape(rank, "int64")[0]
    by_row = tf.RaggedTensor.from_value_rowids(phrases, rows, count, validate=False)
    text = tf.strings.reduce_join(by_row, axis=1, separator="; ")

    others = tf.math.count_nonzero(blamed, axis=1) - _MAX_NAMED
    text += tf.where(others > 0, "; and " + tf.strings.as_string(others) + " more", "")
    is_within_limits = (ranks[:, 0] >= 0) & (ranks[:, 0] <= 1)
    return tf.where(is_within_limits, "an unusual row, above all: " + text, text)


def _text_range(measures: np.ndarray, share: float, least: float) -> tuple[float, ...]:
    """Returns `low`, `high`, `floor` and `ceiling` for a measure of how unusual each text is.

    It has a long tail and no lower limit, so its ceiling is a quantile, or else `least`.
    """
    present = measures[~np.isnan(measures)]
    usual, high = np.quantile(present, [0.5, 0.9]) if len(present) else (0.0, 0.0)
    ceiling = max(exceeded_by(present, share), usual + _MIN_TEXT_MARGIN, least)
    return 0.0, min(high, (usual + ceiling) / 2), -np.inf, ceiling


def _unseen_distances(explained_shares: list[float]) -> np.ndarray:
    """Returns the distances at which a regressor's variance grows by those shares of the target's.

    A new category's effect is unknown, so its interval must take in the effects of all the others.
    """
    distances = np.linspace(_UNSEEN_DISTANCE, 3, 50)
    return np.interp(explained_shares, Distance(distances, None).of_numbers(), distances)


def _new_levels(codes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Returns whether each cell's category is in no other group (the Good-Turing estimate)."""
    is_new = codes == UNSEEN
    for index, column in enumerate(codes.T - MISSING):
        first = np.full(column.max() + 1, np.inf)
        last = np.full(column.max() + 1, -np.inf)
        np.minimum.at(first, column, groups.astype(float))
        np.maximum.at(last, column, groups.astype(float))
        is_new[:, index] |= (first == last)[column]
    return is_new


def _closed_columns(is_new: np.ndarray, share: float) -> np.ndarray:
    """Returns the columns in which a new category is flagged.

    Those with the fewest new categories are taken first, until `share` of the rows is flagged.
    """
    is_closed, flagged = np.zeros(is_new.shape[1], bool), np.zeros(len(is_new), bool)
    for index in np.argsort(is_new.sum(axis=0), kind="stable"):
        flagged |= is_new[:, index]
        is_closed[index] = flagged.mean() <= share
    return is_closed


def _level_shares(codes: np.ndarray) -> np.ndarray:
    # One more than was seen, since a boolean has two levels even if training saw only one.
    width = codes.max(initial=0) + 2 - MISSING
    counts = [np.bincount(column, minlength=width) for column in codes.T - MISSING]
    return np.reshape(counts, (-1, width)) / len(codes)


def _limit_notes(encoder: TableEncoder, limits: ColumnLimits) -> list[str]:
    """Returns the words for a value that breaks each column's limits."""
    ranges = zip(encoder.measured, limits.low, limits.high, strict=True)
    notes = [f" ({column.encoder.limit_note(low, high)})" for column, low, high in ranges]
    return notes + [" (never seen)"] * len(encoder.coded)


def _format_cells(
    encoder: TableEncoder, cells: Mapping[str, Any], values: TableValues, chosen: tf.Tensor
) -> tf.Tensor:
    """Returns the text of the cells at the `chosen` pairs of row and column."""
    numbers = tf.concat([values.numbers, tf.cast(values.codes, "float64")], axis=1)
    numbers = tf.gather_nd(numbers, chosen)
    texts = tf.fill(tf.shape(numbers), "")
    has_text = np.array([column.encoder.dtype == "string" for column in encoder.read_order])
    if has_text.any():
        stacked = [cells[column.name] for column in compress(encoder.read_order, has_text)]
        among_texts = tf.gather(np.maximum(has_text.cumsum() - 1, 0).astype("int32"), chosen[:, 1])
        texts = tf.gather_nd(tf.stack(stacked, axis=1), tf.stack([chosen[:, 0], among_texts], 1))
        texts = tf.strings.unicode_transcode(parsing.strip(texts), "UTF-8", "UTF-8")
        texts = tf.strings.substr(texts, 0, _MAX_CHARACTERS, unit="UTF8_CHAR")
    shown = texts
    for each in encoder.by_type:
        is_own = tf.gather([column.encoder is each for column in encoder.read_order], chosen[:, 1])
        shown = tf.where(is_own, each.show(numbers, texts), shown)
    return shown
