"""What every strategy must do."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_lbd.layers import LearnableBernoulliDropout, make_dropout
from keras_lbd.layers.base import RATE_SHARING
from keras_lbd.layers.noise import Sampling, Training
from keras_lbd.layers.strategies import STRATEGIES

RANDOM = ["lbd", "mc", "concrete", "gaussian", "standard"]
LEARNED = ["lbd", "concrete", "gaussian"]


def masks(layer, shape):
    with Training():
        return keras.ops.convert_to_numpy(layer(np.ones(shape, "float32")))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_is_the_identity_outside_training(strategy):
    x = np.random.default_rng(0).normal(size=(4, 3, 5)).astype("float32")
    np.testing.assert_array_equal(make_dropout(strategy, 0.4)(x), x)


@pytest.mark.parametrize("strategy", RANDOM)
def test_masks_have_mean_one_and_mean_square_one_over_p(strategy):
    drawn = masks(make_dropout(strategy, 0.3, seed=1), (20_000, 10))
    assert drawn.mean() == pytest.approx(1, abs=0.01)
    # The relaxed mask spends some of its time between 0 and 1.
    assert np.square(drawn).mean() == pytest.approx(
        1 / 0.7, rel=0.04 if strategy == "concrete" else 0.01
    )


def test_rate_is_the_probability_of_dropping():
    layer = LearnableBernoulliDropout(0.3, seed=0)
    drawn = masks(layer, (20_000, 4))
    np.testing.assert_allclose(layer.rate, [0.3] * 4, rtol=1e-5)
    np.testing.assert_allclose((drawn == 0).mean(axis=0), 0.3, atol=0.012)
    np.testing.assert_allclose(np.unique(drawn), [0, 1 / 0.7], rtol=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sampling_shares_one_mask_among_rows(strategy):
    with Sampling(seed=0, index=0):
        drawn = np.asarray(make_dropout(strategy, 0.5)(np.ones((3, 64), "float32")))
    np.testing.assert_array_equal(drawn, drawn[[0, 0, 0]])
    assert (drawn.std() > 0) == (strategy not in ("standard", "none"))


@pytest.mark.parametrize(
    ("sharing", "noise_shape", "expected"),
    [
        ("unit", None, (4, 5, 3)),
        ("channel", None, (3,)),
        ("layer", None, ()),
        ("unit", (None, 1, 1, None), (1, 1, 3)),
    ],
)
def test_rates_and_masks_are_shared_separately(sharing, noise_shape, expected):
    layer = LearnableBernoulliDropout(0.5, rate_sharing=sharing, noise_shape=noise_shape, seed=0)
    drawn = masks(layer, (8, 4, 5, 3))
    assert layer.rate.shape == expected
    assert (drawn == drawn[:, :1, :1]).all() == (noise_shape is not None)


def test_an_axis_of_unknown_length_shares_its_rates():
    layer = LearnableBernoulliDropout()
    layer(keras.Input((None, 3)))
    assert layer.rate.shape == (1, 3)
    assert masks(layer, (2, 7, 3)).shape == (2, 7, 3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_config_round_trip(strategy):
    layer = make_dropout(strategy, 0.3, rate_sharing="channel", noise_shape=(None, 1, None), seed=4)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    assert type(copy) is type(layer)
    np.testing.assert_array_equal(masks(copy, (3, 2, 9)), masks(layer, (3, 2, 9)))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("strategy", RANDOM)
def test_mixed_precision_keeps_rates_in_float32(strategy, policy):
    layer = make_dropout(strategy, 0.001, dtype=policy, seed=0)
    drawn = masks(layer, (1000, 20))
    assert str(drawn.dtype) == policy.removeprefix("mixed_")
    assert drawn.astype("float32").mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(layer.rate, 0.001, rtol=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(LEARNED), st.floats(-1e30, 1e30), st.lists(st.integers(1, 3), max_size=4))
def test_no_weight_saturates_into_nan(strategy, weight, shape):
    layer = make_dropout(strategy)
    layer.build((None, *shape))
    layer.shared.assign(np.float32(weight))
    assert np.isfinite(masks(layer, (5, *shape))).all()
    assert np.isfinite(layer.total_entropy())
    assert ((layer.rate > 0) & (layer.rate < 1)).all()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.sampled_from(RANDOM),
    st.floats(0.001, 0.999),
    st.sampled_from(RATE_SHARING),
    st.lists(st.booleans(), min_size=1, max_size=3),
    st.integers(0, 2**31 - 1),
)
def test_any_layer_multiplies_by_a_mask_of_its_noise_shape(strategy, rate, sharing, shared, seed):
    noise_shape = (None, *(1 if is_shared else None for is_shared in shared))
    options = {"rate_sharing": sharing, "noise_shape": noise_shape, "seed": seed}
    layer, same = (make_dropout(strategy, rate, **options) for _ in range(2))
    x = np.random.default_rng(seed).normal(size=(3,) * len(noise_shape)).astype("float32")
    drawn = masks(same, x.shape)
    with Training():
        np.testing.assert_allclose(layer(x), x * drawn, rtol=1e-6, atol=1e-30)
    np.testing.assert_allclose(layer.rate, rate, atol=1e-5)
    for axis in np.flatnonzero(shared) + 1:
        assert not np.ptp(drawn, axis=axis).any()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"initial_rate": 1.0}, "initial_rate"),
        ({"rate": -0.1}, "`rate`"),
        ({"initial_rate": 0.1, "rate": 0.3}, "only one"),
        ({"num_examples": 0}, "num_examples"),
        ({"entropy_weight": "auto"}, "entropy_weight"),
        ({"prior_std": 0}, "prior_std"),
        ({"prior_rate": 1}, "prior_rate"),
        ({"initial_rate": float("nan")}, "initial_rate"),
        ({"initial_rate": "0.2"}, "initial_rate"),
        ({"rate_sharing": "row"}, "rate_sharing"),
        ({"noise_shape": (None, 7)}, "noise_shape"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        LearnableBernoulliDropout(**arguments).build((None, 3))
