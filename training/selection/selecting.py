"""Reads a pool of rows once, and gives those to label or to check."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.asking import sketch
from keras_lbd.models.inference.results import Familiarity
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.serving.table_encoder import TableEncoder
from keras_lbd.training.data.new_rows import NewRows
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.dataset import Inputs, take
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.heads import Head, heads_of, targets_of
from keras_lbd.training.selection.doubts import Doubt, over_targets, suspicion, unsureness
from keras_lbd.training.selection.files import REASON, has_label
from keras_lbd.training.selection.shortlist import Shortlist
from keras_lbd.training.selection.spreading import spread_out

# The shortlist has so many rows for each that is wanted.
_FOR_CLASSES, _FOR_NUMBERS = 5, 10
_LABELLED = 1e6  # is taken off the score of a row that has its label, so that it comes last
_log = logging.getLogger(__name__)


def rows_to_label(model: Predictor, new: NewRows, count: int) -> pd.DataFrame:
    """Shortlists the most uncertain distinct rows, and picks `count` that differ."""
    heads, start = _checked_heads(model), 0
    has_classes = all(head.class_names for head in heads)
    shortlist = Shortlist(count * (_FOR_CLASSES if has_classes else _FOR_NUMBERS))
    for cells, x in new.chunks():
        parts, features = _sketched(model, x)
        doubt = over_targets(heads, list(map(unsureness, heads, parts)), np.mean)
        is_labelled = has_label(cells, model.metadata)
        scores = doubt.scores - _LABELLED * is_labelled
        if len(rows := shortlist.contenders(scores)):
            notes = _notes(doubt, parts[0], rows).assign(
                score=scores[rows],
                row=start + rows,
                key=_keys(model, take(x, rows)),
                is_labelled=is_labelled[rows],
            )
            shortlist.add(cells.iloc[rows], notes, features[rows])
        start += len(cells)

    # A pool that is labelled throughout is one for trying the method out.
    candidates = int((~shortlist.notes["is_labelled"]).sum()) or len(shortlist.notes)
    if candidates < count:
        _log.warning(f"There are only {candidates:,} distinct rows to label, so all are chosen.")
    chosen, sizes = spread_out(shortlist.features[:candidates], count)
    notes = shortlist.notes.iloc[chosen]
    alike = [f"; stands for {size:,} unsure rows like it" if size > 1 else "" for size in sizes]
    return _written(shortlist.cells.iloc[chosen], notes.assign(reason=notes["reason"] + alike))


def labels_to_check(model: Predictor, new: NewRows, count: int) -> pd.DataFrame:
    """Lists the `count` rows whose labels the model believes least, worst first."""
    heads, shortlist = _checked_heads(model), Shortlist(count)
    names = [str(name) for name in heads[0].class_names]  # a user's own model may have none
    new = replace(new, about={"class_names": names} | new.about)
    for cells, places, labelled in new.labelled_chunks():
        parts, features = _sketched(model, labelled.x)
        suspicions = list(map(suspicion, heads, parts, targets_of(model, labelled.y)))
        doubt = over_targets(heads, suspicions, np.max)
        if len(rows := shortlist.contenders(doubt.scores)):
            notes = _notes(doubt, parts[0], rows)
            notes = notes.assign(score=doubt.scores[rows], row=places[rows], key=places[rows])
            shortlist.add(cells.iloc[rows], notes, features[rows, :0])
    if not len(shortlist.notes):
        raise UserError("--wrong-labels needs rows with labels, and none of these has one.")
    return _written(shortlist.cells, shortlist.notes)


def _checked_heads(model: Predictor) -> list[Head]:
    if not all(part.has_one_answer for part in model.likelihood.parts()):
        raise UserError(
            "`lbd select` is for a classifier or regressor with one answer for each row and "
            "target, which this model is not."
        )
    return heads_of(model)


def _sketched(model: Predictor, x: Inputs) -> tuple[list[Any], np.ndarray]:
    with as_user_error():
        prediction, features = sketch(model, x)
    return model.likelihood.split(prediction), features


def _notes(doubt: Doubt, judged: Familiarity, rows: np.ndarray) -> pd.DataFrame:
    reasons = pd.Series(map(doubt.words, rows), dtype=str)
    if judged.unfamiliar is not None:
        reasons += np.where(judged.unfamiliar[rows], "; unlike the training rows", "")
    return pd.DataFrame({"reason": reasons})


def _keys(model: Predictor, x: Any) -> list[bytes]:
    """Gives equal rows equal keys. A table's are encoded first, so spelling makes no difference."""
    inputs = np.asarray(model.encoder.encode(x) if isinstance(model.encoder, TableEncoder) else x)
    # Adding 0 turns -0.0 into 0.0, whose bytes differ.
    return [hashlib.sha256(row + 0).digest() for row in np.ascontiguousarray(inputs)]


def _written(cells: pd.DataFrame, notes: pd.DataFrame) -> pd.DataFrame:
    return join_outputs(cells, {"row": notes["row"].to_numpy(), REASON: notes["reason"].to_numpy()})
