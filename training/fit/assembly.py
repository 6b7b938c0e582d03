"""Makes one calibrated model of a run's trained networks."""

import math

import numpy as np

from keras_lbd.models.asking import sample_outputs
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Encoder
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.export.saved_model import DEFAULT_SAMPLES
from keras_lbd.models.posthoc.background import make_background
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.fitting import fit_temperature, held_out_nll
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.zoo.vae import Vae, set_encoder
from keras_lbd.training.analysis.explain import Columns, has_columns
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import take
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.fit.familiarity import survey, with_reference
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.libraries import own_random_state
from keras_lbd.training.tasks.density import Density, density_metrics
from keras_lbd.training.tasks.out_of_fold import calibrate_members
from keras_lbd.training.tasks.segmentation import Segmentation
from keras_lbd.training.tasks.supervised import Supervised

Calibrated = tuple[Predictor, dict[str, float]]  # with its metrics on held-out rows

_MAX_HELD_OUT_IMAGES = 100
_HELD_OUT_LOGITS = 10_000_000


def assemble(members: list[BayesianModel], encoder: Encoder | None) -> Predictor:
    """Makes one model that takes raw rows, from networks that take encoded ones."""
    if isinstance(members[0], Vae):
        set_encoder(members[0], encoder)
        return members[0]
    return Ensemble(members, encoder) if encoder or len(members) > 1 else members[0]


@own_random_state()
def calibrate(members: list[BayesianModel], network: BayesianModel, plan: Plan) -> Calibrated:
    """Fits calibration and novelty on the rows that were held out from each member.

    `network` has the members' shape. It takes their weights in turn, so that it is traced once.
    """
    rows, config, task = plan.rows, plan.config, plan.task
    # This comes first, because a VAE that has been assembled takes raw rows.
    seen = survey(members, network, plan) if plan.judges_rows else None
    model = assemble(members, rows.encoder)
    if isinstance(task, Supervised):
        model.calibration, nll = calibrate_members(members, network, rows, config)
        if has_columns(model):
            model._plain.background = make_background(rows.features, Columns(model).owners)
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
    model.novelty = with_reference(seen, model, plan) if seen else None
    return model, metrics


def _calibrate_pixels(
    network: BayesianModel, rows: TrainingRows, config: RunConfig
) -> tuple[Calibration, float]:
    """Returns a segmenter's temperature, and the held-out NLL at that temperature."""
    held, calibration = _held_out_pixels(network, rows, config.seed), network.calibration
    if not len(held.y):  # every held-out pixel is unlabelled
        return calibration, math.nan
    if config.calibrate:
        calibration = Calibration(temperature=fit_temperature(held))
    return calibration, held_out_nll(held, calibration)


def _held_out_pixels(model: BayesianModel, rows: TrainingRows, seed: int) -> HeldOut:
    """Returns the sampled logits of labelled pixels drawn evenly from the held-out images."""
    images, random = rows.folds[0].validation, np.random.default_rng(seed)
    images = images[:: math.ceil(len(images) / _MAX_HELD_OUT_IMAGES)]
    each = _HELD_OUT_LOGITS // (len(images) * DEFAULT_SAMPLES * max(model.likelihood.width, 2)) + 1
    parts = []
    for image in images:
        y = rows.raw.y[image].ravel()
        pixels = random.permutation(np.flatnonzero(y >= 0))[:each]
        logits = sample_outputs(model, rows.features[[image]], DEFAULT_SAMPLES, seed=0)[0][0]
        logits = logits.reshape(DEFAULT_SAMPLES, len(y), -1)[:, pixels].swapaxes(0, 1)
        parts.append(HeldOut(pixels, y[pixels], logits))
    return HeldOut.join(parts)
