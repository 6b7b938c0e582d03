"""The best rows of a stream, in memory that does not grow with it."""

from collections.abc import Callable

import numpy as np
import pandas as pd


class Shortlist:
    """Keeps the `size` rows with the highest scores, and of rows with one key only the first.

    Attributes:
        cells: The rows' own cells, best first.
        notes: Each one's `score`, `key`, and whatever else was said of it.
        features: Where each lies, as the network sees it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.cells = self.notes = pd.DataFrame()
        self.features = np.empty((0, 0), "float32")

    def add(
        self,
        cells: pd.DataFrame,
        scores: np.ndarray,
        features: np.ndarray,
        describe: Callable[[np.ndarray], dict[str, object]],
    ) -> None:
        """Takes more rows. `describe` gives the notes for those that might stay."""
        is_full = len(self.notes) == self._size
        rows = (
            np.flatnonzero(scores > self.notes["score"].iloc[-1])
            if is_full
            else np.arange(len(scores))
        )
        if not len(rows):
            return
        cells, features = cells.iloc[rows], features[rows]
        notes = pd.DataFrame({"score": scores[rows], **describe(rows)})
        if len(self.notes):
            cells, features = (
                pd.concat([self.cells, cells]),
                np.concatenate([self.features, features]),
            )
            notes = pd.concat([self.notes, notes], ignore_index=True)
        distinct = notes.drop_duplicates("key")
        best = distinct.sort_values("score", ascending=False, kind="stable").index[: self._size]
        self.cells, self.features = cells.iloc[best], features[best]
        self.notes = notes.iloc[best].reset_index(drop=True)
