"""The rates' gradient through the real training loss, against enumeration of all masks."""

import keras
import numpy as np
import pytest
from exact_gradients import WEIGHTS, Tiny, X, Y
from scipy.optimize import minimize
from scipy.special import expit


@pytest.mark.parametrize("weights", [np.ones(4, "float32"), WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("estimator", ["arm", "disarm", "reinforce"])
def test_mean_gradient_matches_enumeration(estimator, weights):
    """Fails if the passes do not share noise or weights, or the gradient through 1/p is lost."""
    Tiny(estimator).assert_unbiased(weights, copies=2000, draws=100, within=0.02)


@pytest.mark.slow
def test_mean_gradient_includes_an_activity_regulariser_behind_a_mask():
    Tiny("disarm", activity=0.5).assert_unbiased(WEIGHTS, copies=4, draws=6000, within=0.03)


@pytest.mark.slow
def test_variance_falls_with_the_batch_size():
    """It would not if the batch's mean loss multiplied its summed noise."""
    tiny = Tiny("arm")
    small, large = (tiny.sampled_gradients(WEIGHTS, copies, 300)[1] for copies in (4, 400))
    np.testing.assert_allclose(small / large, 100, rtol=0.4)


@pytest.mark.parametrize("estimator", ["arm", "disarm"])
@pytest.mark.slow
def test_rates_converge_to_the_enumerated_optimum(estimator):
    tiny = Tiny(estimator)
    for layer in tiny.denses:
        layer.trainable = False
    class_weight = {0: 2.0, 1: 0.5}
    weights = np.array([class_weight[label] for label in Y])
    best = 1 - expit(minimize(tiny.exact_loss, np.zeros(5), (weights,)).x)
    assert np.abs(best - [0.3, 0.3, 0.3, 0.55, 0.55]).max() > 0.2

    tiny.model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.005, 3000)))
    x, y = np.tile(X, (25_000, 1)), np.tile(Y, 25_000)
    tiny.model.fit(x, y, batch_size=200, epochs=6, class_weight=class_weight, verbose=0)
    np.testing.assert_allclose(
        np.concatenate([layer.rate for layer in tiny.dropouts]), best, atol=0.015
    )
