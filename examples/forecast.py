"""Forecasts a series one step ahead with an LSTM: fit, calibrate, plot the bands, log, export."""

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel
from keras_lbd.training import MlflowLogger

keras.utils.set_random_seed(0)
hours = np.arange(4000)
daily = np.sin(2 * np.pi * hours / 24)
noise = np.random.default_rng(0).normal(0, 0.2 + 0.1 * daily)  # busy hours vary more
load = (daily + 0.5 * np.sin(2 * np.pi * hours / 168) + noise).astype("float32")

# Each row is the last 24 hours, and its target the next. The three parts follow one another.
windows = np.lib.stride_tricks.sliding_window_view(load, 25)
x, y = windows[:, :-1, None], windows[:, -1]
train, held_out, test = slice(2000), slice(2000, 3000), slice(3000, None)

network = keras.Sequential(
    [
        keras.Input((24, 1)),
        keras.layers.LSTM(16),
        LearnableBernoulliDropout(initial_rate=0.1),
        keras.layers.Dense(2, kernel_initializer="zeros"),  # a mean and a noise
    ]
)
model = BayesianModel(network, likelihood="heteroscedastic")
model.compile(keras.optimizers.Adam(0.01))
logger = MlflowLogger(run_name="forecast")
model.fit(x[train], y[train], epochs=8, validation_split=0.1, callbacks=[logger], verbose=0)
model.calibrate(x[held_out], y[held_out], level=0.9)  # the run now has the calibrated model

result = model.predict_distribution(x[test])
lower, upper = result.interval(0.9)
print(f"rmse: {np.sqrt(np.mean((result.mean - y[test]) ** 2)):.3f}")
print(f"coverage: {np.mean((lower <= y[test]) & (y[test] <= upper)):.3f}")

figure, week = Figure(figsize=(8, 3), layout="constrained"), np.arange(168)
axes = figure.add_subplot(xlabel="hour of the first test week", ylabel="load")
axes.fill_between(week, lower[week], upper[week], alpha=0.3, label="90% interval")
axes.plot(week, result.mean[week], label="forecast")
axes.plot(week, y[test][week], ".", color="black", markersize=3, label="actual")
figure.legend(loc="outside upper center", ncols=3, frameon=False)
figure.savefig("forecast.png")

model.export("saved_model")
