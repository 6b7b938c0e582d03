"""How well novelty and entropy tell other images from the test images, and what novelty costs."""

from dataclasses import replace
from typing import Any

import numpy as np
from harness import data_folder, print_table, results_of
from scipy.ndimage import rotate

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.sources import load_dataset

JOBS = [("fashion_mnist", "mlp"), ("fashion_mnist", "convnet"), ("cifar10", "convnet")]
_HELD_OUT_CLASS = 9  # the last one, trucks, so that the others keep their numbers
_OTHER_IMAGES = 2000


def published(name: str) -> Dataset:
    """Reads a set of images."""
    if name == "cifar10":
        return load_dataset(RunConfig(str(data_folder() / "cifar10.npz")))
    return load_dataset(RunConfig(f"tfds:{name}", manual_dir=str(data_folder() / name)))


def with_others(name: str) -> tuple[Dataset, dict[str, Any]]:
    """Gives the data to train on, and the images to tell from its test images."""
    dataset = published(name)
    if name == "cifar10":
        train, test = (rows[rows.y != _HELD_OUT_CLASS] for rows in (dataset.train, dataset.test))
        trucks = dataset.test[dataset.test.y == _HELD_OUT_CLASS].x
        names = dataset.class_names[:_HELD_OUT_CLASS]
        return replace(dataset.with_spec(class_names=names), train=train, test=test), {
            "trucks": trucks
        }
    upright, digits = (each.test[:_OTHER_IMAGES].x for each in (dataset, published("mnist")))
    turned = {
        f"turned by {angle} degrees": rotate(upright, angle, (1, 2), reshape=False, order=1)
        for angle in (15, 45, 90)
    }
    return dataset, {"MNIST": digits} | turned


def measure(name: str, network: str) -> dict[str, Any]:
    """Trains with the default settings. Entropy is taken before unfamiliar rows are humbled."""
    from keras_lbd.training.evaluation.metrics import auroc
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    dataset, others = with_others(name)
    model, _ = fit_model(make_plan(RunConfig(f"{name}.npz", model=network), dataset))
    usual = model.predictor.predict_in_stages(dataset.test.x)
    found = {}
    for label, x in others.items():
        other = model.predictor.predict_in_stages(x)
        found[label] = [
            auroc(usual.final.novelty, other.final.novelty),
            auroc(usual.calibrated.entropy, other.calibrated.entropy),
            float(other.final.unfamiliar.mean()),
        ]
    rows = np.arange(len(dataset.test)), dataset.test.y
    nll = [float(-np.log(each.mean[rows]).mean()) for each in (usual.final, usual.calibrated)]
    accuracy = float(np.mean(usual.final.mean.argmax(axis=1) == dataset.test.y))
    flagged = float(usual.final.unfamiliar.mean())
    return {"others": found, "flagged": flagged, "nll": nll, "accuracy": accuracy}


def main() -> None:
    results = results_of("novelty_images", measure, JOBS)
    rows = [
        [*job, label, f"{novelty:.3f}", f"{entropy:.3f}", f"{flagged:.0%}"]
        for job, run in results.items()
        for label, (novelty, entropy, flagged) in run["others"].items()
    ]
    print_table(["Trained on", "Model", "Other images", "Novelty", "Entropy", "Flagged"], rows)
    rows = [
        [
            *job,
            f"{run['accuracy']:.3f}",
            f"{run['nll'][0]:.3f}",
            f"{run['flagged']:.1%}",
            f"{run['nll'][0] / run['nll'][1] - 1:+.2%}",
        ]
        for job, run in results.items()
    ]
    print_table(["Trained on", "Model", "Accuracy", "NLL", "Flagged", "Change in NLL"], rows)


if __name__ == "__main__":
    main()
