"""The best rows of a stream, in memory that does not grow with it."""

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

    def contenders(self, scores: np.ndarray) -> np.ndarray:
        """Gives the positions of the rows that might stay, so that only they are described."""
        if len(self.notes) < self._size:
            return np.arange(len(scores))
        return np.flatnonzero(scores > self.notes["score"].iloc[-1])

    def add(self, cells: pd.DataFrame, notes: pd.DataFrame, features: np.ndarray) -> None:
        """Takes more rows."""
        if len(self.notes):
            cells = pd.concat([self.cells, cells])
            notes = pd.concat([self.notes, notes], ignore_index=True)
            features = np.concatenate([self.features, features])
        distinct = notes.drop_duplicates("key")
        best = distinct.sort_values("score", ascending=False, kind="stable").index[: self._size]
        self.cells, self.features = cells.iloc[best], features[best]
        self.notes = notes.iloc[best].reset_index(drop=True)
