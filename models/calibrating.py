"""`BayesianModel.calibrate`: one pass over held-out rows, and what is fitted to them."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from keras import tree

from keras_lbd.models.asking import kept_positions, sample_outputs, signs_of, unhumbled
from keras_lbd.models.engine import fit_data
from keras_lbd.models.engine.batches import is_arrays, is_endless, read_stream, rows_per_batch
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.posthoc.background import make_background
from keras_lbd.models.posthoc.calibration import Calibration, conformal_rank
from keras_lbd.models.posthoc.fitting import calibrate, with_one_pass
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.novelty import (
    USUAL_SHARE,
    Cloud,
    Novelty,
    OodFeatures,
    fit_thresholds,
    raised_limit,
    repeated_rows,
    row_keys,
    separate_copies,
)
from keras_lbd.models.predictions import check_level
from keras_lbd.models.predictor import Predictor

_SCALES_SHARE = 0.3  # of the rows; two numbers need fewer than the conformal scores do
_CLOUD_SHARE = 0.5
_MIN_ROWS = 20
_MAX_VALUES, _MAX_SIGNS = 20_000_000, 20_000  # sampled outputs, and rows for novelty
_MAX_BACKGROUND_FEATURES = 255  # an array with more is taken for an image


class _Pool:
    """A random sample of a stream, of bounded size. Its pieces are indexed by their first axis."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self._keys: list[np.ndarray] = []
        self._cut, self._random = 1.0, np.random.default_rng(0)

    def add(self, piece: Any, count: int, most: int) -> None:
        keys = self._random.random(count)
        self.pieces.append(_taken(piece, keys < self._cut))
        self._keys.append(keys[keys < self._cut])
        while sum(map(len, self._keys)) > most:
            self._cut /= 2
            stays = [keys < self._cut for keys in self._keys]
            self.pieces = list(map(_taken, self.pieces, stays))
            self._keys = list(map(operator.getitem, self._keys, stays))


