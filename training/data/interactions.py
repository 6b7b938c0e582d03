"""From a table of users and items to sparse rows of users by items."""

import re
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.arrays import TEST_FRACTION
from keras_lbd.training.data.dataset import Catalogue, Dataset, DataSpec, Rows
from keras_lbd.training.data.formats.opening import read_table
from keras_lbd.training.data.limits import MIN_ROWS
from keras_lbd.training.data.tables.cells import Cells
from keras_lbd.training.data.tables.checks import near_duplicate_warnings
from keras_lbd.training.data.tables.schema import MISSING_WORDS
from keras_lbd.training.data.tables.table import Source, Table, name_key
from keras_lbd.training.errors import UserError, check_limit

_WORDS = {
    "user": "user customer client member visitor reader listener reviewer buyer player person u",
    "item": "item product article artist movie film book song track game video sku isbn asin i",
}
_ENDINGS = ("id", "", "code", "no", "key", "name")  # the likeliest to be unique come first
_ROUNDED = r"-?\d([.,]\d+)?[eE]\+\d+"

MAX_ITEMS = 200_000
_MAX_TEST_USERS = 10_000
_LARGE_CATALOGUE, _MIN_USERS_IF_LARGE = 2_000, 5
_MIN_TEST_ITEMS = 2  # one to show the model, and one for it to find


@dataclass(frozen=True)
class Pairs:
    """One user and one item for each row that has both."""

    users: pd.Series
    items: pd.Series
    user_column: str
    item_column: str
    name: str
    notes: tuple[str, ...]
    skipped: dict[str, int]


def read_pairs(
    source: Source, options: TableOptions, user: str | None, item: str | None, insist: bool
) -> Pairs:
    """Reads the columns named. Without `insist`, one that is absent is looked for anew."""
    # Items are often plain words, so a row with "book" in it must not pass for the header.
    expected = [*filter(None, (user, item)), *_usual_names("user")]
    table = read_table(source, expected, options.encoding)
    positions = _positions(table, {"user": user, "item": item}, insist)
    users, items = (_ids(Cells(table, position, options)) for position in positions)
    complete = (users != "") & (items != "")
    name, notes = table.origin.name, [*table.origin.notes, *table.origin.warnings]
    if not complete.any():
        raise UserError(f"No row of {name} has both a user and an item. Fill them in.")
    if not complete.all():
        notes.append(f"Skipped rows of {name} with an empty id: {(~complete).sum():,}.")
    if others := [text for at, text in enumerate(table.names) if text and at not in positions]:
        notes.append(
            f"Ignored {', '.join(map(repr, others[:8]))} in {name}: every row counts as "
            '"seen", whatever its rating or count.'
        )
    user, item = (table.names[position] for position in positions)
    skipped = {**table.origin.skipped, "No user or no item": int((~complete).sum())}
    return Pairs(users[complete], items[complete], user, item, name, tuple(notes), skipped)


def _usual_names(role: str) -> dict[str, tuple[bool, int]]:
    """Ranks the usual column names, so that `user_id` beats `user_name` and `customer_id`."""
    return {
        word + ending: (word != role, rank)
        for word in _WORDS[role].split()
        for rank, ending in enumerate(_ENDINGS)
    }


def _positions(table: Table, names: dict[str, str | None], insist: bool) -> tuple[int, int]:
    found: dict[str, int] = {}
    for role, name in names.items():
        if name is not None and (insist or table.position(name) is not None):
            found[role] = table.find(name, f"for --{role}-column")
    for role in (role for role in names if role not in found):
        usual = _usual_names(role)
        keys = (name_key(re.sub("[-.]", "", name)) for name in table.names)
        ranks = {at: usual[key] for at, key in enumerate(keys) if key in usual}
        ranks = {at: rank for at, rank in ranks.items() if at not in found.values()}
        if len(best := [at for at in ranks if ranks[at] == min(ranks.values())]) == 1:
            found[role] = best[0]

    named = [at for at, name in enumerate(table.names) if name]
    if not found and table.origin.separator and any(_is_data(table, at) for at in named):
        raise UserError(
            f"{table.origin.name} starts with data. Add a first line that names the columns, "
            "such as user,item."
        )
    if absent := [role for role in names if role not in found]:
        if len(named) != 2:
            flags = " and ".join(f"--{role}-column" for role in absent)
            wanted = " and ".join(repr(names[role]) for role in absent)
            raise UserError(
                f"Cannot tell the {' and '.join(absent)} ids among the columns of "
                f"{table.origin.name}: {', '.join(map(repr, table.names[:30]))}. It needs one row "
                f"for each user and item. {f'Pass {flags}.' if insist else f'Name them {wanted}.'}"
            )
        found |= zip(absent, [at for at in named if at not in found.values()], strict=False)
    if found["user"] == found["item"]:
        raise UserError("--user-column and --item-column name the same column. Name two.")
    return found["user"], found["item"]


