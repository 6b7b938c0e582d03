"""The three networks that the speed benchmark times."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel

Dropout = Callable[..., keras.Layer]
RATE = 0.2


def _mlp(*widths: int) -> Callable[[Dropout], list[keras.Layer]]:
    def make(dropout: Dropout) -> list[keras.Layer]:
        hidden = [layer for w in widths[:-1] for layer in (layers.Dense(w, "relu"), dropout(RATE))]
        return [*hidden, layers.Dense(widths[-1])]

    return make


def _convnet(dropout: Dropout) -> list[keras.Layer]:
    made = []
    for filters in (16, 32):
        made += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization()]
        made += [
            layers.ReLU(),
            layers.MaxPooling2D(),
            dropout(RATE, noise_shape=(None, 1, 1, None)),
        ]
    return [*made, layers.Flatten(), layers.Dense(64, "relu"), dropout(RATE), layers.Dense(10)]


@dataclass(frozen=True)
class Shape:
    """`products` are the multiply-adds per row of each kernel; the first lies before any mask."""

    inputs: tuple[int, ...]
    make_layers: Callable[[Dropout], list[keras.Layer]]
    classes: int  # 0 for regression
    batch_size: int
    epoch_rows: int
    prediction_rows: int
    products: tuple[int, ...]

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        x = random.random((rows, *self.inputs), "float32")
        return x, random.integers(self.classes, size=rows) if self.classes else x[:, :1]

    def network(self, dropout: Dropout, *ending: keras.Layer) -> keras.Sequential:
        return keras.Sequential([keras.Input(self.inputs), *self.make_layers(dropout), *ending])

    def stock(self, **settings: object) -> keras.Model:
        model = self.network(layers.Dropout)
        loss = keras.losses.SparseCategoricalCrossentropy(True) if self.classes else "mse"
        model.compile("adam", loss, **settings)
        return model

    def learnable(self) -> BayesianModel:
        likelihood = "categorical" if self.classes else "gaussian"
        model = BayesianModel(self.network(LearnableBernoulliDropout), likelihood)
        model.compile("adam")
        return model

    def training_operations(self) -> int:
        """Per row: forwards, both gradients (the inputs need none), and the twin."""
        return 2 * (2 * self.products[0] + 4 * sum(self.products[1:]))

    def sampling_operations(self, samples: int) -> int:
        return 2 * (self.products[0] + samples * sum(self.products[1:]))


SHAPES = {
    "image MLP": Shape(
        (784,), _mlp(512, 512, 10), 10, 128, 16_384, 2_000, (784 * 512, 512 * 512, 5120)
    ),
    "table MLP": Shape((8,), _mlp(50, 50, 1), 0, 32, 32_768, 10_000, (400, 2500, 50)),
    "convnet": Shape(
        (28, 28, 1), _convnet, 10, 128, 2_048, 256, (784 * 144, 196 * 4608, 1568 * 64, 640)
    ),
}
