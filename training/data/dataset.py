"""What every data source hands to a run, and the digests by which data is told apart."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

TaskName = Literal["classification", "regression", "several", "segmentation", "density", "ranking"]
Inputs = np.ndarray | dict[str, np.ndarray]

_MAX_OFFSET = 4096  # in standard deviations
_COPIES_BY_WEIGHT = 2  # of the mean row


def count_rows(x: Inputs) -> int:
    """Of an array, or of a table's columns."""
    return len(next(iter(x.values())) if isinstance(x, dict) else x)


def take(x: Inputs, index: np.ndarray | slice) -> Inputs:
    """The rows at `index` of an array, or of each column of a table."""
    return {name: column[index] for name, column in x.items()} if isinstance(x, dict) else x[index]


@dataclass(frozen=True)
class Rows:
    """Labelled examples.

    Attributes:
        x: Raw inputs: one array `(rows, ...)`, a table's columns by name, or for ranking a SciPy
            CSR array of users by items.
        y: Class indices (int32) or target values (float64), shape `(rows,)`; zeros if there are no
            labels. For segmentation `(rows, height, width)`, with -1 for unlabelled pixels. For
            several targets `(rows, targets)`, all in float64.
        groups: Rows with the same number stay on one side of every split.
        ordered: Whether the group numbers rise with time, so that splits are blocks of time.
        weights: How much each row counts, unless all count alike. All are positive.
    """

    x: Inputs
    y: np.ndarray
    groups: np.ndarray | None = None
    ordered: bool = False
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: np.ndarray | slice) -> "Rows":
        groups = None if self.groups is None else self.groups[index]
        weights = None if self.weights is None else self.weights[index]
        return Rows(take(self.x, index), self.y[index], groups, self.ordered, weights)

    def by_weight(self, chosen: np.ndarray) -> np.ndarray:
        """Repeats each of the chosen rows in proportion to its weight, for code that takes none."""
        if self.weights is None or not len(chosen):
            return chosen
        ends, count = np.cumsum(self.weights[chosen]), _COPIES_BY_WEIGHT * len(chosen)
        return chosen[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]


class Stream(Protocol):
    """Training rows that stay on disk. None of them is among a data set's rows in memory."""

    @property
    def rows(self) -> int:
        """How many one pass gives."""

    def chunks(self, seed: int) -> Iterator[Rows]:
        """One pass, in an order that `seed` decides, a bounded number of rows at a time."""


@dataclass(frozen=True)
class Backbone:
    """A pretrained network's `.keras` file, and if it stays frozen the features of the rows."""

    content: bytes
    train: np.ndarray | None = None
    test: np.ndarray | None = None


@dataclass(frozen=True)
class Dataset:
    """Training and test rows. Validation rows are later taken out of `train`.

    Attributes:
        class_names: The user's name for each class index; empty for regression.
        targets: If there are several, each one's name and class names.
        schema: For a table, how its columns were read, as JSON values.
        notes: What was decided or left out, to show before training.
        warnings: What may make the score misleading, each with its fix.
        metadata: JSON values that the model needs to read new rows, such as item ids.
        stream: More training rows. `train` is then a sample, which settles encodings and is
            held out to validate and calibrate on.
    """

    train: Rows
    test: Rows
    task: TaskName
    class_names: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    stream: Stream | None = None
    targets: dict[str, tuple[str, ...]] = field(default_factory=dict)
    backbone: Backbone | None = None

    @property
    def classes_by_target(self) -> dict[str, tuple[str, ...]]:
        """Gives each target's class names. A single target has an empty name."""
        return self.targets or {"": self.class_names}

    def numeric_targets(self, rows: Rows) -> dict[str, np.ndarray]:
        """Gives the rows' values of each target that is a number."""
        each = zip(self.classes_by_target.items(), rows.y.reshape(len(rows), -1).T, strict=False)
        return {name: values for (name, classes), values in each if not classes}

    @property
    def training_rows(self) -> int:
        """In memory and on disk."""
        return len(self.train) + (self.stream.rows if self.stream else 0)


def large_offsets(x: np.ndarray) -> np.ndarray:
    """Gives the mean of each feature that varies too little around it for float32, and else 0."""
    if x.dtype.itemsize < 4 or x.dtype == "float32":
        return np.zeros(x.shape[-1:])
    sample = x[:: max(1, x.size // 2**22)].reshape(-1, x.shape[-1]).astype("float64")
    mean, std = sample.mean(axis=0), sample.std(axis=0)
    is_large = (np.ptp(sample, axis=0) > 0) & (np.abs(mean) > _MAX_OFFSET * std)
    return np.where(is_large, mean, 0.0)


TRAINING_TAG, TEST_TAG = "data.train", "data.test"  # which hold those rows' fingerprints


def fingerprint(*inputs: Inputs | None) -> str:
    """A digest of arrays and columns that changes whenever one of their values does."""
    digest = hashlib.sha256()
    for x in (x for x in inputs if x is not None):
        for name, values in _arrays_in(x).items():
            digest.update(f"{name}{values.shape}{values.dtype}".encode())
            is_text = values.dtype == object
            digest.update(repr(values.tolist()).encode() if is_text else values.tobytes())
    return digest.hexdigest()[:16]


def _arrays_in(x: Any) -> dict[str, np.ndarray]:
    if hasattr(x, "indptr"):  # sparse rows
        parts = {"shape": x.shape, "starts": x.indptr, "items": x.sorted_indices().indices}
        return {name: np.asarray(part, "int64") for name, part in parts.items()} | {"": x.data}
    return x if isinstance(x, dict) else {"": x}


def data_tags(dataset: Dataset) -> dict[str, str]:
    """Tags by which runs on other data, or on another split of it, can be told apart."""
    train, test = dataset.train, dataset.test
    streamed = np.array(dataset.metadata.get("stream_digest", "")) if dataset.stream else None
    return {
        "task": dataset.task,
        TRAINING_TAG: fingerprint(train.x, train.y, train.groups, streamed, train.weights),
        TEST_TAG: fingerprint(test.x, test.y, test.weights),
    }
