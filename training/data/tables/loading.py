"""From a table to training and test rows."""

from dataclasses import replace
from typing import cast

import numpy as np

from keras_lbd.training.data.arrays import unlabelled
from keras_lbd.training.data.arrays.labelled import TEST_FRACTION, check_enough
from keras_lbd.training.data.splits import hold_out
from keras_lbd.training.data.tables import checks
from keras_lbd.training.data.tables.features import Feature, Roles, inputs, read_candidates, settle
from keras_lbd.training.data.tables.formats.opening import read_table
from keras_lbd.training.data.tables.groups import Groups, column_groups, with_duplicates
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.rereading import labelled_part, read_labelled
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.table import Source, Table
from keras_lbd.training.data.tables.target import describe_target
from keras_lbd.training.data.tables.unlabelled import describe_labels
from keras_lbd.training.dataset import Dataset, Rows
from keras_lbd.training.settings.table_options import TableOptions

Columns = dict[str, np.ndarray]


def load_table(
    source: Source | Table,
    test: Source | Table | None,
    options: TableOptions,
    seed: int,
    test_fraction: float = TEST_FRACTION,
    supervised: bool = True,
) -> Dataset:
    """Reads a table, decides what its columns are, and holds out test rows unless given `test`."""
    table = read_table(source, [options.target] if options.target else [], options.encoding)
    roles = Roles.find(table, options, supervised)
    schema, task_note = _describe(table, roles, options, supervised)
    labelled, y, left_out = labelled_part(table, schema, options)
    features, groups = _read_features_and_groups(
        labelled, np.flatnonzero(np.isin(table.lines, labelled.lines)), roles, options
    )
    notes = [*table.origin.notes, task_note, *left_out, *groups.notes]

    rows = Rows(inputs(features), y, groups.numbers, groups.ordered)
    kept, held = np.arange(len(rows)), np.arange(0)
    if test is None:
        kept, held = hold_out(rows, test_fraction, seed, stratify=schema.predicts_classes)
    features = [settle(feature, roles, kept) for feature in features]
    schema = replace(
        schema,
        columns=tuple(feature.column for feature in features),
        separator=table.origin.separator,
    )
    rows = replace(rows, x=inputs(features))

    train = rows[kept]
    if test is None:
        test_rows = rows[held]
        notes.append(_split_note(len(held), rows, options.split_by))
    else:
        test_rows, test_notes = read_labelled(test, schema, options)
        notes += [*test_notes, f"Testing on the {len(test_rows):,} rows given by --test."]
    warnings = checks.total_warnings(y, schema) + _warnings(
        train, test_rows, schema, test is not None
    )
    return Dataset(
        train=train,
        test=test_rows,
        task=schema.task,
        class_names=schema.class_names,
        schema=schema.to_json(),
        notes=tuple(notes),
        warnings=(*table.origin.warnings, *warnings),
    )


def _describe(
    table: Table, roles: Roles, options: TableOptions, supervised: bool
) -> tuple[Schema, str]:
    """A schema that has no columns yet, and a note on the task."""
    if not supervised:
        check_enough(len(table))
        schema = describe_labels(table, roles, options)
        return schema, unlabelled.task_note(schema.class_names)
    assert roles.target is not None
    target = Cells(table, roles.target, options)
    return describe_target(target, roles.forced_kinds.get(roles.target))


def _read_features_and_groups(
    table: Table, rows: np.ndarray, roles: Roles, options: TableOptions
) -> tuple[list[Feature], Groups]:
    features, groups = read_candidates(table, rows, roles, options), None
    if roles.split_by is not None:
        cells = Cells(table, roles.split_by, options)
        groups = column_groups(cells, roles.forced_kinds.get(roles.split_by))
    if groups and not groups.ordered:
        features = [
            feature.dropped("groups for --split-by")
            if feature.position == roles.split_by
            else feature
            for feature in features
        ]
    return features, with_duplicates(groups, inputs(features))


def _split_note(held: int, rows: Rows, split_by: str | None) -> str:
    if split_by is None:
        how = "chosen at random"
    elif rows.ordered:
        how = f"those with the latest or highest {split_by!r}"
    else:
        how = f"whole groups of {split_by!r}, chosen at random"
    return f"Testing on {held:,} of {len(rows):,} rows: {how}."


def _warnings(train: Rows, test: Rows, schema: Schema, given_test: bool) -> list[str]:
    x = cast(Columns, train.x)
    warnings = []
    if schema.is_supervised:
        warnings = checks.leak_warnings(x, train.y, schema) + checks.class_warnings(train, schema)
    warnings += checks.spelling_warnings(x, schema) + checks.serial_date_warnings(x)
    if given_test:
        warnings += checks.copy_warnings(x, cast(Columns, test.x))
    return warnings
