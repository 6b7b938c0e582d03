import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_lbd.sklearn import LBDClassifier, LBDRegressor
from keras_lbd.training.errors import UserError

QUICK = {"epochs": 1, "folds": 1, "hidden": (16,), "gates": False, "unfamiliar_share": 0}
FLOAT32 = "The networks compute in float32, whose rounding depends on the batch; it wants 1e-7."
EXCEPTIONS = {
    "check_methods_subset_invariance": FLOAT32,
    "check_methods_sample_order_invariance": FLOAT32,
    "check_fit_idempotent": "On a busy machine, a fit without XLA may round differently each time.",
}


@pytest.mark.exhaustive
@parametrize_with_checks(
    [LBDClassifier(**QUICK), LBDRegressor(**QUICK)], expected_failed_checks=lambda _: EXCEPTIONS
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_settings_are_parameters():
    model = clone(LBDRegressor(epochs=3)).set_params(hidden=(8, 8))
    assert repr(model) == "LBDRegressor(epochs=3, hidden=(8, 8))"
    with pytest.raises(TypeError, match="no setting 'epoch'"):
        LBDClassifier(epoch=3)


@pytest.mark.slow
def test_a_classifier_takes_a_frame_pickles_and_writes_nothing(make_houses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, new = make_houses(300), make_houses(200, seed=1)
    y, truth = (np.where(each.pop("price") > 250_000, "High", "high ") for each in (x, new))
    model = pickle.loads(pickle.dumps(LBDClassifier(**QUICK | {"epochs": 2}).fit(x, y)))
    assert model.score(new, truth) > 0.8
    rises = permutation_importance(model, new, truth, n_repeats=1, random_state=0).importances_mean
    assert pd.Series(rises, new.columns).idxmax() == "Area (m²)"
    assert model.predict_distribution(new).sets().shape == (200, 2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_regressor_is_searched_in_a_pipeline():
    x = np.random.default_rng(0).normal(size=(200, 2))
    pipeline = make_pipeline(StandardScaler(), LBDRegressor(**QUICK))
    split = [(np.arange(150), np.arange(150, 200))]
    grid = {"lbdregressor__learning_rate": [1e-6, 0.02]}
    search = GridSearchCV(pipeline, grid, cv=split, refit=False, error_score="raise")
    scores = search.fit(x, 3 * x[:, 0]).cv_results_["mean_test_score"]
    assert scores[0] < 0.5 < 0.9 < scores[1]


@pytest.mark.slow
def test_a_marker_of_missing_inputs_leaves_the_classes_alone_and_new_rows_need_no_weight():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"w": random.uniform(1, 2, 300), "size": random.uniform(1, 4, 300)})
    y = np.array(["cat", "dog", "horse"])[x["size"].astype(int) - 1]
    model = LBDClassifier(missing=["0"], weight="w", **QUICK | {"epochs": 2}).fit(x, y)
    assert model.score(x, y) > 0.9
    np.testing.assert_array_equal(model.predict_proba(x[["size"]]), model.predict_proba(x))


@pytest.mark.slow
def test_a_sparse_matrix_is_read_as_its_array_and_a_target_of_zero_is_no_gap():
    x = np.random.default_rng(0).integers(1, 5, (200, 2)).astype(float)
    y = 10.0 * (x[:, 0] - 1)
    model = LBDRegressor(missing=["0"], **QUICK | {"epochs": 2}).fit(sparse.csr_array(x), y)
    np.testing.assert_array_equal(model.predict(sparse.coo_matrix(x)), model.predict(x))
    assert np.abs(model.predict(x)[y == 0]).max() < 2


def test_a_sparse_matrix_past_the_limits_is_refused_before_it_is_made_dense():
    with pytest.raises(UserError, match="cells in X"):
        LBDRegressor().fit(sparse.coo_array((10**6, 4000)), np.zeros(10**6))
