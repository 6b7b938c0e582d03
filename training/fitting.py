"""Trains a plan's networks, and calibrates them as one model."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.calibration import Calibration
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods import Categorical, Gaussian
from keras_lbd.models.predictor import Predictor, sample_outputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.calibrate import HeldOut, calibrate, held_out_nll
from keras_lbd.training.networks import compile_network
from keras_lbd.training.plan import STEP_MULTIPLE, Fold, Plan

Callbacks = Callable[[int], list[keras.callbacks.Callback]]  # for a member, counted from 0

_VALIDATION_BATCH = 4096
_MOST_HELD_OUT_VALUES = 50_000_000  # rows x samples x outputs, over all members


def fit_model(plan: Plan, callbacks: Callbacks = lambda member: []) -> tuple[Predictor, float]:
    """The model, and its networks' NLL on the rows held out from each.

    The model is a `BayesianModel` for a single network on arrays, and otherwise an `Ensemble`.
    """
    config, dataset = plan.config, plan.dataset
    keras.utils.set_random_seed(config.seed)
    # One compiled network trains every member in turn, since compiling takes longer than a fit.
    worker = plan.build()
    compile_network(worker, config, plan.steps_per_epoch * (config.epochs or 1))
    fresh_optimizer = [variable.numpy() for variable in worker.optimizer.variables]
    members, for_scales, for_conformal = [], [], []
    for number, fold in enumerate(plan.folds):
        member = worker if len(plan.folds) == 1 else plan.build()
        worker.set_weights(member.get_weights())
        worker.optimizer.set_weights(fresh_optimizer)
        _fit_fold(worker, plan, fold, number, callbacks(number))
        member.set_weights(worker.get_weights())
        members.append(member)
        for_scales.append(_held_out(worker, plan, fold.validation))
        for_conformal.append(_held_out(worker, plan, fold.conformal))

    model = Ensemble(members, plan.columns) if plan.columns or members[1:] else worker
    model.metadata.update(class_names=list(dataset.class_names), schema=dataset.schema)
    model.calibration = Calibration(level=config.level)
    held = HeldOut.join(for_scales), HeldOut.join(for_conformal)
    if config.calibrate:
        model.calibration = calibrate(*held, len(members), config.level, config.per_class)
    nll = held_out_nll(HeldOut.join(held).each_row_once(), model.calibration)
    if isinstance(model.likelihood, Gaussian):
        nll += float(np.mean(model.likelihood.target.log_stretch(dataset.train.y)))
    return model, nll


class _StopIfDiverged(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            raise UserError(
                f"Training diverged: the loss was {logs['loss']} in epoch {epoch + 1}. "
                "Try a lower --learning-rate, or --optimizer adam."
            )


def _fit_fold(
    model: BayesianModel, plan: Plan, fold: Fold, number: int, callbacks: list[Any]
) -> None:
    config = plan.config
    x, y = plan.features, plan.dataset.train.y.astype("float32")
    callbacks = [_StopIfDiverged(), *callbacks]
    if config.keep_best:
        # A regressor's NLL mostly shows its noise, which calibration will set anyway.
        monitor = "val_rmse" if config.likelihood else "val_nll"
        best = keras.callbacks.EarlyStopping(
            monitor, mode="min", patience=config.epochs, restore_best_weights=True
        )
        callbacks.insert(1, best)
    validation = tf.data.Dataset.from_tensors(
        (x[fold.validation].astype("float32"), y[fold.validation])
    )
    model.fit(
        _untuned(_batches(x[fold.fit], y[fold.fit], config.batch_size or 1, (config.seed, number))),
        epochs=config.epochs,
        steps_per_epoch=plan.steps_per_epoch,
        validation_data=_untuned(validation.rebatch(_VALIDATION_BATCH)),
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )


def _batches(x: np.ndarray, y: np.ndarray, size: int, seed: tuple[int, int]) -> tf.data.Dataset:
    """Endless full batches, from one shuffled pass over the rows after another."""
    inputs, targets = tf.constant(x), tf.constant(y)
    stream_seed = tf.constant(np.random.SeedSequence(seed).generate_state(1)[0], "int64")

    @tf.autograph.experimental.do_not_convert
    def shuffled(number: tf.Tensor) -> tf.Tensor:
        return tf.random.experimental.stateless_shuffle(tf.range(len(y)), [stream_seed, number])

    @tf.autograph.experimental.do_not_convert
    def gather(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(tf.gather(inputs, index), "float32"), tf.gather(targets, index)

    blocks = tf.data.Dataset.counter().map(shuffled).rebatch(size * STEP_MULTIPLE, True)
    return blocks.map(gather).rebatch(size, drop_remainder=True)


def _untuned(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Without tf.data's tuning thread, which takes longer to stop than a small epoch to run."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


def _held_out(model: BayesianModel, plan: Plan, rows: np.ndarray) -> HeldOut:
    likelihood = model.likelihood
    most = _MOST_HELD_OUT_VALUES // (len(plan.folds) * DEFAULT_SAMPLES * likelihood.width)
    rows = rows[:: math.ceil(len(rows) / most)]
    # A single network is thus calibrated with the very masks that it predicts with by default.
    outputs = sample_outputs(model, plan.features[rows], DEFAULT_SAMPLES, seed=0)
    y = plan.dataset.train.y[rows]
    if isinstance(likelihood, Categorical):
        return HeldOut(rows, y, np.asarray(likelihood.logits(outputs)))
    assert isinstance(likelihood, Gaussian)
    means, noise = (np.asarray(part)[..., 0] for part in likelihood.parameters(outputs))
    return HeldOut(rows, likelihood.target.standardise_array(y), means, noise)
