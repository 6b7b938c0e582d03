"""`BayesianModel.calibrate`: reads held-out rows once, and fits the post-hoc methods to them."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import tree

from keras_lbd.models.engine import data
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.posthoc.attribution import make_background
from keras_lbd.models.posthoc.calibration import Calibration, fit_both_modes
from keras_lbd.models.posthoc.conformal import conformal_rank, highest_level
from keras_lbd.models.posthoc.distance import MAX_ARRAY_FEATURES
from keras_lbd.models.posthoc.drift import array_columns
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.limits import ArrayLimits, row_extremes
from keras_lbd.models.posthoc.novelty import (
    DEFAULT_SHARE,
    InputSummary,
    NoveltyDetector,
    OodFeatures,
    row_keys,
)
from keras_lbd.models.posthoc.risk_counts import Design, count_risks
from keras_lbd.models.predictions import check_level
from keras_lbd.models.predictor import Predictor

_SCALES_SHARE = 0.3  # of the rows; two numbers need fewer than the conformal scores do
_MIN_ROWS = 20
_MAX_VALUES, _MAX_ROWS = 20_000_000, 20_000  # that are kept of a stream
_MAX_FLAT_FEATURES = 5000


def calibrate_model(model: Any, x: Any, y: Any, level: float, per_class: bool) -> None:
    """Implements `BayesianModel.calibrate`. Bad rows raise before the model is changed."""
    check_level("level", level)
    predictor: Predictor = model.predictor
    outputs: dict[bool, list[_Reservoir]] = defaultdict(
        lambda: [_Reservoir() for _ in model.likelihood.parts()]
    )
    by_row, rows, span = _Reservoir(), 0, (math.inf, -math.inf)
    with predictor.without_novelty():
        for inputs, targets in _labelled_batches(model, x, y):
            masks = predictor.padding_masks(inputs)
            data.check_targets(model.likelihood.pack(targets), model.likelihood, masks)
            for one_pass in [False] if predictor.one_pass_obstacle() else [False, True]:
                held_out = _held_out(predictor, inputs, targets, masks, rows, one_pass)
                for reservoir, held in zip(outputs[one_pass], held_out, strict=True):
                    reservoir.add(
                        held, len(held.y), _MAX_VALUES // math.prod(held.outputs.shape[1:])
                    )
            summary, count = _summarise_rows(predictor, inputs), len(targets[0])
            by_row.add(summary, count, min(_MAX_ROWS, _MAX_VALUES // (summary.flat.shape[1] + 1)))
            rows += count
            if _is_numeric_array(inputs):
                span = min(span[0], inputs.min()), max(span[1], inputs.max())
    if rows < _MIN_ROWS:
        raise ValueError(
            f"`calibrate` needs {_MIN_ROWS} rows, and better hundreds. Received: {rows}"
        )

    # Rows are divided whole, since the positions of one row are not independent.
    ranks = np.random.default_rng(0).permutation(rows) / rows
    fit, parts = partial(_fit_output, ranks=ranks, level=level, per_class=per_class), []
    for index, part in enumerate(model.likelihood.parts()):
        joined = {mode: HeldOut.join(each[index].pieces) for mode, each in outputs.items()}
        fitted = fit_both_modes(fit, joined[False], joined.get(True))
        parts.append(_with_risk_counts(fitted, part, joined, ranks, rows))
    summary = _concatenate(by_row.pieces)
    _record_image_metadata(model, x, span)
    model.novelty = _fit_detector(predictor, summary)
    model.calibration = Calibration.joined(parts)
    if 0 < (width := summary.flat.shape[1]) <= MAX_ARRAY_FEATURES:
        model.background = make_background(summary.flat, np.arange(width))


class _Reservoir:
    """A random sample of a stream, of bounded size. Its pieces are indexed by their first axis."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self._keys: list[np.ndarray] = []
        self._threshold, self._random = 1.0, np.random.default_rng(0)

    def add(self, piece: Any, count: int, limit: int) -> None:
        keys = self._random.random(count)
        self.pieces.append(_take_rows(piece, keys < self._threshold))
        self._keys.append(keys[keys < self._threshold])
        while sum(map(len, self._keys)) > limit:
            self._threshold /= 2
            stays = [keys < self._threshold for keys in self._keys]
            self.pieces = list(map(_take_rows, self.pieces, stays))
            self._keys = list(map(operator.getitem, self._keys, stays))


