"""Explains a model by its columns: permutation importance, error by slice, and per-row reasons."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.models.ensemble import Model
from keras_lbd.models.posthoc.attribution import ByColumn, features_by_column, networks_by_column
from keras_lbd.models.predictions import binary_probabilities
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.tabular.vocabulary import gap_code
from keras_lbd.training.analysis import shapley
from keras_lbd.training.analysis.shapley import format_number
from keras_lbd.training.analysis.slices import MAX_NAMED, Outcomes, mean_of, weak_slices
from keras_lbd.training.data.dataset import Inputs, Rows, take
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.diagnostics import SUBSET_SIGNIFICANCE, falls_short
from keras_lbd.training.evaluation.heads import Head, heads_of
from keras_lbd.training.evaluation.metrics import Weights, effective_rows

MAX_ARRAY_FEATURES = 255  # an array with more is taken for an image

_COLLINEAR_SHARE = 0.81  # of one column's variance that another explains: a correlation of 0.9
_ROWS_PER_LEVEL = 10  # with fewer, levels match any column by chance
_MAX_ROWS, _MAX_CATEGORIES, _MAX_PAIRS = 2000, 100, 5

_CHUNK_VALUES = 2**24  # rows x columns x shuffles x units, in memory at a time
_MIN_CHUNK_ROWS, _MAX_SHUFFLES = 50, 5

_MAX_LEVELS, _QUANTILES = 12, 4
_MIN_NAMED_ROWS = 3  # a rarer category may identify a person, and slices go on the card

_SLICED_COLUMNS, _SEARCHED_COLUMNS = 5, 50
_MIN_STANDARD_ERRORS = 2  # by which a column's importance must exceed 0 for it to matter


@dataclass(frozen=True)
class Cells:
    """One column of some rows.

    Attributes:
        shown: The cells as they were read: numbers with NaN for missing, or else text.
        order: A number that ranks each cell. A category has none.
        is_free_text: Whether the numbers are the shares of texts that are rare n-grams.
    """

    shown: np.ndarray
    order: np.ndarray | None
    keeps_case: bool = False
    is_free_text: bool = False

    def levels(self) -> pd.Series:
        """Returns a category's cells in one spelling for each level."""
        return pd.Series(self.shown) if self.keeps_case else pd.Series(self.shown).str.lower()

    def text(self, row: int) -> str:
        """Returns one cell as text."""
        cell = self.shown[row]
        if isinstance(cell, str):
            return cell or "missing"
        if self.is_free_text and not np.isnan(cell):
            return f"{cell:.0%} rare"
        return "missing" if np.isnan(cell) else format_number(cell)


