"""Active learning: which rows to label next, and which labels to check."""

import hashlib
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from keras_lbd.models.ensemble import Model
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.predictions import (
    ClassPrediction,
    Familiarity,
    Mixture,
    binary_probabilities,
    components_of,
)
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.data.dataset import Inputs, take
from keras_lbd.training.data.new_rows import NewRows
from keras_lbd.training.data.tables import schema as words
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.heads import Head, heads_of, targets_of
from keras_lbd.training.evaluation.metrics import format_number

REASON = "selected_because"
MAX_ROWS = 10_000

_MAX_DIMENSIONS, _ITERATIONS = 32, 10

# The shortlist has so many rows for each that is wanted.
_POOL_FOR_CLASSES, _POOL_FOR_NUMBERS = 5, 10
_LABELLED = 1e6  # is taken off the score of a row that has its label, so that it comes last
_log = logging.getLogger(__name__)


class Acquisition(NamedTuple):
    """A score for each row, highest first, and a function that gives one row's reason in words."""

    scores: np.ndarray
    reason: Callable[[int], str]


def margin_score(head: Head, prediction: Any) -> Acquisition:
    """Scores rows by how close their two likeliest classes are, or by their epistemic std."""
    if not isinstance(prediction, ClassPrediction):
        mean, spread = prediction.mean, prediction.epistemic_std
        # As a share of the target's own spread, so that several targets can be weighed.
        scores = _standardised(prediction)["epistemic_std"] / head.calibration.target_std
        return Acquisition(
            scores,
            lambda i: (
                f"the networks disagree: {format_number(mean[i])} ± {format_number(spread[i])}"
            ),
        )
    probabilities = _probabilities(head, prediction)
    likeliest = np.argsort(-probabilities, axis=1)[:, :2]
    first, second = np.take_along_axis(probabilities, likeliest, axis=1).T

    def reason(row: int) -> str:
        named = (
            f"{head.class_names[each]} ({probabilities[row, each]:.0%})" for each in likeliest[row]
        )
        return "between " + " and ".join(named)

    return Acquisition(1 - (first.astype("float64") - second), reason)


def label_error_score(head: Head, prediction: Any, y: np.ndarray) -> Acquisition:
    """Scores rows by the log of how much likelier the prediction is than the label."""
    if not isinstance(prediction, ClassPrediction):
        moments, mean = _standardised(prediction), prediction.mean
        standardised = prediction.target.standardise_array(y)
        errors = np.abs(prediction.family.score_of(standardised, moments["mean"], moments["std"]))
        return Acquisition(
            errors**2 / 2,
            lambda i: (
                f"labelled {format_number(y[i])}, which is {errors[i]:.1f} standard deviations "
                f"from the model's {format_number(mean[i])}"
            ),
        )
    probs, rows, names = (
        _probabilities(head, prediction),
        np.arange(len(y)),
        head.class_names,
    )
    others = probs.copy()
    others[rows, y] = -1
    best_other = others.argmax(axis=1)
    return Acquisition(
        np.log(probs[rows, best_other] + 1e-30) - np.log(probs[rows, y] + 1e-30),
        lambda i: (
            f"labelled {names[y[i]]} ({probs[i, y[i]]:.0%}), and it looks like "
            f"{names[best_other[i]]} ({probs[i, best_other[i]]:.0%})"
        ),
    )


def combine_targets(
    heads: Sequence[Head], acquisitions: Sequence[Acquisition], combine: Any
) -> Acquisition:
    """Combines the targets' scores, and returns the reason of the one whose score is highest."""
    scores = np.nan_to_num(
        np.stack([acquisition.scores for acquisition in acquisitions]), nan=-np.inf
    )

    def reason(row: int) -> str:
        worst = scores[:, row].argmax()
        return (f"{heads[worst].name}: " if len(heads) > 1 else "") + acquisitions[worst].reason(
            row
        )

    return Acquisition(combine(scores, axis=0), reason)


