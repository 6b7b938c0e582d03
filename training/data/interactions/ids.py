"""Finds the user and item columns of a table, and reads their ids as text."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from keras_lbd.training.data.tables.formats.opening import read_table
from keras_lbd.training.data.tables.parsing.cells import Cells
from keras_lbd.training.data.tables.schema import MISSING_WORDS
from keras_lbd.training.data.tables.table import Source, Table, name_key
from keras_lbd.training.errors import UserError
from keras_lbd.training.settings.table_options import TableOptions

_WORDS = {
    "user": "user customer client member visitor reader listener reviewer buyer player person u",
    "item": "item product article artist movie film book song track game video sku isbn asin i",
}
_ENDINGS = ("id", "", "code", "no", "key", "name")  # the likeliest to be unique come first
_ROUNDED = r"-?\d([.,]\d+)?[eE]\+\d+"


@dataclass(frozen=True)
class Pairs:
    """One user and one item for each row that has both."""

    users: pd.Series
    items: pd.Series
    user_column: str
    item_column: str
    name: str
    notes: tuple[str, ...]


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
    return Pairs(users[complete], items[complete], user, item, name, tuple(notes))


def _usual_names(role: str) -> dict[str, tuple[bool, int]]:
    """Each name with its rank, so that `user_id` wins over `user_name` and `customer_id`."""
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
    """Each row's id as it is written, or "" if it has none."""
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