def calibrate_network(model: Predictor, x: Any, y: Any, level: float) -> None:
    """Changes the model only once all has been fitted."""
    check_level("level", level)
    pools: dict[bool, list[_Pool]] = defaultdict(
        lambda: [_Pool() for _ in model.likelihood.parts()]
    )
    signs = _Pool()
    rows, flat_rows, span = 0, _Pool(), (math.inf, -math.inf)
    with unhumbled(model):
        for inputs, targets in _labelled_batches(model, x, y):
            for one_pass in [False] if model._one_pass_obstacle() else [False, True]:
                answers = _answers(model, inputs, targets, rows, one_pass)
                for pool, held in zip(pools[one_pass], answers, strict=True):
                    pool.add(held, len(held.y), _MAX_VALUES // math.prod(held.outputs.shape[1:]))
            first = tree.flatten(inputs)[0]
            signs.add((signs_of(model, inputs)[0], row_keys(inputs)), len(first), _MAX_SIGNS)
            rows += len(first)
            if isinstance(inputs, np.ndarray) and first.dtype.kind in "iuf":
                span = min(span[0], first.min()), max(span[1], first.max())
                if first.ndim == 2 and first.shape[1] <= _MAX_BACKGROUND_FEATURES:
                    flat_rows.add(first, len(first), _MAX_SIGNS)
    if rows < _MIN_ROWS:
        raise ValueError(
            f"`calibrate` needs {_MIN_ROWS} rows, and better hundreds. Received: {rows}"
        )

    # By row, since the positions of one row are not independent.
    places = np.random.default_rng(0).permutation(rows) / rows
    fit, parts = partial(_fitted, places=places, level=level), []
    for index in range(len(model.likelihood.parts())):
        joined = {way: HeldOut.join(own[index].pieces) for way, own in pools.items()}
        parts.append(with_one_pass(fit, joined[False], joined.get(True)))
    model.novelty = _novelty(*_joined(signs.pieces))
    model.calibration = Calibration.joined(parts)
    if flat_rows.pieces and model._input_specs().shape[1] is not None:
        features = np.concatenate(flat_rows.pieces)
        model._plain.background = make_background(features, np.arange(features.shape[1]))
    _describe(model, x, span)


def _labelled_batches(model: Predictor, x: Any, y: Any) -> Iterator[tuple[Any, list[np.ndarray]]]:
    """Cuts them small enough that all their samples fit in memory."""
    if isinstance(x, list) and not hasattr(x[0], "shape"):
        x = np.asarray(x)
    if not is_arrays(x) and (y is not None or is_endless(x)):
        raise ValueError(
            "A data set must give `(x, y)` batches, and end. Leave out `y` and `repeat`."
        )
    for inputs, given, *_ in [(x, y)] if is_arrays(x) else read_stream(x):
        if given is None:
            fit_data.check_targets(given, model.likelihood)
        inputs = tree.map_structure(np.asarray, inputs)
        fit_data.check_finite("x", inputs)
        if not model.built:
            model.build(fit_data.input_shape(inputs))
        targets = list(map(np.asarray, model.likelihood.split(given)))
        if len(counts := {len(each) for each in tree.flatten((inputs, targets))}) > 1:
            raise ValueError(f"`x` and `y` must have as many rows. Received: {sorted(counts)}")
        widest = max(part.width for part in model.likelihood.parts())
        positions = max(math.prod(each.shape[1:]) for each in targets)
        size = rows_per_batch(max(positions * widest * DEFAULT_SAMPLES // 16, 1))
        for start in range(0, len(targets[0]), size):
            yield _taken((inputs, targets), slice(start, start + size))


def _answers(
    model: Predictor, x: Any, targets: list[np.ndarray], start: int, one_pass: bool
) -> Iterator[HeldOut]:
    """Gives each output's answers, numbered by their rows from `start`."""
    likelihood, kept = model.likelihood, kept_positions(model, x)
    fit_data.check_targets(likelihood.pack(targets), likelihood, kept)
    sampled = sample_outputs(model, x, DEFAULT_SAMPLES, seed=0, one_pass=one_pass)
    for part, y, outputs, counts in zip(likelihood.parts(), targets, sampled, kept, strict=True):
        held = part.held_out(y, outputs)
        if not np.isfinite(held.outputs).all():
            raise ValueError("The model predicts NaN for these rows, so it cannot be calibrated.")
        per_row = len(held.y) // len(y)
        is_used = held.y != part.ignore_label
        if counts is not None:
            is_used &= np.repeat(counts.ravel(), len(held.y) // counts.size)
        yield replace(held, rows=start + held.rows // per_row)[is_used]


def _fitted(held: HeldOut, places: np.ndarray, level: float) -> Calibration:
    for_scales = places[held.rows] < _SCALES_SHARE
    held, scored = replace(held, rows=np.arange(len(held.y))), int((~for_scales).sum())
    if conformal_rank(scored, level) > scored or not for_scales.any():
        needed = math.ceil(level / (1 - level) / (1 - _SCALES_SHARE)) + 1
        raise ValueError(
            f"The level {level:g} needs at least {needed:,} targets to calibrate on. "
            f"Received: {len(held.y):,}"
        )
    return calibrate(held[for_scales], held[~for_scales], 1, level, per_class=False)


def _novelty(signs: OodFeatures, keys: np.ndarray) -> Novelty:
    """Some rows stand in for the training rows, and the others set the threshold."""
    count = len(signs.contrast)
    in_cloud = np.random.default_rng(0).permutation(count) < _CLOUD_SHARE * count
    held = np.flatnonzero(~in_cloud)
    own, is_distinct = separate_copies(keys, np.flatnonzero(in_cloud), held)
    clouds = [Cloud.around(layer) for layer in _taken(signs, own).hidden]
    scores = np.asarray(_taken(signs, held[is_distinct]).scores(clouds))
    usual, limit = fit_thresholds([scores], np.zeros(len(scores), bool), USUAL_SHARE)
    repeated, familiar_share = repeated_rows(keys, USUAL_SHARE)
    if len(repeated):
        scores = np.asarray(_taken(signs, repeated).scores(clouds))
        limit = raised_limit(usual, limit, scores, familiar_share)
    return Novelty(clouds, usual, limit, USUAL_SHARE, np.empty(0, "float32"))


def _describe(model: Predictor, x: Any, span: tuple[float, float]) -> None:
    """Notes what `lbd predict` needs to read image files, unless the user has said it."""
    if names := getattr(x, "class_names", None):  # as `image_dataset_from_directory` gives them
        model.metadata.setdefault("class_names", list(names))
    specs = model._input_specs()
    shape = () if tree.is_nested(specs) else tuple(specs.shape[1:])
    is_image = len(shape) == 3 and shape[2] in (1, 3) and None not in shape
    is_grey = len(shape) == 2 and None not in shape and min(shape) >= 8
    # Other scalings, such as -1 to 1, cannot be told from one another by the values.
    if (is_image or is_grey) and span[0] >= 0 and (span[1] <= 1 or 64 < span[1] <= 255):
        model.metadata.setdefault("pixel_range", [0, 1 if span[1] <= 1 else 255])


def _taken(piece: Any, index: Any) -> Any:
    if isinstance(piece, HeldOut):
        return piece[index]
    return tree.map_structure(operator.itemgetter(index), piece)


def _joined(pieces: list[Any]) -> Any:
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *pieces)
