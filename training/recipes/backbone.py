"""`--backbone`: finds a pretrained network, and trains a head on it. It loads no TensorFlow."""

import logging
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.data.tables.column_types import text_names
from keras_lbd.training.errors import UserError
from keras_lbd.training.recipes import mlp
from keras_lbd.training.recipes.base import Builder, Recipe, Settings, Setup, epochs_for

if TYPE_CHECKING:
    from keras_lbd.models import BayesianModel

EXAMPLE = "hf://timm/resnet18.a1_in1k"
TEXT_EXAMPLE = "hf://sentence-transformers/all-MiniLM-L6-v2"

_HUB = "hf://"
_EXTRA = ("keras_hub", "huggingface_hub", "safetensors")
_PRESET_FILES = ["*.json", "*.safetensors", "*.weights.h5", "*vocab*.txt"]  # and never a pickle
_REPLY_SECONDS = 15
_log = logging.getLogger(__name__)

_SHARED = {"activation": "relu", "prior_std": 1.0, "entropy_weight": "auto"}
_FROZEN: Settings = {
    "hidden": (256,),
    "rate": 0.2,
    "learning_rate": 2e-3,
    "batch_size": 64,
    "keep_best": False,
}
_FINE_TUNED = {"learning_rate": 7e-4, "batch_size": 32}
_MAX_ENSEMBLE_ROWS = 50_000
_MIN_BATCH, _MIN_HEAD_STEPS, _CLIP_NORM = 4, 100, 5.0
_HEAD_IMAGES, _FINE_TUNING_IMAGES = 60_000, 8_000  # how many a network sees in all


def locate(name: str) -> Path | str:
    """Returns a `.keras` file, a preset's folder, or a name that keras-hub fetches itself."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() == ".keras":
        return path
    is_name = re.fullmatch(r"(hf|kaggle)://\S+|\w+(\.\d\w*)?", name)
    if not ((path / "config.json").is_file() or (is_name and not path.exists())):
        raise UserError(
            f"--backbone {name!r} is neither a .keras file nor a preset's folder with a "
            f"config.json. Name one of those, or a preset such as {EXAMPLE}."
        )
    if not all(map(find_spec, _EXTRA)):
        raise UserError(
            "A keras-hub preset needs an extra. Install it with `pip install "
            "'keras-lbd[backbones]'`."
        )
    if name.startswith(_HUB):
        return _downloaded(name.removeprefix(_HUB))
    return path if path.exists() else name


def _downloaded(repository: str) -> Path:
    """Returns the folder of a Hugging Face model, which it downloads unless it is cached."""
    import huggingface_hub as hub

    unknown = UserError(
        f"Hugging Face has no open model {repository!r}. Check the name, which is like {EXAMPLE}, "
        "or for a private model set HF_TOKEN."
    )
    if not re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repository):
        raise unknown
    config = hub.try_to_load_from_cache(repository, "config.json")
    if isinstance(config, str) and _has_weights(Path(config).parent):
        return Path(config).parent
    try:
        # One try, since the download itself would retry for minutes.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"), timeout=_REPLY_SECONDS)
        _log.info(f"Downloading {_HUB}{repository}. Later runs will use this copy.")
        return Path(hub.snapshot_download(repository, allow_patterns=_PRESET_FILES))
    except Exception as error:  # its HTTP client's errors are not its own
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise unknown from error
        raise UserError(
            f"Cannot download {_HUB}{repository} ({type(error).__name__}). Check the network, or "
            "fetch it elsewhere and give --backbone its folder."
        ) from error


def _has_weights(folder: Path) -> bool:
    """Returns whether a folder has the weights in one file. Sharded ones are checked online."""
    return any((folder / name).exists() for name in ("model.safetensors", "model.weights.h5"))


def check_data(config: RunConfig, dataset: Dataset) -> None:
    """Refuses what a backbone cannot take, before it is loaded."""
    if dataset.is_table:
        _check_table(config, dataset)
        return
    is_grey_or_rgb = dataset.spec.reads_images and dataset.array.shape[3:] in ((), (1,), (3,))
    if not (is_grey_or_rgb and dataset.task in RECIPE.tasks):
        raise UserError(
            "--backbone needs grey or RGB images with pixels from 0 to 255, each with a class or "
            "a value. Give it a folder, or arrays of uint8."
        )
    if dataset.stream:
        raise UserError("--backbone needs the images in memory. Pass --no-stream.")
    if config.augment and not config.fine_tune:
        raise UserError(
            "A frozen backbone sees each image once, so --augment needs --fine-tune. Add that, or "
            "leave it out."
        )
    if config.fine_tune and (config.batch_size or _MIN_BATCH) < _MIN_BATCH:
        raise UserError(
            f"--fine-tune standardises the features over each batch, so it needs a --batch-size of "
            f"at least {_MIN_BATCH}; got {config.batch_size}."
        )


def _check_table(config: RunConfig, dataset: Dataset) -> None:
    if not text_names(dataset):
        raise UserError(
            "--backbone needs images, or a table with a column of text. Name one with --type "
            "COLUMN=text, or leave --backbone out."
        )
    if config.fine_tune:
        raise UserError("A backbone for text stays frozen. Leave out --fine-tune.")
    if dataset.stream:
        raise UserError("--backbone needs the texts in memory. Pass --no-stream.")


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns an ensemble's settings for a frozen backbone, or one network's to fine-tune."""
    if not config.backbone:
        raise UserError("--model backbone needs --backbone, which names the pretrained network.")
    if dataset.is_table:
        return mlp.defaults(config, dataset)
    chosen: Settings = dict(_SHARED)
    if dataset.numeric_targets(dataset.train):
        mlp.check_likelihood(config)
        chosen["likelihood"] = "gaussian"
    chosen |= _FROZEN | {"input_rate": max((config.rate or _FROZEN["rate"]) / 2, 1e-4)}
    if not config.fine_tune:
        folds = 5 if dataset.training_rows <= _MAX_ENSEMBLE_ROWS else 1
        return chosen | {"folds": folds, "epochs": _head_epochs(dataset), "augment": False}
    chosen |= _FINE_TUNED | {"epochs": epochs_for(_FINE_TUNING_IMAGES, dataset, least=2, most=15)}
    if dataset.backbone and dataset.backbone.learning_rate:
        chosen["learning_rate"] = dataset.backbone.learning_rate
    return chosen


