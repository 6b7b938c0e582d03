"""The convnet, the segmenter and the VAE on published images, with default settings."""

import time
from typing import Any

import mlflow
from harness import RESULTS, data_folder, print_table, results_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset

# The strategies to train, and the metrics to show.
SETS = {
    "CIFAR-10": (("lbd", "mc"), ("accuracy", "nll", "ece", "mutual_information")),
    "CamVid": (("lbd", "mc"), ("accuracy", "mean_iou", "nll", "ece", "pavpu")),
    "MNIST": (("lbd", "none"), ("nll", "bound", "active_units")),
}


def settings(name: str) -> dict[str, Any]:
    """The flags of `lbd train` for a data set."""
    folder = data_folder()
    sets: dict[str, dict[str, Any]] = {
        "CIFAR-10": {"data": folder / "cifar10.npz", "model": "convnet"},
        "CamVid": {"data": folder / "camvid/camvid_120x90.npz", "ignore_label": 11},
        "MNIST": {"data": "tfds:mnist", "manual_dir": folder / "mnist", "model": "vae"},
    }
    return sets[name]


def measure(name: str, strategy: str) -> dict[str, Any]:
    """A whole run, with tracking and export. Its pictures are in the store under `results/`."""
    from keras_lbd.training.fit.plan import make_plan
    from keras_lbd.training.run import run

    mlflow.set_tracking_uri(f"sqlite:///{RESULTS / 'mlflow.db'}")
    started = time.process_time()
    config = RunConfig(**settings(name), dropout=strategy)
    result = run(make_plan(config, load_dataset(config)))
    rates = ", ".join(f"{rate.mean():.3f}" for rate in result.rates.values())
    return result.metrics | {"rates": rates, "minutes": (time.process_time() - started) / 60}


def main() -> None:
    jobs = [(name, strategy) for name, (strategies, _) in SETS.items() for strategy in strategies]
    results = results_of("zoo", measure, jobs)
    for name, (_, metrics) in SETS.items():
        rows = [
            [
                f"`{job[1]}`",
                *(f"{run[m]:.4g}" for m in metrics),
                run["rates"],
                round(run["minutes"]),
            ]
            for job, run in results.items()
            if job[0] == name
        ]
        print_table([name, *metrics, "Mean rates", "Core-minutes"], rows)


if __name__ == "__main__":
    main()
