"""The warnings about coverage, on simulated split-conformal models."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.training.analysis.explain import Slice, slice_warnings
from keras_lbd.training.evaluation import diagnostics
from keras_lbd.training.evaluation.heads import Head
from keras_lbd.training.evaluation.metrics import Scores, effective_rows

RUNS = 1000


def calibration_of(kind, rows):
    levels = range(1, 1000 * rows // (rows + 1) + 1)
    return {
        "intervals": Calibration(signed_scores=(0.0,) * rows),
        "sets": Calibration(set_scores=((0.0,) * rows,)),
        "intervals of format 1": Calibration(half_widths=tuple(levels)),
        "sets of format 1": Calibration(set_thresholds=(0.5, 0.5)),
    }[kind]


def covered(calibration_rows, test_rows, seed=0):
    """Says, for each of many sound runs, which test scores are within the conformal quantile."""
    random, rank = np.random.default_rng(seed), math.ceil(0.9 * (calibration_rows + 1))
    limits = np.sort(random.random((RUNS, calibration_rows)))[:, rank - 1 : rank]
    return random.random((RUNS, test_rows)) <= limits


@pytest.mark.parametrize("kind", ["intervals", "sets", "intervals of format 1", "sets of format 1"])
@pytest.mark.parametrize(("rows", "test_rows"), [(40, 100), (160, 400), (39, 5000)])
def test_few_sound_runs_get_any_warning(kind, rows, test_rows):
    calibration, quarter, warned = calibration_of(kind, rows), test_rows // 4, 0
    head = Head("", "", SimpleNamespace(kind="gaussian"), calibration, ())
    for run in covered(rows, test_rows):
        classes = dict(zip("abcd", run.reshape(4, -1).mean(axis=1), strict=True))
        scores = Scores({"coverage": run.mean()}, classes, dict.fromkeys(classes, quarter))
        slices = [Slice("x", "", quarter, {"coverage": x}) for x in run.reshape(-1, 4).mean(axis=0)]
        warned += bool(
            diagnostics.coverage_warnings(scores, test_rows, calibration)
            or slice_warnings(slices, [head], None)
        )
    assert warned <= 0.05 * RUNS


def test_a_class_with_scores_of_its_own_is_judged_by_their_number():
    calibration = Calibration(set_scores=((0.0,) * 900, (0.0,) * 19))
    rows = {"a": 500, "b": 500}
    for short, is_warned in (("a", True), ("b", False)):
        scores = Scores({"set_coverage": 0.89}, {"a": 0.98, "b": 0.98} | {short: 0.8}, rows)
        found = diagnostics.coverage_warnings(scores, 1000, calibration, ["a", "b"])
        assert [f"80% of {short!r}. Train with" in x for x in found] == [True] * is_warned


def test_uneven_weights_count_as_fewer_rows():
    weights, calibration = np.tile([1.0] * 19 + [50.0], 20), calibration_of("intervals", 900)
    shares = np.average(covered(900, 400), axis=1, weights=weights)
    rows = effective_rows(400, weights)
    warned = [
        diagnostics.coverage_warnings(Scores({"coverage": x}), rows, calibration) for x in shares
    ]
    assert sum(map(bool, warned)) <= 0.05 * RUNS


@pytest.mark.parametrize("kind", ["intervals", "sets", "intervals of format 1"])
def test_a_real_shortfall_is_warned_of(kind):
    calibration, scores = calibration_of(kind, 160), Scores({"coverage": 0.8})
    assert "only 80%" in diagnostics.coverage_warnings(scores, 400, calibration)[0]
    assert not diagnostics.coverage_warnings(scores, 10, calibration)


def test_a_model_without_conformal_scores_is_held_to_its_level():
    assert diagnostics.coverage_warnings(Scores({"coverage": 0.86}), 400, Calibration())
