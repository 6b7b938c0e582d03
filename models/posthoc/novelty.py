"""Out-of-distribution detection: how far a row is from the training rows.

A row gets several scores from a network's hidden features, and a distance for each of its inputs
from their limits. Together they give one distance, where 1 is the threshold.
"""

import base64
import hashlib
import io
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.posthoc.calibration import argmax
from keras_lbd.models.posthoc.distance import Distance, GaussianProcess
from keras_lbd.models.posthoc.drift import Cells, Reference
from keras_lbd.models.posthoc.limits import ArrayLimits

if TYPE_CHECKING:
    from keras_lbd.models.tabular.limits import ColumnLimits

DEFAULT_SHARE = 0.01  # the share of ordinary rows that is flagged
SIZE, LOW_CONTRAST, DIRECTION, ANOMALY = range(4)  # a row's scores; only a VAE has the last

_ROWS_PER_CENTRE, _MAX_CENTRES = 100, 32
_MIN_ROWS = 5  # in a cluster, so that no centre gives a training row away
_SHRINKAGE = 0.05  # of the mean variance, so that a unit that was always off is not infinitely far
_RELATIVE_SHRINKAGE = 1.0
_MAX_DISTANCE = 1e6
_BLOCK_COLUMNS = 128
_MAX_ROWS = 10_000  # to fit the clusters, and over all members to set the thresholds
_FEW_ROWS = 50  # held out, which by chance may all lie close together

# For the thresholds.
_SCALE_PART = 0.05  # of the flagged rows, for each of the two scores of a row's scale
_MIN_SCALE_LIMIT = 5.0  # in steps from the median to the 90th percentile
_MIN_MAIN_PART = 0.2
_POOLING_PRIOR_ROWS = 200
_TAIL_SHARE = 0.2
_TIE_MARGIN = 0.01  # so that rows which tie with the threshold stay familiar

# For repeated rows.
_FEW_PATTERNS = 20
_COMMON_SHARE, _MIN_COMMON_COPIES = 0.01, 10
_REPEATED_PART = 0.5  # of the share to flag, that copies of training rows may take at most


@dataclass(frozen=True)
class Mahalanobis:
    """Clusters of feature directions that share one covariance, after Lee et al. (2018).

    Attributes:
        whitening: A lower triangle that makes Mahalanobis distances Euclidean; `(units, units)`.
        centres: The clusters' centres, whitened; `(clusters, units)`.
    """

    whitening: np.ndarray
    centres: np.ndarray

    @classmethod
    def fit(
        cls, features: np.ndarray, labels: np.ndarray | None = None, shrinkage: float = _SHRINKAGE
    ) -> Self:
        """Fits the clusters to the features of training rows. `labels` may say which they are."""
        rows = ops.convert_to_numpy(_directions(features)).astype("float64")
        clusters = _clusters(rows) if labels is None else np.unique(labels, return_inverse=True)[1]
        centres = np.stack([rows[clusters == each].mean(0) for each in range(clusters.max() + 1)])
        offsets = rows - centres[clusters]
        covariance = offsets.T @ offsets / len(rows)
        floor = shrinkage * max(covariance.diagonal().mean(), 1e-6)
        whitening = np.linalg.cholesky(np.linalg.inv(covariance + floor * np.eye(len(covariance))))
        sizes = np.bincount(clusters)
        centres = centres[sizes >= min(_MIN_ROWS, sizes.max())]
        return cls(whitening.astype("float32"), (centres @ whitening).astype("float32"))

    def distances(self, features: Tensor) -> Tensor:
        """Returns each row's Mahalanobis distance to the nearest centre, per unit."""
        rows = _times_lower_triangle(_directions(features), self.whitening)
        lengths = np.square(self.centres).sum(axis=1)
        closeness = ops.subtract(2 * ops.matmul(rows, self.centres.T), lengths)
        offsets = rows - ops.take(self.centres, argmax(closeness), axis=0)
        return ops.sqrt(ops.mean(ops.square(offsets), axis=1))


