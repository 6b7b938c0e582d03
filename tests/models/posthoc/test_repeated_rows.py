import numpy as np
import pytest

from keras_lbd.models import mlp_regressor
from keras_lbd.models.posthoc.novelty import row_keys, separate_copies


def test_only_copies_share_a_key():
    x = {"size": np.array([1.0, 1.0, 1.0, 2.0]), "word": np.array(["a", "b", "a", "a"], object)}
    assert np.unique(row_keys(x), return_counts=True)[1].tolist().count(2) == 1
    assert row_keys(x)[0] == row_keys(x)[2]


def test_a_held_out_row_counts_once_and_is_clustered_only_if_common():
    keys = np.r_[np.arange(100), [0] * 50, 1, 99]
    fit, held = np.r_[50:100, 150], np.r_[:50, 100:150, 151]
    in_cloud, is_first_copy = separate_copies(keys, fit, held)
    assert held[is_first_copy].tolist() == list(range(50))
    assert set(keys[in_cloud]) == {0, *range(50, 100)}


@pytest.mark.parametrize("copies", ["of every row", "of one far row"])
def test_calibrating_on_copies_flags_few_ordinary_rows_and_most_far_ones(copies):
    x, new = np.split(np.random.default_rng(0).normal(size=(2300, 40)).astype("float32"), [300])
    if copies == "of every row":
        x = np.repeat(x, 4, axis=0)
    else:
        x, new = (np.vstack([each, np.full((len(each), 40), 3, "float32")]) for each in (x, new))
    model = mlp_regressor(40, hidden=(128,))
    model.calibrate(x, x[:, 0])
    assert model.predict_distribution(new).unfamiliar.mean() < 0.035
    assert model.predict_distribution(20 * new).unfamiliar.mean() > 0.9
