"""From a table, or from inputs and targets in memory, to training and test rows."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pandas as pd

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import arrays, limits
from keras_lbd.training.data.arrays import TEST_FRACTION, check_enough
from keras_lbd.training.data.dataset import Dataset, DataSpec, Inputs, Rows, SplitSpec
from keras_lbd.training.data.formats.opening import read_table
from keras_lbd.training.data.splits import hold_out
from keras_lbd.training.data.tables import checks
from keras_lbd.training.data.tables.apply_schema import (
    labelled_part,
    left_out_rows,
    read_inputs,
    read_labelled,
    read_like,
)
from keras_lbd.training.data.tables.cells import Cells
from keras_lbd.training.data.tables.checks import Groups, column_groups, with_duplicates
from keras_lbd.training.data.tables.features import (
    Feature,
    Roles,
    in_use,
    inputs,
    read_candidates,
    settle,
    summarised,
)
from keras_lbd.training.data.tables.leaks import without_leaks
from keras_lbd.training.data.tables.schema import Schema
from keras_lbd.training.data.tables.structure import (
    MIN_GROUPS,
    RepeatedId,
    find_repeated_id,
    find_timeline,
    group_codes,
    with_ids_as_categories,
)
from keras_lbd.training.data.tables.table import Source, Table, name_key
from keras_lbd.training.data.tables.target import describe_labels, describe_target, describe_weights
from keras_lbd.training.errors import UserError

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
    table = read_table(source, options.targets, options.encoding)
    roles = Roles.find(table, options, supervised)
    schema, task_notes = _describe(table, roles, options, supervised)
    labelled, y, weights, left_out = labelled_part(table, schema, options)
    check_enough(len(y))
    features, structure = _read_features_and_structure(
        labelled, np.flatnonzero(np.isin(table.lines, labelled.lines)), y, roles, options
    )
    groups, is_refitted = structure.groups, options.time_and_groups and supervised
    notes = [*table.origin.notes, *task_notes, *left_out, *groups.notes]

    rows = Rows(inputs(features), y, groups.numbers, groups.ordered, weights)
    kept, held = np.arange(len(rows)), np.arange(0)
    if test is None and test_fraction:
        # A streamed table's sample gives up more rows, but must not give up a longer period.
        share = min(test_fraction, TEST_FRACTION) if rows.ordered else test_fraction
        kept, held = hold_out(rows, share, seed, stratify=schema.predicts_classes)
    # An id stays even if it gives the target away, since it is known and new ids are allowed for.
    id_name = structure.repeated and structure.repeated.name
    ids = [summarised(each, kept) for each in features if each.column.name == id_name]
    others = [settle(each, roles, kept) for each in features if each.column.name != id_name]
    others, leaks = without_leaks(others, y, kept, schema, roles, options.drop_leaks)
    features = sorted([*ids, *others], key=lambda each: each.position)
    if groups.ordered and is_refitted:  # the summaries are of all that the model will have learned
        features = [summarised(feature) for feature in features]
    schema = replace(
        schema,
        columns=tuple(feature.column for feature in features),
        separator=table.origin.separator,
    )
    rows = replace(rows, x=inputs(features))

    train = rows[kept]
    split = _split_spec(structure, train, schema, seed, is_own=len(held) > 0)
    if test is None or split.kind != "random":
        notes.append(_split_note(structure, split, len(held), len(rows), is_refitted))
    if test is None:
        test_rows, untested = rows[held], None
    else:
        test = read_like(test, schema, options)
        test_rows, test_notes = read_labelled(test, schema, options)
        untested = left_out_rows(test, schema, len(test_rows))
        notes += [*test_notes, f"Testing on the {len(test_rows):,} rows given by --test."]
    warnings = [*leaks, *_warnings(rows, train, test_rows, schema, test is not None)]
    targets = {part.target: part.class_names for part in schema.parts}
    spec = DataSpec(schema.task, schema.class_names, targets, schema)
    warnings = [*table.origin.warnings, *warnings]
    dataset = Dataset(train, test_rows, spec, tuple(notes), tuple(warnings), split=split)
    unused = left_out_rows(table, schema, len(rows))
    return replace(dataset, left_out=unused, left_out_of_test=untested)


def _describe(
    table: Table, roles: Roles, options: TableOptions, supervised: bool
) -> tuple[Schema, list[str]]:
    """Returns a schema that has no columns yet, and a note on each target's task."""
    if not supervised:
        check_enough(len(table))
        schema = describe_labels(table, roles, options)
        return schema, [arrays.unlabelled_note(schema.class_names)]
    limits.check_target_count(len(roles.targets))
    described = [
        describe_target(
            Cells(table, position, options.for_targets()), roles.forced_kinds.get(position)
        )
        for position in roles.targets
    ]
    parts, notes = zip(*described, strict=True)
    schema = Schema("", "several", parts=parts) if len(parts) > 1 else parts[0]
    schema = replace(schema, missing=options.missing)
    if roles.weight is not None:
        schema = replace(schema, weight=describe_weights(Cells(table, roles.weight, options)))
    return schema, list(notes)


