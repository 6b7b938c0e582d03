"""Makes one model of a run's networks, and fits the post-hoc methods to their held-out rows."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Encoder
from keras_lbd.models.engine.groups import GroupRouting
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Ensemble, Model
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.posthoc.attribution import make_background
from keras_lbd.models.posthoc.calibration import Calibration, fit_both_modes
from keras_lbd.models.posthoc.distance import MAX_ARRAY_FEATURES
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.limits import ArrayLimits, row_extremes
from keras_lbd.models.posthoc.novelty import InputSummary, NoveltyDetector, OodFeatures, row_keys
from keras_lbd.models.posthoc.risk import Bounds
from keras_lbd.models.posthoc.risk_counts import Design, count_risks
from keras_lbd.models.posthoc.temperature import (
    TemperatureScaling,
    VarianceScaling,
    best_temperature,
)
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.limits import FittedLimits, fit_limits
from keras_lbd.models.zoo.vae import Vae
from keras_lbd.training.analysis.drift import columns_of
from keras_lbd.training.analysis.explain import Columns, has_columns
from keras_lbd.training.config.options import costs_of
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.arrays import TEST_FRACTION
from keras_lbd.training.data.dataset import Rows, take
from keras_lbd.training.data.splits import Fold, TrainingRows
from keras_lbd.training.data.tables.column_types import FEW_LEVELS
from keras_lbd.training.data.tables.structure import group_codes, tell_the_time
from keras_lbd.training.evaluation.metrics import average
from keras_lbd.training.fit.encoding import encode_rows
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.tasks.density import Density, density_metrics
from keras_lbd.training.tasks.segmentation import Segmentation
from keras_lbd.training.tasks.supervised import Supervised

Calibrated = tuple[Model, dict[str, float]]  # with its metrics on held-out rows

_MAX_HELD_OUT_IMAGES = 100
_HELD_OUT_LOGITS = 10_000_000
_MAX_HELD_OUT_VALUES = 50_000_000  # rows x samples x outputs, over all members
_MAX_REFERENCE_VALUES = 50_000_000
_TIME_BLOCKS = 5
_MAX_FORECASTS, _MAX_FORECAST_ROWS = 4, 5_000
_SPREAD_ROWS = (300, 2_000)  # on which an ensemble's own spread is measured


def assemble(members: list[BayesianModel], encoder: Encoder | None) -> Model:
    """Makes one model that takes raw rows, from networks that take encoded ones."""
    if isinstance(members[0], Vae):
        members[0].encoder = encoder
        return members[0]
    return Ensemble(members, encoder) if encoder or len(members) > 1 else members[0]


@own_random_state()
def calibrate(
    members: list[BayesianModel],
    network: BayesianModel,
    plan: Plan,
    forecasts: Sequence["Forecast"] = (),
    of_groups: Collection[str] = (),
    real: Rows | None = None,
) -> Calibrated:
    """Fits calibration and novelty on the rows that were held out from each member.

    Args:
        network: Has the members' shape. It takes their weights in turn, so that it is traced once.
        forecasts: Errors of looking ahead, on which to calibrate in place of the held-out rows.
        of_groups: The columns that describe a row's group, and so are new in a new group.
        real: The plan's first rows, if the others are synthetic. Only these can test a bound.
    """
    rows, config, task = plan.rows, plan.config, plan.task
    # This comes first, because a VAE that has been assembled takes raw rows.
    detector = None
    if plan.fits_novelty:
        detector = _fit_novelty(members, network, plan, of_groups)
    model = assemble(members, rows.encoder)
    if isinstance(task, Supervised):
        if forecasts:
            errors = _looking_ahead(members, network, plan, forecasts)
        else:
            errors = _out_of_fold(members, network, rows, config)
        calibration, nll = _fit_calibration(errors, network, plan)
        model.calibration = _with_bounds(calibration, errors, members, network, plan, real)
        if has_columns(model):
            model.background = background_of(rows.features, Columns(model).owners, rows.encoder)
        metrics = {"nll": nll}
    elif isinstance(task, Segmentation):
        model.calibration, nll = _calibrate_pixels(network, rows, config)
        metrics = {"nll": nll}
    elif isinstance(task, Density):
        x = take(rows.raw.x, rows.folds[0].validation)
        metrics = density_metrics(model, x, DEFAULT_SAMPLES)
    else:
        metrics = task.score(model, rows.raw[rows.folds[0].validation]).metrics
    model.metadata.update(plan.dataset.spec.to_metadata())
    model.novelty = detector
    return model, metrics


def background_of(features: np.ndarray, owners: np.ndarray, encoder: Any) -> np.ndarray:
    """Returns the baseline of explanations, which holds no training row's text."""
    background = make_background(features, owners)
    return encoder.with_prototypes(background) if isinstance(encoder, TableEncoder) else background


