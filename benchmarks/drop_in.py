"""Rates and test NLL on the digits, from a stock `fit` and custom loops, beside `BayesianModel`."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from harness import print_table, results_of
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

from keras_lbd.layers import LearnableBernoulliDropout, kl_divergence
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import BayesianModel

ROWS, BATCH, EPOCHS, SEEDS = 1400, 56, 100, range(3)
NETWORKS = {"narrow": (32,), "wide": (128, 128)}
WAYS = {
    "bayesian": "`BayesianModel`",
    "darn": '`BayesianModel(estimator="darn")`',
    "fit": "Stock `fit`",
    "losses": "A loop with `model.losses`",
    "forgotten": "A loop that forgets them",
    "kl": "A loop with `kl_divergence`",
    "own_loss": "A loop with its own loss on a `BayesianModel`",
}
crossentropy = keras.losses.sparse_categorical_crossentropy


def loss_function(way: str, network: keras.Model) -> Callable[[Any, Any], Any]:
    """The loss of one of the custom loops."""
    model = BayesianModel(network, num_examples=ROWS) if way == "own_loss" else network

    def loss(x: Any, y: Any) -> Any:
        nll = tf.reduce_mean(crossentropy(y, model(x, training=True), model is network))
        if way == "forgotten":
            return nll
        return nll + (sum(model.losses) if way == "losses" else kl_divergence(network) / ROWS)

    return loss


def train(way: str, network: keras.Model, x: np.ndarray, y: np.ndarray) -> None:
    """One pass over the rows, which hold all epochs."""
    optimizer = keras.optimizers.Adam()
    if way in ("bayesian", "darn", "fit"):
        estimator = "darn" if way == "darn" else "disarm"
        bayesian = BayesianModel(network, estimator=estimator, num_examples=ROWS)
        model = network if way == "fit" else bayesian
        loss = keras.losses.SparseCategoricalCrossentropy(True) if way == "fit" else None
        model.compile(optimizer, loss, steps_per_execution=50, jit_compile=False)
        model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
        return
    loss_of, weights = loss_function(way, network), network.trainable_weights
    optimizer.build(weights)

    @tf.function(autograph=False)
    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(x, y)
        optimizer.apply(tape.gradient(loss, weights), weights)

    with warnings.catch_warnings(action="ignore" if way == "forgotten" else "default"):
        for start in range(0, len(x), BATCH):
            step(x[start : start + BATCH], y[start : start + BATCH])


def measure(size: str, way: str, seed: int) -> dict[str, Any]:
    """A seed gives every way the same split, first weights, batches and masks' noise."""
    x, y = shuffle(*load_digits(return_X_y=True), random_state=seed)
    x = (x / 16).astype("float32")
    keras.utils.set_random_seed(seed)
    count = ROWS if way in ("fit", "losses", "forgotten") else None
    stack: list[Any] = [keras.Input((64,))]
    for width in NETWORKS[size]:
        stack += [keras.layers.Dense(width, "relu"), LearnableBernoulliDropout(num_examples=count)]
    network = keras.Sequential([*stack, keras.layers.Dense(10)])
    random = np.random.default_rng(seed)
    order = np.concatenate([random.permutation(ROWS) for _ in range(EPOCHS)])
    train(way, network, x[order], y[order])
    mean = BayesianModel(network).predict_distribution(x[ROWS:], samples=200).mean
    return {
        "rates": [float(layer.rate.mean()) for layer in dropout_layers(network)],
        "nll": float(-np.log(mean[np.arange(len(mean)), y[ROWS:]]).mean()),
    }


def main() -> None:
    jobs = [(size, way, seed) for seed in SEEDS for size in NETWORKS for way in WAYS]
    results = results_of("drop_in", measure, jobs)

    def of(size: str, way: str, name: str) -> np.ndarray:
        return np.array([results[size, way, seed][name] for seed in SEEDS])

    def cells(size: str, way: str) -> list[str]:
        rates = ", ".join(f"{rate:.3f}" for rate in of(size, way, "rates").mean(axis=0))
        return [rates, f"{of(size, way, 'nll').mean():.4f}"]

    rows = [[title, *cells("narrow", way), *cells("wide", way)] for way, title in WAYS.items()]
    print_table(["Trained by", "Narrow: rate", "Test NLL", "Wide: rates", "Test NLL"], rows)
    runs = [(results[job], results[job[0], "bayesian", job[2]]) for job in jobs]
    rate = max(np.abs(np.subtract(run["rates"], base["rates"])).max() for run, base in runs)
    nll = max(abs(run["nll"] / base["nll"] - 1) for run, base in runs)
    print(f"Furthest from BayesianModel in any one run: rates by {rate:.3f}, NLL by {nll:.1%}")


if __name__ == "__main__":
    main()
