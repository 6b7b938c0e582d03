"""A stored model's answers for new rows, as `lbd predict` and `lbd evaluate` give them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.asking import input_shape_of, inspect
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.analysis.explain import Columns
from keras_lbd.training.config.options import PredictOptions, TableOptions
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.evaluation.metrics import Scores
from keras_lbd.training.evaluation.unfamiliar import Tally, flagged_share
from keras_lbd.training.files import check_replaceable, replacing_output
from keras_lbd.training.tasks import task_of


def predicted_chunks(
    model: Predictor, data: Any, options: TableOptions, question: PredictOptions, tally: Tally
) -> Iterator[pd.DataFrame]:
    """Gives the rows of `TrainedModel.predict`, a few thousand at a time, and tallies them."""
    task = task_of(model)
    question.refuse_all_but(*task.takes)
    return task.answers(model, new_rows_for(model, data, options), question, tally)


def write_maps(
    model: Predictor, data: Any, path: Path, question: PredictOptions, tally: Tally
) -> int:
    """Writes a segmenter's answer for every pixel as an `.npz`. Returns the number of images."""
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {str(path)!r}. Name a file in a folder that exists.")
    check_replaceable(path, "maps")
    question.refuse_all_but()
    new, samples = new_rows_for(model, data, TableOptions()), question.samples or DEFAULT_SAMPLES
    maps = task_of(model).maps(model, new, samples, tally)
    with replacing_output(path, "maps") as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **maps)
    return len(maps["prediction"])


def evaluate(
    model: Predictor, data: Any, options: TableOptions, tally: Tally
) -> tuple[Scores, tuple[str, ...], list[str]]:
    """The scores on labelled rows, with notes on the rows and warnings."""
    rows, notes = _labelled(model, data, options)
    with as_user_error():
        scores = task_of(model).score(model, rows)
        if model.novelty:
            tally.add(familiarity := inspect(model, rows.x).familiarity)
            scores.metrics.update(flagged_share(familiarity))
    return scores, notes, task_of(model).coverage_warnings(model, scores, rows)


def explain(model: Predictor, data: Any, options: TableOptions) -> tuple[dict[str, Any], Notes]:
    """Measures which columns matter on labelled rows, and gives notes on the rows too."""
    Columns(model)  # refuses a model that has none, before any row is read
    rows, notes = _labelled(model, data, options)
    with as_user_error():
        return task_of(model).explain(model, rows), notes


def select(
    model: Predictor, data: Any, options: TableOptions, count: int, wrong_labels: bool
) -> pd.DataFrame:
    """Gives the rows of `lbd select`."""
    # Its clustering is slow to import, and prediction has no use for it.
    from keras_lbd.training.analysis.active_learning import labels_to_check, rows_to_label

    choose = labels_to_check if wrong_labels else rows_to_label
    return choose(model, new_rows_for(model, data, options), count)


def new_rows_for(model: Predictor, data: Any, options: TableOptions) -> NewRows:
    """Pairs the user's data with what the model knows of how to read it."""
    return NewRows(data, options, model.metadata, input_shape_of(model))


def _labelled(model: Predictor, data: Any, options: TableOptions) -> tuple[Rows, Notes]:
    new = new_rows_for(model, data, options)
    if "task" not in model.metadata:  # a user's own
        if model.likelihood.parts()[1:] or not model.likelihood.has_one_answer:
            raise UserError("This model was not trained by `lbd train`. Use its own `evaluate`.")
        names = list(map(str, heads_of(model)[0].class_names))
        new = replace(new, about=new.about | {"class_names": names})
    return task_of(model).read_scored(model, new)