def _calibrate_pixels(
    network: BayesianModel, rows: TrainingRows, config: RunConfig
) -> tuple[Calibration, float]:
    """Returns a segmenter's temperature, and the held-out NLL at that temperature."""
    held, calibration = _held_out_pixels(network, rows, config.seed), network.calibration
    if not len(held.y):  # every held-out pixel is unlabelled
        return calibration, math.nan
    if config.calibrate:
        calibration = Calibration(temperature=best_temperature(held))
    return calibration, calibration.nll(held)


def _held_out_pixels(model: BayesianModel, rows: TrainingRows, seed: int) -> HeldOut:
    """Returns the sampled logits of labelled pixels drawn evenly from the held-out images."""
    images, random = rows.folds[0].validation, np.random.default_rng(seed)
    images = images[:: math.ceil(len(images) / _MAX_HELD_OUT_IMAGES)]
    each = _HELD_OUT_LOGITS // (len(images) * DEFAULT_SAMPLES * max(model.likelihood.width, 2)) + 1
    parts = []
    for image in images:
        y = rows.raw.y[image].ravel()
        pixels = random.permutation(np.flatnonzero(y >= 0))[:each]
        logits = model.predictor.sample_outputs(rows.features[[image]])[0][0]
        logits = logits.reshape(DEFAULT_SAMPLES, len(y), -1)[:, pixels].swapaxes(0, 1)
        parts.append(HeldOut(pixels, y[pixels], logits))
    return HeldOut.join(parts)


class _Errors(NamedTuple):
    """The outputs of networks on rows that they were not fitted to.

    Attributes:
        sampled, one_pass: For each of the model's outputs. The latter may be empty.
        is_for_scales, is_conformal: For each of their rows, what it is used for.
        members: For each of their rows, which member gave its uncertainty.
        times: For each of their rows, its time, if they are forecasts.
        blocks: For each of their rows, its period or group, if errors come in such blocks.
    """

    sampled: list[HeldOut]
    one_pass: list[HeldOut]
    is_for_scales: np.ndarray
    is_conformal: np.ndarray
    members: np.ndarray
    times: np.ndarray | None = None
    blocks: np.ndarray | None = None


class Forecast(NamedTuple):
    """What networks predicted for rows that are later than all that they were fitted to.

    Attributes:
        sampled, one_pass: For each of the model's outputs, as in `HeldOut`.
        likelihood: The networks', which says on what scale their outputs are.
    """

    rows: Rows
    sampled: list[HeldOut]
    one_pass: list[HeldOut]
    likelihood: BaseLikelihood


def forecast_of(
    members: list[BayesianModel],
    network: BayesianModel,
    rows: Rows,
    features: np.ndarray,
    config: RunConfig,
) -> Forecast:
    """Predicts the rows, which the members share out among them."""
    chosen = np.arange(len(rows))[:: math.ceil(len(rows) / _max_rows(network, _MAX_FORECASTS))]
    chosen = chosen[:: math.ceil(len(chosen) / _MAX_FORECAST_ROWS)]
    shares = [chosen[number :: len(members)] for number in range(len(members))]
    folds = [Fold(np.arange(0), share, share) for share in shares]
    errors = _out_of_fold(members, network, TrainingRows(rows, features, None, folds), config)
    order = np.argsort(errors.sampled[0].rows)
    sampled, one_pass = ([held[order] for held in mode] for mode in errors[:2])
    return Forecast(rows[sampled[0].rows], sampled, one_pass, network.likelihood)


