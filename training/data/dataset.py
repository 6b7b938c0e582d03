"""A data set: its rows, a typed description of them, and the fingerprints that identify them."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from keras_lbd.training.data.tables.schema import Schema

TaskName = Literal[
    "classification", "regression", "several", "segmentation", "density", "ranking", "forecasting"
]
InputScaling = Literal["standardised", "raw", "unit"]  # the last is pixels divided by 255
OutputUnits = Literal["standardised", "scaled", "raw"]  # the second is not centred
Inputs = np.ndarray | dict[str, np.ndarray]

_MAX_OFFSET = 4096  # in standard deviations
_COPIES_BY_WEIGHT = 2  # of the mean row

TRAINING_TAG, TEST_TAG = "data.train", "data.test"  # which hold those rows' fingerprints


def count_rows(x: Inputs) -> int:
    """Returns the number of rows in an array, or in a table's columns."""
    return len(next(iter(x.values())) if isinstance(x, dict) else x)


def take(x: Inputs, index: np.ndarray | slice) -> Inputs:
    """Returns the rows at `index` of an array, or of each column of a table."""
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

    def followed_by(self, later: "Rows") -> "Rows":
        """Returns these rows of a table and then the others."""
        assert isinstance(self.x, dict)

        def both(first: Any, second: Any) -> Any:
            return None if first is None or second is None else np.concatenate([first, second])

        x = {name: both(cells, later.x[name]) for name, cells in self.x.items()}
        groups, weights = both(self.groups, later.groups), both(self.weights, later.weights)
        return Rows(x, both(self.y, later.y), groups, self.ordered, weights)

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
        """Yields all rows once, in bounded chunks and in an order that `seed` decides."""


class EarlierRows:
    """The rows of a table's `whole` stream up to the latest time in `seen`, or with no time."""

    def __init__(self, whole: Stream, column: str, seen: Rows) -> None:
        self.whole, self._column = whole, column
        times = seen.x[column]
        self._latest = times.max() if times.dtype == object else np.nanmax(times)
        self.rows = sum(map(len, self.chunks(0)))

    def chunks(self, seed: int) -> Iterator[Rows]:
        """Yields those rows once, in an order that `seed` decides."""
        each = (rows[~(rows.x[self._column] > self._latest)] for rows in self.whole.chunks(seed))
        return filter(len, each)


@dataclass(frozen=True)
class Backbone:
    """A pretrained network's `.keras` file, its features of the rows, and its learning rate."""

    content: bytes
    train: np.ndarray | None = None
    test: np.ndarray | None = None
    learning_rate: float | None = None


@dataclass(frozen=True)
class TextBackbone:
    """A pretrained text encoder's `.keras` file, and its embedding of each of a table's texts."""

    content: bytes
    embeddings: dict[str, np.ndarray]


@dataclass(frozen=True)
class OwnNetwork:
    """The user's own network, as a `.keras` file's content, and how it is fitted to the data.

    Attributes:
        digest: The fingerprint of its architecture, and of the weights that a run keeps.
        likelihood: That of a `BayesianModel` for regression.
        inputs: The scale on which it takes the rows.
        outputs: The scale on which it gives each target. It is empty until the network is checked.
        suits_input_dropout: Whether dropout on the inputs is the default.
    """

    content: bytes
    digest: str
    likelihood: str | None = None
    inputs: InputScaling = "raw"
    outputs: tuple[OutputUnits, ...] = ()
    suits_input_dropout: bool = False


@dataclass(frozen=True)
class Catalogue:
    """A recommender's columns of users and items, and the id of each item that it ranks."""

    user_column: str
    item_column: str
    items: list[str]