def _probabilities(head: Head, prediction: ClassPrediction) -> np.ndarray:
    mean = prediction.mean
    return np.asarray(binary_probabilities(mean)) if head.likelihood.has_labels else mean


def _standardised(prediction: Any) -> dict[str, np.ndarray]:
    components = components_of(prediction)
    mixture = Mixture(components.locations.T, components.scales.T, TargetScale(), components.family)
    return {name: np.asarray(values) for name, values in mixture.moments().items()}


def check_count(count: Any) -> None:
    """Refuses a count of rows that is none, or more than anyone labels at once."""
    is_whole = isinstance(count, int | np.integer) and not isinstance(count, bool)
    if not (is_whole and 1 <= count <= MAX_ROWS):
        raise UserError(f"--count must be from 1 to {MAX_ROWS:,}; got {count!r}.")


def has_label(cells: pd.DataFrame, schema: Schema | None) -> np.ndarray:
    """Says of each row whether all its targets are filled in."""
    if schema is None:
        return np.zeros(len(cells), bool)
    gaps = ["", *words.MISSING_WORDS, *words.PLACEHOLDER_WORDS, *map(str.lower, schema.missing)]
    columns = {name_key(name): column for name, column in cells.items()}
    is_filled = np.ones(len(cells), bool)
    for part in schema.targets:
        column = columns.get(name_key(part.target), pd.Series(None, cells.index))
        text = column.astype(str).str.strip().str.lower()
        is_class = text.isin([name.lower() for name in part.class_names])  # one may be "unknown"
        is_filled &= (column.notna() & (is_class | ~text.isin(gaps))).to_numpy()
    return is_filled


class TopK:
    """Keeps the `size` rows with the highest scores, and of rows with one key only the first.

    Attributes:
        cells: The rows' own cells, best first.
        notes: Each one's `score`, `key`, and whatever else was said of it.
        features: Where each lies, as the network sees it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.cells = self.notes = pd.DataFrame()
        self.features = np.empty((0, 0), "float32")

    def contenders(self, scores: np.ndarray) -> np.ndarray:
        """Returns the positions of the rows that might stay, so that only they are described."""
        if len(self.notes) < self._size:
            return np.arange(len(scores))
        return np.flatnonzero(scores > self.notes["score"].iloc[-1])

    def add(self, cells: pd.DataFrame, notes: pd.DataFrame, features: np.ndarray) -> None:
        """Takes more rows."""
        if len(self.notes):
            cells = pd.concat([self.cells, cells])
            notes = pd.concat([self.notes, notes], ignore_index=True)
            features = np.concatenate([self.features, features])
        distinct = notes.drop_duplicates("key")
        best = distinct.sort_values("score", ascending=False, kind="stable").index[: self._size]
        self.cells, self.features = cells.iloc[best], features[best]
        self.notes = notes.iloc[best].reset_index(drop=True)


def diverse_subset(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Clusters rows that come best first, and picks the most central row of each cluster.

    Returns:
        The positions of `count` rows, in order, and how many rows each stands for.
    """
    # scikit-learn is slow to import, and predicting has no use for it.
    from sklearn.cluster import KMeans, kmeans_plusplus
    from sklearn.decomposition import PCA
    from sklearn.exceptions import ConvergenceWarning

    if len(features) <= count:
        return np.arange(len(features)), np.ones(len(features), int)
    points = np.nan_to_num(features, posinf=0, neginf=0).astype("float64")
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        np.errstate(all="ignore"),
    ):
        if min(points.shape) > _MAX_DIMENSIONS:
            points = PCA(_MAX_DIMENSIONS, random_state=0).fit_transform(points)
        start, _ = kmeans_plusplus(points, count, random_state=0, n_local_trials=2)
        clusters = KMeans(count, init=start, n_init=1, max_iter=_ITERATIONS).fit(points)
    offsets = np.linalg.norm(points - clusters.cluster_centers_[clusters.labels_], axis=1)
    central_first = np.argsort(offsets.round(9), kind="stable")
    _, firsts, sizes = np.unique(clusters.labels_[central_first], True, return_counts=True)
    stands_for = np.zeros(len(points), int)
    stands_for[central_first[firsts]] = sizes
    # A network may see fewer distinct rows than are wanted.
    stands_for[np.flatnonzero(stands_for == 0)[: count - len(sizes)]] = 1
    return np.flatnonzero(stands_for), stands_for[stands_for > 0]


