"""Puts learnable dropout into your own network, and tracks it in MLflow."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_lbd.layers import LearnableBernoulliDropout
from keras_lbd.models import BayesianModel
from keras_lbd.training import MlflowLogger

keras.utils.set_random_seed(0)
images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

dropout = LearnableBernoulliDropout(initial_rate=0.2)
network = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, "relu"), dropout, keras.layers.Dense(10)]
)
model = BayesianModel(network, likelihood="categorical")
model.compile(optimizer="adam", metrics=["accuracy"])
model.fit(x, y, epochs=30, validation_split=0.1, callbacks=[MlflowLogger()], verbose=2)

result = model.predict_distribution(x_test, samples=50, seed=0)
correct = result.mean.argmax(axis=1) == y_test
print(f"mean rate: {dropout.rate.mean():.3f}")
print(f"accuracy: {correct.mean():.3f}")
print(f"entropy when right: {result.entropy[correct].mean():.3f}")
print(f"entropy when wrong: {result.entropy[~correct].mean():.3f}")
model.export("saved_model")
