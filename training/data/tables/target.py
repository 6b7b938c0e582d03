"""Decides the task, and reads the columns that are not inputs: targets, labels and weights."""

from dataclasses import replace

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.data import limits
from keras_lbd.training.data.dataset import TaskName
from keras_lbd.training.data.tables.categories import with_levels
from keras_lbd.training.data.tables.cells import Cells, as_labels, is_missing
from keras_lbd.training.data.tables.features import Roles
from keras_lbd.training.data.tables.numbers import read_numbers, with_decimal_mark
from keras_lbd.training.data.tables.schema import Column, Schema
from keras_lbd.training.data.tables.table import Table
from keras_lbd.training.data.tables.values import (
    infer_column,
    read_values,
    reader_of,
    with_spelling,
)
from keras_lbd.training.data.targets import MAX_CLASS_CODES, are_classes_in_a_table, unlike_note
from keras_lbd.training.errors import UserError, check_limit

_MAX_SHOWN = 8
_SPELLING_FIELDS = (
    "decimal",
    "marks_thousands",
    "is_duration",
    "notation",
    "keeps_case",
    "literal_words",
)

_NO_LABEL = "(no label)"


def describe_target(cells: Cells, forced_kind: str | None) -> tuple[Schema, str]:
    """Returns a schema that has no columns yet, and a note on how the task was chosen."""
    asked = cells.options.task
    column = infer_column(cells, "number" if asked == "regression" else forced_kind, not asked)
    if not reader_of(column).can_be_target and not asked:
        raise UserError(
            f"The target {cells.name!r} holds {column.kind}s. Turn them into numbers, such as "
            "days since a start, or pass --task classification."
        )
    if not reader_of(column).is_numeric or (asked == "classification" and not cells.is_numeric):
        column = with_levels(cells, Column(cells.name, "category"), forced_kind, is_target=True)
    column = with_spelling(cells, column)
    values = read_values(cells, column)
    present = values[~is_missing(values)]
    _check_enough_rows(len(present), cells)

    task, why = (asked, "") if asked else _infer_task(present)
    class_names = _class_names(cells, column) if task == "classification" else ()
    if len(class_names) == 1 or (present == present[0]).all():
        raise UserError(
            f"The target {cells.name!r} has only one class or value, {str(present[0])!r}, so "
            "there is nothing to learn. Add rows with other values, or choose another --target."
        )
    schema = Schema(cells.name, task, class_names, cells.options.missing, target_unit=column.unit)
    spelling = {name: value for name in _SPELLING_FIELDS if (value := getattr(column, name))}
    schema = replace(schema, target_spelling=spelling or None)
    other = "regression" if task == "classification" else "classification"
    if asked:
        return schema, f"Task: {task}, as --task says."
    is_numeric = reader_of(column).is_numeric
    can_be_other = is_numeric and len(np.unique(present)) <= MAX_CLASS_CODES
    overrule = f" Overrule with --task {other}." if can_be_other else ""
    return schema, f"Task: {task}, because {cells.name!r} holds {why}.{overrule}" + (
        unlike_note(present, "arrays") if is_numeric else ""
    )


