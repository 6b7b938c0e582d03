"""How far a row is from the training rows, on a scale where 1 is the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.inference import packing
from keras_lbd.models.novelty.clouds import Cloud, lengths
from keras_lbd.models.novelty.limits import ColumnLimits

SIZE, FAINTNESS, DIRECTION, ANOMALY = range(4)  # a row's scores; only a VAE has the last

_FARTHEST = 1e6


class Signs(NamedTuple):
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
        clouds: One for each hidden layer in `Signs`.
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
        return packing.as_text(**arrays, **vars(self.columns) if self.columns else {})

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Unpacks what `to_text` gave."""
        arrays = packing.from_text(text)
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
