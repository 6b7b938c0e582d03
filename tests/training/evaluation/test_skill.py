"""A model is set against a constant, and its weak slices are found."""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import log_loss

from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.training.analysis.slices import Outcomes, weak_slices
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.evaluation import classification, regression
from keras_lbd.training.evaluation.diagnostics import is_gain_beyond_chance
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.metrics import class_shares
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan

ROWS = 400
LEVELS = np.random.default_rng(0).integers(4, size=(10, ROWS))
MASKS = [(f"c{i}", str(k), row == k) for i, row in enumerate(LEVELS) for k in range(4)]


def test_the_constant_is_scikit_learns_dummy():
    y, weights = np.array([0, 0, 1, 2, 2, 2]), np.arange(1.0, 7)
    dummy = DummyClassifier().fit(y[:, None], y, weights)
    np.testing.assert_allclose(class_shares(y, 3, weights), dummy.class_prior_)
    assert np.isfinite(log_loss([3], [class_shares(y, 4)], labels=range(4)))


def test_a_gain_by_chance_is_seldom_believed():
    random = np.random.default_rng(0)
    assert sum(is_gain_beyond_chance(random.standard_t(2, 30)) for _ in range(400)) < 30
    assert is_gain_beyond_chance(np.array([1000, 1, 2, 1, 3, 1, 2, 1.0]))
    assert not is_gain_beyond_chance(np.zeros(50))


def test_rows_of_one_group_are_one_observation():
    gains, groups = np.repeat([2.0, 2.0, -1.0], 50), np.repeat([0, 1, 2], 50)
    assert is_gain_beyond_chance(gains)
    assert not is_gain_beyond_chance(gains, Rows(gains, gains, groups))


def outcomes(random, noise=1.0, recall=0.8):
    y, squares = random.integers(2, size=ROWS), np.square(noise * random.standard_t(3, ROWS))
    correct = random.random(ROWS) < np.where(y == 1, recall, 0.8)
    number, label = (Head("", "", None, Calibration(), x) for x in ((), ("no", "yes")))
    return [
        Outcomes(number, regression, y, squares, None, None),
        Outcomes(label, classification, y, np.ones(ROWS), None, correct),
    ]


def test_few_sound_models_have_a_weak_slice():
    random = np.random.default_rng(0)
    assert sum(bool(weak_slices(MASKS, outcomes(random), None)[0]) for _ in range(100)) <= 3


def test_slices_are_found_by_error_and_by_recall():
    noise, recall = np.where(LEVELS[3] == 1, 4, 1), np.where(LEVELS[7] == 2, 0.2, 0.9)
    warnings, columns = weak_slices(MASKS, outcomes(np.random.default_rng(0), noise, recall), None)
    assert sorted(columns) == ["c3", "c7"]
    assert any("rmse is" in each and "where c3 is 1" in each for each in warnings)
    assert any("of the class 'yes' where c7 is 2" in each for each in warnings)


@pytest.mark.parametrize(("usual_loss", "is_weak"), [(0.02, False), (0.2, True)])
def test_a_log_loss_that_is_tiny_everywhere_makes_no_weak_slice(usual_loss, is_weak):
    losses = usual_loss * np.where(LEVELS[3] == 1, 5, 1)
    head, y = Head("", "", None, Calibration(), ("no", "yes")), np.zeros(ROWS, int)
    found = Outcomes(head, classification, y, losses, None, y == 0)
    assert weak_slices(MASKS, [found], None)[1] == ["c3"] * is_weak


@pytest.mark.slow
def test_a_run_says_for_which_target_it_is_no_better_than_a_constant():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2, 600))
    names = [f"person {i}" for i in range(600)]
    frame = pd.DataFrame(
        {"name": names, "x": x, "size": x + noise / 2, "team": LEVELS.ravel()[:600] > 0}
    )
    quick = {"folds": 1, "epochs": 8, "hidden": (16,), "baselines": False}
    config = RunConfig("teams.csv", target=("size", "team"), **quick)
    plan = make_plan(config, load_dataset(config, frame))
    found = plan.task.evaluate(fit_model(plan)[0], plan.test_rows, None, plan.rows, plan.config)
    [warning] = [each for each in found.warnings if "no better than a constant" in each]
    assert "for 'team'" in warning
    assert "'name' (an id or a name" in warning
    errors = plan.test_rows.y[:, 0] - plan.dataset.train.y[:, 0].mean()
    assert found.others["constant"]["rmse_size"] == pytest.approx(np.sqrt(np.mean(errors**2)))


@pytest.mark.slow
def test_a_segmenter_of_noise_is_no_better_than_a_constant(tmp_path):
    random = np.random.default_rng(0)
    x, y = (
        random.integers(256, size=(40, 16, 16, 1), dtype="uint8"),
        random.random((40, 16, 16)) < 0.2,
    )
    np.savez(tmp_path / "noise.npz", x=x, y=y.astype(int))
    config = RunConfig(str(tmp_path / "noise.npz"), epochs=1, hidden=(4,), unfamiliar_share=0)
    plan = make_plan(config, load_dataset(config))
    found = plan.task.evaluate(fit_model(plan)[0], plan.test_rows, None, plan.rows, plan.config)
    assert "no better than a constant" in found.warnings[0]
    assert found.others["constant"]["accuracy"] == pytest.approx(np.mean(plan.test_rows.y == 0))
