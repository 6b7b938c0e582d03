import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import interactions as interactions
from keras_lbd.training.data import splits
from keras_lbd.training.data.dataset import Catalogue, data_tags
from keras_lbd.training.data.interactions import read_users
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError

# Each of 30 users has three of six common items, and one that is theirs alone.
PAIRS = pd.DataFrame(
    [(f"u{u}", item) for u in range(30) for item in (*(f"i{(u + k) % 6}" for k in range(3)), u)],
    columns=["user", "item"],
)
CATALOGUE = Catalogue("user", "item", ["007", "7", "NA"])


def load(frame, test=None, **settings):
    name = "arrays" if isinstance(frame, tuple) else "DataFrame"
    return load_dataset(RunConfig(name, model="recommender", **settings), frame, test)


def read(tmp_path, text):
    (tmp_path / "new.csv").write_text(text)
    return read_users(tmp_path / "new.csv", CATALOGUE, TableOptions())


def test_whole_users_are_held_out_and_training_users_settle_the_catalogue():
    dataset = load(PAIRS)
    train, test = dataset.train, dataset.test
    assert (dataset.task, type(train.x), train.x.dtype) == ("ranking", csr_array, "float32")
    assert (train.x.shape, test.x.shape) == ((24, 30), (6, 30))
    assert (set(train.x.sum(axis=1)), set(test.x.sum(axis=1))) == ({4}, {3})
    items = np.array(dataset.spec.catalogue.items)
    for row in train.x.toarray():
        own, *common = items[row > 0]
        assert set(common) == {f"i{(int(own) + k) % 6}" for k in range(3)}

    assert load(PAIRS, min_users=2).spec.catalogue.items == [f"i{k}" for k in range(6)]
    kept, held = splits.hold_out(train, 0.25, 0, stratify=False)
    assert (train[kept].x.shape, train[held][:2].x.shape) == ((18, 30), (2, 30))


def test_row_order_duplicates_gaps_and_other_columns_change_nothing():
    gaps = pd.DataFrame({"user": ["u1", None], "item": ["", "i1"]})
    messy = pd.concat([PAIRS, PAIRS[:9], gaps]).sample(frac=1, random_state=0).assign(rating=0)
    dataset = load(messy)
    assert data_tags(dataset) == data_tags(load(PAIRS)) != data_tags(load(PAIRS, split_seed=1))
    assert "with an empty id: 2" in dataset.notes[1]
    assert "'rating'" in dataset.notes[2]


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"artistID": "item", "weight": "item", "userID": "user"}, {}),
        ({"Customer Name": "item", "Customer ID": "user", "product-id": "item"}, {}),
        ({"who": "user", "what": "item"}, {}),
        ({"what": "item", "customer": "user"}, {}),
        ({"a": "item", "b": "item", "c": "user"}, {"user_column": "c", "item_column": "A"}),
    ],
)
def test_columns_are_found_by_flag_name_or_position(columns, settings):
    frame = pd.DataFrame({name: PAIRS[role] for name, role in columns.items()})
    assert data_tags(load(frame, **settings)) == data_tags(load(PAIRS))


def test_new_users_keep_their_order_and_their_ids_text(tmp_path):
    users, x, notes = read(tmp_path, "item;user\n7;02\nnew;b\n007;NA\n7;02\n007;02\n")
    assert users.tolist() == ["02", "b", "NA"]
    assert x.toarray().tolist() == [[1, 1, 0], [0, 0, 0], [1, 0, 0]]
    assert "'new': 1 of 5" in notes[0]

    users, x, _ = read(tmp_path, "userId,movieId\n1,7.0\n2,NA\n")
    assert (users.tolist(), x.toarray().tolist()) == (["1"], [[0, 1, 0]])
    frame = pd.DataFrame({"user": [2**60, 2**60 + 1, 3], "item": [7.0, 7.5, np.nan]})
    users, x, _ = read_users(frame, CATALOGUE, TableOptions())
    assert (users.tolist(), x.nnz) == ([str(2**60), str(2**60 + 1)], 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\n1,07\n", r"knows none .*\['07'\].*\['007'"),
        ("1,7\n2,7\n", "starts with data"),
        ("user,item\n1.23457E+11,7\n", "line 2.*lost digits"),
        ("a,b,c\n1,7,7\n", "Name them 'user' and 'item'"),
    ],
)
def test_bad_new_users(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


def test_ids_that_look_alike_get_a_warning():
    assert load(PAIRS).warnings == ()
    assert "both 'i 1' and 'i1'" in load(PAIRS.replace({"i0": "i 1"})).warnings[0]


def test_given_test_users():
    test = pd.DataFrame({"user": ["u0", "u0", "new", "new"], "item": ["i0", "i1", "i0", "other"]})
    dataset = load(PAIRS, test)
    assert (len(dataset.train), len(dataset.test), dataset.test.x.nnz) == (30, 1, 2)
    assert "1 of the 2 test users are training users" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    [
        (PAIRS, {"target": "item"}, "--target does not apply"),
        (PAIRS, {"ood": "digits"}, "--ood does not apply"),
        (PAIRS, {"min_users": 99}, "nothing to rank"),
        (PAIRS, {"user_column": "item", "item_column": "item"}, "same column"),
        (PAIRS[:24], {}, "too few users"),
        (PAIRS[::4], {}, "nothing to score"),
        (PAIRS.set_axis(["user", "song"], axis=1).assign(artist=1), {}, "Pass --item-column"),
        ((np.eye(20), None), {}, "needs a table"),
    ],
)
def test_mistakes(frame, settings, message):
    with pytest.raises(UserError, match=message):
        load(frame, **settings)


def test_the_limit_on_items(monkeypatch):
    monkeypatch.setattr(interactions, "MAX_ITEMS", 6)
    with pytest.raises(UserError, match=r"the limit.*--min-users"):
        load(PAIRS)


@pytest.mark.skipif("LBD_DATA_DIR" not in os.environ, reason="LBD_DATA_DIR is not set")
def test_lastfm():
    path = Path(os.environ["LBD_DATA_DIR"], "interactions", "lastfm_user_artists.tsv.gz")
    dataset = load_dataset(RunConfig(str(path), model="recommender"))
    assert "1,892 users, 17,632 items and 92,834 different pairs" in dataset.notes[0]
    assert dataset.train.x.sum(axis=0).min() == 5
