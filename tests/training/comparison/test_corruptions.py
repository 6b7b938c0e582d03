import numpy as np
import pytest
from scipy import ndimage
from sklearn.datasets import load_breast_cancer, load_digits

from keras_lbd.training.comparison.corruptions import STRENGTHS, ImageLayout, corruptions_for

DIGITS = load_digits().data[:300]
random = np.random.default_rng(0)


def pictures(height, width, channels):
    noise = np.random.default_rng(0).normal(size=(100, height, width, channels))
    return ndimage.gaussian_filter(noise, (0, 1.5, 1.5, 1))


@pytest.mark.parametrize(
    ("x", "layout"),
    [
        (DIGITS, (8, 8)),
        (DIGITS.reshape(-1, 8, 8).astype("uint8"), (8, 8)),
        (pictures(12, 20, 1).reshape(100, -1), (12, 20)),
        (pictures(16, 16, 3).reshape(100, -1), (16, 16, 3)),
        (np.moveaxis(pictures(16, 16, 3), -1, 1).reshape(100, -1), (16, 16, 3, True)),
        (np.moveaxis(pictures(16, 16, 3), -1, 1), (16, 16, 3, True)),
    ],
)
def test_images_are_found_flat_or_shaped(x, layout):
    corruptions = corruptions_for(x)
    assert corruptions.layout == ImageLayout(*layout)
    for _, _, corrupted in corruptions.each(x[:4]):
        assert (corrupted.shape, corrupted.dtype) == (x[:4].shape, x.dtype)


@pytest.mark.parametrize(
    "x",
    [
        load_breast_cancer().data,
        random.normal(size=(200, 64)),
        random.normal(size=(200, 100)).cumsum(axis=1),  # a smooth signal of a square length
        random.normal(size=(200, 24, 8)).cumsum(axis=1),  # sequences of eight features
    ],
)
def test_features_and_signals_are_no_images(x):
    assert corruptions_for(x).kinds == ("noise", "gaps", "scale")


@pytest.mark.parametrize("x", [DIGITS, load_breast_cancer().data])
def test_corruption_grows_with_strength_repeats_and_ignores_units(x):
    corruptions, rescaled, before = corruptions_for(x), corruptions_for(x * 40 - 7), x.copy()
    for kind in corruptions.kinds:
        copies = [corruptions.apply(x[:50], kind, strength) for strength in STRENGTHS]
        sizes = [np.abs((copy - x[:50]) / (x.std(axis=0) + 1)).mean() for copy in copies]
        assert (np.diff([0, *sizes]) > 0).all()
        in_other_units = rescaled.apply(x[:50] * 40 - 7, kind, 3)
        np.testing.assert_allclose(in_other_units, copies[2] * 40 - 7, atol=1e-6)
    np.testing.assert_array_equal(x, before)


def test_a_tables_cells_stay_of_their_kind_and_its_id_stays():
    x = {
        "size": np.where(random.random(4000) < 0.1, np.nan, random.normal(50, 10, 4000)),
        "flag": random.integers(0, 2, 4000).astype(float),
        "town": random.choice(np.array(["a", "b"], object), 4000),
        "id": np.arange(4000.0),
    }
    corruptions = corruptions_for(x, untouched=["id"])
    noisy, gapped, scaled = (corruptions.apply(x, kind, 5) for kind in corruptions.kinds)
    assert np.nanstd(noisy["size"] - x["size"]) == pytest.approx(10, rel=0.05)
    assert np.mean(noisy["town"] != x["town"]) == pytest.approx(0.25 / 2, abs=0.02)
    assert np.mean(gapped["town"] == "") == pytest.approx(0.5, abs=0.03)
    assert np.isnan(gapped["flag"]).mean() == pytest.approx(0.5, abs=0.03)
    assert np.nanstd(scaled["size"]) == pytest.approx(3 * np.nanstd(x["size"]))
    assert set(noisy["flag"]) == set(scaled["flag"]) == {0, 1}
    assert all((each["id"] == x["id"]).all() for each in (noisy, gapped, scaled))
    assert corruptions_for({"town": x["town"]}).kinds == ("noise", "gaps")
