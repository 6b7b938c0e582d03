"""Reasons and importance on small networks, against enumeration and closed forms."""

import itertools
import math

import keras
import numpy as np
import pytest

from keras_lbd.models import BayesianModel, mlp_classifier, mlp_regressor
from keras_lbd.models.posthoc.attribution import make_background
from keras_lbd.training.analysis.explain import (
    Cells,
    Columns,
    Scored,
    collinearity_warnings,
    permutation_importance,
    reason_columns,
)
from keras_lbd.training.analysis.shapley import shapley_values
from keras_lbd.training.data.dataset import Rows
from keras_lbd.training.evaluation import regression

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2000, 5)).astype("float32")
SLOPES = np.array([3.0, -2.0, 1.0, 0.0, 0.0], "float32")


def with_background(model):
    model.background = make_background(X, np.arange(5))
    return model


def linear():
    model = mlp_regressor(5, hidden=())
    model.network.layers[-1].kernel.assign(SLOPES[:, None])
    return with_background(model)


def exact_shapley(answer, row, background):
    """Averages each column's gain over all 32 sets of columns, and all background rows."""
    sets = list(itertools.product([False, True], repeat=5))
    worth = {known: answer(np.where(known, row, background)).mean() for known in sets}
    values = np.zeros(5)
    for known, column in itertools.product(sets, range(5)):
        if not known[column]:
            joined = (*known[:column], True, *known[column + 1 :])
            values[column] += (worth[joined] - worth[known]) / (5 * math.comb(4, sum(known)))
    return values


def behind_other_layers():
    stack = [keras.Input((5,)), keras.layers.Activation("tanh"), keras.layers.Dense(8, "relu")]
    return BayesianModel(keras.Sequential([*stack, keras.layers.Dense(3)]))


@pytest.mark.parametrize(
    "make",
    [lambda: mlp_classifier(5, 3, hidden=(8, 8), standardise=(1.0, 2.0)), behind_other_layers],
)
def test_values_are_close_to_the_exact_ones_and_add_up(make):
    keras.utils.set_random_seed(0)
    model, rows, classes = with_background(make()), X[:3], np.array([2, 0, 1])
    (ours,) = shapley_values(Columns(model).networks(), rows, model.background, [classes])
    for row, values, own in zip(rows, ours, classes, strict=True):
        answer = lambda x, own=own: np.asarray(model(x))[:, own]  # noqa: E731
        exact = exact_shapley(answer, row, model.background)
        np.testing.assert_allclose(values, exact, atol=0.05 * np.abs(exact).max())
        assert values.sum() == pytest.approx(exact.sum(), abs=1e-5)


def test_reasons_name_the_column_its_value_and_the_direction():
    model, row = linear(), np.float32([[0.1, 2.0, 1.5, 9.0, 0.0]])
    reasons = reason_columns(model, row, [model.predict_distribution(row)], 2)
    assert {name: texts[0] for name, texts in reasons.items()} == {
        "reason_1": "feature 1 = 2 lowers the prediction by 4",
        "reason_2": "feature 2 = 1.5 raises the prediction by 1.5",
    }


def test_the_background_has_each_columns_spread_and_no_training_row():
    background = make_background(X, np.arange(5))
    np.testing.assert_allclose(background.mean(axis=0), X.mean(axis=0), atol=0.02)
    assert not (background[:, None] == X).all(axis=-1).any()


def test_importance_is_the_rise_in_error_with_an_honest_error_bar():
    model, y = linear(), X @ SLOPES + RANDOM.normal(size=2000)
    scored = [Scored(y, regression)]
    rises, errors, used = permutation_importance(Columns(model), Rows(X, y), scored, 1)
    # Shuffling a column adds twice its share of the variance to the squared error.
    np.testing.assert_array_less(
        np.abs(rises - (np.sqrt(1 + 2 * SLOPES**2) - 1)), 3 * errors + 1e-5
    )
    assert errors.max() < 0.1
    assert used == 2000


def test_columns_that_say_the_same_are_paired():
    size, town = (
        X[:, 0].astype(float),
        RANDOM.choice(["north", "south", "east"], 2000).astype(object),
    )
    numbers = {"size": size, "log size": np.exp(size), "tax": 1.0 * (town == "east")}
    cells = {name: Cells(x, x) for name, x in (numbers | {"other": X[:, 2] + X[:, 0]}).items()}
    cells |= {"town": Cells(town, None), "code": Cells(town + "1", None)}
    (warning,) = collinearity_warnings(cells, ["size", "town"])
    assert "'size' and 'log size'; 'tax' and 'town'; 'town' and 'code'." in warning
    assert collinearity_warnings(cells, ["other"]) == []
