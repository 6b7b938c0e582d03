"""Everything that is decided before the first training step, so that mistakes show early."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keras_lbd.models.table_encoder import ColumnEncoding, encode_table
from keras_lbd.training.config import RunConfig
from keras_lbd.training.data import splits
from keras_lbd.training.data.dataset import Dataset, Rows, take
from keras_lbd.training.data.encoding import fit_columns
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.defaults import with_defaults
from keras_lbd.training.errors import check_limit
from keras_lbd.training.tasks import TASKS
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.zoo import Builder, zoo_module
from keras_lbd.training.zoo.common import Setup

_MOST_HELD_OUT_ROWS = 5_000  # for a single network
_SHARED_SHARE, _MOST_SHARED_ROWS = 0.25, 200  # of a fold, which a second member holds out too
STEP_MULTIPLE, _LEAST_STEPS, _LEAST_LIGHT_STEPS = 32, 10, 96  # in an epoch
# Whole blocks of their steps run fastest, and their passes over a tiny table are too short to log.
_LIGHT_MODELS = ("mlp", "vae")
_MOST_ENCODED_CELLS = 2_000_000_000
_ENCODING_ROWS = 20_000


@dataclass(frozen=True)
class Fold:
    """One network's rows, as positions in the training data.

    Attributes:
        fit: To train on.
        validation: To choose the epoch and fit the calibration scales.
        conformal: To fit intervals and sets. For a single network, apart from `validation`.
    """

    fit: np.ndarray
    validation: np.ndarray
    conformal: np.ndarray


@dataclass(frozen=True)
class Plan:
    """`config` has its defaults filled in, and `features` are the networks' training inputs."""

    config: RunConfig
    dataset: Dataset
    columns: list[ColumnEncoding]
    features: Any
    folds: list[Fold]
    build: Builder
    steps_per_epoch: int

    @property
    def task(self) -> Task:
        """How the model is finished and scored."""
        return TASKS[self.dataset.task]


def make_plan(config: RunConfig, dataset: Dataset) -> Plan:
    """Encodes the training rows, splits them, and settles the network."""
    config = with_defaults(config, dataset)
    x, columns = dataset.train.x, []
    if isinstance(x, dict):
        columns = fit_columns(Schema.from_json(dataset.schema or {}), x, config.bins or 0)
        x = _encode(columns, dataset.train)
    folds = _single_fold(config, dataset) if config.folds == 1 else _folds(config, dataset)
    rows = round(np.mean([len(fold.fit) for fold in folds]))
    rows += dataset.training_rows - len(dataset.train)
    steps = max(math.ceil(rows / (config.batch_size or 1)), _LEAST_STEPS)
    if config.model in _LIGHT_MODELS:
        steps = max(math.ceil(steps / STEP_MULTIPLE) * STEP_MULTIPLE, _LEAST_LIGHT_STEPS)
    setup = Setup(x.shape[1:], columns, rows, steps * (config.epochs or 1))
    build = zoo_module(config.model).builder(config, dataset, setup)
    return Plan(config, dataset, columns, x, folds, build, steps)


def _encode(columns: list[ColumnEncoding], rows: Rows) -> np.ndarray:
    def encode(index: slice) -> np.ndarray:
        return encode_table(columns, take(rows.x, index)).numpy()  # type: ignore[arg-type]

    width = encode(slice(1)).shape[1]
    fix = "Use fewer --bins, --drop columns with many categories, or --stream a Parquet file."
    check_limit(len(rows) * width, _MOST_ENCODED_CELLS, "encoded values", fix)
    features = np.empty((len(rows), width), "float32")
    for start in range(0, len(rows), _ENCODING_ROWS):
        features[start : start + _ENCODING_ROWS] = encode(slice(start, start + _ENCODING_ROWS))
    return features


def _single_fold(config: RunConfig, dataset: Dataset) -> list[Fold]:
    task, stratify = TASKS[dataset.task], dataset.task == "classification"
    share = min(task.held_out_share, _MOST_HELD_OUT_ROWS / len(dataset.train))
    fit, held = splits.hold_out(dataset.train, share, config.seed, stratify)
    if not task.calibrates_conformally:
        return [Fold(fit, held, held)]
    # At random and not by class or time, because the conformal rows must be like new ones.
    validation, conformal = _divide(replace(dataset.train[held], ordered=False), 0.5, config.seed)
    return [Fold(fit, held[validation], held[conformal if len(conformal) else validation])]


def _folds(config: RunConfig, dataset: Dataset) -> list[Fold]:
    rows = dataset.train
    parts = splits.folds(rows, config.folds or 1, config.seed, bool(dataset.class_names))
    folds = []
    for (fit, held), (_, following) in zip(parts, parts[1:] + parts[:1], strict=True):
        # Rows that two members hold out show how much averaging will shrink a regressor's error.
        # Later rows are harder to predict than folds suggest, so there nothing is shrunk.
        if dataset.task == "regression" and not rows.ordered and len(parts) > 2:
            share = min(_SHARED_SHARE, _MOST_SHARED_ROWS / len(following))
            shared = following[_divide(rows[following], share, config.seed)[1]]
            folds.append(Fold(np.setdiff1d(fit, shared), np.concatenate([held, shared]), held))
        else:
            folds.append(Fold(fit, held, held))
    return folds


def _divide(rows: Rows, share: float, seed: int) -> splits.Split:
    """Like `hold_out`, but a single group of rows is kept whole."""
    if len(rows) < 2 or (rows.groups is not None and np.ptp(rows.groups) == 0):
        return np.arange(len(rows)), np.arange(0)
    return splits.hold_out(rows, share, seed, stratify=False)
