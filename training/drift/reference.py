"""What a model keeps of its training rows, to set batches beside."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from keras_lbd.training.drift.histograms import Cells, Histogram


@dataclass(frozen=True)
class Reference:
    """Histograms by name.

    Attributes:
        columns: Those of the inputs, over the training rows.
        answers: Those of the predictions and of novelty, over the first network's held-out rows.
        judged_rows: How many held-out rows set the novelty threshold.
        untested: The columns that tell the time, which always drift.
    """

    columns: dict[str, Histogram]
    answers: dict[str, Histogram]
    judged_rows: int
    untested: list[str]

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Cells],
        answers: Mapping[str, Cells],
        judged_rows: int,
        untested: list[str],
    ) -> Self:
        """Summarises the values."""
        of_columns = {name: Histogram.of(cells) for name, cells in columns.items()}
        of_answers = {name: Histogram.of(cells) for name, cells in answers.items()}
        return cls(of_columns, of_answers, judged_rows, untested)

    def to_text(self) -> str:
        """Gives JSON."""
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Reads what `to_text` gave."""
        stored = json.loads(text)
        for part in ("columns", "answers"):
            stored[part] = {name: Histogram(**each) for name, each in stored[part].items()}
        return cls(**stored)
