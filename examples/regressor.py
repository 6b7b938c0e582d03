"""Learns input-dependent noise with the zoo's regressor."""

import keras
import numpy as np

from keras_lbd.models import mlp_regressor

keras.utils.set_random_seed(0)
x = np.random.uniform(-3, 3, 4000)
y = np.sin(x) + np.random.normal(0, 0.1 + 0.1 * np.abs(x))

model = mlp_regressor(1, hidden=(64, 64), likelihood="heteroscedastic")
model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, 3000)))
model.fit(x[:3000, None], y[:3000], epochs=30, verbose=2)

lower, upper = model.predict_distribution(x[3000:, None]).interval(0.9)
print(f"coverage: {np.mean((lower <= y[3000:]) & (y[3000:] <= upper)):.3f}")
for point, std in zip((0, 2.5), model.predict_distribution([[0], [2.5]]).std, strict=True):
    print(f"std at {point}: {std:.3f}")