def _looking_ahead(
    members: list[BayesianModel],
    network: BayesianModel,
    plan: Plan,
    forecasts: Sequence[Forecast],
    visible: np.ndarray | float = 1.0,
) -> _Errors:
    """Returns the forecasts' errors, as the members would have made them.

    The members have learned from those rows, so other networks forecast them. For a number, the
    error is theirs and the uncertainty is the members' own, since that is what will be scaled.
    """
    assert plan.rows.encoder is not None
    by_mode: tuple[list[list[HeldOut]], ...] = [], []
    for forecast in forecasts:
        features = encode_rows(plan.rows.encoder, forecast.rows) * visible
        own = forecast_of(members, network, forecast.rows, features, plan.config)
        parts = forecast.likelihood.parts(), own.likelihood.parts()
        for pieces, theirs, ours in zip(by_mode, forecast[1:3], own[1:3], strict=True):
            pieces.append(list(map(_with_errors_of, theirs, ours, *parts)))
    blocks = np.repeat(np.arange(len(forecasts)), [len(each.rows) for each in forecasts])
    sampled, one_pass = (
        [replace(HeldOut.join(x), rows=np.arange(len(blocks))) for x in zip(*pieces, strict=True)]
        for pieces in by_mode
    )
    every = np.ones(len(blocks), bool)
    shares = np.concatenate([np.arange(len(each.rows)) % len(members) for each in forecasts])
    groups = [each.rows.groups for each in forecasts if each.rows.groups is not None]
    times = np.concatenate(groups) if len(groups) == len(forecasts) else np.arange(len(blocks))
    return _Errors(sampled, one_pass, every, every, shares, times, blocks)


def _with_errors_of(theirs: HeldOut, ours: HeldOut, their_part: Any, our_part: Any) -> HeldOut:
    if ours.noise is None:
        return theirs
    old, new = their_part.target, our_part.target
    centre = theirs.outputs.mean(axis=1, keepdims=True, dtype="float64")
    centre = (centre * old.scale + (old.shift - new.shift)) / new.scale
    spread = ours.outputs - ours.outputs.mean(axis=1, keepdims=True)
    return replace(ours, outputs=(centre + spread).astype("float32"))


@own_random_state()
def calibrate_new_groups(
    members: list[BayesianModel],
    network: BayesianModel,
    plan: Plan,
    routing: GroupRouting,
    forecasts: Sequence[Forecast] = (),
    kept: int | None = None,
) -> Calibration:
    """Calibrates on held-out groups, or on the forecasts if looking ahead is the harder part.

    Args:
        kept: How many of the members the model keeps, if not all.
    """
    errors, groups = _out_of_fold(members, network, plan.rows, plan.config), plan.rows.raw.groups
    assert groups is not None
    candidates = [errors._replace(blocks=groups[errors.sampled[0].rows])]
    if forecasts:
        candidates.append(_looking_ahead(members, network, plan, forecasts, routing.visible))
    fitted = [(*_fit_calibration(each, network, plan), each) for each in candidates]
    calibration, _, errors = max(fitted, key=lambda each: each[1])
    return _with_bounds(calibration, errors, members[:kept], network, plan)


def _fit_calibration(
    errors: _Errors, network: BayesianModel, plan: Plan
) -> tuple[Calibration, float]:
    """Returns the calibration, and the held-out NLL under it, summed over the targets."""
    likelihood, rows, config, parts, nll = network.likelihood, plan.rows, plan.config, [], 0.0

    def fit(class_names: Sequence[str], held: HeldOut) -> Calibration:
        fitted = Calibration(level=config.level)
        if config.calibrate:
            held = held if errors.blocks is None else _with_worst_block_twice(held, errors.blocks)
            divided = held[errors.is_for_scales], held[errors.is_conformal]
            sets = config.per_class, config.likeliest_in_set
            fitted = Calibration.fit(*divided, config.level, len(rows.folds), *sets)
        return replace(fitted, costs=costs_of(config.cost, class_names))

    for index, class_names in enumerate(rows.classes_by_target.values()):
        sampled, one_pass = (
            errors.sampled[index],
            errors.one_pass[index] if errors.one_pass else None,
        )
        parts.append(fit_both_modes(partial(fit, class_names), sampled, one_pass))
        nll += parts[-1].nll(sampled.each_row_once())
        if isinstance(part := likelihood.parts()[index], NumberLikelihood):  # into its own units
            y = likelihood.split(rows.raw.y)[index]
            nll += average(part.target.log_jacobian_array(y), rows.raw.weights)
    return Calibration.joined(parts), nll


