"""Counts and reports the rows that a model finds unfamiliar."""

from collections import Counter
from typing import Any

import numpy as np
from scipy.special import bdtrc

from keras_lbd.models.ensemble import Model
from keras_lbd.models.predictions import Familiarity
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.training.evaluation.metrics import auroc

_OUTPUTS = ("novelty", "unfamiliar", "unfamiliar_because")
_MAX_NAMED_COLUMNS = 5
_TOLERATED = 3  # times the usual share, since the threshold itself comes from a sample
_SIGNIFICANCE = 0.001


class Tally:
    """Counts the rows that were scored and flagged as unfamiliar so far, in all and by column."""

    def __init__(self, model: Model) -> None:
        self.usual_share = model.novelty.share if model.novelty else 0.0
        is_table = isinstance(model.encoder, TableEncoder)
        self._names = [column.name for column in model.encoder.read_order] if is_table else []  # type: ignore[union-attr]
        self.rows = self.flagged = 0
        self.by_column = Counter[str]()

    def add(self, familiarity: Familiarity) -> None:
        """Counts more rows."""
        if familiarity.unfamiliar is not None:
            self.rows += len(familiarity.unfamiliar)
            self.flagged += int(familiarity.unfamiliar.sum())
        if familiarity.blamed is not None:
            self.by_column += Counter(
                dict(zip(self._names, familiarity.blamed.sum(0).tolist(), strict=True))
            )

    @property
    def is_alarming(self) -> bool:
        """Whether far more rows were flagged than ordinary data would have."""
        tolerated = min(_TOLERATED * self.usual_share, (1 + self.usual_share) / 2)
        return bool(bdtrc(self.flagged - 1, self.rows, tolerated) < _SIGNIFICANCE)

    def summary(self) -> list[str]:
        """Returns the counts in words, or nothing for a model with no threshold."""
        if not self.rows:
            return []
        text = (
            f"{self.flagged:,} of {self.rows:,} rows are unfamiliar "
            f"({self.flagged / self.rows:.1%}; about {100 * self.usual_share:g}% is usual)."
        )
        if commonest := self.by_column.most_common(_MAX_NAMED_COLUMNS):
            text += f" By column: {', '.join(f'{name} ({rows:,})' for name, rows in commonest)}."
        if self.is_alarming:
            text += " Do not rely on their answers until you have checked their units and spelling."
        return [text]

    def to_json(self) -> dict[str, Any]:
        """Returns the counts for `--json`."""
        return {"unfamiliar_rows": self.flagged, "unfamiliar_columns": dict(self.by_column)}


def novelty_columns(familiarity: Familiarity) -> dict[str, np.ndarray]:
    """Returns the novelty columns that a prediction has."""
    return {name: values for name in _OUTPUTS if (values := getattr(familiarity, name)) is not None}


def novelty_names(model: Model) -> list[str]:
    """Returns the names of the model's novelty outputs."""
    if model.novelty is None:
        return []
    # An array may have limits too, but only a table has column names to give as the reason.
    has_reasons = model.novelty.columns and isinstance(model.encoder, TableEncoder)
    return list(_OUTPUTS if has_reasons else _OUTPUTS[:2])


def flagged_share(familiarity: Familiarity) -> dict[str, float]:
    """Returns the metric `unfamiliar`."""
    return (
        {}
        if familiarity.unfamiliar is None
        else {"unfamiliar": float(familiarity.unfamiliar.mean())}
    )


def novelty_detection(usual: Familiarity, other: Familiarity) -> dict[str, float]:
    """Measures how well novelty tells out-of-distribution rows, and how many it flags."""
    if usual.novelty is None or other.novelty is None:
        return {}
    flagged = flagged_share(other)["unfamiliar"]
    return {"ood_auroc_novelty": auroc(usual.novelty, other.novelty), "ood_unfamiliar": flagged}