@dataclass(frozen=True)
class DataSpec:
    """What a data set is, without its rows. A model keeps it as JSON, in `model.metadata`.

    Attributes:
        task: None for a model that the user built and fitted.
        class_names: The user's name for each class index; empty for regression.
        targets: If there are several, each one's name and class names.
        schema: For a table, how its columns were read.
        catalogue: For a table of users and items, what its matrix's columns stand for.
        reads_images: Whether the inputs are pixels from 0 to 255, as image files have.
        is_image_folder: Whether the images came from a folder.
        image_shape: The shape of the images, for a backbone that takes any size.
        exact_decoding: Whether image files are decoded at full size before they are resized.
        pixel_range: The lowest and highest pixel value that a user's own model takes.
        ignored_labels: For segmentation, the labels that mark a pixel as unlabelled.
        stream_digest: The fingerprint of the training rows that stayed on disk.
        series: For a table of time series, its `SeriesSpec` as JSON values.
    """

    task: TaskName | None = None
    class_names: tuple[str, ...] = ()
    targets: dict[str, tuple[str, ...]] = field(default_factory=dict)
    schema: "Schema | None" = None
    catalogue: Catalogue | None = None
    reads_images: bool = False
    is_image_folder: bool = False
    image_shape: list[int] | None = None
    exact_decoding: bool = False
    pixel_range: list[float] | None = None
    ignored_labels: list[int] | None = None
    stream_digest: str | None = None
    series: dict[str, Any] | None = None

    @property
    def reads_tables(self) -> bool:
        """Whether new rows come as a table, of features, of users and items, or of series."""
        return bool(self.schema or self.catalogue or self.series)

    def to_metadata(self) -> dict[str, Any]:
        """Returns the JSON values that a model stores."""
        optional = {
            "targets": {name: list(classes) for name, classes in self.targets.items()} or None,
            "source": "images" if self.is_image_folder else None,
            "image_shape": self.image_shape,
            "exact_decoding": self.exact_decoding or None,
            "pixel_range": self.pixel_range,
            "ignore_label": self.ignored_labels,
            "stream_digest": self.stream_digest,
            "series": self.series,
        }
        return {
            "task": self.task,
            "class_names": list(self.class_names),
            "reads_images": self.reads_images,
            "schema": self.schema.to_json() if self.schema else None,
            **(vars(self.catalogue) if self.catalogue else {}),
            **{name: value for name, value in optional.items() if value is not None},
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Reads a model's metadata, any of whose keys a user's own model may lack."""
        from keras_lbd.training.data.tables.schema import Schema  # which imports this module

        get = metadata.get
        columns = get("user_column", ""), get("item_column", "")
        return cls(
            task=get("task"),
            class_names=tuple(get("class_names") or ()),
            targets={name: tuple(classes) for name, classes in (get("targets") or {}).items()},
            schema=Schema.from_json(metadata["schema"]) if get("schema") else None,
            catalogue=Catalogue(*columns, metadata["items"]) if "items" in metadata else None,
            reads_images=get("reads_images", False),
            is_image_folder=get("source") == "images",
            image_shape=get("image_shape"),
            exact_decoding=get("exact_decoding", False),
            pixel_range=get("pixel_range"),
            ignored_labels=get("ignore_label"),
            stream_digest=get("stream_digest"),
            series=get("series"),
        )


@dataclass(frozen=True)
class SplitSpec:
    """How a table's rows depend on each other, and so how they were split.

    Attributes:
        kind: What the headline score is of: later rows, new groups, or random rows.
        time_column: The column that orders the rows.
        id_column: An id that the model learns. Further networks then predict for new ids.
        test_ids: The ids, by `Column.key`, that those networks never see and are scored on.
        refits: Whether the test rows are the newest, which the delivered model must learn from.
    """

    kind: Literal["random", "time", "group"] = "random"
    time_column: str | None = None
    id_column: str | None = None
    test_ids: frozenset[str] = frozenset()
    refits: bool = False


@dataclass(frozen=True)
class Dataset:
    """Training and test rows. Validation rows are later taken out of `train`.

    Attributes:
        spec: What the rows are.
        notes: What was decided or left out, to show before training.
        warnings: What may make the score misleading, each with its fix.
        stream: More training rows. `train` is then a sample, which settles encodings and is
            held out to validate and calibrate on.
        left_out: How many of the source's rows are in none of these, by the reason.
        left_out_of_test: The same for test rows that have a source of their own.
    """

    train: Rows
    test: Rows
    spec: DataSpec
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    stream: Stream | None = None
    backbone: Backbone | None = None
    split: SplitSpec = SplitSpec()
    network: OwnNetwork | None = None
    left_out: dict[str, int] = field(default_factory=dict)
    left_out_of_test: dict[str, int] | None = None
    text_backbone: TextBackbone | None = None

    def __post_init__(self) -> None:
        reads_images = self.has_image_axes and self.array.dtype == "uint8"
        object.__setattr__(self, "spec", replace(self.spec, reads_images=reads_images))

    def with_spec(self, **changes: Any) -> Self:
        """Returns the same rows, with those fields of `spec` changed."""
        return replace(self, spec=replace(self.spec, **changes))

    @property
    def task(self) -> TaskName:
        """The name of the task."""
        assert self.spec.task is not None
        return self.spec.task

    @property
    def class_names(self) -> tuple[str, ...]:
        """The user's name for each class index; empty for regression."""
        return self.spec.class_names

    @property
    def schema(self) -> dict[str, Any] | None:
        """A table's schema as JSON values."""
        return self.spec.schema.to_json() if self.spec.schema else None

    @property
    def is_table(self) -> bool:
        """Whether the inputs are a table's columns, by name."""
        return self.spec.schema is not None

    @property
    def is_array(self) -> bool:
        """Whether the inputs are one dense array."""
        return not self.spec.reads_tables

    @property
    def array(self) -> np.ndarray:
        """The training inputs of a data set that is not a table."""
        assert not isinstance(self.train.x, dict)
        return self.train.x

    @property
    def has_image_axes(self) -> bool:
        """Whether each row has a height and a width, and perhaps channels."""
        return self.is_array and self.array.ndim in (3, 4)

    @property
    def width(self) -> int:
        """How many columns a table has, or how many values one row of an array has."""
        return len(self.train.x) if self.is_table else math.prod(self.array.shape[1:])

    @property
    def classes_by_target(self) -> dict[str, tuple[str, ...]]:
        """Each target's class names. A single target has an empty name."""
        return self.spec.targets or {"": self.class_names}

    @property
    def training_rows(self) -> int:
        """How many training rows there are, in memory and on disk."""
        return len(self.train) + (self.stream.rows if self.stream else 0)

    def numeric_targets(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the rows' values of each target that is a number."""
        each = zip(self.classes_by_target.items(), rows.y.reshape(len(rows), -1).T, strict=False)
        return {name: values for (name, classes), values in each if not classes}


def large_offsets(x: np.ndarray) -> np.ndarray:
    """Returns the mean of each feature that varies too little around it for float32, and else 0."""
    if x.dtype.itemsize < 4 or x.dtype == "float32":
        return np.zeros(x.shape[-1:])
    sample = x[:: max(1, x.size // 2**22)].reshape(-1, x.shape[-1]).astype("float64")
    mean, std = sample.mean(axis=0), sample.std(axis=0)
    is_large = (np.ptp(sample, axis=0) > 0) & (np.abs(mean) > _MAX_OFFSET * std)
    return np.where(is_large, mean, 0.0)


def fingerprint(*inputs: Inputs | None) -> str:
    """Returns a digest of arrays and columns that changes whenever one of their values does."""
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
    """Returns tags that tell apart runs on other data or another split, or of another network."""
    train, test = dataset.train, dataset.test
    streamed = np.array(dataset.spec.stream_digest) if dataset.stream else None
    return {
        "task": dataset.task,
        TRAINING_TAG: fingerprint(train.x, train.y, train.groups, streamed, train.weights),
        TEST_TAG: fingerprint(test.x, test.y, test.weights),
        **({"network": dataset.network.digest} if dataset.network else {}),
    }
