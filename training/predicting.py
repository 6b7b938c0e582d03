"""A stored model's answers for new rows, as `lbd predict` and `lbd evaluate` give them."""

import logging
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.batches import rows_per_batch
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.recommending import MOST_RECOMMENDED, Recommender, top_unseen
from keras_lbd.training import new_rows
from keras_lbd.training.data.tables.options import TableOptions
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.advice import coverage_warnings
from keras_lbd.training.evaluation.scoring import Scores
from keras_lbd.training.files import replacing
from keras_lbd.training.tasks import task_of
from keras_lbd.training.tasks.segmentation import Segmentation, labelled_maps

_DEFAULT_TOP = 10
_log = logging.getLogger(__name__)


def predicted_chunks(
    model: Predictor, data: Any, options: TableOptions, top: int | None = None
) -> Iterator[pd.DataFrame]:
    """The rows of `TrainedModel.predict`, a few thousand at a time."""
    if isinstance(model, Recommender):
        yield from _recommendations(model, data, options, _DEFAULT_TOP if top is None else top)
        return
    if top is not None:
        raise UserError("--top is for the recommender. Leave it out.")
    for cells, x in new_rows.input_chunks(model, data, options):
        with as_user_error():
            outputs = task_of(model).outputs(model, x)
        yield join_outputs(cells, outputs)


def write_maps(model: Predictor, data: Any, path: Path) -> int:
    """Writes a segmenter's answer for every pixel as an `.npz`. Returns the number of images."""
    if not isinstance(task_of(model), Segmentation):
        raise UserError("Only a segmenter writes an .npz. End --output in .csv, .tsv or .parquet.")
    if not path.parent.is_dir() or (path.exists() and not _holds_maps(path)):
        raise UserError(
            f"{str(path)!r} holds something else, or its folder does not exist. Choose another "
            "--output."
        )
    cells, x = new_rows.read_arrays(model, data)
    with as_user_error():
        maps = labelled_maps(model, x)
    with replacing(path) as draft, draft.open("wb") as file:
        names = {"filename": cells["file"].to_numpy(str)} if "file" in cells else {}
        np.savez(file, allow_pickle=False, **maps, **names)
    return len(x)


def evaluate(
    model: Predictor, data: Any, options: TableOptions
) -> tuple[Scores, tuple[str, ...], list[str]]:
    """The scores on labelled rows, with notes on the rows and warnings."""
    rows, notes = new_rows.scored_rows(model, data, options)
    with as_user_error():
        scores = task_of(model).score(model, rows)
    return scores, notes, coverage_warnings(scores, len(rows), model.calibration.level)


def _recommendations(
    model: Recommender, data: Any, options: TableOptions, top: int
) -> Iterator[pd.DataFrame]:
    """A row for each user and recommended item, with the user's uncertainty."""
    if not 1 <= top <= MOST_RECOMMENDED:
        raise UserError(f"--top must be from 1 to {MOST_RECOMMENDED}; got {top}.")
    users, x, notes = new_rows.read_users(model, data, options)
    known_items = np.diff(x.indptr)
    if blind := np.count_nonzero(known_items == 0):
        notes += (f"Users with no known item all get the same list: {blind:,} of {len(users):,}.",)
    for note in notes:
        _log.warning(note)
    about, step = model.metadata, rows_per_batch(x.shape[1])
    ids = np.array(about["items"], object)
    for start in range(0, len(users), step):
        seen = x[start : start + step].toarray()
        prediction = model.predict_distribution(seen)
        items, scores = (np.asarray(v)[:, :top] for v in top_unseen(prediction.mean, seen).values())
        row, place = np.nonzero(items >= 0)
        pairs = {
            about["user_column"]: users[start + row],
            about["item_column"]: ids[items[row, place]],
        }
        outputs = {"rank": place + 1, "probability": scores[row, place]}
        outputs |= {
            name: getattr(prediction, name)[row] for name in ("entropy", "mutual_information")
        }
        outputs["known_items"] = known_items[start + row]
        yield join_outputs(pd.DataFrame(pairs), outputs)


def _holds_maps(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"prediction.npy", "mutual_information.npy"} <= set(archive.namelist())
    return False