def rows_to_label(model: Model, new: NewRows, count: int) -> pd.DataFrame:
    """Shortlists the most uncertain distinct rows, and picks `count` that differ."""
    heads, start = _checked_heads(model), 0
    has_classes = all(head.class_names for head in heads)
    shortlist = TopK(count * (_POOL_FOR_CLASSES if has_classes else _POOL_FOR_NUMBERS))
    for cells, x in new.chunks():
        parts, features = _predict(model, x)
        acquisition = combine_targets(heads, list(map(margin_score, heads, parts)), np.mean)
        is_labelled = has_label(cells, new.spec.schema)
        scores = acquisition.scores - _LABELLED * is_labelled
        if len(rows := shortlist.contenders(scores)):
            notes = _notes(acquisition, parts[0], rows).assign(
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
    chosen, sizes = diverse_subset(shortlist.features[:candidates], count)
    notes = shortlist.notes.iloc[chosen]
    cluster_notes = [
        f"; stands for {size:,} unsure rows like it" if size > 1 else "" for size in sizes
    ]
    return _output_rows(
        shortlist.cells.iloc[chosen], notes.assign(reason=notes["reason"] + cluster_notes)
    )


def labels_to_check(model: Model, new: NewRows, count: int) -> pd.DataFrame:
    """Lists the `count` rows whose labels the model believes least, worst first."""
    heads, shortlist = _checked_heads(model), TopK(count)
    for cells, places, labelled in new.labelled_chunks():
        parts, features = _predict(model, labelled.x)
        by_target = list(map(label_error_score, heads, parts, targets_of(model, labelled.y)))
        acquisition = combine_targets(heads, by_target, np.max)
        if len(rows := shortlist.contenders(acquisition.scores)):
            notes = _notes(acquisition, parts[0], rows)
            notes = notes.assign(score=acquisition.scores[rows], row=places[rows], key=places[rows])
            shortlist.add(cells.iloc[rows], notes, features[rows, :0])
    if not len(shortlist.notes):
        raise UserError("--wrong-labels needs rows with labels, and none of these has one.")
    return _output_rows(shortlist.cells, shortlist.notes)


def _checked_heads(model: Model) -> list[Head]:
    if not all(part.is_single_target for part in model.likelihood.parts()):
        raise UserError(
            "`lbd select` is for a classifier or regressor with one answer for each row and "
            "target, which this model is not."
        )
    return heads_of(model)


def _predict(model: Model, x: Inputs) -> tuple[list[Any], np.ndarray]:
    with as_user_error():
        prediction, features = model.predictor.predict_with_features(x)
    return model.likelihood.split(prediction), features


def _notes(acquisition: Acquisition, familiarity: Familiarity, rows: np.ndarray) -> pd.DataFrame:
    reasons = pd.Series(map(acquisition.reason, rows), dtype=str)
    if familiarity.unfamiliar is not None:
        reasons += np.where(familiarity.unfamiliar[rows], "; unlike the training rows", "")
    return pd.DataFrame({"reason": reasons})


def _keys(model: Model, x: Any) -> list[bytes]:
    """Returns equal rows equal keys.

    A table's are encoded first, so spelling makes no difference.
    """
    inputs = np.asarray(model.encoder.encode(x) if isinstance(model.encoder, TableEncoder) else x)
    # Adding 0 turns -0.0 into 0.0, whose bytes differ.
    return [hashlib.sha256(row + 0).digest() for row in np.ascontiguousarray(inputs)]


def _output_rows(cells: pd.DataFrame, notes: pd.DataFrame) -> pd.DataFrame:
    return join_outputs(cells, {"row": notes["row"].to_numpy(), REASON: notes["reason"].to_numpy()})
