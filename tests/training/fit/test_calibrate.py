from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import ARRAYS_IN_MEMORY, TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.trained import TrainedModel

pytestmark = pytest.mark.slow


def trained(data, **settings):
    name = ARRAYS_IN_MEMORY if isinstance(data, tuple) else TABLE_IN_MEMORY
    config = RunConfig(name, epochs=2, **{"folds": 1} | settings)
    return TrainedModel(fit_model(make_plan(config, load_dataset(config, data)))[0])


def test_numbers_that_tell_the_time_may_move_on_but_lengths_may_not():
    def sales(rows, year):
        random = np.random.default_rng(year)
        years, metres = year + random.uniform(0, 3, rows), random.uniform(2, 9, rows)
        times = {"year": years.astype(int), "stamp": (years - 1970) * 365 * 86_400}
        return pd.DataFrame(times | {"metres": metres, "y": metres + random.normal(size=rows)})

    model, later = trained(sales(1500, 2015), target="y", unfamiliar_share=0.1), sales(1000, 2024)
    assert 0.05 < model.predict(later)["unfamiliar"].mean() < 0.16
    assert model.drift(later)["untested"] == ["year", "stamp"]
    much_later = later.assign(year=2035, stamp=2.05e9)
    np.testing.assert_array_equal(model.predict(much_later).novelty, model.predict(later).novelty)
    assert model.predict(later.assign(year=24))["unfamiliar_because"].str.match("year = 24").all()
    in_centimetres = model.evaluate(later.assign(metres=100 * later["metres"]))
    assert in_centimetres["unfamiliar"] == 1
    assert in_centimetres["coverage"] > 0.9


@pytest.mark.exhaustive
def test_a_vae_of_pixels_flags_their_negatives():
    x = 255 * (np.random.default_rng(0).random((1400, 8, 8)) < 0.2).astype("uint8")
    model = trained((x[:1200], None), model="vae")
    assert model.predict(x[1200:])["unfamiliar"].mean() < 0.05
    assert model.predict(255 - x[1200:])["unfamiliar"].all()


@pytest.mark.exhaustive
def test_a_handful_of_held_out_rows_does_not_make_the_training_rows_unfamiliar():
    rows = pd.read_csv(Path(__file__).parents[2] / "fixtures/0.3.0/vae/data.csv")
    model = trained(rows, model="vae", hidden=(4,), latent=2)
    assert model.predict(rows)["unfamiliar"].mean() < 0.2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings", [{"target": "y"}, {"target": "y", "folds": 3}, {"model": "vae"}]
)
def test_a_row_with_many_copies_leaves_the_share_of_flagged_rows_alone(settings):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(7000, 5)), columns=list("abcdy"))
    is_copy = random.random(7000) < 0.4
    table[is_copy] = [-1.5, 1.5, -1.5, 1.5, 0]
    model = trained(table[:3000], hidden=(32,), unfamiliar_share=0.05, **settings)
    flagged = model.predict(table[3000:])["unfamiliar"].to_numpy()
    assert not flagged[is_copy[3000:]].any()
    assert 0.01 < flagged.mean() < 0.06
