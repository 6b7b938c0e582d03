"""Do rates forget where they start? Fashion-MNIST, with plain `optimizer="adam"` and defaults."""

from typing import Any

import numpy as np
from harness import fashion_mnist, print_table, results_of

EPOCHS, BATCH_SIZE = 15, 256


def measure(start: float) -> dict[str, Any]:
    """A 784-512-512-10 network whose two dropout layers start at `start`."""
    import keras

    from keras_lbd.layers import LearnableBernoulliDropout
    from keras_lbd.models import BayesianModel
    from keras_lbd.training.evaluation.classification import uncertainty_metrics

    keras.utils.set_random_seed(0)
    x, y, x_test, y_test = fashion_mnist()
    dropouts = [LearnableBernoulliDropout(start) for _ in range(2)]
    hidden = [layer for dropout in dropouts for layer in (keras.layers.Dense(512, "relu"), dropout)]
    model = BayesianModel(keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)]))
    model.compile(optimizer="adam")
    model.fit(x, y, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)
    metrics = uncertainty_metrics(y_test, model.predict_distribution(x_test))
    return metrics | {"rates": [float(np.mean(dropout.rate)) for dropout in dropouts]}


if __name__ == "__main__":
    rows = [
        [
            start,
            *(f"{value:.3f}" for value in (*result["rates"], result["accuracy"], result["nll"])),
        ]
        for (start,), result in results_of("convergence", measure, [(0.05,), (0.5,)]).items()
    ]
    print_table(["Start", "First rate", "Second rate", "Test accuracy", "Test NLL"], rows)
