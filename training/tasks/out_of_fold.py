"""Calibrates a run's networks on the rows that were held out from each."""

import math
from dataclasses import replace

import numpy as np

from keras_lbd.models.asking import sample_outputs
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.inference.fitting import calibrate, held_out_nll
from keras_lbd.models.inference.held_out import HeldOut
from keras_lbd.models.likelihoods.numbers import NumberLikelihood
from keras_lbd.models.serving.export import DEFAULT_SAMPLES
from keras_lbd.training.evaluation.scores import average
from keras_lbd.training.settings.config import RunConfig
from keras_lbd.training.settings.costs import costs_of
from keras_lbd.training.tasks.base import TrainingRows

_MOST_HELD_OUT_VALUES = 50_000_000  # rows x samples x outputs, over all members


def calibrate_members(
    members: list[BayesianModel], worker: BayesianModel, rows: TrainingRows, config: RunConfig
) -> tuple[Calibration, float]:
    """Gives the calibration, and the held-out NLL under it, summed over the targets."""
    for_scales, for_conformal = [], []
    for member, fold in zip(members, rows.folds, strict=True):
        worker.set_weights(member.get_weights())  # so that sampling is traced only once
        for_scales.append(sampled := _held_out(worker, rows, fold.validation))
        is_shared = np.isin(sampled[0].rows, fold.conformal)  # all of them, in an ensemble
        shared = [each[is_shared] for each in sampled]
        for_conformal.append(shared if is_shared.any() else _held_out(worker, rows, fold.conformal))

    likelihood, parts, nll = worker.likelihood, [], 0.0
    each = zip(likelihood.parts(), likelihood.split(rows.raw.y), strict=True)
    for index, (part, y) in enumerate(each):
        held = [HeldOut.join([x[index] for x in whole]) for whole in (for_scales, for_conformal)]
        calibration = Calibration(level=config.level)
        if config.calibrate:
            sets = config.per_class, config.likeliest_in_set
            calibration = calibrate(held[0], held[1], len(members), config.level, *sets)
        class_names = list(rows.classes_by_target.values())[index]
        parts.append(replace(calibration, costs=costs_of(config.cost, class_names)))
        nll += held_out_nll(HeldOut.join(held).each_row_once(), calibration)
        if isinstance(part, NumberLikelihood):  # into the target's own units
            nll += average(part.target.log_stretch_array(y), rows.raw.weights)
    return Calibration.joined(parts), nll


def _held_out(model: BayesianModel, rows: TrainingRows, chosen: np.ndarray) -> list[HeldOut]:
    likelihood = model.likelihood
    row_values = len(rows.folds) * DEFAULT_SAMPLES * sum(part.width for part in likelihood.parts())
    chosen = chosen[:: math.ceil(len(chosen) / (_MOST_HELD_OUT_VALUES // row_values))]
    # A single network is thus calibrated with the very masks that it predicts with by default.
    sampled = sample_outputs(model, rows.features[chosen], DEFAULT_SAMPLES, seed=0)
    weights = None if rows.raw.weights is None else rows.raw.weights[chosen]
    each = zip(likelihood.parts(), likelihood.split(rows.raw.y[chosen]), sampled, strict=True)
    return [replace(part.held_out(y, x), rows=chosen, weights=weights) for part, y, x in each]
