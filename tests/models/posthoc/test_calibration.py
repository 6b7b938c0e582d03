"""Calibration on simulated networks whose faults are known."""

import numpy as np
import pytest
from scipy.special import softmax

from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.held_out import HeldOut


def classifier(rows, seed, sharpness=1.0, bias=(0, 0, 0)):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 1.5, (rows, 3)) + bias
    y = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    return HeldOut(np.arange(rows), y, sharpness * logits[:, None])


def test_the_temperature_undoes_overconfidence():
    held = classifier(10_000, 0, sharpness=3)
    assert Calibration.fit(held, held, 0.9).temperature == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_cover_all_rows_or_each_class(per_class):
    first, second, new = (classifier(20_000, seed, bias=(2, 2, -1)) for seed in range(3))
    found = Calibration.fit(first, second, 0.9, per_class=per_class)
    sets = softmax(new.outputs[:, 0] / found.temperature, axis=1) >= found.set_thresholds
    covered = sets[np.arange(20_000), new.y]
    assert covered.mean() == pytest.approx(0.9, abs=0.01)
    assert (covered[new.y == 2].mean() > 0.87) == per_class


def test_spread_and_noise_scales_are_recovered():
    random = np.random.default_rng(0)
    spread = random.uniform(0, 1, (6000, 1))
    y = random.normal(0, np.hypot(2 * spread[:, 0], 0.6))
    means = spread * np.random.default_rng(1).standard_normal((6000, 200))
    held = HeldOut(np.arange(6000), y, means, np.full(means.shape, 0.2))
    found = Calibration.fit(held, held, 0.9)
    assert (found.spread_scale, found.noise_scale) == pytest.approx((2, 3), rel=0.12)


def test_conformal_intervals_have_the_exact_finite_sample_coverage():
    """With 19 rows the 90% bound is the 18th score, which covers 18 / 20 of new rows on average."""
    errors = np.arange(1.0, 20)
    held = HeldOut(np.arange(19), errors, np.zeros((19, 1)), np.ones((19, 1)))
    found = Calibration.fit(held, held, 0.9)
    assert found.intervals.half_width(0.9) * found.noise_scale == pytest.approx(18)
    assert found.intervals.half_width(0.95) * found.noise_scale == pytest.approx(19)
    assert found.intervals.half_width(0.951) == np.inf


def test_an_ensembles_scale_allows_for_what_averaging_removes():
    random, rows = np.random.default_rng(0), 20_000
    y = random.normal(size=rows)  # error that all members share, and as much again of their own
    members = random.normal(size=(5, rows))
    answers = [
        HeldOut(np.arange(rows), y, member[:, None], np.ones((rows, 1))) for member in members[:2]
    ]
    found = Calibration.fit(HeldOut.join(answers), answers[0], 0.9, members=5)
    std = found.overall_scale * np.sqrt(found.noise_scale**2 + members.var(axis=0))
    covered = np.abs(y - members.mean(axis=0)) <= found.intervals.half_width(0.9) * std
    assert covered.mean() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("own_error", [0.5, 1.0])
def test_an_ensembles_temperature_allows_for_what_averaging_softens(own_error):
    truth, random = classifier(5000, 0), np.random.default_rng(1)
    errors = random.normal(0, own_error, (5, *truth.outputs.shape))
    members = [HeldOut(truth.rows, truth.y, truth.outputs + error) for error in errors]
    whole = HeldOut(truth.rows, truth.y, np.concatenate([x.outputs for x in members], axis=1))
    wanted = Calibration.fit(whole, whole, 0.9).temperature
    one, two = members[0], HeldOut.join(members[:2])
    alone, paired = (Calibration.fit(held, one, 0.9, members=5).temperature for held in (one, two))
    assert 0 < paired - wanted < 0.2 * (alone - wanted)
