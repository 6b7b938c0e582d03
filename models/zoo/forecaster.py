"""The zoo's forecaster: one network for all series, which gives quantiles for each step ahead.

A window is scaled by its own recent values, so series of any size share the network. An MLP reads
those values. A small head then reads each step's own features, as in TiDE (Das et al., 2023).
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import layers, ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.backend import backend
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Endpoints
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export.files import SAVED_MODEL, format_of
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.likelihoods.quantile import Quantile
from keras_lbd.models.posthoc.adaptive import Forecasts
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictor import Batch, Predictor, restore
from keras_lbd.models.zoo.blocks import Activation, dense

_RECENT_STEPS = 112  # the MLP reads no more, unless the horizon is long
_MAX_TARGET, _MAX_COLUMN = 20.0, 5.0  # in units of their scales
_STEP_WIDTH, _HEAD_WIDTH = 6, 48
_ZERO_SHARE = 0.1  # of the scale; in a window with zeros, a smaller forecast is 0
_FIELDS = ("quantiles", "widths", "resolution", "zero_below")


class Units(NamedTuple):
    """Each window's centre and scale, and the fields of `Forecasts`. All are `(windows, 1)`."""

    centre: Tensor
    scale: Tensor
    resolution: Tensor
    zero_below: Tensor


