"""Reads the column that says how much each row counts."""

import numpy as np

from keras_lbd.training.data.tables.kinds import infer_kind
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.parsing.numbers import read_numbers, with_decimal_mark
from keras_lbd.training.data.tables.schema import Column, Schema
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.table_options import TableOptions


def describe_weights(cells: Cells) -> Column:
    """Says how the weights are spelt."""
    return with_decimal_mark(cells, infer_kind(cells, "number"))


def read_weights(
    table: Table, schema: Schema, options: TableOptions
) -> tuple[np.ndarray | None, list[str]]:
    """Gives each row's weight, or None if all count alike, and notes on them."""
    if schema.weight is None:
        return None, []
    name, source = schema.weight.name, table.origin.name
    if (position := table.position(name)) is None:
        return None, [f"{source} has no column {name!r}, so all of its rows count alike."]
    cells = Cells(table, position, options)
    numbers = read_numbers(cells, schema.weight)
    cells.refuse(~(numbers >= 0), "is no weight. Give every row a weight of 0 or more.")
    weights = cells.by_row(numbers)
    if len(weights) and not weights.any():
        raise UserError(f"Every {name!r} in {source} is 0. Give --weight another column.")
    zeros = int(np.count_nonzero(weights == 0))
    return weights, [f"Left out {zeros:,} of the rows of {source}, whose weight is 0."] * (
        zeros > 0
    )
