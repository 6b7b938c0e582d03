"""Adds learnable dropout to a trained network, and fine-tunes it."""

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from keras_lbd.models import BayesianModel, convert

keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, random_state=0)

dense = keras.layers.Dense
trained = keras.Sequential([keras.Input((64,)), dense(128, "relu"), dense(10, "softmax")])
trained.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
trained.fit(x_train, y_train, batch_size=128, epochs=20, verbose=0)
print(f"test NLL before: {log_loss(y_test, np.asarray(trained(x_test))):.3f}")

model = BayesianModel(convert(trained, dropout="lbd"), likelihood="categorical")
model.compile(keras.optimizers.Adam(0.002))
model.fit(x_train, y_train, epochs=20, verbose=0)

result = model.predict_distribution(x_test)
wrong = result.mean.argmax(axis=1) != y_test
print(f"test NLL after: {log_loss(y_test, result.mean):.3f}")
print(f"accuracy: {1 - wrong.mean():.3f}")
for name, rows in (("right", ~wrong), ("wrong", wrong)):
    print(f"mutual information when {name}: {result.mutual_information[rows].mean():.3f}")
