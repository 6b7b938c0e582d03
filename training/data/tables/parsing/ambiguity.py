"""Chooses among the readings of a cell such as 1,500 or 01/02/2024.

A cell has one possible value, which depends on the training file and on no other row.
The other rows can only show that this value is in doubt, and the cell is then refused.
`models/serving/cell_text.py` applies the same rule inside an export.
"""

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.errors import UserError


def choose_reading(
    cells: Cells, readings: pd.DataFrame, usual: str | None, problem: str, fix: str
) -> pd.Series:
    """Reads each distinct value in the `usual` spelling, or else in the only one that fits it.

    Args:
        readings: A column for each spelling, with a gap where a value does not fit it.
        usual: The spelling of the training file, if it showed one.
        problem: What to say of a value that does not fit the spelling `{}` of the others.
        fix: The sentence that names the flag.
    """
    is_read = readings.notna().any(axis=1)
    lowest = readings.min(axis=1)
    values = lowest.where(lowest == readings.max(axis=1))
    if usual:
        values = readings[usual].fillna(values)
    cells.refuse(is_read & values.isna(), f"can be read in more than one way. {fix}")

    seen = cells.evidence
    before = [each for each in readings if (cells.name, each) not in seen.ruled_out]
    fitting = [each for each in before if readings[each][is_read].notna().all()]
    if not fitting:
        likeliest = max(before, key=lambda each: (readings[each].count(), each == usual))
        cells.refuse(is_read & readings[likeliest].isna(), problem.format(likeliest))
    seen.ruled_out.update((cells.name, each) for each in readings if each not in fitting)

    # A later chunk of the file may be the first to rule out the usual spelling.
    for each in fitting:
        if (differs := is_read & (readings[each] != values)).any():
            doubt = "can be read in more than one way, and other rows are not written as this "
            message = cells.describe(np.asarray(differs), f"{doubt}model expects. {fix}")
            seen.conflicts.setdefault((cells.name, each), message)
    if usual not in fitting:
        for each in fitting:
            if (cells.name, each) in seen.conflicts:
                raise UserError(seen.conflicts[cells.name, each])
    return values
