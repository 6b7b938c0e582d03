"""The baselines inside a run: what they share, and that each is what its paper describes."""

import numpy as np
import pytest
from scipy import optimize, special, stats

from keras_lbd.training.comparison import fitting
from keras_lbd.training.comparison.compare import Comparison
from keras_lbd.training.comparison.corruptions import corruptions_for
from keras_lbd.training.comparison.fitting import MethodFitter, check_baselines, method_plan
from keras_lbd.training.comparison.methods import METHODS, parse_variants
from keras_lbd.training.comparison.scoring import (
    Scorer,
    check_shift,
    interval_ece,
    risk_coverage_area,
    shifted_means,
)
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.plan import make_plan

TINY = {"folds": 1, "epochs": 2, "hidden": (8,), "baselines": False, "explain": False}


def fitted(names, config, frame=None):
    """Yields each method's model, plan and fitter, as one job of a comparison makes them."""
    dataset, shared = load_dataset(config, frame), {}
    for variant in parse_variants(names):
        plan = method_plan(variant.method, variant.config(config, 0), dataset)
        fitter = MethodFitter(variant.method, {} if ":" in variant.name else shared, plan)
        yield fitter.fit()[0], plan, fitter


def best_temperature(logits, y):
    """For `(networks, rows, classes)` logits whose probabilities are averaged.

    As in every run, a prior that is worth one row keeps the temperature finite.
    """

    def loss(log_temperature):
        mean = special.softmax(logits / np.exp(log_temperature), axis=-1).mean(axis=0)
        return log_temperature**2 - np.log(mean[np.arange(len(y)), y]).sum()

    return np.exp(optimize.minimize_scalar(loss, bounds=(-3, 3)).x)


def test_post_hoc_methods_share_one_fit_and_temperature_is_pure(monkeypatch):
    fits, fit_members = [], fitting.fit_members
    monkeypatch.setattr(
        fitting, "fit_members", lambda *a, **k: fits.append(1) or fit_members(*a, **k)
    )
    (sampled, *_), (model, plan, fitter) = fitted("laplace,temperature", RunConfig(**TINY))
    test, held = plan.dataset.test, plan.rows.raw[plan.rows.folds[0].validation]
    assert len(fits) == 1
    np.testing.assert_allclose(sampled(test.x), model(test.x), atol=1e-6)
    assert sampled.predict_distribution(test.x).mutual_information.mean() > 1e-6

    temperature = model.calibration.temperature
    by_hand = best_temperature(np.array(model.network(held.x))[None], held.y)
    assert temperature == pytest.approx(by_hand, rel=0.005)

    def nll(x, temperature):
        scaled = special.log_softmax(np.array(model.network(x)) / temperature, axis=1)
        return -scaled[np.arange(len(x)), test.y].mean()

    curves = Scorer(model, plan, fitter.detector).shifted()
    noisy = corruptions_for(plan.dataset.train.x).apply(test.x, "noise", 5)
    assert curves["noise"]["nll"][0] == pytest.approx(nll(test.x, temperature), rel=1e-4)
    assert curves["noise"]["nll"][5] == pytest.approx(nll(noisy, temperature), rel=1e-4)
    assert curves["noise"]["nll_uncalibrated"][5] == pytest.approx(nll(noisy, 1), rel=1e-4)
    means = shifted_means(curves)
    assert means["shifted_nll"] == pytest.approx(np.mean([x["nll"][1:] for x in curves.values()]))
    assert means["shifted_nll"] == means["shifted_nll_without_distance"]
    assert means["shifted_nll"] != means["shifted_nll_with_distance"]
    assert model.novelty is None


def test_an_ensembles_networks_differ_and_are_calibrated_together():
    model, plan, _ = next(fitted("ensemble:3,lbd", RunConfig(**TINY)))
    single = make_plan(plan.config, plan.dataset).rows.folds[0]
    assert [x.fit.tolist() for x in plan.rows.folds] == [single.fit.tolist()] * 3
    held = plan.rows.raw[single.validation]
    logits = np.array([member.network(held.x) for member in model.members])
    assert np.abs(np.diff(logits, axis=0)).mean(axis=(1, 2)).min() > 0.1
    assert model.calibration.temperature == pytest.approx(
        best_temperature(logits, held.y), rel=0.005
    )


def test_an_ensemble_of_regressors_has_the_best_held_out_scales():
    config = RunConfig("diabetes", **TINY, unfamiliar_share=0)
    model, plan, _ = next(fitted("ensemble:2,lbd", config))
    held = plan.rows.raw[plan.rows.folds[0].validation]
    result = model.predict_distribution(held.x)
    assert np.sqrt(np.mean(np.square((held.y - result.mean) / result.std))) == pytest.approx(1, 0.1)

    def ece(y):
        return interval_ece(y, result)

    even = stats.norm.ppf((np.arange(len(held)) + 0.5) / len(held))
    assert ece(result.mean + even * result.std) < 0.03
    assert ece(result.mean) == pytest.approx(0.5)


@pytest.mark.exhaustive
def test_laplace_and_shift_take_a_table_with_folds_weights_and_several_targets(make_houses):
    houses = make_houses(150).assign(count=np.arange(150) % 3 + 1)
    settings = TINY | {"folds": 2, "target": ["price", "town"], "weight": "count"}
    model, plan, fitter = next(fitted("laplace,lbd", RunConfig("houses.csv", **settings), houses))
    curves = Scorer(model, plan, fitter.detector).shifted()
    assert list(curves) == ["noise", "gaps", "scale"]
    assert np.isfinite(list(curves["gaps"].values())).all()
    assert {"nll", "ece", "accuracy", "coverage"} <= set(curves["gaps"])
    assert not {"rmse", "aurc"} & set(curves["gaps"])  # which would mix units
    assert curves["gaps"]["nll"][5] > curves["gaps"]["nll"][0]


def test_the_area_under_the_risk_coverage_curve():
    wrong = np.array([1.0, 0, 0, 1])
    assert risk_coverage_area(wrong, np.array([2, 0, 1, 3])) == pytest.approx((1 / 3 + 2 / 4) / 4)
    assert risk_coverage_area(wrong, np.zeros(4)) == 0.5
    assert risk_coverage_area(4 * wrong, np.zeros(4), np.array([1, 3, 3, 1]), root=True) == 1


def test_what_makes_no_sense_is_refused_before_training():
    def plan(**settings):
        config = RunConfig(**settings)
        return make_plan(config, load_dataset(config))

    with pytest.raises(UserError, match="--shift is for classification and regression"):
        check_shift(plan(model="vae"))
    with pytest.raises(UserError, match="ensemble is for classification and regression"):
        check_baselines([METHODS["lbd"], METHODS["ensemble"]], plan(model="vae"))
    with pytest.raises(UserError, match="Leave out --no-calibrate"):
        check_baselines([METHODS["temperature"]], plan(calibrate=False))


def test_baselines_keep_a_tables_default_folds_from_making_every_method_an_ensemble(
    store, make_houses
):
    def folds(methods, **settings):
        config = RunConfig("houses.csv", target="price", **settings)
        dataset = load_dataset(config, make_houses(50))
        comparison = Comparison(config, parse_variants(methods), 1, dataset, None)
        return {child.config.folds for child in comparison.children}, len(comparison.notes)

    assert folds("lbd,mc") == ({5}, 0)
    assert folds("lbd,temperature") == ({1}, 1)
    assert folds("lbd,temperature", folds=3) == ({3}, 1)
