"""Out-of-distribution scores: how far a row is from the training rows, where 1 is the threshold.

A new row is either a copy of a training row or a row never seen. Distinct held-out rows stand for
the second kind, and set the threshold. It is then raised, if need be, to let in the first kind.
"""

import base64
import hashlib
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.posthoc.calibration import argmax
from keras_lbd.models.tabular.encoder import TableEncoder, TableValues
from keras_lbd.models.tabular.limits import ColumnLimits, blamed_cells, in_words, rarities


def as_text(*arrays: Any, **named: Any) -> str:
    """Packs the arrays. Those without a name are called `arr_0`, `arr_1`, and so on."""
    packed = io.BytesIO()
    np.savez_compressed(packed, *arrays, **named)
    return base64.b64encode(packed.getvalue()).decode()


def from_text(text: str) -> dict[str, np.ndarray]:
    """Unpacks what `as_text` gave."""
    return dict(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


_ROWS_PER_CENTRE, _MAX_CENTRES = 100, 32
_MIN_ROWS = 5  # in a cluster, so that no centre gives a training row away
_SHRINKAGE = 0.05  # of the mean variance, so that a unit that was always off is not infinitely far


@dataclass(frozen=True)
class Cloud:
    """Clusters of feature directions that share one covariance, after Lee et al. (2018).

    Attributes:
        whitening: Makes Mahalanobis distances Euclidean; `(units, units)`.
        centres: The clusters' centres, whitened; `(clusters, units)`.
    """

    whitening: np.ndarray
    centres: np.ndarray

    @classmethod
    def around(cls, features: np.ndarray) -> Self:
        """Fits the cloud to the features of training rows."""
        rows = ops.convert_to_numpy(_directions(features)).astype("float64")
        clusters = _clusters(rows)
        centres = np.stack([rows[clusters == each].mean(0) for each in range(clusters.max() + 1)])
        offsets = rows - centres[clusters]
        covariance = offsets.T @ offsets / len(rows)
        floor = _SHRINKAGE * max(covariance.diagonal().mean(), 1e-6)
        whitening = np.linalg.cholesky(np.linalg.inv(covariance + floor * np.eye(len(covariance))))
        sizes = np.bincount(clusters)
        centres = centres[sizes >= min(_MIN_ROWS, sizes.max())]
        return cls(whitening.astype("float32"), (centres @ whitening).astype("float32"))

    def distances(self, features: Tensor) -> Tensor:
        """Gives each row's Mahalanobis distance to the nearest centre, per unit."""
        rows = ops.matmul(_directions(features), self.whitening)
        closeness = 2 * ops.matmul(rows, self.centres.T) - np.square(self.centres).sum(axis=1)
        offsets = rows - ops.take(self.centres, argmax(closeness), axis=0)
        return ops.sqrt(ops.mean(ops.square(offsets), axis=1))


def lengths(features: Tensor) -> Tensor:
    """Gives the length of each row of features."""
    return ops.sqrt(ops.sum(ops.square(features), axis=1))


def _directions(features: Tensor) -> Tensor:
    return features / ops.maximum(lengths(features), 1e-9)[:, None]


def _clusters(rows: np.ndarray) -> np.ndarray:
    """Numbers each row's cluster from 0, without gaps."""
    from sklearn.cluster import KMeans  # slow to import, and prediction has no use for it

    distinct = len(np.unique(rows.sum(axis=1).round(5)))
    count = np.clip(distinct // _ROWS_PER_CENTRE, 1, _MAX_CENTRES)
    found = KMeans(count, n_init=1, max_iter=20, random_state=0).fit_predict(rows)
    return np.unique(found, return_inverse=True)[1]


SIZE, FAINTNESS, DIRECTION, ANOMALY = range(4)  # a row's scores; only a VAE has the last

_FARTHEST = 1e6


class OodFeatures(NamedTuple):
    """What one network shows of each row, with no masks.

    Attributes:
        hidden: The features of its last hidden layers, each `(rows, units)`.
        contrast: The spread of an image's pixels.
        anomaly: A VAE's anomaly score, as `(rows, 1)`; for other models `(rows, 0)`.
    """

    hidden: Sequence[Tensor]
    contrast: Tensor
    anomaly: Tensor

    def scores(self, clouds: Sequence[Cloud]) -> Tensor:
        """Gives `(rows, scores)`. Directions are blind to a row's scale, hence the first two."""
        each = [cloud.distances(h) for cloud, h in zip(clouds, self.hidden, strict=True)]
        faintness = -ops.log(ops.maximum(self.contrast, 1e-30))
        scores = ops.stack([lengths(self.hidden[0]), faintness, sum(each) / len(each)], axis=1)
        # LiteRT cannot join a tensor that has no columns.
        return ops.concatenate([scores, self.anomaly], axis=1) if self.anomaly.shape[1] else scores


@dataclass(frozen=True)
class Novelty:
    """Summaries of the training rows. It holds none of the rows.

    Attributes:
        clouds: One for each hidden layer in `OodFeatures`.
        usual, limit: Each score's median on held-out rows, and its threshold.
        share: About what share of ordinary rows is flagged.
        counted: For each input feature, whether it counts. A date's does not, as all new rows
            would be far. It is empty if all count.
        columns: For a table, the limits of its raw columns.
        reference: JSON text with the histograms that drift is measured against.
    """

    clouds: Sequence[Cloud]
    usual: np.ndarray
    limit: np.ndarray
    share: float
    counted: np.ndarray
    columns: ColumnLimits | None = None
    reference: str = ""

    @property
    def thresholds(self) -> dict[str, float]:
        """Gives the thresholds that users see."""
        has_anomaly = len(self.limit) > ANOMALY
        return {"anomaly_threshold": float(self.limit[ANOMALY])} if has_anomaly else {}

    def distance(self, scores: Tensor, of_cells: Tensor | None) -> Tensor:
        """Gives each row's distance: its largest part, or above 1 all parts' excess together."""
        of_scale, main = ops.split(
            (scores - self.usual) / (self.limit - self.usual), [DIRECTION], 1
        )
        # The main scores stay above 0 and keep their order, so that they rank familiar rows too.
        parts = ops.concatenate([of_scale, 1 + ops.elu(main - 1)], axis=1)
        if of_cells is not None:
            parts = ops.concatenate([parts, of_cells], axis=1)
        parts = ops.where(parts < _FARTHEST, parts, _FARTHEST)  # also where a network overflowed
        return ops.minimum(ops.max(parts, axis=1), 1) + ops.sum(ops.relu(parts - 1), axis=1)

    def to_text(self) -> str:
        """Packs it for a model's config."""
        arrays = {name: getattr(self, name) for name in ("usual", "limit", "share", "counted")}
        arrays["reference"] = np.frombuffer(self.reference.encode(), "uint8")
        for number, cloud in enumerate(self.clouds):
            arrays |= {f"{name}_{number}": array for name, array in vars(cloud).items()}
        return as_text(**arrays, **vars(self.columns) if self.columns else {})

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Unpacks what `to_text` gave."""
        arrays = from_text(text)
        numbers = range(sum(name.startswith("centres_") for name in arrays))
        clouds = [Cloud(arrays[f"whitening_{n}"], arrays[f"centres_{n}"]) for n in numbers]
        columns = {f.name: arrays[f.name] for f in fields(ColumnLimits) if f.name in arrays}
        return cls(
            clouds,
            arrays["usual"],
            arrays["limit"],
            float(arrays["share"]),
            arrays["counted"],
            ColumnLimits(**columns) if columns else None,
            arrays["reference"].tobytes().decode(),
        )


def contrast_of(x: Tensor) -> Tensor:
    """Gives the spread of each image's pixels, and 1 for any other row."""
    axes = tuple(range(1, len(x.shape)))
    if len(axes) < 2 or x.dtype == "string":
        return ops.ones(ops.shape(x)[:1])
    return ops.std(ops.cast(x, "float32"), axis=axes)


def verdict(distance: Tensor) -> dict[str, Tensor]:
    """Gives the outputs `novelty`, which is a half at the threshold, and `unfamiliar`."""
    return {"novelty": distance / (1 + distance), "unfamiliar": distance > 1}


_FEW_PATTERNS = 20
_COMMON_SHARE, _MIN_COMMON_COPIES = 0.01, 10
_REPEATED_PART = 0.5  # of the share to flag, that copies of training rows may take at most
_PAST_COPY_TIES = (
    0.01  # of the step from the median, so that rounding cannot flag a row at the limit
)


def row_keys(x: Any) -> np.ndarray:
    """Returns a number for each row of one or several arrays, which only its copies share."""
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
    """Returns the rows to fit the clouds to, and for each of `held` whether it sets the threshold.

    Each distinct row goes to the side of its first copy, and counts once towards the threshold.
    A common row is in the clouds whichever side it is on, since new data will be full of it.
    Inputs with only a few combinations stay as they are, since all new rows will repeat them.

    Args:
        keys: What `row_keys` gave for all rows.
        fit, held: The positions of the rows on each side.
    """
    _, first, pattern, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    is_judged = first[pattern[held]] == held
    is_common = counts[pattern] >= max(_COMMON_SHARE * len(keys), _MIN_COMMON_COPIES)
    unseen = fit[~np.isin(pattern[fit], pattern[held[is_judged]])]
    if len(counts) <= _FEW_PATTERNS or not (is_judged.any() and len(unseen)):
        return fit, np.ones(len(held), bool)
    return np.concatenate([unseen, np.setdiff1d(np.flatnonzero(is_common), unseen)]), is_judged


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
    needed = usual + (1 + _PAST_COPY_TIES) * (np.quantile(scores, familiar_share, axis=0) - usual)
    return np.fmax(limit, needed, dtype="float32")


USUAL_SHARE = 0.01  # of ordinary rows, that is flagged

_SCALE_PART = 0.05  # of the flagged rows, for each of the two scores of a row's scale
_MIN_SCALE_LIMIT = 5.0  # in steps from the median to the 90th percentile
_MIN_MAIN_PART = 0.2
_ROWS_TO_TRUST = 200
_TAIL_SHARE = 0.2
_PAST_TIES = 0.01  # so that rows which tie with the threshold stay familiar


def fit_thresholds(
    scores: Sequence[np.ndarray], flagged: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each score's median and threshold, for the first network.

    Args:
        scores: For each network of an ensemble, `(rows, scores)` on its own held-out rows. Once
            standardised, the others' scores show what the first's would be on more rows.
        flagged: For all those rows in turn, whether their columns have flagged them already.
        share: The share to flag, all causes together.
    """
    usual = [np.nanmedian(each, axis=0) for each in scores]
    steps = [np.fmin(each - median, 1e30) for each, median in zip(scores, usual, strict=True)]
    units = _units(steps, usual[0])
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


def _units(steps: Sequence[np.ndarray], usual: np.ndarray) -> list[np.ndarray]:
    """Gives each network's step from its median to its 90th percentile, or with few rows, all's."""
    shared = np.quantile(np.concatenate(steps), 0.9, axis=0)
    least = 1e-3 * (1 + np.abs(usual))  # so that rounding cannot tell copies of one row apart
    units = []
    for each in steps:
        own, trust = np.quantile(each, 0.9, axis=0), len(each) / (len(each) + _ROWS_TO_TRUST)
        units.append(np.maximum(trust * own + (1 - trust) * shared, least))
    return units


def exceeded_by(values: np.ndarray, share: float) -> float:
    """Gives what a new value exceeds with probability `share`, on average over the sample.

    Where the values are too few to show it, their tail is taken to be exponential.
    """
    if len(values) < 2:
        return _MIN_SCALE_LIMIT
    if (expected := share * (len(values) + 1)) >= 1:
        return float(np.quantile(values, 1 - share, method="weibull")) + _PAST_TIES
    count = math.ceil(len(values) * _TAIL_SHARE)
    start, *tail = np.sort(values)[-count - 1 :]
    reach = ((count + 1) / expected) ** (1 / count) - 1
    return float(start + reach * np.sum(tail - start)) + _PAST_TIES


@dataclass(frozen=True)
class TableBatch:
    """A table's rows as they arrived, and as their encoder read them."""

    encoder: TableEncoder
    cells: Mapping[str, Any]
    values: TableValues


def judge(
    novelty: Novelty, signs: OodFeatures, table: TableBatch | None, misfits: Tensor | None
) -> tuple[Tensor, Tensors]:
    """Gives each row's distance, and the outputs that tell of it.

    Args:
        misfits: For a VAE, how badly it rebuilds each feature. That picks the columns to name
            where no cell breaks a limit; other models name the rarest cells.
    """
    scores, limits = signs.scores(novelty.clouds), novelty.columns
    if table is None or limits is None:
        distance = novelty.distance(scores, None)
        return distance, verdict(distance)
    encoder, values = table.encoder, table.values
    of_cells = limits.distances(values)
    distance = novelty.distance(scores, of_cells)

    owners = encoder.owners()
    if misfits is None:
        oddness = rarities(encoder, limits, values)
    else:
        by_column = tf.math.unsorted_segment_sum(tf.transpose(misfits), owners, owners.max() + 1)
        oddness = tf.transpose(by_column)
    if novelty.counted.size:
        oddness = tf.where(np.bincount(owners, novelty.counted) > 0, oddness, -1.0)
    blamed = blamed_cells(of_cells, oddness, distance > 1)
    because = in_words(encoder, limits, table.cells, values, of_cells, blamed)
    return distance, verdict(distance) | {"unfamiliar_because": because, "_blamed": blamed}
