"""How much longer prediction takes with novelty than without. Run it on an idle machine."""

from dataclasses import replace
from functools import partial

import keras
from harness import print_table
from novelty_images import published
from speed import race
from suite import config_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan

_TRAINING_IMAGES, _TEST_IMAGES = 3000, 1000


def time_ratio(config: RunConfig, dataset: Dataset) -> float:
    """Trains for one epoch, since the time to predict does not depend on the weights."""
    model, _ = fit_model(make_plan(replace(config, epochs=1), dataset))
    plain = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model))
    plain.set_weights(model.get_weights())
    plain.novelty = None
    rivals = {"novelty": model, "plain": plain}
    times, _ = race(
        {name: partial(each.predict_distribution, dataset.test.x) for name, each in rivals.items()}
    )
    return times["novelty"] / times["plain"]


def main() -> None:
    cases = {}
    for name in ("credit_default", "ames"):
        cases[name] = config_of(name), load_dataset(config_of(name))
    cases["credit_default, one network"] = (
        replace(config_of("credit_default"), folds=1),
        cases["credit_default"][1],
    )
    images = published("fashion_mnist")
    images = replace(images, train=images.train[:_TRAINING_IMAGES], test=images.test[:_TEST_IMAGES])
    for network in ("mlp", "convnet"):
        cases[f"Fashion-MNIST, {network}"] = RunConfig("images.npz", model=network), images
    rows = [[name, f"{time_ratio(*case):.2f}"] for name, case in cases.items()]
    print_table(["Prediction", "With novelty / without"], rows)


if __name__ == "__main__":
    main()
