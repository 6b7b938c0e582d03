"""The columns that moved each row's answer most, by their Shapley values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_lbd.models.predictor import Predictor
from keras_lbd.training.dataset import Inputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.explain import shapley
from keras_lbd.training.explain.columns import Columns


def reason_columns(
    model: Predictor, x: Inputs, predictions: Sequence[Any], count: int
) -> dict[str, np.ndarray]:
    """Gives `reason_1`, `reason_2`, ... for each output. They explain the likeliest class."""
    columns, heads = Columns(model), heads_of(model)
    if (background := model._plain.background) is None:
        raise UserError(
            "This model keeps no usual values to explain its answers against. Train it again, or "
            "for a model of your own, call `calibrate`."
        )
    classes = [
        shapley.likeliest_class(prediction.mean) if head.class_names else None
        for head, prediction in zip(heads, predictions, strict=True)
    ]
    values = shapley.shapley_values(columns.networks(), columns.features(x), background, classes)
    described, read = columns.described(), columns.values(x)

    def describe_cell(row: int, column: int) -> str:
        text = x[columns.names[column]][row] if isinstance(x, dict) else ""
        return shapley.cell_text(described[column], read[row, column], text)

    reasons: dict[str, np.ndarray] = {}
    for head, own, explained in zip(heads, values, classes, strict=True):
        sentences = shapley.reason_sentences(own, count, describe_cell, head.class_names, explained)
        reasons |= head.with_names(sentences)
    return reasons