@dataclass(frozen=True)
class RelativeMahalanobis:
    """The distance to the nearest class, over that to all rows together, after Ren et al. (2021).

    A text on a new but related subject lies well inside the training rows, and between the classes.
    The ratio finds it, where the plain distance mostly measures how unusual its wording is.
    """

    classes: Mahalanobis
    overall: Mahalanobis

    @classmethod
    def fit(cls, features: np.ndarray, probabilities: np.ndarray) -> Self:
        """Fits it to the features of training rows, each in the class that the network gives it."""
        labels = probabilities.argmax(axis=1)
        return cls(
            *(Mahalanobis.fit(features, x, _RELATIVE_SHRINKAGE) for x in (labels, 0 * labels))
        )

    def distances(self, features: Tensor) -> Tensor:
        """Returns each row's ratio."""
        return self.classes.distances(features) / ops.maximum(
            self.overall.distances(features), 1e-6
        )


LayerDistance = Mahalanobis | RelativeMahalanobis


def fit_layers(features: "OodFeatures", points: np.ndarray, relative: bool) -> list[LayerDistance]:
    """Returns a distance for each hidden layer, from training rows and their point predictions."""
    return [
        RelativeMahalanobis.fit(hidden, points) if relative else Mahalanobis.fit(hidden)
        for hidden in features.hidden
    ]


def _on_one_thread(library: str) -> AbstractContextManager[Any]:
    """On small matrices, NumPy's and scikit-learn's threads mostly wait for each other."""
    return _thread_pools().limit(limits=1, user_api=library)


@cache
def _thread_pools() -> Any:
    import sklearn.cluster  # noqa: F401  # only the pools of loaded libraries are found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _times_lower_triangle(rows: Tensor, matrix: np.ndarray) -> Tensor:
    """Multiplies by a few blocks of columns, and so skips most of the zeros above the diagonal."""
    starts = range(0, len(matrix), _BLOCK_COLUMNS)
    if len(starts) == 1 or np.triu(matrix, 1).any():
        return ops.matmul(rows, matrix)
    blocks = [ops.matmul(rows[:, i:], matrix[i:, i : i + _BLOCK_COLUMNS]) for i in starts]
    return ops.concatenate(blocks, axis=1)


def _lengths(features: Tensor) -> Tensor:
    """Returns the length of each row of features."""
    return ops.sqrt(ops.sum(ops.square(features), axis=1))


def _directions(features: Tensor) -> Tensor:
    return ops.divide(features, ops.maximum(_lengths(features), 1e-9)[:, None])


