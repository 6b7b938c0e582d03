"""Calibrates a run's networks on the rows that were held out from each."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from keras_lbd.models.asking import sample_outputs
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.fitting import calibrate, held_out_nll, with_one_pass
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.training.config.options import costs_of
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.evaluation.metrics import average
from keras_lbd.training.tasks.base import TrainingRows

_MAX_HELD_OUT_VALUES = 50_000_000  # rows x samples x outputs, over all members


def calibrate_members(
    members: list[BayesianModel], worker: BayesianModel, rows: TrainingRows, config: RunConfig
) -> tuple[Calibration, float]:
    """Gives the calibration, and the held-out NLL under it, summed over the targets."""
    likelihood, parts, nll = worker.likelihood, [], 0.0
    sampled, is_for_scales, is_conformal = _answers(members, worker, rows, one_pass=False)
    in_one_pass: Sequence[HeldOut | None] = [None] * len(sampled)
    if config.calibrate and not worker._one_pass_obstacle():
        in_one_pass = _answers(members, worker, rows, one_pass=True)[0]

    def fit(class_names: Sequence[str], held: HeldOut) -> Calibration:
        sets = config.per_class, config.likeliest_in_set
        fitted = Calibration(level=config.level)
        if config.calibrate:
            divided = held[is_for_scales], held[is_conformal]
            fitted = calibrate(*divided, len(members), config.level, *sets)
        return replace(fitted, costs=costs_of(config.cost, class_names))

    for index, class_names in enumerate(rows.classes_by_target.values()):
        parts.append(with_one_pass(partial(fit, class_names), sampled[index], in_one_pass[index]))
        nll += held_out_nll(sampled[index].each_row_once(), parts[-1])
        if isinstance(part := likelihood.parts()[index], NumberLikelihood):  # into its own units
            y = likelihood.split(rows.raw.y)[index]
            nll += average(part.target.log_stretch_array(y), rows.raw.weights)
    return Calibration.joined(parts), nll


def _answers(
    members: list[BayesianModel], worker: BayesianModel, rows: TrainingRows, one_pass: bool
) -> tuple[list[HeldOut], np.ndarray, np.ndarray]:
    """Gives each output's answers, and says which are for the scales and for the scores."""
    pieces, is_for_scales, is_conformal = [], [], []
    for member, fold in zip(members, rows.folds, strict=True):
        worker.set_weights(member.get_weights())  # so that sampling is traced only once
        # An ensemble's conformal rows are among its validation rows.
        for chosen in filter(len, (fold.validation, np.setdiff1d(fold.conformal, fold.validation))):
            pieces.append(_held_out(worker, rows, one_pass, chosen))
            is_for_scales.append(np.isin(pieces[-1][0].rows, fold.validation))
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
    sampled = sample_outputs(
        model, rows.features[chosen], DEFAULT_SAMPLES, seed=0, one_pass=one_pass
    )
    weights = None if rows.raw.weights is None else rows.raw.weights[chosen]
    each = zip(likelihood.parts(), likelihood.split(rows.raw.y[chosen]), sampled, strict=True)
    return [replace(part.held_out(y, x), rows=chosen, weights=weights) for part, y, x in each]
