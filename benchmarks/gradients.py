"""Bias and variance of the rates' gradient, against enumeration of all 1,024 masks of 10 units."""

import itertools
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import print_table
from matplotlib.figure import Figure
from scipy.special import expit, log_softmax

from keras_lbd.layers import make_dropout
from keras_lbd.models import BayesianModel

UNITS, ROWS, COPIES, DRAWS = 10, 16, 256, 400
RATES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8)
METHODS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "ARM": ("lbd", "arm", {}),
    "DisARM": ("lbd", "disarm", {}),
    "REINFORCE": ("lbd", "reinforce", {}),
    "DARN": ("lbd", "darn", {}),
    "Concrete, temperature 0.1": ("concrete", "arm", {"temperature": 0.1}),
    "Concrete, temperature 0.67": ("concrete", "arm", {"temperature": 0.67}),
}
PLOT = Path(__file__).parents[1] / "docs/images/gradients.png"

_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS, UNITS)).astype("float32")
KERNEL = _random.normal(0, 0.7, (UNITS, 3))
Y = (X @ KERNEL + _random.gumbel(size=(ROWS, 3))).argmax(axis=1)
MASKS = np.array(list(itertools.product([0.0, 1.0], repeat=UNITS)))


def exact_gradient(rate: float) -> np.ndarray:
    """Of the expected NLL with respect to each logit, by central differences in float64."""

    def expected_nll(logits: np.ndarray) -> float:
        keep = expit(logits)
        nll = -log_softmax(X * (MASKS / keep)[:, None] @ KERNEL, axis=-1)[:, range(ROWS), Y]
        return np.where(MASKS, keep, 1 - keep).prod(axis=1) @ nll.mean(axis=1)

    logit = np.log((1 - rate) / rate)
    return (
        np.array([expected_nll(logit + h) - expected_nll(logit - h) for h in 1e-5 * np.eye(UNITS)])
        / 2e-5
    )


def sampled_gradients(method: str, rate: float) -> np.ndarray:
    """Through the real training loss, with the KL made negligible; `(DRAWS, UNITS)`."""
    strategy, estimator, options = METHODS[method]
    dropout, head = make_dropout(strategy, rate, seed=0, **options), keras.layers.Dense(3)
    network = keras.Sequential([keras.Input((UNITS,)), dropout, head])
    head.kernel.assign(KERNEL)
    model = BayesianModel(network, estimator=estimator, num_examples=10**12)
    x, y = np.tile(X, (COPIES, 1)), np.tile(Y, COPIES)

    @tf.function(autograph=False)
    def draw() -> tf.Tensor:
        with tf.GradientTape(persistent=True) as tape:
            loss, logits = model.compute_loss(x, y, model(x, training=True)), dropout.logits()
        return tape.gradient(loss, dropout.offsets) / tape.gradient(logits, dropout.offsets)

    return np.array([draw() for _ in range(DRAWS)])


def errors(method: str, rate: float) -> tuple[float, float, float]:
    """Relative to the exact gradient: the bias, its noise floor, and the variance for 16 rows."""
    exact, gradients = exact_gradient(rate), sampled_gradients(method, rate)
    size, variance = np.linalg.norm(exact), gradients.var(axis=0, ddof=1).sum()
    bias = np.linalg.norm(gradients.mean(axis=0) - exact)
    return bias / size, np.sqrt(variance / DRAWS) / size, variance * COPIES / size**2


def main() -> None:
    results = {method: np.array([errors(method, rate) for rate in RATES]) for method in METHODS}
    figure = Figure(figsize=(10, 4), dpi=100, layout="constrained")
    left, right = figure.subplots(1, 2)
    for method, values in results.items():
        (line,) = left.semilogy(RATES, values[:, 0], marker="o")
        left.semilogy(RATES, values[:, 1], linestyle=":", color=line.get_color())
        right.semilogy(RATES, values[:, 2], marker="o", label=method)
    left.set(
        title="Bias (dotted: what sampling noise alone gives)",
        ylabel="error of the mean / exact gradient",
    )
    right.set(
        title=f"Variance on a batch of {ROWS} rows", ylabel="variance / exact gradient squared"
    )
    figure.supxlabel("dropout rate")
    right.legend(frameon=False)
    figure.savefig(PLOT)
    rows = [
        [method, *(f"{value:.4f}" for value in values[RATES.index(0.2)])]
        for method, values in results.items()
    ]
    print_table(["At rate 0.2", "Bias", "Noise floor", "Variance"], rows)
    print_table(["Rate", *map(str, RATES)], [["DARN's bias", *results["DARN"][:, 0].round(2)]])


if __name__ == "__main__":
    main()