def _with_bounds(
    calibration: Calibration,
    errors: _Errors,
    members: list[BayesianModel],
    network: BayesianModel,
    plan: Plan,
    real: Rows | None = None,
) -> Calibration:
    """Adds each output's counts of held-out errors, and the bounds that the run asks for."""
    if not plan.config.calibrate:
        return calibration
    real, likelihoods = plan.rows.raw if real is None else real, network.likelihood.parts()
    chosen, design = _rows_for_bounds(errors, plan, real)
    is_pooled = len(plan.rows.folds) > 1

    def counted(fitted: Calibration, by_output: list[HeldOut], one_pass: bool) -> Calibration:
        together = []
        if is_pooled and any(held.noise is not None for held in by_output):
            together = _on_the_same_rows(members, network, plan.rows, len(real), one_pass)
        parts = []
        for index, (part, held) in enumerate(zip(likelihoods, by_output, strict=True)):
            own = design
            if errors.times is not None and errors.blocks is not None:
                weights = _with_worst_block_twice(held, errors.blocks)[chosen].weights
                own = replace(design, weights=weights)
            others = held.pairs() if is_pooled else None, [each[index] for each in together]
            counts = count_risks(fitted.of(index), part, held[chosen], own, *others)
            parts.append(replace(fitted.of(index), risk_counts=counts))
        return replace(fitted, parts=tuple(parts)) if fitted.parts else parts[0]

    one_pass = calibration.one_pass and counted(calibration.one_pass, errors.one_pass, True)
    calibration = replace(counted(calibration, errors.sampled, False), one_pass=one_pass)
    asked = plan.config.bound_options().applied(plan.rows.classes_by_target)
    return calibration.with_bounds([Bounds(**each) for each in asked])


def _rows_for_bounds(errors: _Errors, plan: Plan, real: Rows) -> tuple[np.ndarray, Design]:
    """Returns the positions of the errors that a bound is tested on, and how they were drawn."""
    held, groups, times = errors.sampled[0], None, errors.times
    if times is not None and errors.blocks is not None:
        # Backtests overlap. A time counts once, in the one that looks furthest ahead to it.
        _, first, time_of_row = np.unique(times, return_index=True, return_inverse=True)
        chosen = np.flatnonzero(errors.blocks == errors.blocks[first][time_of_row])
        times, weights = times[chosen], held[chosen].weights
    else:
        chosen = np.flatnonzero(errors.is_conformal & (held.rows < len(real)))
        chosen = chosen[np.unique(held.rows[chosen], return_index=True)[1]]
        groups = None if real.groups is None else real.groups[held.rows[chosen]]
        groups, times = (None, groups) if real.ordered else (groups, None)
        weights = None if real.weights is None else real.weights[held.rows[chosen]]
    flagged = plan.config.unfamiliar_share
    # With the usual share of test rows, since the model must not depend on the real ones.
    labelled = round(len(real) / (1 - TEST_FRACTION))
    return chosen, Design(labelled, weights, groups, times, errors.members[chosen], flagged)


