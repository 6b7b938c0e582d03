"""Judges a batch of rows: how novel each is, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.novelty import reasons
from keras_lbd.models.novelty.detector import Novelty, Signs, verdict
from keras_lbd.models.serving.table_encoder import TableEncoder, TableValues


@dataclass(frozen=True)
class TableBatch:
    """A table's rows as they arrived, and as their encoder read them."""

    encoder: TableEncoder
    cells: Mapping[str, Any]
    values: TableValues


def judge(
    novelty: Novelty, signs: Signs, table: TableBatch | None, misfits: Tensor | None
) -> tuple[Tensor, Tensors]:
    """Gives each row's distance, and the outputs that tell of it.

    Args:
        misfits: For a VAE, how badly it rebuilds each feature. That picks the columns to name
            where no cell breaks a limit; other models name the rarest cells.
    """
    scores, limits = signs.scores(novelty.clouds), novelty.columns
    if table is None or limits is None:
        distance = novelty.distance(scores, None)
        return distance, verdict(distance)
    encoder, values = table.encoder, table.values
    of_cells = limits.distances(values)
    distance = novelty.distance(scores, of_cells)

    owners = encoder.owners()
    if misfits is None:
        oddness = reasons.rarities(encoder, limits, values)
    else:
        by_column = tf.math.unsorted_segment_sum(tf.transpose(misfits), owners, owners.max() + 1)
        oddness = tf.transpose(by_column)
    if novelty.counted.size:
        oddness = tf.where(np.bincount(owners, novelty.counted) > 0, oddness, -1.0)
    blamed = reasons.blamed_cells(of_cells, oddness, distance > 1)
    because = reasons.in_words(encoder, limits, table.cells, values, of_cells, blamed)
    return distance, verdict(distance) | {"unfamiliar_because": because, "_blamed": blamed}
