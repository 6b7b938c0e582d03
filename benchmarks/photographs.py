"""TrashNet from nothing, and behind a frozen or a fine-tuned ResNet-18."""

import tarfile
from dataclasses import replace
from typing import Any

import numpy as np
from harness import RESULTS, data_folder, fit_and_score, print_table, results_of

from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.observer import Observer
from keras_lbd.training.request import Request

BACKBONE = {"backbone": "hf://timm/resnet18.a1_in1k"}
WAYS: dict[str, dict[str, Any]] = {
    "frozen at 112": BACKBONE | {"image_size": 112},
    "fine-tuned at 112": BACKBONE | {"image_size": 112, "fine_tune": True},
    "fine-tuned": BACKBONE | {"fine_tune": True},
    "frozen": BACKBONE,
    "convnet": {},
    "convnet, not augmented": {"augment": False},
}
FEW, NEW_CLASS = 100, "metal"


def subset(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> Dataset:
    """Keeps some rows, and their features."""
    backbone: Any = dataset.backbone
    if backbone and backbone.train is not None:
        backbone = replace(backbone, train=backbone.train[train], test=backbone.test[test])
    return replace(dataset, train=dataset.train[train], test=dataset.test[test], backbone=backbone)


def novelty_auroc(config: Any, dataset: Dataset) -> float:
    """Trains without one class, and measures how well novelty tells that class's test images."""
    from sklearn.metrics import roc_auc_score

    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    new = dataset.class_names.index(NEW_CLASS)
    others = subset(dataset, np.flatnonzero(dataset.train.y != new), np.arange(len(dataset.test)))
    plan = make_plan(config, others)
    answer: Any = fit_model(plan)[0].predict_distribution(plan.test_rows.x)
    return float(roc_auc_score(dataset.test.y == new, answer.novelty))


def measure(way: str) -> dict[str, Any]:
    if not (folder := RESULTS / "trashnet").exists():
        with tarfile.open(data_folder() / "photos/trashnet.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
            archive.extractall(RESULTS)
    request = Request({"data": str(folder), **WAYS[way]})
    dataset, _ = request.load(config := request.config(), Observer())
    found: dict[str, Any] = {"all": fit_and_score(config, dataset)["model"]}
    if not {"fine_tune", "image_size"} & WAYS[way].keys():
        order, y = np.random.default_rng(0).permutation(len(dataset.train)), dataset.train.y
        few = np.concatenate([order[y[order] == each][:FEW] for each in np.unique(y)])
        fewer = subset(dataset, np.sort(few), np.arange(len(dataset.test)))
        found["few"] = fit_and_score(config, fewer)["model"]
    if way == "frozen":
        found["novelty"] = novelty_auroc(config, dataset)
    return found


def main() -> None:
    rows = []
    for (way,), found in results_of("photographs", measure, [(way,) for way in WAYS]).items():
        scores = (
            f"{found[part][name]:.3f}" if part in found else ""
            for part in ("all", "few")
            for name in ("accuracy", "ece")
        )
        novelty = f"{found['novelty']:.2f}" if "novelty" in found else ""
        rows.append([way, f"{found['all']['nll']:.3f}", *scores, novelty])
    few = f"Accuracy, {FEW} a class"
    print_table(["TrashNet", "NLL", "Accuracy", "ECE", few, "ECE", "Novelty AUROC"], rows)


if __name__ == "__main__":
    main()