class _Structure(NamedTuple):
    """What ties a table's rows together.

    Attributes:
        groups: The rows that stay on one side of every split.
        column: The column that the rows are split by, and `why`, as the end of a sentence.
        repeated: An id that the model may learn.
    """

    groups: Groups
    kind: Literal["random", "time", "group"] = "random"
    column: str | None = None
    why: str = ""
    repeated: RepeatedId | None = None


def _read_features_and_structure(
    table: Table, rows: np.ndarray, y: np.ndarray, roles: Roles, options: TableOptions
) -> tuple[list[Feature], _Structure]:
    features, groups, name, why = read_candidates(table, rows, roles, options), None, None, ""
    repeated, is_looked_for = None, options.time_and_groups and roles.supervised
    if is_looked_for:
        features = with_ids_as_categories(table, features, roles, options, y)
    if options.random_split:
        is_looked_for, why = False, "--random-split asks for that"
    if roles.split_by is not None:
        cells = Cells(table, roles.split_by, options)
        groups = column_groups(cells, roles.forced_kinds.get(roles.split_by))
        name, why = cells.name, "--split-by names it"
    elif is_looked_for and (timeline := find_timeline(table, features, roles, options, y)):
        groups, name = Groups(timeline.ranks, ordered=True), timeline.name
        why = f"{timeline.evidence} (--random-split overrules)"
    if is_looked_for and table.origin.is_sampled:  # the rows on disk are of every group
        is_looked_for, why = False, why or "no column says when they happened"
    if is_looked_for and (groups is None or groups.ordered):
        repeated = find_repeated_id(table, features, roles, options)
    if groups is None and repeated and repeated.expects_new:
        name, why = repeated.name, "it is an id that repeats (--random-split overrules)"
        groups = None if repeated.is_learned else Groups(repeated.codes)

    if groups and not groups.ordered:
        reason = "an id with few rows each" if roles.split_by is None else "groups for --split-by"
        left_out = roles.dropped if roles.split_by is None else ()
        features = [
            each.dropped(reason)
            if each.column.name == name and each.position not in left_out
            else each
            for each in features
        ]
    if name is None and is_looked_for:
        why = "no column says when they happened or groups them"
        why = f"{repeated.name!r} is unlikely to take new values" if repeated else why
    groups = with_duplicates(groups, inputs(features), in_use(features))
    kind: Any = "random" if name is None else "time" if groups.ordered else "group"
    learned = repeated if repeated and repeated.is_learned else None
    return features, _Structure(groups, kind, name, why, learned)


def _split_spec(
    structure: _Structure, train: Rows, schema: Schema, seed: int, is_own: bool
) -> SplitSpec:
    """Describes the split. With test rows of its `own`, a fifth of any ids are test groups too."""
    is_timed = structure.kind == "time"
    split = SplitSpec(
        structure.kind, structure.column if is_timed else None, refits=is_timed and is_own
    )
    name = structure.repeated and structure.repeated.name
    column = next((each for each in schema.features if each.name == name), None)
    if column is None:
        return split
    ids = np.array(list(map(column.key, train.x[column.name])), object)
    if len(set(ids)) < MIN_GROUPS // 2:  # the others come only in the latest rows
        return split
    held = hold_out(Rows(ids, train.y, group_codes(ids)), TEST_FRACTION, seed, stratify=False)[1]
    test_ids = frozenset(ids[held] if is_own else ()) - {""}
    return replace(split, id_column=column.name, test_ids=test_ids)