class _RowSummary(NamedTuple):
    """What the novelty detector and the drift reference need of each row.

    Attributes:
        flat: The inputs if they are `(rows, features)`, and otherwise `(rows, 0)`.
        extremes: For the limits on inputs, if there are to be any.
        columns: For an image, its brightness and contrast.
    """

    features: OodFeatures
    points: np.ndarray
    keys: np.ndarray
    flat: np.ndarray
    extremes: np.ndarray
    columns: dict[str, np.ndarray]


def _summarise_rows(predictor: Predictor, x: Any) -> _RowSummary:
    features, points = predictor.ood_features(x)
    shape = predictor.row_shape if _is_numeric_array(x) else ()
    is_flat = len(shape) == 1 and shape[0] is not None and shape[0] <= _MAX_FLAT_FEATURES
    flat = x.reshape(len(x), -1) if is_flat else np.empty((len(points), 0))
    # Sequences of any length have no columns that all batches share.
    columns = array_columns(x) if len(shape) > 1 else {}
    extremes = np.empty((len(points), 1, 0))
    if _is_numeric_array(x) and predictor.takes_measurements:
        extremes = row_extremes(flat if is_flat else data.conform(x, predictor.input_specs))
    return _RowSummary(features, points, row_keys(x), flat, extremes, columns)


def _is_numeric_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "iuf"