def _clusters(rows: np.ndarray) -> np.ndarray:
    """Numbers each row's cluster from 0, without gaps."""
    from sklearn.cluster import KMeans  # slow to import, and prediction has no use for it

    distinct = len(np.unique(rows.sum(axis=1).round(5)))
    count = np.clip(distinct // _ROWS_PER_CENTRE, 1, _MAX_CENTRES)
    with _on_one_thread("openmp"):
        found = KMeans(count, n_init=1, max_iter=20, random_state=0).fit_predict(
            rows.astype("float32")
        )
    return np.unique(found, return_inverse=True)[1]


class OodFeatures(NamedTuple):
    """What one network computes for each row without dropout, for out-of-distribution scores.

    Attributes:
        hidden: The features of its last hidden layers, each `(rows, units)`.
        contrast: The spread of an image's pixels.
        anomaly: A VAE's anomaly score, as `(rows, 1)`; for other models `(rows, 0)`.
    """

    hidden: Sequence[Tensor]
    contrast: Tensor
    anomaly: Tensor

    def scores(self, layers: Sequence[LayerDistance]) -> Tensor:
        """Returns each row's feature norm, low contrast, Mahalanobis distance and anomaly score.

        The distances ignore a row's scale, which the first two scores make up for.
        """
        each = [layer.distances(h) for layer, h in zip(layers, self.hidden, strict=True)]
        low_contrast = -ops.log(ops.maximum(self.contrast, 1e-30))
        scores = ops.stack([_lengths(self.hidden[0]), low_contrast, sum(each) / len(each)], axis=1)
        # LiteRT cannot join a tensor that has no columns.
        return ops.concatenate([scores, self.anomaly], axis=1) if self.anomaly.shape[1] else scores


def contrast_of(x: Tensor) -> Tensor:
    """Returns the spread of each image's pixels, and 1 for any other row."""
    axes = tuple(range(1, len(x.shape)))
    if len(axes) < 2 or x.dtype == "string":
        return ops.ones(ops.shape(x)[:1])
    return ops.std(ops.cast(x, "float32"), axis=axes)


class FeatureSource(Protocol):
    """Runs one of an ensemble's members on some of the rows that a detector is fitted to."""

    def __call__(
        self, member: int, rows: np.ndarray, /, *, as_new: bool = False, hidden_only: bool = False
    ) -> tuple[OodFeatures, np.ndarray]:
        """Returns the rows' features, and their point predictions.

        Args:
            rows: Positions among all rows.
            as_new: Whether to read the rows as new ones, to which their own categories are unseen.
            hidden_only: Whether a VAE's anomaly score will go unused.
        """


@dataclass(frozen=True)
class InputSummary:
    """What a detector needs to know of the rows' inputs, whether arrays or a table.

    Attributes:
        keys: Each row's hash, from `row_keys`.
        columns: The values whose histograms are kept for drift tests, by name.
        limits: The limits of each input, if there are any.
        breaks_limits: For each row, whether it breaks the limits that the other rows set.
        counted: As in `NoveltyDetector`.
        untested: The date and time columns, which always drift.
        features: The rows as the networks take them, if they suit a Gaussian process.
        is_smooth: For each of those features, whether it may count in that process.
        is_relative: Whether the rows suit `RelativeMahalanobis`, as texts of many classes do.
    """

    keys: np.ndarray
    columns: dict[str, Cells]
    limits: "ArrayLimits | ColumnLimits | None" = None
    breaks_limits: np.ndarray | None = None
    counted: np.ndarray = field(default_factory=lambda: np.empty(0, "float32"))
    untested: Sequence[str] = ()
    features: np.ndarray | None = None
    is_smooth: np.ndarray | bool = True
    is_relative: bool = False

    def fit_process(
        self, rows: np.ndarray, predictions: np.ndarray, held: np.ndarray
    ) -> GaussianProcess | None:
        """Fits a Gaussian process to some of the rows, with others held out, if they suit one."""
        if (x := self.features) is None:
            return None
        counts = self.counted > 0 if self.counted.size else np.ones(x.shape[1], bool)
        return GaussianProcess.fit(x[rows], predictions, x[held], counts & self.is_smooth)


@dataclass(frozen=True)
class NoveltyDetector:
    """Detects out-of-distribution rows. It stores summaries, and none of the training rows.

    Attributes:
        layers: One for each hidden layer in `OodFeatures`.
        usual, limit: Each score's median on held-out rows, and its threshold.
        share: About what share of ordinary rows is flagged.
        counted: For each input feature, whether it counts. A date's does not, as all new rows
            would be far. It is empty if all count.
        columns: The limits of a table's raw columns, or of an array's features.
        reference: JSON text with the histograms that drift is measured against.
        process: For a table or a flat array, a Gaussian process on the networks' inputs.
        has_distance_variance: False for a detector of format 2.
    """

    layers: Sequence[LayerDistance]
    usual: np.ndarray
    limit: np.ndarray
    share: float
    counted: np.ndarray
    columns: "ArrayLimits | ColumnLimits | None" = None
    reference: str = ""
    process: GaussianProcess | None = None
    has_distance_variance: bool = True

    @classmethod
    def fit(
        cls,
        features_of: FeatureSource,
        folds: Sequence[tuple[np.ndarray, np.ndarray]],
        inputs: InputSummary,
        share: float,
        class_names: dict[str, list[str]],
        drift_outputs: Callable[[np.ndarray, dict[str, list[str]]], dict[str, np.ndarray]],
    ) -> Self:
        """Fits the detector for the first member, with thresholds from all members' held-out rows.

        Args:
            folds: For each member, the rows that it was fitted to and the rows that it held out.
            share: The share of ordinary rows to flag.
            class_names: Each output's class names.
            drift_outputs: Returns the columns that drift tests compare, from point predictions.
        """
        layers, scores, points, distinct_scores, distinct_rows = [], [], [], [], []
        with _on_one_thread("blas"), ThreadPoolExecutor(1) as other_core:
            for member, (fitted, held) in enumerate(folds):
                held = _thinned(held, _MAX_ROWS // len(folds))
                clustered, is_distinct = separate_copies(inputs.keys, fitted, held)
                clustered = _thinned(clustered, _MAX_ROWS)
                training_features, training_points = features_of(
                    member, clustered, hidden_only=True
                )
                if member == 0:
                    process = other_core.submit(
                        inputs.fit_process, clustered, training_points, held
                    )
                layers.append(fit_layers(training_features, training_points, inputs.is_relative))
                features, predicted = features_of(member, held, as_new=True)
                scores.append(ops.convert_to_numpy(features.scores(layers[-1])))
                points.append(predicted)
                distinct_scores.append(scores[-1][is_distinct])
                distinct_rows.append(held[is_distinct])

        def first_members_scores(rows: np.ndarray) -> np.ndarray:
            features, _ = features_of(0, _thinned(rows, _MAX_ROWS))
            return ops.convert_to_numpy(features.scores(layers[0]))

        scored = np.concatenate(distinct_rows)
        breaks = inputs.breaks_limits
        flagged = np.zeros(len(scored), bool) if breaks is None else breaks[scored]
        usual, limit = fit_thresholds(distinct_scores, flagged, share)
        if len(scored) < _FEW_ROWS:  # then no more than the share of its own rows may be flagged
            training_limit = np.quantile(first_members_scores(folds[0][0]), 1 - share, axis=0)
            limit = np.fmax(limit, training_limit, dtype="float32")
        repeated, familiar_share = repeated_rows(inputs.keys, share)
        if len(repeated):
            limit = raised_limit(usual, limit, first_members_scores(repeated), familiar_share)

        detector = cls(layers[0], usual, limit, share, inputs.counted, inputs.limits)
        novelty = ops.convert_to_numpy(
            novelty_outputs(detector.distance(scores[0], None))["novelty"]
        )
        outputs = drift_outputs(points[0], class_names) | {"novelty": novelty}
        untested = list(inputs.untested)
        reference = Reference.of(inputs.columns, outputs, len(scored), untested, class_names)
        return replace(detector, reference=reference.to_text(), process=process.result())

    def apply(
        self, features: OodFeatures, x: Tensor, table: Any = None, feature_errors: Tensor = None
    ) -> tuple[Distance, dict[str, Tensor]]:
        """Returns each row's distance, and the outputs `novelty` and `unfamiliar`.

        Args:
            x: The rows as the networks take them.
            table: For a table, its `TableBatch`. The outputs then also say which cells are odd.
            feature_errors: For a VAE, each feature's reconstruction error.
        """
        limits, of_inputs = self.columns, None
        if isinstance(limits, ArrayLimits):
            of_inputs = limits.distances(tree.flatten(x)[0])
        elif limits and table:
            of_inputs = limits.distances(table.values)
        scores = features.scores(self.layers)
        of_features = self._scaled(scores)
        distance = _combined(of_features, of_inputs)
        variance, hidden_excess, outputs = ops.zeros_like(distance), 0.0, novelty_outputs(distance)
        if self.process:
            variance, by_process = self.process.apply(tree.flatten(x)[0])
            outputs = novelty_outputs(ops.maximum(distance, by_process))
            hidden_excess = ops.relu(_combined(of_features, None) - 1)
        if limits and table and not isinstance(limits, ArrayLimits):
            from keras_lbd.models.tabular.limits import explain_unfamiliar  # needs TensorFlow

            outputs |= explain_unfamiliar(
                limits, table, of_inputs, outputs["unfamiliar"], self.counted, feature_errors
            )
        variance = variance if self.has_distance_variance else None
        return Distance(distance, variance, hidden_excess), outputs

    @property
    def thresholds(self) -> dict[str, float]:
        """The thresholds that an export's manifest shows."""
        has_anomaly = len(self.limit) > ANOMALY
        return {"anomaly_threshold": float(self.limit[ANOMALY])} if has_anomaly else {}

    def distance(self, scores: Tensor, of_cells: Tensor | None) -> Tensor:
        """Returns each row's distance from the training rows, where 1 is the threshold.

        Each score is scaled so that its own threshold is 1. The distance is the largest of them,
        or once any is above 1, 1 plus the sum of their excesses.
        """
        return _combined(self._scaled(scores), of_cells)

    def _scaled(self, scores: Tensor) -> Tensor:
        scaled = ops.divide(ops.subtract(scores, self.usual), self.limit - self.usual)
        of_scale, main = ops.split(scaled, [DIRECTION], 1)
        # The main scores stay above 0 and keep their order, so that they rank familiar rows too.
        return ops.concatenate([of_scale, 1 + ops.elu(main - 1)], axis=1)

    def to_text(self) -> str:
        """Serialises the detector for a model's config."""
        arrays = {name: getattr(self, name) for name in ("usual", "limit", "share", "counted")}
        arrays["reference"] = np.frombuffer(self.reference.encode(), "uint8")
        arrays["has_distance_variance"] = self.has_distance_variance
        arrays |= self.process.to_arrays() if self.process else {}
        for number, layer in enumerate(self.layers):
            if isinstance(layer, RelativeMahalanobis):
                arrays |= {f"overall_{k}_{number}": x for k, x in vars(layer.overall).items()}
                layer = layer.classes
            arrays |= {f"{name}_{number}": array for name, array in vars(layer).items()}
        return as_text(**arrays, **vars(self.columns) if self.columns else {})

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Restores a detector from the output of `to_text`."""
        arrays = from_text(text)
        numbers = range(sum(name.startswith("centres_") for name in arrays))
        return cls(
            [_stored_layer(arrays, number) for number in numbers],
            arrays["usual"],
            arrays["limit"],
            float(arrays["share"]),
            arrays["counted"],
            _stored_limits(arrays),
            arrays["reference"].tobytes().decode(),
            GaussianProcess.from_arrays(arrays),
            bool(arrays.get("has_distance_variance", False)),
        )


def _combined(scaled: Tensor, of_cells: Tensor | None) -> Tensor:
    parts = scaled if of_cells is None else ops.concatenate([scaled, of_cells], axis=1)
    parts = ops.where(parts < _MAX_DISTANCE, parts, _MAX_DISTANCE)  # replaces NaN too
    return ops.minimum(ops.max(parts, axis=1), 1) + ops.sum(ops.relu(parts - 1), axis=1)


def _stored_layer(arrays: dict[str, np.ndarray], number: int) -> LayerDistance:
    plain, *overall = (
        Mahalanobis(arrays[f"{prefix}whitening_{number}"], arrays[f"{prefix}centres_{number}"])
        for prefix in ("", "overall_")
        if f"{prefix}centres_{number}" in arrays
    )
    return RelativeMahalanobis(plain, *overall) if overall else plain


def _stored_limits(arrays: dict[str, np.ndarray]) -> "ArrayLimits | ColumnLimits | None":
    if "low" not in arrays:
        return None
    if "gap_codes" not in arrays:
        return ArrayLimits(**{each.name: arrays[each.name] for each in fields(ArrayLimits)})
    from keras_lbd.models.tabular.limits import ColumnLimits  # tables need TensorFlow

    stored = {each.name for each in fields(ColumnLimits)} & arrays.keys()
    return ColumnLimits(**{name: arrays[name] for name in stored})


def novelty_outputs(distance: Tensor) -> dict[str, Tensor]:
    """Returns the outputs `novelty`, which is a half at the threshold, and `unfamiliar`."""
    return {"novelty": distance / (1 + distance), "unfamiliar": distance > 1}


def _thinned(rows: np.ndarray, limit: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), limit)).astype(int)]


def as_text(*arrays: Any, **named: Any) -> str:
    """Returns the arrays as base64 text. Unnamed ones are called `arr_0`, `arr_1`, and so on."""
    packed = io.BytesIO()
    np.savez_compressed(packed, *arrays, **named)
    return base64.b64encode(packed.getvalue()).decode()


def from_text(text: str) -> dict[str, np.ndarray]:
    """Restores the arrays from the output of `as_text`."""
    return dict(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


# Thresholds.


def fit_thresholds(
    scores: Sequence[np.ndarray], flagged: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each score's median and threshold, for the first network.

    Args:
        scores: For each network of an ensemble, `(rows, scores)` on its own held-out rows. Once
            standardised, the others' scores show what the first's would be on more rows.
        flagged: For all those rows in turn, whether their columns have flagged them already.
        share: The share to flag, all causes together.
    """
    usual = [np.nanmedian(each, axis=0) for each in scores]
    steps = [np.fmin(each - median, 1e30) for each, median in zip(scores, usual, strict=True)]
    units = _score_scales(steps, usual[0])
    pooled = np.concatenate([each / unit for each, unit in zip(steps, units, strict=True)])
    of_scale, main = np.split(pooled, [DIRECTION], axis=1)

    scale_limits = [
        max(exceeded_by(each[~flagged], share * _SCALE_PART), _MIN_SCALE_LIMIT)
        for each in of_scale.T
    ]
    flagged = flagged | (of_scale > scale_limits).any(axis=1)
    rest = max(share - flagged.mean(), share * _MIN_MAIN_PART) / max(1 - flagged.mean(), share)
    main_limit = max(exceeded_by(main.max(axis=1)[~flagged], rest), 0.01)
    limits = np.array([*scale_limits, *[main_limit] * main.shape[1]])
    return usual[0].astype("float32"), (usual[0] + limits * units[0]).astype("float32")


def _score_scales(steps: Sequence[np.ndarray], usual: np.ndarray) -> list[np.ndarray]:
    """Returns each network's step from median to 90th percentile, pooled if its rows are few."""
    shared = np.quantile(np.concatenate(steps), 0.9, axis=0)
    least = 1e-3 * (1 + np.abs(usual))  # so that rounding cannot tell copies of one row apart
    units = []
    for each in steps:
        member_scale, weight = (
            np.quantile(each, 0.9, axis=0),
            len(each) / (len(each) + _POOLING_PRIOR_ROWS),
        )
        units.append(np.maximum(weight * member_scale + (1 - weight) * shared, least))
    return units


def exceeded_by(values: np.ndarray, share: float) -> float:
    """Returns the threshold that a new value exceeds with probability `share`.

    Where the values are too few to show it, their tail is taken to be exponential.
    """
    if len(values) < 2:
        return _MIN_SCALE_LIMIT
    if (expected := share * (len(values) + 1)) >= 1:
        return float(np.quantile(values, 1 - share, method="weibull")) + _TIE_MARGIN
    count = math.ceil(len(values) * _TAIL_SHARE)
    start, *tail = np.sort(values)[-count - 1 :]
    reach = ((count + 1) / expected) ** (1 / count) - 1
    return float(start + reach * np.sum(tail - start)) + _TIE_MARGIN


# Repeated rows. A new row is either a copy of a training row or a row never seen. Distinct held-out
# rows stand for the second kind, and set the threshold. It is then raised to let in the first kind.


def row_keys(x: Any) -> np.ndarray:
    """Returns a 64-bit hash of each row of one or several arrays, to find duplicates."""
    keys = []
    for parts in zip(*map(np.asarray, tree.flatten(x)), strict=True):
        digest = hashlib.blake2b(digest_size=8)
        for part in map(np.asarray, parts):
            digest.update(repr(part.tolist()).encode() if part.dtype == object else part.tobytes())
        keys.append(digest.digest())
    return np.frombuffer(b"".join(keys), "int64")


def separate_copies(
    keys: np.ndarray, fit: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to fit the clusters to, and which of `held` set the threshold.

    Each distinct row goes to the side of its first copy, and counts once towards the threshold.
    A common row is in the clusters whichever side it is on, since new data will be full of it.
    Inputs with only a few combinations stay as they are, since all new rows will repeat them.

    Args:
        keys: What `row_keys` gave for all rows.
        fit, held: The positions of the rows on each side.
    """
    _, first, pattern, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    is_first_copy = first[pattern[held]] == held
    is_common = counts[pattern] >= max(_COMMON_SHARE * len(keys), _MIN_COMMON_COPIES)
    unseen = fit[~np.isin(pattern[fit], pattern[held[is_first_copy]])]
    if len(counts) <= _FEW_PATTERNS or not (is_first_copy.any() and len(unseen)):
        return fit, np.ones(len(held), bool)
    return np.concatenate([unseen, np.setdiff1d(np.flatnonzero(is_common), unseen)]), is_first_copy


def repeated_rows(keys: np.ndarray, share: float) -> tuple[np.ndarray, float]:
    """Returns the positions of the rows that have a copy, and the share of them to let in.

    There are none if they are so few that flagging them all would do no harm.
    """
    _, pattern, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rows, may_flag = np.flatnonzero(counts[pattern] > 1), _REPEATED_PART * share * len(keys)
    return (rows, 1 - may_flag / len(rows)) if len(rows) > may_flag else (rows[:0], 0.0)


def raised_limit(
    usual: np.ndarray, limit: np.ndarray, scores: np.ndarray, familiar_share: float
) -> np.ndarray:
    """Raises each score's threshold until that share of the `(rows, scores)` is below it."""
    needed = usual + (1 + _TIE_MARGIN) * (np.quantile(scores, familiar_share, axis=0) - usual)
    return np.fmax(limit, needed, dtype="float32")
