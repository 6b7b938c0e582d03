import numpy as np
import pandas as pd
import pytest

from keras_lbd.cli.app import app
from keras_lbd.models import mlp_regressor, vae
from keras_lbd.training.analysis.active_learning import diverse_subset
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import new_rows
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.trained import TrainedModel


def points(count, seed):
    """The class changes along the line x = 0."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.uniform(-1, 1, (count, 2)).round(4), columns=["x", "y"])
    table["shop"] = random.choice(["North", "South"], count)
    return table.assign(side=np.where(table.x > 0, "right", "left"))


@pytest.fixture(scope="module")
def trained():
    config = RunConfig("DataFrame", target="side", epochs=2, folds=1, hidden=(16,), bins=0)
    return TrainedModel(fit_model(make_plan(config, load_dataset(config, points(400, 0))))[0])


def test_it_picks_distinct_rows_near_the_boundary_whatever_the_chunks(trained, monkeypatch):
    pool = points(2000, 1).drop(columns="side")
    pool = pd.concat([pool, pool, pool.assign(shop=pool.shop.str.upper())], ignore_index=True)
    chosen = trained.select(pool, 20)
    assert len(chosen) == len(chosen.drop_duplicates(["x", "y"])) == 20
    assert chosen.x.abs().max() < 0.25
    assert np.ptp(chosen.y) > 1
    assert chosen.selected_because.str.match(r"between \w+ \(\d+%\) and \w+ \(\d+%\)").all()
    pd.testing.assert_frame_equal(chosen[pool.columns], pool.iloc[chosen.row])
    monkeypatch.setattr(new_rows, "_CHUNK_ROWS", 700)
    assert set(trained.select(pool, 20).row) == set(chosen.row)


def test_rows_that_have_a_label_are_passed_over(trained, caplog):
    pool = points(50, 1)
    pool.loc[[3, 7], "side"] = [None, ""]
    assert sorted(trained.select(pool, 5).row) == [3, 7]
    assert "only 2 distinct rows" in caplog.text


def test_each_cluster_gives_its_most_central_row():
    features = np.array([[0, 0], [1, 0], [2, 0], [50, 0], [50, 9], [50, 5], [50, 6]], "float32")
    chosen, sizes = diverse_subset(features, 2)
    assert (chosen.tolist(), sizes.tolist()) == ([1, 5], [3, 4])
    assert len(diverse_subset(np.zeros((9, 2)), 4)[0]) == 4


def test_wrong_labels_come_first_and_typed_labels_are_never_overwritten(trained, tmp_path):
    table = points(300, 2)
    flipped = table.index[table.x.abs() > 0.8][5:10]
    table.loc[flipped, "side"] = np.where(table.x[flipped] > 0, "left", "right")
    table.loc[0, "side"] = None
    assert set(trained.select(table, 5, wrong_labels=True).row) == set(flipped)

    trained.model.save(tmp_path / "model.keras")
    table.drop(columns="side").to_csv(tmp_path / "pool.csv", index=False)
    paths = [str(tmp_path / name) for name in ("model.keras", "pool.csv", "next.csv")]
    command = ["select", *paths[:2], "--count", "4", "--output", paths[2]]
    for _ in range(2):
        app(command, standalone_mode=False)
    pd.read_csv(paths[2]).assign(verdict="left").to_csv(paths[2], index=False)
    with pytest.raises(UserError, match="may hold labels"):
        app(command, standalone_mode=False)
    assert len(pd.read_csv(paths[2]).verdict) == 4


def test_a_regressor_of_ones_own():
    model, x = mlp_regressor(2, hidden=(16,)), np.random.default_rng(0).normal(size=(200, 2))
    x[:40] *= 10  # where its networks disagree most
    assert TrainedModel(model).select(x, 3).row.max() < 40
    y = model.predict_distribution(x).mean
    y[77] += 50
    (reason,) = (
        TrainedModel(model).select((x, y), 1, wrong_labels=True).query("row == 77").selected_because
    )
    assert "standard deviations" in reason


def test_mistakes(trained):
    with pytest.raises(UserError, match="--count must be from 1"):
        trained.select(points(5, 0), 0)
    with pytest.raises(UserError, match="no column 'side'"):
        trained.select(points(5, 0).drop(columns="side"), 1, wrong_labels=True)
    with pytest.raises(UserError, match="for a classifier or regressor"):
        TrainedModel(vae(2, 1)).select(np.zeros((3, 2)), 1)