@dataclass(frozen=True)
class WindowEncoder:
    """Turns windows of raw values into the network's features. NaN is a missing value.

    Its inputs are `history`, `(windows, context)`; `times`, of the steps ahead, as seconds since
    1970 or whole numbers, `(windows, horizon)`; `known`, the columns that change in time,
    `(windows, context + horizon, columns)`; `fixed`, `(windows, columns)`; and `non_negative`.

    Attributes:
        seasons: In steps, shortest first.
        cycles: For each cycle of the calendar, its length and resolution in the unit of `times`,
            and its number of harmonics.
        known: For each such column, its mean, its standard deviation over all rows and within a
            series, and whether its values ahead may be read.
        fixed: For each such column, its mean and standard deviation.
        is_whole: Whether the training values were whole numbers.
        usual_size: What scales a window of zeros, which has no size of its own.
    """

    context: int
    horizon: int
    seasons: Sequence[int] = ()
    cycles: Sequence[Sequence[int]] = ()
    known: Sequence[Sequence[float]] = ()
    fixed: Sequence[Sequence[float]] = ()
    is_whole: bool = False
    usual_size: float = 1.0

    @property
    def indicators(self) -> Sequence[bool]:
        """It is empty, since no feature counts as an indicator."""
        return ()

    @cached_property
    def specs(self) -> dict[str, Any]:
        """The shapes and types of the inputs, without those that have no columns."""
        shapes: dict[str, tuple[tuple[int, ...], str]] = {
            "history": ((self.context,), backend.widest_float),
            "times": ((self.horizon,), backend.widest_float),
            "known": ((self.context + self.horizon, len(self.known)), backend.widest_float),
            "fixed": ((len(self.fixed),), backend.widest_float),
            "non_negative": ((), "bool"),
        }
        each = ((name, *spec) for name, spec in shapes.items() if all(spec[0]))
        return {name: backend.spec((None, *shape), dtype, name) for name, shape, dtype in each}

    @property
    def recent(self) -> int:
        """How many of the last values scale a window, and are read by the MLP."""
        return min(self.context, max(_RECENT_STEPS, 2 * self.horizon))

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The number of features of a whole window, and of each of its steps."""
        blank = {k: ops.zeros((1, *x.shape[1:]), x.dtype) for k, x in self.specs.items()}
        whole, by_step = self._features(blank, self.units(blank))
        return whole.shape[-1], by_step.shape[-1]

    def encode(self, x: Any) -> Tensor:
        """Returns each window's features, and then those of its steps, in one row."""
        whole, by_step = self._features(x, self.units(x))
        flat = ops.reshape(by_step, (-1, self.horizon * by_step.shape[-1]))
        return ops.concatenate([whole, flat], axis=1)

    def encode_targets(self, x: Any, actuals: Tensor) -> Tensor:
        """Returns the values ahead on their window's scale. NaN stays."""
        centre, scale, *_ = self.units(x)
        scaled = ops.cast((actuals - centre) / scale, "float32")
        return ops.where(ops.isnan(scaled), scaled, ops.clip(scaled, -_MAX_TARGET, _MAX_TARGET))

    def decode(self, features: np.ndarray) -> Any:
        """Raises a ValueError, since the features have lost their window's scale."""
        raise ValueError("A window's features cannot be decoded.")

    def endpoints(self) -> Endpoints:
        """Adds nothing to an export."""
        return {}

    def units(self, x: Any) -> Units:
        """Returns the mean and the mean absolute deviation of each window's recent values."""
        values, seen = _filled(x["history"][:, -self.recent :])

        def as_number(condition: Tensor) -> Tensor:
            return ops.cast(condition, values.dtype)

        def total(each: Tensor) -> Tensor:
            return ops.sum(each * seen, axis=1, keepdims=True)

        count = total(seen) + as_number(total(seen) < 1)
        centre = total(values) / count
        is_whole = total(ops.abs(values - ops.round(values))) <= 0
        resolution = as_number(is_whole) * float(self.is_whole)
        # One or two values show no spread, and nor does a constant.
        least = ops.abs(centre) * (ops.exp(-1.4 * count) + 1e-9) + resolution / 2
        scale = total(ops.abs(values - centre)) / count + least
        scale += as_number(scale <= 0) * self.usual_size / 2
        has_zeros = as_number(total(as_number(ops.abs(values) <= 0)) > 0)
        zero_below = has_zeros * _ZERO_SHARE * scale
        zero_below = ops.where(x["non_negative"][:, None], zero_below, zero_below - math.inf)
        return Units(centre, scale, resolution, zero_below)

    def has_columns_ahead(self, x: Any) -> Tensor:
        """Returns whether each step has a value in every column that may be read ahead."""
        if not self.known:
            return ops.isnan(x["times"])
        _, seen = _filled(x["known"][:, self.context :])
        may_be_read = np.array(self.known)[:, 3]
        return ops.sum((1 - seen) * may_be_read, axis=-1) <= 0

    def _features(self, x: Any, units: Units) -> tuple[Tensor, Tensor]:
        """Returns the `(windows, features)` and the `(windows, steps, features)`."""
        values, seen = _filled(ops.cast((x["history"] - units.centre) / units.scale, "float32"))
        values = ops.clip(values, -_MAX_TARGET, _MAX_TARGET)
        about = ops.cast(
            ops.concatenate([units.centre, units.resolution], 1) / units.scale, "float32"
        )
        # A step of the scale is this share of the level. Seasons often grow with the level.
        relative = ops.cast(about[:, :1, None] > 0, "float32") / ops.maximum(about[:, :1, None], 1)
        whole = [values[:, -self.recent :], 1 - seen[:, -self.recent :], ops.tanh(about / 3)]
        by_step = [
            *self._of_history(values[..., None], seen[..., None], relative),
            *self._of_noise(values[..., None], seen[..., None]),
            *self._of_times(x),
        ]
        if self.known:
            by_step += (of_columns := self._of_columns(x["known"], values, seen))
            whole += [ops.mean(each, axis=1) for each in of_columns[:4]]
        if self.fixed:
            mean, std = np.array(self.fixed).T
            fixed, _ = _filled(ops.cast((x["fixed"] - mean) / std, "float32"))
            whole.append(ops.clip(fixed, -_MAX_COLUMN, _MAX_COLUMN))
        blank = ops.zeros_like(ops.cast(x["times"], "float32"))[..., None]
        by_step = [blank + ops.convert_to_tensor(each, "float32") for each in by_step]
        return ops.concatenate(whole, axis=1), ops.concatenate(by_step, axis=-1)

    def _of_history(self, values: Tensor, seen: Tensor, relative: Tensor) -> list[Tensor]:
        """Returns simple forecasts for each step. The network starts from the first."""
        ahead = np.arange(self.horizon, dtype="float32")[:, None] + 1

        def mean_of(steps: int, before: int = 0) -> tuple[Tensor, Tensor]:
            places = self.context - before - 1 - np.arange(steps)
            return _mean_at(values, seen, places.clip(0)[None])

        last, level = mean_of(1)[0], mean_of(4)[0]
        features, start = [last, level, ahead / self.horizon, 1 / ahead], level
        for season in self.seasons or [max(self.recent // 4, 1)]:
            (now, _), (before, has_before) = mean_of(season), mean_of(season, season)
            drift = (now - before) * has_before * ops.tanh(ahead / season / 4) * 4
            features += [now, drift]
            if self.seasons:
                latest, has_latest = _mean_at(values, seen, self._same_phase(season)[:, :1])
                usual, _ = _mean_at(values, seen, self._same_phase(season))
                then = mean_of(1, season)[0], mean_of(4, season)[0]
                features += [latest, 1 - has_latest, usual, *then]
                growth = [usual * now, latest * drift, usual * (level - then[1])]
                features += [ops.clip(each * relative, -5, 5) for each in growth]
                start = (latest + usual) / 2 if start is level else start
        # The least-squares line through the recent values, whose mean is 0.
        values, seen = values[:, -self.recent :], seen[:, -self.recent :]
        places = np.arange(1 - self.recent, 1, dtype="float32")[:, None]
        middle = _sum(seen * places) / ops.maximum(_sum(seen), 1)
        offsets = (-middle + places) * seen
        slope = _sum(offsets * values) / (_sum(ops.square(offsets)) + 10)
        return [start, *features, slope * -middle, ops.clip(slope * ahead, -10, 10)]

    def _of_noise(self, values: Tensor, seen: Tensor) -> list[Tensor]:
        """Returns the logarithms of the window's own errors, from which widths follow linearly."""

        def changes(x: Tensor, has: Tensor, lag: int) -> tuple[Tensor, Tensor]:
            both = (has[:, lag:] * has[:, :-lag])[:, -self.recent :]
            return (x[:, lag:] - x[:, :-lag])[:, -self.recent :] * both, both

        def log_size(x: Tensor, has: Tensor) -> Tensor:
            return ops.log((_sum(ops.abs(x)) + 0.1) / (_sum(has) + 0.1) + 0.01) / 2

        season = max(min(self.seasons[0] if self.seasons else 1, self.context - 2), 1)
        (errors, has), last = changes(values, seen, season), slice(-max(season, 8), None)
        steady = (errors - _sum(errors) / ops.maximum(_sum(has), 1)) * has
        jumps, has_jumps = changes(errors, has, 1)
        of_all = [log_size(steady, has), log_size(jumps, has_jumps)]
        return [
            *of_all,
            *(log_size(x[:, last], y[:, last]) for x, y in ((errors, has), (jumps, has_jumps))),
        ]

    def _of_times(self, x: Any) -> list[Tensor]:
        features = []
        for length, resolution, harmonics in self.cycles:
            turns = ops.floor(x["times"] / resolution) * resolution / length
            phase = ops.cast(turns - ops.floor(turns), "float32")[..., None]
            angles = phase * (2 * np.pi * np.arange(1, harmonics + 1, dtype="float32"))
            features += [ops.sin(angles) / 2, ops.cos(angles) / 2]
        return features

    def _of_columns(self, known: Tensor, target: Tensor, has_target: Tensor) -> list[Tensor]:
        """Returns each column's value at each step, and how it differs from the window's own."""
        mean, std, within, may_be_read = np.array(self.known).T
        values, seen = _filled(ops.cast((known - mean) / within, "float32"))
        past, has_past = values[:, : self.context], seen[:, : self.context]
        is_given = seen[:, self.context :] * may_be_read.astype("float32")
        ahead, recent = values[:, self.context :] * is_given, slice(-self.recent, None)
        centre = _sum(past[:, recent]) / ops.maximum(_sum(has_past[:, recent]), 1)
        past = ops.clip(past - centre, -_MAX_COLUMN, _MAX_COLUMN) * has_past
        change = ops.clip(ahead - centre, -_MAX_COLUMN, _MAX_COLUMN) * is_given
        # What the column has done to this very series, by least squares.
        paired = (past * has_target[..., None])[:, recent]
        slope = _sum(paired * target[:, recent, None]) / (_sum(ops.square(paired)) + 2)
        level = ops.clip(ahead * (within / std).astype("float32"), -_MAX_COLUMN, _MAX_COLUMN)
        features = [level, change, slope * change, is_given, past[:, -1:], slope * past[:, -1:]]
        for season in self.seasons:
            latest, _ = _mean_at(past, has_past, self._same_phase(season)[:, :1])
            usual, _ = _mean_at(past, has_past, self._same_phase(season))
            features += [latest, usual, slope * (latest + usual) / 2]
        return features

    def _same_phase(self, season: int) -> np.ndarray:
        """Returns for each step the places in the window that are whole seasons before it."""
        back = season * np.arange(1, min(max(self.context // season, 1), 8) + 1)
        return (self.context + np.arange(self.horizon)[:, None] % season - back).clip(0)


def _filled(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values with 0 for NaN, and 1 wherever there was a value."""
    is_missing = ops.isnan(x)
    return ops.where(is_missing, ops.zeros_like(x), x), 1 - ops.cast(is_missing, x.dtype)


def _sum(x: Tensor) -> Tensor:
    return ops.sum(x, axis=1, keepdims=True)


def _mean_at(values: Tensor, seen: Tensor, places: np.ndarray) -> tuple[Tensor, Tensor]:
    """Averages the values at each row of `places`, and says whether there were any."""
    total, count = (ops.sum(ops.take(x, places, axis=1), axis=2) for x in (values, seen))
    return total / ops.maximum(count, 1), ops.minimum(count, 1)


def forecasting_network(
    encoder: WindowEncoder,
    *,
    hidden: Sequence[int],
    activation: Activation,
    dropout: str,
    rate: float,
    l2: float = 0.0,
    **kwargs: Any,
) -> BayesianModel:
    """Builds the network from a window's features to `(windows, horizon, 15)` outputs."""
    (whole_width, step_width), horizon = encoder.widths, encoder.horizon
    inputs = keras.Input((whole_width + horizon * step_width,))
    x = inputs[:, :whole_width]
    by_step = layers.Reshape((horizon, step_width))(inputs[:, whole_width:])
    for number, width in enumerate(hidden, start=1):
        x = dense(width, activation, l2, f"dense_{number}")(x)
        x = make_dropout(dropout, rate, name=f"dropout_{number}")(x)
    x = dense(horizon * _STEP_WIDTH, None, l2, "steps", "glorot_uniform")(x)
    x = layers.Reshape((horizon, _STEP_WIDTH))(x)

    def outputs(name: str) -> keras.Layer:
        return dense(Quantile.outputs_per_target, None, l2, name, "zeros")

    # The steps' own features meet no mask on their way, so samples share that work.
    own = dense(_HEAD_WIDTH, None, l2, "step_features")(by_step)
    head = layers.Add()([own, dense(_HEAD_WIDTH, None, l2, "step_summary")(x)])
    head, skip = layers.Activation(activation)(head), outputs("skip")
    result = layers.Add()([outputs("output")(head), outputs("direct")(x), skip(by_step)])
    start = np.zeros(skip.kernel.shape, "float32")
    start[0, 0] = 1
    skip.kernel.assign(start)
    return BayesianModel(keras.Model(inputs, result, name="forecaster"), StepQuantiles(), **kwargs)


@keras.saving.register_keras_serializable("keras_lbd")
class StepQuantiles(Quantile):
    """The quantile likelihood of each step ahead, with a forecaster's outputs in an export."""

    def export_outputs(self, summary: Tensors, calibration: Calibration, level: Tensor) -> Tensors:
        forecasts = Forecasts(*(summary[name] for name in _FIELDS))

        def value_at(score: Tensor) -> Tensor:
            return forecasts.value_at(ops.cast(score, forecasts.widths.dtype), ops)

        lower, upper = calibration.intervals.apply(value_at, level)
        return summary | {"prediction": value_at(0.0), "lower": lower, "upper": upper}


@dataclass(frozen=True, kw_only=True)
class _WindowBatch(Batch):
    units: Units
    has_columns_ahead: Tensor


class ForecastPredictor(Predictor):
    """Averages the sampled networks' quantiles, and puts them back in the series' units."""

    def one_pass_obstacle(self) -> str | None:
        return "a forecaster's quantiles"

    def prepare(self, x: Any) -> Batch:
        encoder = self.model.encoder
        features, ahead = encoder.encode(x), encoder.has_columns_ahead(x)
        samplers = self.samplers(features)
        return _WindowBatch(features, samplers, units=encoder.units(x), has_columns_ahead=ahead)

    def summarise(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Any) -> Tensors:
        assert isinstance(batch, _WindowBatch)
        sampler, units = batch.samplers.first, batch.units
        scaled = ops.mean(sampler.likelihood.quantiles(sampler.stack(samples, seed)), axis=0)
        scaled = ops.cast(scaled[:, :, 0], units.scale.dtype)
        return {
            "quantiles": units.centre[..., None] + units.scale[..., None] * scaled,
            "resolution": units.resolution,
            "zero_below": units.zero_below,
            "_has_columns_ahead": batch.has_columns_ahead,
        }

    def export_summary(self, batch: Batch, summary: Tensors, scales: Any) -> Tensors:
        without, given = map(ops.convert_to_tensor, self.model.step_widths)
        return summary | {"widths": ops.where(summary["_has_columns_ahead"], given, without)}

    def result(self, summary: dict[str, Any], calibration: Calibration) -> Any:
        without, given = self.model.step_widths
        summary = summary | {"widths": np.where(summary["_has_columns_ahead"], given, without)}
        return Forecasts(**{x: summary[x] for x in _FIELDS}, half_widths=calibration.half_widths)

    def export(self, filepath: str | Path, format: str, *others: Any) -> None:
        if format_of(Path(filepath), format) != SAVED_MODEL:
            raise ValueError("A forecaster is exported only as a SavedModel. Name a folder.")
        super().export(filepath, format, *others)


@keras.saving.register_keras_serializable("keras_lbd")
class Forecaster(Ensemble):
    """A trained network behind its encoder. `predict_distribution` gives windows' `Forecasts`.

    Attributes:
        step_widths: The calibrated factor on each step's half-widths, without the columns' values
            ahead and with them; `(2, horizon)`.
    """

    encoder: WindowEncoder  # type: ignore[assignment]

    def __init__(self, network: BayesianModel, encoder: WindowEncoder, **kwargs: Any) -> None:
        super().__init__([network], encoder, **kwargs)  # type: ignore[arg-type]
        self.predictor = ForecastPredictor(self, [network])
        self.step_widths = np.ones((2, encoder.horizon))

    def call(self, inputs: Any) -> Tensor:
        """Returns the medians without dropout; `(windows, horizon)`."""
        centre, scale, *_ = self.encoder.units(inputs)
        outputs = self.members[0].network(self.encoder.encode(inputs))
        return centre + scale * ops.cast(outputs[..., 0], scale.dtype)

    def set_widths(self, half_widths: np.ndarray, step_widths: np.ndarray) -> None:
        """Takes the result of `fit_widths`, for one variant or for both."""
        self.calibration = replace(self.calibration, half_widths=tuple(half_widths.tolist()))
        self.step_widths = step_widths[[0, -1]]

    def get_config(self) -> dict[str, Any]:
        own = {"encoder": asdict(self.encoder), "step_widths": self.step_widths.tolist()}
        network = keras.saving.serialize_keras_object(self.members[0])
        return self.predictor.get_config() | {"network": network, "windows": json.dumps(own)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        own = json.loads(config.pop("windows"))
        config["network"] = keras.saving.deserialize_keras_object(config["network"])
        model = restore(cls, config | {"encoder": WindowEncoder(**own["encoder"])})
        model.step_widths = np.array(own["step_widths"])
        return model