def read_target(cells: Cells, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions of the rows that have a target, and those targets."""
    if not schema.predicts_classes:
        cells.table.origin.schema = schema
        y = cells.by_row(read_numbers(cells, schema.target_column))
        labelled = np.flatnonzero(~np.isnan(y))
        return labelled, y[labelled]
    labels = _class_labels(cells, schema.target_column, schema.class_names)
    indices = class_indices(labels, schema, -1)
    cells.refuse(
        (indices < 0) & (labels != ""),
        f"is a label that training never saw. This file has {_first_few(labels[labels != ''])}, "
        f"and training has {_first_few(pd.Series(schema.class_names))}. Spell them alike, or "
        "remove the rows.",
    )
    y = cells.by_row(indices)
    return np.flatnonzero(y >= 0), y[y >= 0]


def class_indices(labels: pd.Series, schema: Schema, otherwise: int) -> np.ndarray:
    """Returns each label's place among the classes."""
    key = schema.target_column.key
    index_of = {key(name): index for index, name in enumerate(as_labels(schema.class_names))}
    return np.array([index_of.get(key(label), otherwise) for label in labels], np.int32)


def unlabelled_notes(cells: Cells, labelled: np.ndarray, is_one_of_several: bool) -> list[str]:
    """Returns a note that counts the rows with no target, if there are any."""
    left_out = np.setdiff1d(np.arange(len(cells.table)), labelled, assume_unique=True)
    if not len(left_out):
        return []
    spellings = Cells(cells.table, cells.position, cells.options, left_out).words
    of = f" in {cells.name!r}" if is_one_of_several else ""
    return [
        f"Left out {len(left_out):,} row{'s' if len(left_out) > 1 else ''} of "
        f"{cells.table.origin.name} with no target (written as {_first_few(spellings)}){of}."
    ]


def describe_weights(cells: Cells) -> Column:
    """Returns the description of the column of row weights."""
    return with_decimal_mark(cells, infer_column(cells, "number"))


def read_weights(
    table: Table, schema: Schema, options: TableOptions
) -> tuple[np.ndarray | None, list[str]]:
    """Returns each row's weight, or None if all count alike, and notes on them."""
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
    note = f"Left out {zeros:,} of the rows of {source}, whose weight is 0."
    return weights, [note] if zeros else []


def describe_labels(table: Table, roles: Roles, options: TableOptions) -> Schema:
    """Returns a schema that has no columns yet. If there are classes, the last is `_NO_LABEL`."""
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
    """Returns each row's class. One that is missing or new is `_NO_LABEL`."""
    position = table.position(schema.target) if schema.class_names else None
    last = max(len(schema.class_names) - 1, 0)
    if position is None:
        return np.full(len(table), last, "int32")
    cells = Cells(table, position, options)
    return cells.by_row(class_indices(cells.levels(schema.target_column), schema, last))


def _check_enough_rows(count: int, cells: Cells) -> None:
    """Refuses a table with too few labelled rows to train and test on."""
    if count < limits.MIN_ROWS:
        raise UserError(
            f"{cells.table.origin.name} has too few rows: {count} with a value for "
            f"{cells.name!r}, and training needs at least {limits.MIN_ROWS}. Add more."
        )


def _infer_task(values: np.ndarray) -> tuple[TaskName, str]:
    if values.dtype == object:
        return "classification", "labels"
    distinct = np.unique(values)
    if len(distinct) == 2:
        return "classification", "two values"
    span = f"from {distinct[0]:.6g} to {distinct[-1]:.6g}"
    if are_classes_in_a_table(values):
        return "classification", f"what look like class codes, {span}"
    return "regression", f"{len(distinct):,} different numbers, {span}"


def _class_names(cells: Cells, column: Column) -> tuple[str, ...]:
    """Returns the classes in order, each in its commonest spelling."""
    labels = _class_labels(cells, column, ())
    commonest_first = labels.iloc[np.argsort(-cells.counts, kind="stable")]
    names = commonest_first[commonest_first != ""]
    names = names[~names.map(column.key).duplicated()]
    fix = "Merge rare classes, choose another --target, or pass --task regression for numbers."
    check_limit(len(names), limits.MAX_CLASSES, f"classes in {cells.name!r}", fix)
    if len(names) == cells.counts[labels != ""].sum():
        raise UserError(f"Every row has a class of its own in {cells.name!r}. {fix}")
    if _are_numbers(names):
        return tuple(sorted(names, key=float))
    return tuple(sorted(names, key=lambda name: (name.lower(), name)))


def _class_labels(cells: Cells, column: Column, class_names: tuple[str, ...]) -> pd.Series:
    """Returns each value's class. "-" or "unknown" is missing only among numbered classes."""
    labels = cells.levels(column)
    is_named = (cells.texts != "") | labels.str.lower().isin(column.literal_words or ())
    names = pd.Series(class_names) if class_names else labels[is_named]
    return labels.where(is_named, "") if len(names) > 1 and _are_numbers(names) else labels


def _are_numbers(names: pd.Series) -> bool:
    return bool(pd.to_numeric(names, errors="coerce").notna().all())


def _first_few(names: pd.Series) -> str:
    distinct = names.drop_duplicates()
    more = ", ..." if len(distinct) > _MAX_SHOWN else ""
    return ", ".join(map(repr, distinct.iloc[:_MAX_SHOWN])) + more