def _is_data(table: Table, position: int) -> bool:
    name = table.names[position]
    return name.isdigit() or bool((table.cells.iloc[:, position] == name).any())


def _ids(cells: Cells) -> pd.Series:
    """Returns each row's id as it is written, or "" if it has none."""
    ids = cells.words.mask(cells.words.isin(cells.options.missing), "")
    cells.refuse(
        ids.str.fullmatch(_ROUNDED),
        "is an id that has lost digits by being stored as a number. Save the ids as text.",
    )
    # Among names "NA" may be one; among numbers it marks a gap, which also turns 7 into 7.0.
    is_gap, has_point = ids.str.lower().isin(MISSING_WORDS), ids.str.fullmatch(r"-?\d+\.0")
    was_float = has_point & ((has_point | is_gap).all() | ~np.isnan(cells.stored_numbers))
    ids = ids.mask(was_float, ids.str.removesuffix(".0"))
    if (is_gap | ids.str.fullmatch(r"-?\d+")).all():
        ids = ids.mask(is_gap, "")
    return pd.Series(cells.by_row(ids), dtype=object)


def load_interactions(source: Source, test: Source | None, config: RunConfig) -> Dataset:
    """Holds out whole users unless given `test`. Training users alone settle the catalogue."""
    options = config.table_options()
    pairs = read_pairs(source, options, config.user_column, config.item_column, insist=True)
    # Sorted, so that the order of a file's rows changes nothing.
    users, items = (np.sort(ids.unique()) for ids in (pairs.users, pairs.items))
    x = _matrix(pairs, users, items)
    notes = [
        f"Users are in {pairs.user_column!r} and items in {pairs.item_column!r}: "
        f"{len(users):,} users, {len(items):,} items and {x.nnz:,} different pairs.",
        *pairs.notes,
    ]
    held = _held_out(x, config.split_seed) if test is None else np.zeros(len(users), bool)
    kept, catalogue_notes = _catalogue(x[~held], config.min_users)
    left_out = pairs.skipped | {"Repeats of a user and an item": len(pairs.users) - x.nnz}
    left_out["An item with too few training users"] = x.nnz - x[:, kept].nnz
    x, notes = x[:, kept], notes + catalogue_notes
    catalogue = Catalogue(pairs.user_column, pairs.item_column, items[kept].tolist())
    train, train_notes = _users_with(x[~held], 1, "training users with no item")
    if len(train) < MIN_ROWS:
        raise UserError(
            f"{pairs.name} has too few users: {len(train)} to train on, and at least {MIN_ROWS} "
            "are needed. Add more, or check --user-column and --min-users."
        )

    test_x = x[held]
    warnings = near_duplicate_warnings({pairs.user_column: users, pairs.item_column: items})
    if test is not None:
        given = _pairs_for(test, catalogue, options)
        test_users, test_x, reading_notes = _users_of(given, catalogue)
        notes += reading_notes
        if shared := pd.Index(test_users).isin(users).sum():
            warnings.append(
                f"{shared:,} of the {len(test_users):,} test users are training users too. Each "
                "is scored as a new user, from the test rows alone. Give --test other users."
            )
    test_rows, test_notes = scorable_users(test_x)
    notes += [*train_notes, *test_notes]
    notes.append(f"{len(train):,} training and {len(test_rows):,} test users.")
    spec = DataSpec("ranking", catalogue=catalogue)
    unscored = {"A test user with fewer than two items": test_x.nnz - cast(Any, test_rows.x).nnz}
    dataset = Dataset(train, test_rows, spec, tuple(notes), tuple(warnings))
    if test is None:
        return replace(dataset, left_out=left_out | unscored)
    unscored["Repeats, or an unknown item"] = len(given.users) - test_x.nnz
    return replace(dataset, left_out=left_out, left_out_of_test=given.skipped | unscored)