def _split_note(
    structure: _Structure, split: SplitSpec, held: int, total: int, refits: bool
) -> str:
    """Says in one sentence how the rows were split, and why."""
    name, because = repr(structure.column), structure.why and f", because {structure.why}"
    if not held:
        how = {"time": f"in the order of {name}", "group": f"by whole groups of {name}"}
        return f"The training rows are split {how.get(split.kind, 'at random')}{because}."
    counted = f"{held:,} of {total:,} rows"
    if split.kind == "random":
        return f"Testing on {counted}: chosen at random{because}."
    if split.kind == "time":
        then = "; the model then learns from them too" if refits else ""
        return f"Testing on {counted}: those with the latest or highest {name}{because}{then}."
    if not split.test_ids:
        return f"Testing on {counted}: whole groups of {name}, chosen at random{because}."
    return (
        f"Testing on {len(split.test_ids):,} whole groups of {name} as if they were new, and on "
        f"{counted} as known groups{because}."
    )


def _warnings(rows: Rows, train: Rows, test: Rows, schema: Schema, given_test: bool) -> list[str]:
    x, warnings = cast(Columns, train.x), []
    for index, part in enumerate(schema.targets if schema.is_supervised else ()):
        all_y, y = (each.y.reshape(len(each), -1)[:, index] for each in (rows, train))
        y = y.astype(int) if part.predicts_classes else y
        warnings += checks.total_warnings(all_y, part)
        warnings += checks.class_warnings(Rows(x, y), part)
    warnings += checks.spelling_warnings(x, schema) + checks.serial_date_warnings(x)
    if given_test:
        warnings += checks.copy_warnings(x, cast(Columns, test.x), schema)
    return warnings


def dataset_of(
    x: np.ndarray | pd.DataFrame,
    y: np.ndarray,
    class_names: tuple[str, ...],
    config: RunConfig,
    holds_out_test: bool,
) -> tuple[RunConfig, Dataset]:
    """Returns the config with its target named, and the data. `y` has indices into any classes."""
    if len(x) != len(y):
        raise UserError(f"X has {len(x):,} rows, but y has {len(y):,}.")
    check_enough(len(y))
    frame, target = _as_frame(x), "target"
    while target in map(name_key, frame.columns):
        target += "s"
    config = replace(config, target=target)
    options = replace(config.table_options(), missing_in_targets=False)
    if isinstance(x, np.ndarray):  # no column of an array is an id
        options = replace(options, types=(*(f"{name}=number" for name in frame), *options.types))
    share = TEST_FRACTION if holds_out_test else 0
    dataset = load_table(frame.assign(**{target: y}), None, options, config.split_seed, share)
    assert dataset.spec.schema is not None
    schema = replace(dataset.spec.schema, class_names=class_names)
    return config, dataset.with_spec(class_names=class_names, schema=schema)


def new_inputs(x: np.ndarray | pd.DataFrame, schema: Schema) -> Inputs:
    """Reads new rows as the model's own were. An array's columns are taken in order."""
    frame = _as_frame(x).set_axis([column.name for column in schema.columns], axis=1)
    return read_inputs(frame, schema, TableOptions())


def with_weight_column(x: Any, schema: Schema) -> Any:
    """Puts back the column of row weights if new rows lack it, since a prediction needs none."""
    names = [column.name for column in schema.columns]
    if schema.weight is None or np.shape(x)[1:] != (len(names) - 1,):
        return x
    place, name = names.index(schema.weight.name), schema.weight.header or schema.weight.name
    if not isinstance(x, pd.DataFrame):
        return np.insert(x, place, 1, axis=1)
    if name_key(name) not in map(name_key, x.columns):
        (x := x.copy(deep=False)).insert(place, name, 1.0)
    return x


def _as_frame(x: np.ndarray | pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x") if isinstance(x, np.ndarray) else x
