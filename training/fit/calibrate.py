"""Makes one model of a run's networks, and fits the post-hoc methods to their held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from keras import tree

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Encoder
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Ensemble, Model
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.posthoc.attribution import make_background
from keras_lbd.models.posthoc.calibration import Calibration, fit_both_modes
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.novelty import InputSummary, NoveltyDetector, OodFeatures, row_keys
from keras_lbd.models.posthoc.temperature import best_temperature
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.limits import FittedLimits, fit_limits
from keras_lbd.models.zoo.vae import Vae
from keras_lbd.training.analysis.drift import columns_of
from keras_lbd.training.analysis.explain import Columns, has_columns
from keras_lbd.training.config.options import costs_of
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Rows, take
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.evaluation.metrics import average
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
_CALENDARS = ((1950, 2100), (1950_01, 2100_12), (1950_01_01, 2100_12_31))
_UNIX_TIMES, _MIN_UNIX_SPAN = ((9e8, 4e9), (9e11, 4e12)), 5e-5  # seconds or milliseconds; a day


def assemble(members: list[BayesianModel], encoder: Encoder | None) -> Model:
    """Makes one model that takes raw rows, from networks that take encoded ones."""
    if isinstance(members[0], Vae):
        members[0].encoder = encoder
        return members[0]
    return Ensemble(members, encoder) if encoder or len(members) > 1 else members[0]


@own_random_state()
def calibrate(members: list[BayesianModel], network: BayesianModel, plan: Plan) -> Calibrated:
    """Fits calibration and novelty on the rows that were held out from each member.

    `network` has the members' shape. It takes their weights in turn, so that it is traced once.
    """
    rows, config, task = plan.rows, plan.config, plan.task
    # This comes first, because a VAE that has been assembled takes raw rows.
    detector = None
    if plan.judges_rows:
        detector = _fit_novelty(members, network, rows, config.unfamiliar_share, config.split_by)
    model = assemble(members, rows.encoder)
    if isinstance(task, Supervised):
        model.calibration, nll = _calibrate_members(members, network, rows, config)
        if has_columns(model):
            model.background = make_background(rows.features, Columns(model).owners)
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


def _calibrate_members(
    members: list[BayesianModel], network: BayesianModel, rows: TrainingRows, config: RunConfig
) -> tuple[Calibration, float]:
    """Returns the calibration, and the held-out NLL under it, summed over the targets."""
    likelihood, parts, nll = network.likelihood, [], 0.0
    sampled, is_for_scales, is_conformal = _out_of_fold(members, network, rows, one_pass=False)
    in_one_pass: Sequence[HeldOut | None] = [None] * len(sampled)
    if config.calibrate and not network.predictor.one_pass_obstacle():
        in_one_pass = _out_of_fold(members, network, rows, one_pass=True)[0]

    def fit(class_names: Sequence[str], held: HeldOut) -> Calibration:
        fitted = Calibration(level=config.level)
        if config.calibrate:
            divided = held[is_for_scales], held[is_conformal]
            sets = config.per_class, config.likeliest_in_set
            fitted = Calibration.fit(*divided, config.level, len(members), *sets)
        return replace(fitted, costs=costs_of(config.cost, class_names))

    for index, class_names in enumerate(rows.classes_by_target.values()):
        parts.append(fit_both_modes(partial(fit, class_names), sampled[index], in_one_pass[index]))
        nll += parts[-1].nll(sampled[index].each_row_once())
        if isinstance(part := likelihood.parts()[index], NumberLikelihood):  # into its own units
            y = likelihood.split(rows.raw.y)[index]
            nll += average(part.target.log_stretch_array(y), rows.raw.weights)
    return Calibration.joined(parts), nll


def _out_of_fold(
    members: list[BayesianModel], network: BayesianModel, rows: TrainingRows, one_pass: bool
) -> tuple[list[HeldOut], np.ndarray, np.ndarray]:
    """Returns each output's held-out rows, and which are for the scales and for the scores."""
    pieces, is_for_scales, is_conformal = [], [], []
    for member, fold in zip(members, rows.folds, strict=True):
        network.set_weights(member.get_weights())  # so that sampling is traced only once
        # An ensemble's conformal rows are among those that fit the scales.
        for chosen in filter(len, (fold.scaling, np.setdiff1d(fold.conformal, fold.scaling))):
            pieces.append(_held_out(network, rows, one_pass, chosen))
            is_for_scales.append(np.isin(pieces[-1][0].rows, fold.scaling))
            is_conformal.append(np.isin(pieces[-1][0].rows, fold.conformal))
    joined = list(map(HeldOut.join, zip(*pieces, strict=True)))
    return joined, np.concatenate(is_for_scales), np.concatenate(is_conformal)