def read_users(
    source: Source, catalogue: Catalogue, options: TableOptions
) -> tuple[np.ndarray, csr_array, tuple[str, ...]]:
    """Returns the users' ids in order of appearance, a matrix of their items, and notes."""
    return _users_of(_pairs_for(source, catalogue, options), catalogue)


def _pairs_for(source: Source, catalogue: Catalogue, options: TableOptions) -> Pairs:
    return read_pairs(source, options, catalogue.user_column, catalogue.item_column, insist=False)


def _users_of(pairs: Pairs, catalogue: Catalogue) -> tuple[np.ndarray, csr_array, tuple[str, ...]]:
    users, items = pairs.users.unique(), np.array(catalogue.items, object)
    unknown = pairs.items[~pairs.items.isin(items)]
    if len(unknown) == len(pairs.items):
        raise UserError(
            f"The model knows none of the items in {pairs.name}. It has ids such as "
            f"{unknown.unique()[:3].tolist()}, and training had {items[:3].tolist()}. "
            "Write them alike."
        )
    notes = list(pairs.notes)
    if len(unknown):
        notes.append(
            f"Ignored rows of {pairs.name} whose item the model does not know, such as "
            f"{unknown.iloc[0]!r}: {len(unknown):,} of {len(pairs.items):,}."
        )
    return users, _matrix(pairs, users, items), tuple(notes)


def scorable_users(x: csr_array) -> tuple[Rows, list[str]]:
    """Returns the users with enough items to hide some from the model, and a note on the others."""
    rows, notes = _users_with(x, _MIN_TEST_ITEMS, "test users with fewer than two items")
    if not len(rows):
        raise UserError(
            "No test user has two items that training has too, so there is nothing to score. "
            "Add users with more items, or check --user-column, --item-column and --min-users."
        )
    return rows, notes


def _matrix(pairs: Pairs, users: np.ndarray, items: np.ndarray) -> csr_array:
    rows = pd.Index(users).get_indexer(pairs.users)
    columns = pd.Index(items).get_indexer(pairs.items)
    known = columns >= 0
    seen = np.ones(known.sum(), bool)  # duplicates are summed, and True + True is True
    shape = len(users), len(items)
    return csr_array((seen, (rows[known], columns[known])), shape).astype("float32")


def _held_out(x: csr_array, seed: int) -> np.ndarray:
    candidates = np.flatnonzero(np.diff(x.indptr) >= _MIN_TEST_ITEMS)
    count = min(max(round(TEST_FRACTION * len(candidates)), 1), _MAX_TEST_USERS)
    held = np.zeros(x.shape[0], bool)
    held[np.random.default_rng(seed).permutation(candidates)[:count]] = True
    return held


def _catalogue(train: csr_array, min_users: int | None) -> tuple[np.ndarray, list[str]]:
    """Returns the columns to keep, and a note on the others."""
    counts = np.bincount(train.indices, minlength=train.shape[1])
    is_large = np.count_nonzero(counts) > _LARGE_CATALOGUE
    least = min_users or (_MIN_USERS_IF_LARGE if is_large else 1)
    kept = np.flatnonzero(counts >= least)
    check_limit(len(kept), MAX_ITEMS, "items", f"Pass a --min-users above {least}.")
    if len(kept) < 2:
        raise UserError(
            f"Fewer than two items have {least} or more training users, so there is nothing to "
            "rank. Add rows, or check --item-column and --min-users."
        )
    if len(kept) == len(counts):
        return kept, []
    return kept, [
        f"Kept the {len(kept):,} items with {least} or more training users (--min-users). The "
        f"other {len(counts) - len(kept):,}, with {1 - counts[kept].sum() / counts.sum():.0%} of "
        "the training pairs, are neither recommended nor scored."
    ]


def _users_with(x: csr_array, least: int, others: str) -> tuple[Rows, list[str]]:
    enough = np.diff(x.indptr) >= least
    notes = [] if enough.all() else [f"Left out {others} in the catalogue: {(~enough).sum():,}."]
    return Rows(x[enough], np.zeros(enough.sum(), "int32")), notes