@dataclass(frozen=True)
class Scored:
    """One output's true values, and the module of metrics that scores it."""

    y: np.ndarray
    metrics: ModuleType

    def losses(self, rows: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Scores `(..., rows, outputs)` answers for the chosen rows."""
        if self.y.dtype.kind == "i" and answers.shape[-1] == 1:
            answers = np.asarray(binary_probabilities(answers))
        y = np.broadcast_to(self.y[rows], answers.shape[:-1])
        return self.metrics.losses(y.ravel(), answers.reshape(y.size, -1)).reshape(y.shape)


@dataclass(frozen=True)
class Slice:
    """The rows with one value or range of a column.

    Attributes:
        metrics: Their error and coverage.
        recall: The recall of each class that they have.
    """

    column: str
    value: str
    rows: int
    metrics: dict[str, float]
    recall: dict[str, float] = field(default_factory=dict)


class Columns:
    """A model's inputs seen as named columns, whether it takes a table or an array.

    Attributes:
        names: The user's names, or `feature 0`, `feature 1`, ... for an array.
        owners: For each encoded feature, the number of its column.
    """

    def __init__(self, model: Model) -> None:
        if not has_columns(model):
            raise UserError(
                "Only a classifier or regressor of tables, or of flat rows with up to "
                f"{MAX_ARRAY_FEATURES} features, has columns to explain it by."
            )
        self._model, self._table = model, None
        if isinstance(model.encoder, TableEncoder):
            self._table = model.encoder
            self.names = [column.name for column in self._table.read_order]
            self.owners = self._table.owners()
        else:
            self.owners = np.arange(model.predictor.row_shape[0])
            self.names = [f"feature {index}" for index in self.owners]

    def networks(self) -> list[ByColumn]:
        """Returns each member network, split into one additive term for each column."""
        return networks_by_column(self._model, features_by_column(self.owners))

    def features(self, x: Inputs) -> np.ndarray:
        """Encodes the rows as the networks take them."""
        encoder = self._model.encoder
        return np.asarray(encoder.encode(x) if encoder else x, "float32")

    def described(self) -> list[dict[str, Any]]:
        """Describes each column as `shapley.format_cell` takes it, in JSON values."""
        if self._table is None:
            return [{"name": name, "display": "number"} for name in self.names]
        return [
            {"name": column.name, "display": column.encoder.display}
            | ({"gap_code": gap_code(column)} if column.encoder.has_levels else {})
            for column in self._table.read_order
        ]

    def values(self, x: Inputs) -> np.ndarray:
        """Returns `(rows, columns)` of what the model reads: numbers, and the codes of levels."""
        if self._table is None:
            return np.asarray(x, "float64")
        values = self._table.read(x, cell_features=False)  # type: ignore[arg-type]
        return np.hstack([values.numbers, values.codes])

    def cells(self, x: Inputs) -> dict[str, Cells]:
        """Returns each column's cells."""
        if self._table is None:
            each = zip(self.names, np.asarray(x, "float64").T, strict=True)
            return {name: Cells(cells, cells) for name, cells in each}
        names = (column.name for column in self._table.measured)
        orders = dict(zip(names, self.values(x).T, strict=False))
        cells = {}
        for column in self._table.read_order:
            order = orders.get(column.name)
            # Slices are stored with the run, so they must not quote a custom type's text.
            shown = orders[column.name] if column.encoder.is_summary else x[column.name]
            cells[column.name] = Cells(shown, order, column.keeps_case, column.encoder.is_free_text)
        return cells


def has_columns(model: Model) -> bool:
    """Returns whether the model takes a table or a short flat row, and has one answer a row."""
    shape = model.predictor.row_shape
    is_flat = len(shape) == 1 and (shape[0] or np.inf) <= MAX_ARRAY_FEATURES
    is_flat = is_flat and model.predictor.input_specs.dtype.is_floating
    is_plain = all(part.is_single_target for part in model.likelihood.parts())
    return is_plain and (isinstance(model.encoder, TableEncoder) or is_flat)


def explain(
    model: Model, rows: Rows, targets: Sequence[Scored], predictions: Sequence[Any], effort: int
) -> dict[str, Any]:
    """Returns the columns' importance, the slices' scores and any warnings, as JSON values.

    Args:
        rows: Labelled rows that the model was not trained on.
        targets, predictions: Each output's part of those rows.
        effort: Bounds the time, at about half a second for each unit.
    """
    columns, heads = Columns(model), heads_of(model)
    importance, errors, used = permutation_importance(columns, rows, targets, effort)
    order = np.argsort(-importance, kind="stable")
    names, cells = [columns.names[index] for index in order], columns.cells(rows.x)
    important = [
        columns.names[i] for i in order if importance[i] > _MIN_STANDARD_ERRORS * errors[i]
    ]
    outcomes = list(map(_outcomes, heads, targets, predictions))
    # A model can be weak along a column that it makes no use of, so those are searched too.
    masks = [
        (name, value, mask)
        for name in dict.fromkeys([*important[:_SLICED_COLUMNS], *names[:_SEARCHED_COLUMNS]])
        for value, mask in _slice_masks(cells[name])
        if mask.any()
    ]
    weak, weak_columns = weak_slices(masks, outcomes, rows.weights)
    leading = (important or names[:1])[:_SLICED_COLUMNS]
    slices = [
        _score_slice(name, value, mask, outcomes, rows.weights)
        for name, value, mask in masks
        if name in leading or name in weak_columns
    ]
    short = slice_warnings([x for x in slices if x.column in leading], heads, rows.weights)
    return {
        "importance": dict(zip(names, importance[order].tolist(), strict=True)),
        "standard_error": dict(zip(names, errors[order].tolist(), strict=True)),
        "measure": "relative error" if len(targets) > 1 else targets[0].metrics.ERROR,
        "rows": used,
        "slices": list(map(asdict, slices)),
        "alike": collinearity_warnings(cells, important),
        "weak": weak,
        "warnings": [*short, *weak],
    }


def reason_columns(
    model: Model, x: Inputs, predictions: Sequence[Any], count: int
) -> dict[str, np.ndarray]:
    """Returns `reason_1`, `reason_2`, ... for each output. They explain the likeliest class."""
    columns, heads = Columns(model), heads_of(model)
    if (background := model.background) is None:
        raise UserError(
            "This model keeps no usual values to explain its answers against. Train it again, or "
            "for a model of your own, call `calibrate`."
        )
    classes = [
        shapley.likeliest_class(prediction.mean) if head.class_names else None
        for head, prediction in zip(heads, predictions, strict=True)
    ]
    networks, described, read = columns.networks(), columns.described(), columns.values(x)
    values = shapley.shapley_values(networks, columns.features(x), background, classes)
    texts = {i: x[each["name"]] for i, each in enumerate(described) if each["display"] == "words"}

    def encode(rows: np.ndarray, column: int, others: list[str]) -> np.ndarray:
        cells: Any = take(x, rows)
        return columns.features(cells | {columns.names[column]: np.array(others, object)})

    def describe_cell(row: int, column: int) -> str:
        text = x[columns.names[column]][row] if isinstance(x, dict) else ""
        return shapley.format_cell(
            described[column], read[row, column], words.get((row, column), text)
        )

    reasons: dict[str, np.ndarray] = {}
    for output, (head, own, explained) in enumerate(zip(heads, values, classes, strict=True)):
        words = shapley.cells_to_show(networks, own, count, output, explained, texts, encode)
        sentences = shapley.reason_sentences(own, count, describe_cell, head.class_names, explained)
        reasons |= head.with_names(sentences)
    return reasons


def permutation_importance(
    columns: Columns, rows: Rows, targets: Sequence[Scored], chunks: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns each column's rise in error, its standard error, and how many rows were used.

    With several targets, the rise is the mean of each one's as a share of its own error. The cost
    is bounded by `chunks`, each of which takes a fraction of a second.
    """
    networks, random = columns.networks(), np.random.default_rng(0)
    widest = max(
        networks[0].width, sum(int(x.y.max()) + 1 for x in targets if x.y.dtype.kind == "i")
    )
    room = max(_CHUNK_VALUES // (len(columns.names) * widest), _MIN_CHUNK_ROWS)
    used = random.permutation(len(rows))[: room * chunks]
    shuffles = int(np.clip(room * chunks // len(used), 1, _MAX_SHUFFLES))
    parts = [
        _shuffled_losses(
            networks, columns.features(take(rows.x, part)), part, targets, shuffles, random
        )
        for part in np.array_split(used, np.ceil(len(used) / room))
    ]
    weights = np.ones(len(used)) if rows.weights is None else rows.weights[used]
    rises = []
    for target, losses in zip(targets, np.concatenate(parts, axis=-1), strict=True):
        means = np.average(losses, axis=1, weights=weights)
        errors = target.metrics.error_of(means)
        # Each row's share of the rise, in the error's own units.
        slopes = np.divide(
            errors - errors[0], means - means[0], where=means != means[0], out=0 * means
        )
        unit = max(errors[0], 1e-30) if len(targets) > 1 else 1.0
        rises.append((slopes[:, None] * (losses - losses[0]))[1:] / unit)
    by_row, shares = np.mean(rises, axis=0), weights / weights.sum()
    importance = by_row @ shares
    return importance, np.sqrt(np.square(by_row - importance[:, None]) @ shares**2), len(used)


def _outcomes(head: Head, target: Scored, prediction: Any) -> Outcomes:
    means = prediction.mean.reshape(len(target.y), -1)
    losses = target.losses(np.arange(len(target.y)), means)
    covered = target.metrics.covered(target.y, prediction, head.calibration.level)
    correct = means.argmax(axis=1) == target.y if head.class_names else None
    return Outcomes(head, target.metrics, target.y, losses, covered, correct)


def _score_slice(
    column: str, value: str, rows: np.ndarray, outcomes: Sequence[Outcomes], weights: Weights
) -> Slice:
    metrics, recall = {}, dict[str, float]()
    for each in outcomes:
        metrics[each.head.named(each.metrics.ERROR)] = each.error(rows, weights)
        if each.covered is not None:
            metrics[each.head.named("coverage")] = mean_of(each.covered, rows, weights)
        recall |= each.recalls(rows, weights)
    return Slice(column, value, int(rows.sum()), metrics, recall)


def slice_warnings(slices: Sequence[Slice], heads: Sequence[Head], weights: Weights) -> list[str]:
    """Warns of the slices whose coverage is short by more than chance explains."""
    warnings, significance = [], SUBSET_SIGNIFICANCE / max(len(slices) * len(heads), 1)
    row_worth = 1 if weights is None else effective_rows(len(weights), weights) / len(weights)
    for head in heads:
        name, level = head.named("coverage"), head.calibration.level
        short = sorted(
            (each.metrics[name], each.column, each.value)
            for each in slices
            if falls_short(
                each.metrics.get(name, 1), row_worth * each.rows, head.calibration, significance
            )
        )
        if not short:
            continue
        where = ", ".join(f"{x:.0%} where {c} is {value}" for x, c, value in short[:MAX_NAMED])
        what = "prediction sets" if head.class_names else "intervals"
        is_constant = head.likelihood.kind in ("gaussian", "student_t")
        fix = "Try --likelihood heteroscedastic." if is_constant else "Rely on them less there."
        of_target = f" for {head.name!r}" if head.name else ""
        warnings.append(f"The {level * 100:g}% {what}{of_target} cover only {where}. {fix}")
    return warnings


def collinearity_warnings(cells: Mapping[str, Cells], important: Collection[str]) -> list[str]:
    """Warns of pairs of nearly collinear columns, if either of the two is `important`."""
    names, shares = _explained_variance(cells)
    matters = np.isin(names, list(important))
    is_collinear = np.triu(np.maximum(shares, shares.T) >= _COLLINEAR_SHARE, 1) & (
        matters | matters[:, None]
    )
    pairs = [f"{names[a]!r} and {names[b]!r}" for a, b in np.argwhere(is_collinear)]
    if not pairs:
        return []
    more = f"; and {len(pairs) - _MAX_PAIRS} more pairs" if len(pairs) > _MAX_PAIRS else ""
    return [
        f"These columns are so alike that they mask each other: {'; '.join(pairs[:_MAX_PAIRS])}"
        f"{more}. Read each pair's importance together, or train with --drop for one of the two."
    ]


def _explained_variance(cells: Mapping[str, Cells]) -> tuple[list[str], np.ndarray]:
    """Returns the share of each column's variation that each other one explains.

    For numbers that is the squared rank correlation. A category explains by its levels' means.
    """
    ranks = pd.DataFrame({k: x.order[:_MAX_ROWS] for k, x in cells.items() if x.order is not None})
    ranks = ranks.rank(pct=True).fillna(0.5)
    levels = {
        name: pd.get_dummies(x.levels()[:_MAX_ROWS]).to_numpy("float32")
        for name, x in [item for item in cells.items() if item[1].order is None][:_MAX_CATEGORIES]
    }
    levels = {k: x for k, x in levels.items() if x.shape[1] * _ROWS_PER_LEVEL <= len(x)}
    blocks = [
        *(column.to_numpy("float32")[:, None] for _, column in ranks.items()),
        *levels.values(),
    ]
    if not blocks:
        return [], np.zeros((0, 0))
    owners = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    centred = np.hstack(blocks) - np.hstack(blocks).mean(axis=0)
    variation = np.maximum(np.bincount(owners, np.square(centred).sum(axis=0)), 1e-9)
    # Each of these has length 1, and those of one column are at right angles.
    bases = np.hstack([centred[:, : ranks.shape[1]], *levels.values()])
    bases /= np.maximum(np.linalg.norm(bases, axis=0), 1e-9)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    by_column = np.add.reduceat(np.add.reduceat(np.square(bases.T @ centred), starts), starts, 1)
    shares = by_column / variation
    # Between two categories, one that is merely finer than the other is not the same.
    between = slice(ranks.shape[1], None)
    shares[between, between] = np.minimum(shares[between, between], shares[between, between].T)
    return [*ranks, *levels], shares


def _shuffled_losses(
    networks: Sequence[ByColumn],
    features: np.ndarray,
    rows: np.ndarray,
    targets: Sequence[Scored],
    shuffles: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Returns `(targets, 1 + columns, rows)`: the loss as is, then with each column shuffled."""
    # The rows are in random order, so a roll shuffles them, and leaves none with its own cell.
    steps = 1 + random.permutation(max(len(rows) - 1, 1))[:shuffles]
    totals: list[list[Any]] = [[0.0] * len(targets) for _ in steps]
    for network in networks:
        terms = network.terms(features).swapaxes(0, 1)
        whole = terms.sum(axis=0, keepdims=True)
        for total, step in zip(totals, steps, strict=True):
            sums = np.concatenate([whole, whole - terms + np.roll(terms, step, axis=1)])
            total[:] = map(np.add, total, network.answers(sums))
    losses = [
        [
            target.losses(rows, own / len(networks))
            for target, own in zip(targets, total, strict=True)
        ]
        for total in totals
    ]
    return np.mean(losses, axis=0)


def _slice_masks(cells: Cells) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name of each slice of a column, and a mask of its rows."""
    if cells.order is None:
        codes = cells.levels().factorize()[0]
        counts = np.bincount(codes)
        commonest = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
        named = commonest[counts[commonest] >= _MIN_NAMED_ROWS]
        for code in named:
            yield cells.text(int(np.argmax(codes == code))), codes == code
        yield "any other", ~np.isin(codes, named)
        return
    order, is_known = cells.order, ~np.isnan(cells.order)
    ends = np.unique(order[is_known])
    if len(ends) > _MAX_LEVELS:
        shares = np.arange(1, _QUANTILES + 1) / _QUANTILES
        ends = np.unique(np.quantile(order[is_known], shares, method="inverted_cdf"))
    for start, end in zip([-np.inf, *ends], ends, strict=False):
        rows = (start < order) & (order <= end)
        first, last = (cells.text(int(np.argmax(order == x))) for x in (order[rows].min(), end))
        yield first if first == last else f"{first} to {last}", rows
    yield "missing", ~is_known