def _held_out(
    model: BayesianModel, rows: TrainingRows, one_pass: bool, chosen: np.ndarray
) -> list[HeldOut]:
    likelihood = model.likelihood
    row_values = len(rows.folds) * DEFAULT_SAMPLES * sum(part.width for part in likelihood.parts())
    chosen = chosen[:: math.ceil(len(chosen) / (_MAX_HELD_OUT_VALUES // row_values))]
    # A single network is thus calibrated with the very masks that it predicts with by default.
    sampled = model.predictor.sample_outputs(rows.features[chosen], one_pass=one_pass)
    weights = None if rows.raw.weights is None else rows.raw.weights[chosen]
    each = zip(likelihood.parts(), likelihood.split(rows.raw.y[chosen]), sampled, strict=True)
    return [replace(part.held_out(y, x), rows=chosen, weights=weights) for part, y, x in each]


def _fit_novelty(
    members: list[BayesianModel],
    network: BayesianModel,
    rows: TrainingRows,
    share: float,
    split_by: str | None,
) -> NoveltyDetector:
    """Returns the first member's detector, with the reference for drift tests.

    Args:
        network: A network of the members' shape that takes encoded rows. It is given each
            member's weights in turn, so that it is traced only once.
        share: The share of ordinary rows to flag.
        split_by: The column that the rows were split by, if any.
    """
    inputs, as_new_values = _summarise_inputs(rows, share, split_by)
    predictor, encoder = network.predictor, rows.encoder

    def features_of(
        member: int, rows_at: np.ndarray, /, *, as_new: bool = False, hidden_only: bool = False
    ) -> tuple[OodFeatures, np.ndarray]:
        network.set_weights(members[member].get_weights())
        x, samples = rows.features[rows_at], 1 if hidden_only else DEFAULT_SAMPLES
        if as_new and as_new_values and isinstance(encoder, TableEncoder):
            x = encoder.features(tree.map_structure(lambda v: v[rows_at], as_new_values)).numpy()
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
    return NoveltyDetector.fit(features_of, folds, inputs, share, classes, predictor.drift_outputs)


def _summarise_inputs(
    rows: TrainingRows, share: float, split_by: str | None
) -> tuple[InputSummary, TableValues | None]:
    """Also returns, for a table, its rows as they would read if they were new."""
    encoder, keys = rows.encoder, row_keys(rows.features)
    if not (isinstance(encoder, TableEncoder) and isinstance(rows.raw.x, dict)):
        step = math.ceil(math.prod(rows.features.shape) / _MAX_REFERENCE_VALUES)
        x = take(rows.raw.x, slice(None, None, step))
        return InputSummary(keys, columns_of(x, encoder, None)), None
    values = encoder.read(rows.raw.x)
    timelines = _timelines(encoder, values, split_by)
    table = fit_limits(encoder, values, _groups(rows.raw), share, timelines)
    columns = columns_of(rows.raw.x, encoder, values)
    tested = {name: cells for name, cells in columns.items() if name not in timelines}
    counted = _counted(encoder, table)
    return InputSummary(
        keys, tested, table.limits, table.surprising, counted, timelines
    ), table.as_new


def _timelines(encoder: TableEncoder, values: TableValues, split_by: str | None) -> list[str]:
    """Names the columns in which every new row may well lie beyond the training rows."""
    return [
        column.name
        for column, cells in zip(encoder.measured, np.asarray(values.numbers).T, strict=True)
        if column.encoder.is_timeline
        or (split_by and name_key(column.name) == name_key(split_by))
        or _tell_the_time(cells[~np.isnan(cells)])
    ]


def _tell_the_time(numbers: np.ndarray) -> bool:
    """Returns whether they are all years, months or days such as 20240131, or Unix times."""
    low, high = numbers.min(initial=np.inf), numbers.max(initial=0)
    if any(first <= low <= high <= last for first, last in _UNIX_TIMES):
        return bool(high - low > _MIN_UNIX_SPAN * low)
    fits = any(first <= low <= high <= last for first, last in _CALENDARS)
    return fits and not np.any(numbers % 1)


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
