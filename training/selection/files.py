"""How many rows may be selected for labelling, and which rows have a label already."""

from typing import Any

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables import schema as words
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import name_key
from keras_lbd.training.errors import UserError

REASON = "selected_because"
MOST_ROWS = 10_000


def check_count(count: Any) -> None:
    """Refuses a count of rows that is none, or more than anyone labels at once."""
    is_whole = isinstance(count, int | np.integer) and not isinstance(count, bool)
    if not (is_whole and 1 <= count <= MOST_ROWS):
        raise UserError(f"--count must be from 1 to {MOST_ROWS:,}; got {count!r}.")


def has_label(cells: pd.DataFrame, about: dict[str, Any]) -> np.ndarray:
    """Says of each row whether all its targets are filled in."""
    if not about.get("schema"):
        return np.zeros(len(cells), bool)
    schema = Schema.from_json(about["schema"])
    gaps = ["", *words.MISSING_WORDS, *words.PLACEHOLDER_WORDS, *map(str.lower, schema.missing)]
    columns = {name_key(name): column for name, column in cells.items()}
    is_filled = np.ones(len(cells), bool)
    for part in schema.targets:
        column = columns.get(name_key(part.target), pd.Series(None, cells.index))
        text = column.astype(str).str.strip().str.lower()
        is_class = text.isin([name.lower() for name in part.class_names])  # one may be "unknown"
        is_filled &= (column.notna() & (is_class | ~text.isin(gaps))).to_numpy()
    return is_filled
