"""Fits, calibrates and saves models in a folder, and checks those that other backends left there.

`.ci/check-backends` runs it on each backend in turn, as `python whole_fit.py FOLDER`.
"""

import sys
from pathlib import Path

import keras
import numpy as np

from keras_lbd.models import mlp_classifier, mlp_regressor

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(2300, 4)).astype("float32")
NOISY = X[:, 0] + np.random.default_rng(1).normal(0, 0.3, len(X))
TARGETS = {"classifier": np.digitize(NOISY, [-0.5, 0.5]), "regressor": NOISY}
TRAINING, HELD_OUT, TEST = slice(300), slice(300, 1300), slice(1300, None)


def answers(model):
    x = np.concatenate([X[TEST], 30 * X[:10]])  # the last rows are far from the data
    result = model.predict_distribution(x)
    arrays = {name: x for name, x in vars(result).items() if isinstance(x, np.ndarray)}
    bounds = result.sets() if hasattr(result, "sets") else np.transpose(result.interval())
    arrays["samples"] = model.predict_samples(x[:5], samples=3, seed=7)
    return arrays | {"bounds": bounds, "without_dropout": keras.ops.convert_to_numpy(model(x))}


def fit(kind, file):
    keras.utils.set_random_seed(0)
    if kind == "classifier":
        model = mlp_classifier(4, 3, hidden=(16,), entropy_weight="auto")
    else:
        model = mlp_regressor(4, hidden=(16,), entropy_weight=20)
    y = TARGETS[kind]
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(X[TRAINING], y[TRAINING], 30, epochs=15, validation_split=0.2, verbose=0)
    model.calibrate(X[HELD_OUT], y[HELD_OUT])

    found, y = answers(model), y[TEST]
    mean, bounds = found["mean"][: len(y)], found["bounds"][: len(y)]
    if kind == "classifier":
        assert np.mean(mean.argmax(axis=1) == y) > 0.7
        covered = bounds[np.arange(len(y)), y]
    else:
        assert np.std(mean - y) < 0.4
        covered = (bounds[:, 0] <= y) & (y <= bounds[:, 1])
    assert 0.85 < covered.mean() < 0.96, covered.mean()
    print(f"{BACKEND} fitted {file.name}, which covers {covered.mean():.3f}")
    assert found["unfamiliar"][len(y) :].all()
    model.save(file)
    np.savez(file.with_suffix(".npz"), **found)


def check(file):
    """The model must answer as it did where it was fitted, and keep its optimizer."""
    model = keras.saving.load_model(file)
    found = answers(model)
    for name, expected in np.load(file.with_suffix(".npz")).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-4, err_msg=name)
    assert int(model.optimizer.iterations) == 120


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for kind in TARGETS:
        if not (own := folder / f"{kind}_from_{BACKEND}.keras").exists():
            fit(kind, own)
    for file in sorted(folder.glob("*.keras")):
        checked = file.with_suffix(f".{BACKEND}")
        if not (file.stem.endswith(BACKEND) or checked.exists()):
            check(file)
            checked.touch()
            print(f"{BACKEND} gave the same answers from {file.name}")