def _head_epochs(dataset: Dataset) -> int:
    return epochs_for(_HEAD_IMAGES, dataset, least=10, most=40)


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds an MLP on the features, or on the backbone itself if that is fine-tuned."""
    from keras_lbd.models.engine.entropy_control import ON_FEATURES
    from keras_lbd.models.zoo import pretrained

    if dataset.is_table:
        return mlp.builder(config, dataset, setup)
    if not config.fine_tune:
        head = mlp.builder(config, dataset, setup)
        return lambda: head().configure_entropy_control(ON_FEATURES)

    def build() -> Any:
        assert dataset.backbone is not None
        extractor = pretrained.unpacked(dataset.backbone.content)
        unscaled = replace(setup, features=np.zeros((1, extractor.output_shape[-1])))
        head = pretrained.standardising(mlp.builder(config, dataset, unscaled)())
        if not config.keep_pretrained:
            return pretrained.fine_tunable(extractor, head)
        head.configure_entropy_control(ON_FEATURES)
        if len(setup.folds) == 1:  # or the first fold's rows are other members' held-out rows
            _fit_head(head, config, dataset, setup)
        model = pretrained.fine_tunable(extractor, head)
        pretrained.keep_pretrained(model.network, extractor)
        return model

    return build


def _fit_head(head: "BayesianModel", config: RunConfig, dataset: Dataset, setup: Setup) -> None:
    """Fits the head to the frozen features, as a random one would distort the backbone at first.

    It learns only from the rows that the whole network will, so held-out rows stay held out.
    """
    import keras

    assert dataset.backbone is not None
    x: Any = dataset.backbone.train
    fold, rows = setup.folds[0], dataset.train
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    weights = (weights / weights[fold.fit].mean()).astype("float32")
    size, random = _FROZEN["batch_size"], np.random.default_rng(config.seed)
    steps = max(_head_epochs(dataset) * len(fold.fit) // size, _MIN_HEAD_STEPS)

    def batches() -> Iterator[tuple[np.ndarray, ...]]:
        while True:
            chosen = random.choice(fold.fit, min(size, len(fold.fit)), replace=False)
            yield x[chosen], rows.y[chosen], weights[chosen]

    schedule = keras.optimizers.schedules.CosineDecay(_FROZEN["learning_rate"], steps)
    head.compile(keras.optimizers.Adam(schedule, global_clipnorm=_CLIP_NORM), jit_compile=False)
    held = rows.by_weight(fold.validation)
    validation = x[held], rows.y[held]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the run gives its own
        head.fit(batches(), steps_per_epoch=steps, validation_data=validation, verbose=0)


RECIPE = Recipe(
    "backbone",
    "Classifies or regresses photographs or texts with a pretrained network, named by --backbone.",
    ("classification", "regression", "several"),
    builder,
    defaults,
    learns_from="images or texts, each with a class or a value",
    has=(Network.INPUT_DROPOUT, Network.BACKBONE),
)
