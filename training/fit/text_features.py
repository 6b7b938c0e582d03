"""Fits a table's text columns to the targets, and to a pretrained backbone if the run has one."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from keras_lbd.models.posthoc.novelty import as_text, from_text
from keras_lbd.models.tabular.columns import ColumnEncoding, CustomEncoder
from keras_lbd.models.tabular.embedder import TextEmbedder
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.zoo.pretrained import unpacked
from keras_lbd.training.data.dataset import Dataset, Rows, take
from keras_lbd.training.data.tables.column_types import FEW_LEVELS, Learned, Targets
from keras_lbd.training.fit.level_effects import Ridge, cross_fitting_folds, standard_targets

_MAX_TEXT_VALUES = 250_000_000  # of the encoded rows, for all text columns together
_MAX_ROWS = 100_000  # that show what a text adds to the other columns
_MAX_TESTED_TARGETS = 8
_EMBEDDING_LENGTH = 12.0  # the root mean square length of a centred embedding

_MAX_PROTOTYPES, _MIN_PROTOTYPE_ROWS, _MAX_PROTOTYPE_ROWS = 160, 5, 20_000


def learn_texts(
    encoder: TableEncoder, dataset: Dataset, may_shut_out: bool
) -> tuple[TableEncoder, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Returns the encoder with its text columns fitted to the targets.

    It also returns, by column, some training rows and the cross-fitted values that they must have
    for its first features. With `may_shut_out`, a text that says nothing gets no features.
    """
    if not encoder.texts or dataset.task == "density":
        return encoder, {}
    sample = np.sort(np.random.default_rng(0).permutation(len(dataset.train))[:_MAX_ROWS])
    rows = dataset.train[sample]
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights / rows.weights.mean()
    values = standard_targets(replace(dataset, train=rows))
    are_few = values.shape[1] <= FEW_LEVELS
    values = values if are_few else values[:, :_MAX_TESTED_TARGETS]
    if others := [x for x in encoder.columns if not x.encoder.is_free_text]:
        features = TableEncoder(others).encode(rows.x).numpy()
        values -= Ridge(features, np.ones(features.shape[1], bool), weights).fitted(values)
    must_keep = len(encoder.columns) == 1 or not may_shut_out
    room = _MAX_TEXT_VALUES // (len(dataset.train) * len(encoder.texts))
    folds, embedder = cross_fitting_folds(rows), None
    if dataset.text_backbone:
        embedder = cast(TextEmbedder, unpacked(dataset.text_backbone.content))
        embedder.remember(dataset.text_backbone.embeddings)

    fitted, cross_fitted = {}, {}
    for column in encoder.texts:
        own: Any = column.encoder
        present, texts = own.present_texts(rows.x, column)
        embeddings = None
        if embedder and texts:
            embeddings = embedder.embedded(texts)
            centre = embeddings.mean(axis=0)
            embeddings -= centre
            scale = _EMBEDDING_LENGTH / np.sqrt(np.square(embeddings).sum(axis=1).mean() + 1e-6)
        own_rows = values[present], weights[present], folds[present]
        targets = Targets(*own_rows, are_few, must_keep, room, embeddings)
        learned = own.type.learn(texts, column.state, targets) if texts else Learned(column.state)
        if embeddings is not None and learned.uses_embeddings:
            scaling = {"centre": centre.tolist(), "scale": float(scale)}
            column = replace(column, embedder=embedder, embedding=scaling)
        if column.state and learned.state is None:
            # Its measure is 0 from now on, which must not look unusual.
            column = replace(column, centre=0.0)
        column = replace(own.with_state(column, learned.state), note=learned.note)
        if learned.rows is not None and learned.held_out is not None:
            cross_fitted[column.name] = sample[present[learned.rows]], learned.held_out
            column = replace(column, cross_fitted_width=learned.held_out.shape[1])
        fitted[column.name] = column
    return TableEncoder([fitted.get(each.name, each) for each in encoder.columns]), cross_fitted


def with_prototypes(encoder: TableEncoder, rows: Rows, features: np.ndarray) -> TableEncoder:
    """Adds to each text column the mean features of groups of similar rows.

    They stand in for the training texts as the baseline of explanations, and in an update.
    """
    fitted = {}
    sample = np.arange(len(rows))[:: len(rows) // _MAX_PROTOTYPE_ROWS + 1]
    classes = rows.y[sample] if rows.y.dtype.kind == "i" else np.zeros(len(sample), int)
    for column in encoder.texts:
        x = features[np.ix_(sample, encoder.positions(column.name))]
        order = np.lexsort((x[:, 0], classes))
        groups = [
            group
            for own in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)
            if len(own) >= _MIN_PROTOTYPE_ROWS
            for group in np.array_split(own, _group_count(len(own), len(sample)))
        ]
        means = np.array([x[group].mean(axis=0) for group in groups or [order]], "float16")
        if column.prototypes:  # of an earlier fit, whose texts must not be forgotten
            earlier = from_text(column.prototypes)["arr_0"]
            means = np.concatenate([earlier, means[:: len(earlier) // (2 * _MAX_PROTOTYPES) + 1]])
        fitted[column.name] = replace(column, prototypes=as_text(means))
    return TableEncoder([fitted.get(each.name, each) for each in encoder.columns])


def with_new_texts(encoder: TableEncoder, rows: Rows) -> TableEncoder:
    """Returns an encoder to which these rows' texts are familiar. Its features are unchanged."""

    def updated(column: ColumnEncoding) -> ColumnEncoding:
        if not (isinstance(own := column.encoder, CustomEncoder) and own.is_free_text):
            return column
        texts = own.present_texts(take(rows.x, slice(_MAX_ROWS)), column)[1]
        return replace(column, state=own.type.updated(texts, column.state))

    return TableEncoder(list(map(updated, encoder.columns)))


def text_notes(encoder: Any) -> list[str]:
    """Says what held-out rows decided about each text column."""
    columns = encoder.texts if isinstance(encoder, TableEncoder) else ()
    return [column.note.format(repr(column.name)) for column in columns if column.note]


def _group_count(rows: int, of: int) -> int:
    return max(min(rows // _MIN_PROTOTYPE_ROWS, _MAX_PROTOTYPES * rows // of), 1)
