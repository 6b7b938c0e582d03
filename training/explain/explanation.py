"""What `lbd explain` shows, and a run keeps."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from keras_lbd.models.predictor import Predictor
from keras_lbd.training.dataset import Rows
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.explain.alike import alike_warnings
from keras_lbd.training.explain.columns import Columns
from keras_lbd.training.explain.importance import Scored, permutation_importance
from keras_lbd.training.explain.slices import slice_warnings, slices_of

_SLICED_COLUMNS = 5
_CLEAR = 2  # standard errors above 0, from which a column is taken to matter


def explain(
    model: Predictor, rows: Rows, targets: Sequence[Scored], predictions: Sequence[Any], effort: int
) -> dict[str, Any]:
    """Gives JSON values, with the columns in order of their importance.

    Args:
        rows: Labelled rows that the model was not trained on.
        targets, predictions: Each output's part of those rows.
        effort: Bounds the time, at about half a second for each unit.
    """
    columns, heads = Columns(model), heads_of(model)
    importance, errors, used = permutation_importance(columns, rows, targets, effort)
    order = np.argsort(-importance, kind="stable")
    names, cells = [columns.names[index] for index in order], columns.cells(rows.x)
    important = [columns.names[i] for i in order if importance[i] > _CLEAR * errors[i]]
    sliced = {name: cells[name] for name in (important or names[:1])[:_SLICED_COLUMNS]}
    slices = slices_of(sliced, heads, targets, predictions, rows.weights)
    return {
        "importance": dict(zip(names, importance[order].tolist(), strict=True)),
        "standard_error": dict(zip(names, errors[order].tolist(), strict=True)),
        "measure": "relative error" if targets[1:] else targets[0].metrics.ERROR,
        "rows": used,
        "slices": list(map(asdict, slices)),
        "alike": alike_warnings(cells, important),
        "warnings": slice_warnings(slices, heads, rows.weights),
    }
