"""The recipe of `--model FILE.keras`, the user's own network. It loads no TensorFlow."""

import io
import json
import zipfile
import zlib
from pathlib import Path

from keras_lbd.training.config.fields import Network
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.recipes import mlp
from keras_lbd.training.recipes.base import Builder, Recipe, Settings, Setup, epochs_for

_SAVE = 'model.save("network.keras")'
_FEW_FEATURES = 256


def read_file(name: str) -> bytes:
    """Returns the content of a `.keras` file, and refuses any other file."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".h5", ".hdf5"):
        raise UserError(
            f"{name} is in the HDF5 format, which Keras cannot open in safe mode. If you trust it, "
            f"open it with keras.models.load_model, and save it again with {_SAVE}."
        )
    if path.suffix.lower() != ".keras" or path.is_dir():
        raise UserError(
            f"--model takes one of `lbd models` or a .keras file, and {name!r} is neither. Save "
            f"your network with {_SAVE}."
        )
    try:
        return check_archive(path.read_bytes(), name)
    except FileNotFoundError:
        beside = [str(other) for other in sorted(path.parent.glob("*.keras"))]
        fix = suggest(name, beside) if beside else f"Save your network with {_SAVE}."
        raise UserError(f"There is no file {name!r}. {fix}") from None
    except OSError as error:
        raise UserError(f"Cannot read {name} ({error.strerror}). Check the file.") from error


def check_archive(content: bytes, name: str) -> bytes:
    """Returns the content, unless it is damaged or holds code."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            config = json.dumps(json.loads(archive.read("config.json")))
            is_intact = archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError):
        is_intact = False
    if not is_intact:
        raise UserError(
            f"{name} is damaged: it is cut short, or is no .keras file. Copy it again, or save the "
            f"network with {_SAVE} in Keras 3."
        )
    if '"class_name": "__lambda__"' in config:
        raise UserError(
            f"{name} holds a Python lambda, as a Lambda layer does, and Keras's safe mode does not "
            "run stored code. Replace it with a stock layer such as Rescaling, or with keras.ops "
            "in a functional model."
        )
    return content


def defaults(config: RunConfig, dataset: Dataset) -> Settings:
    """Returns settings for one network, whose dropout layers keep their own initial rates."""
    has_few_features = dataset.is_table or dataset.width < _FEW_FEATURES
    chosen: Settings = {
        "rate": None,
        "prior_std": 1.0,
        "entropy_weight": "auto",
        "epochs": epochs_for(150_000, dataset, least=10, most=100),
        "batch_size": 32 if dataset.training_rows < 10_000 else 128,
        "learning_rate": 5e-3 if has_few_features else 2e-3,
        "keep_best": dataset.is_table or dataset.task == "regression",
    }
    if dataset.network and dataset.network.suits_input_dropout:
        rate = config.rate or (0.1 if dataset.is_table else 0.2)
        chosen["input_rate"] = max(rate / 2, 1e-4)
    if config.fine_tune:
        epochs = epochs_for(30_000, dataset, least=3, most=20)
        chosen |= {"epochs": epochs, "learning_rate": 2e-4, "keep_best": True}
    if dataset.task == "segmentation":
        epochs = epochs_for(9_000, dataset, least=5, most=50)
        return chosen | {"epochs": epochs, "batch_size": 8, "keep_best": False}
    if dataset.numeric_targets(dataset.train):
        mlp.check_likelihood(config)
        chosen["likelihood"] = (dataset.network and dataset.network.likelihood) or "gaussian"
    return chosen | {"folds": 1} | ({"bins": 0} if dataset.is_table else {})


def builder(config: RunConfig, dataset: Dataset, setup: Setup) -> Builder:
    """Builds a converted copy of the user's network, between layers that fit it to the data."""
    from keras_lbd.training.recipes.wrapping import Wrapper

    return Wrapper(config, dataset, setup).build


RECIPE = Recipe(
    "FILE.keras",
    "Your own Keras network, with its dropout layers converted.",
    ("classification", "regression", "several", "segmentation"),
    builder,
    defaults,
    learns_from="classes, values or masks",
    has=(Network.INPUT_DROPOUT, Network.BACKBONE),
)