def _on_the_same_rows(
    members: list[BayesianModel],
    network: BayesianModel,
    rows: TrainingRows,
    count: int,
    one_pass: bool,
) -> list[list[HeldOut]]:
    """Returns each member's outputs for some of the first `count` rows, under its own masks."""
    wanted = min(int(np.clip(count // 4, *_SPREAD_ROWS)), count)
    chosen, outputs = np.linspace(0, count - 1, wanted).astype(int), []
    targets = network.likelihood.split(rows.raw.y[chosen])
    for number, member in enumerate(members):
        network.set_weights(member.get_weights())
        x = rows.features[chosen]
        sampled = network.predictor.sample_outputs(x, one_pass=one_pass, as_member=number)
        each = zip(network.likelihood.parts(), targets, sampled, strict=True)
        outputs.append([part.held_out(y, own) for part, y, own in each])
    return outputs


def _with_worst_block_twice(held: HeldOut, blocks: np.ndarray) -> HeldOut:
    """Doubles the weight of the period or group with the largest errors.

    Rows of one block err together, so a few blocks are a few observations. Conformal prediction
    allows for the next observation by counting one more, as bad as can be. Here it is as bad as
    the worst so far.
    """
    if held.noise is None:
        misses = 1 - TemperatureScaling().probabilities(held)[np.arange(len(held.y)), held.y]
    else:
        mean, std = VarianceScaling().moments(held)
        misses = np.abs(held.y - mean) / std
    totals, counts = np.bincount(blocks, misses), np.bincount(blocks)
    worst = np.argmax(totals / np.maximum(counts, 1))
    weights = np.ones(len(blocks)) if held.weights is None else held.weights
    return replace(held, weights=weights * (1 + (blocks == worst)))


def _out_of_fold(
    members: list[BayesianModel], network: BayesianModel, rows: TrainingRows, config: RunConfig
) -> _Errors:
    """Returns each member's outputs on the rows that it held out."""
    has_one_pass = config.calibrate and not network.predictor.one_pass_obstacle()
    sampled, one_pass, is_for_scales, is_conformal, numbers = [], [], [], [], []
    for number, (member, fold) in enumerate(zip(members, rows.folds, strict=True)):
        network.set_weights(member.get_weights())  # so that sampling is traced only once
        # An ensemble's conformal rows are among those that fit the scales.
        for chosen in filter(len, (fold.scaling, np.setdiff1d(fold.conformal, fold.scaling))):
            sampled.append(_held_out(network, rows, False, chosen))
            one_pass.append(_held_out(network, rows, True, chosen) if has_one_pass else [])
            is_for_scales.append(np.isin(sampled[-1][0].rows, fold.scaling))
            is_conformal.append(np.isin(sampled[-1][0].rows, fold.conformal))
            numbers.append(np.full(len(is_conformal[-1]), number))
    first, second = (list(map(HeldOut.join, zip(*x, strict=True))) for x in (sampled, one_pass))
    by_row = (np.concatenate(each) for each in (is_for_scales, is_conformal, numbers))
    return _Errors(first, second, *by_row)


def _max_rows(model: BayesianModel, shares: int) -> int:
    """Returns how many rows each of so many sets of sampled outputs may have."""
    width = sum(part.width for part in model.likelihood.parts())
    return _MAX_HELD_OUT_VALUES // (shares * DEFAULT_SAMPLES * width)


def _held_out(
    model: BayesianModel, rows: TrainingRows, one_pass: bool, chosen: np.ndarray
) -> list[HeldOut]:
    likelihood = model.likelihood
    chosen = chosen[:: math.ceil(len(chosen) / _max_rows(model, len(rows.folds)))]
    # A single network is thus calibrated with the very masks that it predicts with by default.
    sampled = model.predictor.sample_outputs(rows.features[chosen], one_pass=one_pass)
    weights = None if rows.raw.weights is None else rows.raw.weights[chosen]
    each = zip(likelihood.parts(), likelihood.split(rows.raw.y[chosen]), sampled, strict=True)
    return [replace(part.held_out(y, x), rows=chosen, weights=weights) for part, y, x in each]


def _fit_novelty(
    members: list[BayesianModel],
    network: BayesianModel,
    plan: Plan,
    of_groups: Collection[str],
) -> NoveltyDetector:
    """Returns the first member's detector, with the reference for drift tests."""
    rows, share = plan.rows, plan.config.unfamiliar_share
    inputs, as_new_values = _summarise_inputs(plan, of_groups)
    predictor, encoder = network.predictor, rows.encoder
    if plan.config.distance_variance:
        inputs = _with_input_features(inputs, plan, predictor)

    def features_of(
        member: int, rows_at: np.ndarray, /, *, as_new: bool = False, hidden_only: bool = False
    ) -> tuple[OodFeatures, np.ndarray]:
        network.set_weights(members[member].get_weights())
        x, samples = rows.features[rows_at], 1 if hidden_only else DEFAULT_SAMPLES
        if as_new and as_new_values and isinstance(encoder, TableEncoder):
            numbers, codes = (each[rows_at] for each in as_new_values[:2])
            values = TableValues(numbers, codes, x[:, encoder.cell_positions()])
            x = encoder.features(values).numpy()
        if not inputs.counted.size:
            return predictor.ood_features(x, samples)
        features, points = predictor.ood_features(x * inputs.counted, samples)
        if predictor.scores_anomalies:  # a VAE's score is of the whole row
            whole, points = predictor.ood_features(x, samples)
            features = features._replace(anomaly=whole.anomaly)
        return features, points

    # The gates' rows are held out too: their targets were used, but a distance takes no target.
    folds = [
        (fold.fit, np.union1d(np.union1d(fold.validation, fold.conformal), fold.gating))
        for fold in rows.folds
    ]
    classes = {name: list(map(str, names)) for name, names in rows.classes_by_target.items()}
    fitted = NoveltyDetector.fit(
        features_of, folds, inputs, share, classes, predictor.drift_outputs
    )
    return replace(fitted, has_distance_variance=plan.config.distance_variance)


def _with_input_features(inputs: InputSummary, plan: Plan, predictor: Predictor) -> InputSummary:
    """Adds an array's limits, and the features for a Gaussian process."""
    x, encoder = plan.rows.features, plan.rows.encoder
    if not predictor.takes_measurements or plan.dataset.backbone:
        return inputs
    if not isinstance(encoder, TableEncoder):
        limits, breaks_limits = ArrayLimits.fit(row_extremes(x), plan.config.unfamiliar_share)
        inputs = replace(inputs, limits=limits, breaks_limits=breaks_limits)
    return inputs if predictor.scores_anomalies else with_process_features(inputs, x, encoder)


def with_process_features(inputs: InputSummary, x: np.ndarray, encoder: Any) -> InputSummary:
    """Adds the encoded rows `x`, if they are those of a table or of a narrow array."""
    if isinstance(encoder, TableEncoder):
        # A column's bins repeat its value, and would make every gap in it look like one more bin.
        is_bin = np.concatenate([column.encoder.bins(column) for column in encoder.columns])
        # Texts have a limit of their own, and gaps between them are usual.
        is_text = np.array([each.encoder.is_free_text for each in encoder.read_order])
        return replace(inputs, features=x, is_smooth=~is_bin & ~is_text[encoder.owners()])
    is_narrow = x.ndim == 2 and x.shape[1] <= MAX_ARRAY_FEATURES
    return replace(inputs, features=x) if is_narrow else inputs


def _summarise_inputs(
    plan: Plan, of_groups: Collection[str]
) -> tuple[InputSummary, TableValues | None]:
    """Also returns, for a table, its rows as they would read if they were new."""
    rows, split = plan.rows, plan.dataset.split
    encoder, keys = rows.encoder, row_keys(rows.features)
    if not (isinstance(encoder, TableEncoder) and isinstance(rows.raw.x, dict)):
        step = math.ceil(math.prod(rows.features.shape) / _MAX_REFERENCE_VALUES)
        x = take(rows.raw.x, slice(None, None, step))
        return InputSummary(keys, columns_of(x, encoder, None)), None
    values = encoder.read(rows.raw.x, cell_features=False, left_out=True)
    timelines = _timelines(encoder, values, split.time_column)
    groups = group_codes(rows.raw.x[split.id_column]) if split.id_column else _groups(rows.raw)
    table = fit_limits(encoder, values, groups, plan.config.unfamiliar_share, timelines)
    table = table._replace(changing=table.changing | set(of_groups))
    columns = columns_of(rows.raw.x, encoder, values)
    tested = {name: cells for name, cells in columns.items() if name not in timelines}
    counted = _counted(encoder, table)
    summary = InputSummary(keys, tested, table.limits, table.surprising, counted, timelines)
    is_relative = len(plan.dataset.class_names) > FEW_LEVELS and any(
        x.width > 1 for x in encoder.texts
    )
    return replace(summary, is_relative=is_relative), table.as_new


def _timelines(encoder: TableEncoder, values: TableValues, time_column: str | None) -> list[str]:
    """Names the columns in which every new row may well lie beyond the training rows."""
    return [
        column.name
        for column, cells in zip(encoder.measured, np.asarray(values.numbers).T, strict=True)
        if column.encoder.is_timeline
        or column.name == time_column
        or tell_the_time(cells[~np.isnan(cells)])
    ]


def _groups(rows: Rows) -> np.ndarray:
    """Numbers the rows that are left out together. In time, those are long stretches."""
    if rows.groups is None:
        return np.arange(len(rows))
    if not rows.ordered:
        return rows.groups
    return np.searchsorted(np.sort(rows.groups), rows.groups) * _TIME_BLOCKS // len(rows)


def _counted(encoder: TableEncoder, table: FittedLimits) -> np.ndarray:
    if not table.changing:
        return np.empty(0, "float32")
    counts = np.array([column.name not in table.changing for column in encoder.read_order])
    return counts[encoder.owners()].astype("float32")