def _labelled_batches(model: Any, x: Any, y: Any) -> Iterator[tuple[Any, list[np.ndarray]]]:
    """Yields checked `(x, targets)` batches, small enough that all their samples fit in memory."""
    if isinstance(x, list) and not hasattr(x[0], "shape"):
        x = np.asarray(x)
    if not data.is_arrays(x) and (y is not None or data.is_endless(x)):
        raise ValueError(
            "A data set must give `(x, y)` batches, and end. Leave out `y` and `repeat`."
        )
    for inputs, given, *_ in [(x, y)] if data.is_arrays(x) else data.read_stream(x):
        if given is None:
            data.check_targets(given, model.likelihood)
        inputs = tree.map_structure(np.asarray, inputs)
        data.check_finite("x", inputs)
        if not model.built:
            model.build(data.input_shape(inputs))
        targets = list(map(np.asarray, model.likelihood.split(given)))
        if len(counts := {len(each) for each in tree.flatten((inputs, targets))}) > 1:
            raise ValueError(f"`x` and `y` must have as many rows. Received: {sorted(counts)}")
        widest = max(part.width for part in model.likelihood.parts())
        positions = max(math.prod(each.shape[1:]) for each in targets)
        size = data.rows_per_batch(max(positions * widest * DEFAULT_SAMPLES // 16, 1))
        for start in range(0, len(targets[0]), size):
            yield _take_rows((inputs, targets), slice(start, start + size))


def _held_out(
    predictor: Predictor,
    x: Any,
    targets: list[np.ndarray],
    masks: list[np.ndarray | None],
    start: int,
    one_pass: bool,
) -> Iterator[HeldOut]:
    """Yields each output's held-out rows, numbered from `start`."""
    likelihood, sampled = predictor.likelihood, predictor.sample_outputs(x, one_pass=one_pass)
    for part, y, outputs, mask in zip(likelihood.parts(), targets, sampled, masks, strict=True):
        held = part.held_out(y, outputs)
        if not np.isfinite(held.outputs).all():
            raise ValueError("The model predicts NaN for these rows, so it cannot be calibrated.")
        per_row = len(held.y) // len(y)
        is_used = held.y != part.ignore_label
        if mask is not None:
            is_used &= np.repeat(mask.ravel(), len(held.y) // mask.size)
        yield replace(held, rows=start + held.rows // per_row)[is_used]


def _fit_output(held: HeldOut, ranks: np.ndarray, level: float, per_class: bool) -> Calibration:
    for_scales = ranks[held.rows] < _SCALES_SHARE
    held, scored = replace(held, rows=np.arange(len(held.y))), int((~for_scales).sum())
    if conformal_rank(scored, level) > scored or not for_scales.any():
        needed = math.ceil(level / (1 - level) / (1 - _SCALES_SHARE)) + 1
        raise ValueError(
            f"The level {level:g} needs at least {needed:,} targets to calibrate on. "
            f"Received: {len(held.y):,}, which support levels up to {highest_level(scored):g}."
        )
    return Calibration.fit(held[for_scales], held[~for_scales], level, per_class=per_class)


def _with_risk_counts(
    fitted: Calibration, likelihood: Any, by_mode: dict[bool, HeldOut], ranks: np.ndarray, rows: int
) -> Calibration:
    """Adds the errors of the rows that did not fit the scales, in each mode."""
    design = Design(rows, unfamiliar_share=DEFAULT_SHARE)

    def counted(calibration: Calibration, held: HeldOut) -> Calibration:
        counts = count_risks(
            calibration, likelihood, held[ranks[held.rows] >= _SCALES_SHARE], design
        )
        return replace(calibration, risk_counts=counts)

    one_pass = fitted.one_pass and counted(fitted.one_pass, by_mode[True])
    return replace(counted(fitted, by_mode[False]), one_pass=one_pass)


def _fit_detector(predictor: Predictor, summary: _RowSummary) -> NoveltyDetector:
    """Fits the novelty detector, with half of the rows in place of the training rows."""
    count, flat = len(summary.keys), summary.flat
    is_reference = np.random.default_rng(0).permutation(count) < count / 2
    inputs = InputSummary(summary.keys, dict(array_columns(flat) if flat.size else summary.columns))
    if summary.extremes.size:
        limits, breaks_limits = ArrayLimits.fit(summary.extremes, DEFAULT_SHARE)
        features = flat if 0 < flat.shape[1] <= MAX_ARRAY_FEATURES else None
        inputs = replace(inputs, limits=limits, breaks_limits=breaks_limits, features=features)

    def features_of(member: int, rows: np.ndarray, **_: bool) -> tuple[OodFeatures, np.ndarray]:
        return _take_rows((summary.features, summary.points), rows)

    folds = [(np.flatnonzero(is_reference), np.flatnonzero(~is_reference))]
    outputs = predictor.class_names, predictor.drift_outputs
    return NoveltyDetector.fit(features_of, folds, inputs, DEFAULT_SHARE, *outputs)


def _record_image_metadata(model: Any, x: Any, span: tuple[float, float]) -> None:
    """Records what `lbd predict` needs to read image files, unless the user has set it."""
    if names := getattr(x, "class_names", None):  # as `image_dataset_from_directory` gives them
        model.metadata.setdefault("class_names", list(names))
    specs = model.predictor.input_specs
    shape = () if tree.is_nested(specs) else tuple(specs.shape[1:])
    is_image = len(shape) == 3 and shape[2] in (1, 3) and None not in shape
    is_grey = len(shape) == 2 and None not in shape and min(shape) >= 8
    # Other scalings, such as -1 to 1, cannot be told from one another by the values.
    if (is_image or is_grey) and span[0] >= 0 and (span[1] <= 1 or 64 < span[1] <= 255):
        model.metadata.setdefault("pixel_range", [0, 1 if span[1] <= 1 else 255])


def _take_rows(piece: Any, index: Any) -> Any:
    if isinstance(piece, HeldOut):
        return piece[index]
    return tree.map_structure(operator.itemgetter(index), piece)


def _concatenate(pieces: list[Any]) -> Any:
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *pieces)
