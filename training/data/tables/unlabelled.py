"""A table for a model of the inputs alone. Its labels only colour a plot, so none is refused."""

from dataclasses import replace

import numpy as np

from keras_lbd.training.data.tables.features import Roles
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.target import class_indices, describe_target
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.table_options import TableOptions

_NO_LABEL = "(no label)"


def describe_labels(table: Table, roles: Roles, options: TableOptions) -> Schema:
    """A schema that has no columns yet. If there are classes, the last is `_NO_LABEL`."""
    schema = Schema("", "density", missing=options.missing)
    if roles.target is None:
        return schema
    cells = Cells(table, roles.target, options)
    try:
        described, _ = describe_target(cells, roles.forced_kinds.get(roles.target))
    except UserError:
        described = schema
    if not described.class_names:
        return replace(schema, target=cells.name)
    return replace(
        schema,
        target=cells.name,
        class_names=(*described.class_names, _NO_LABEL),
        target_spelling=described.target_spelling,
    )


def read_labels(table: Table, schema: Schema, options: TableOptions) -> np.ndarray:
    """Each row's class. One that is missing or new is `_NO_LABEL`."""
    position = table.position(schema.target) if schema.class_names else None
    last = max(len(schema.class_names) - 1, 0)
    if position is None:
        return np.full(len(table), last, "int32")
    cells = Cells(table, position, options)
    return cells.by_row(class_indices(cells.levels(schema.target_column), schema, last))
