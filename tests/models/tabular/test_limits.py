import numpy as np
import pandas as pd
import pytest

from keras_lbd.models.tabular.limits import fit_limits
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.encoding import fit_encoder


def made_up(rows, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "months": random.integers(1, 73, rows),
            "grams": random.uniform(100, 1000, rows),
            "income": np.where(random.random(rows) < 0.1, np.nan, random.lognormal(0, 1, rows)),
            "day": pd.to_datetime(18_000 + random.integers(0, 300, rows), unit="D"),
            "plan": random.choice(["a", "b"], rows),
            "town": [f"t{number}" for number in random.zipf(1.3, rows)],
            "y": random.normal(size=rows),
        }
    )


def broken_by(rows, train=None):
    """Gives the fit, and for each of the rows which columns break their limits."""
    train = made_up(1000, 0) if train is None else train
    dataset = load_dataset(RunConfig("table", target="y"), train, rows)
    encoder = fit_encoder(dataset, 0)
    fit = fit_limits(encoder, encoder.read(dataset.train.x), np.arange(1000), 0.01, ["day"])
    broken = np.asarray(fit.limits.distances(encoder.read(dataset.test.x))) > 1
    return fit, pd.DataFrame(broken, columns=[column.name for column in encoder.read_order])


def test_ordinary_later_rows_keep_within_the_limits():
    later = made_up(5000, 1)
    fit, broken = broken_by(later.assign(day=later["day"] + pd.Timedelta(days=2000)))
    assert broken.any(axis=1).mean() < 0.005
    assert fit.changing == {"day", "town"}


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("months", 150),
        ("months", -999),
        ("months", None),
        ("grams", 0.5),
        ("income", 1e4),
        ("plan", "c"),
        ("plan", None),
        ("day", pd.Timestamp("1970-01-01")),
    ],
)
def test_a_surprise_names_its_column_alone(column, cell):
    rows = made_up(5, 1).assign(income=1.0, **{"months": 0}).assign(**{column: cell})
    broken = broken_by(rows)[1]
    assert list(broken.columns[broken.all()]) == list(broken.columns[broken.any()]) == [column]


def test_a_typo_in_training_does_not_hide_a_change_of_units():
    train = made_up(1000, 0)
    train.loc[7, "months"] = 99_999
    assert broken_by(made_up(5, 1).assign(months=365), train)[1]["months"].all()


def test_a_row_with_more_gaps_than_any_in_training_is_a_surprise():
    train = made_up(1000, 0).assign(income=1 + np.arange(1000) % 7)
    gappy = ["months", "grams", "income"]
    for place, name in enumerate(gappy):
        train.loc[place::10, name] = np.nan
    one, three = made_up(1, 1).assign(months=np.nan), made_up(1, 1).assign(**dict.fromkeys(gappy))
    assert broken_by(pd.concat([one, three]), train)[1].sum(axis=1).tolist() == [0, 3]
