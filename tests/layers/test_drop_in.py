"""The layer in a stock model and in custom loops, on whichever backend Keras runs on."""

import itertools
import math
import re
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import softmax
from scipy.stats import bernoulli

from keras_lbd.layers import LearnableBernoulliDropout as Dropout
from keras_lbd.layers import kl_divergence, make_dropout
from keras_lbd.layers.base import LOGIT_BOUND, OFFSET_GAIN
from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models import BayesianModel

BACKEND = keras.backend.backend()
N = 20
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = np.arange(8) % 2
LEARNED = ["lbd", "concrete", "gaussian"]

pytestmark = pytest.mark.filterwarnings("error:.*KL term")


def network(strategy="lbd", **options):
    """Each call gives the same weights and masks."""
    keras.utils.set_random_seed(0)
    first, second = (make_dropout(strategy, 0.3, seed=seed, **options) for seed in (1, 2))
    hidden = [layers.Dense(4, "tanh"), first, layers.Dense(3, "tanh"), second]
    return keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(2)])


def nll(outputs, from_logits=True, y=Y):
    return ops.mean(keras.losses.sparse_categorical_crossentropy(y, outputs, from_logits))


def gradients(model, loss_of, traced=False):
    """Of `loss_of()`, by the trainable weights, as one flat array."""
    weights = model.trainable_weights
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def step():
            with tf.GradientTape() as tape:
                loss = loss_of()
            return tape.gradient(loss, weights)

        found = (tf.function(step) if traced else step)()
    elif BACKEND == "jax":
        import jax

        def loss(values):
            with keras.StatelessScope(zip(weights, values, strict=True), collect_losses=True):
                return loss_of()

        found = (jax.jit(jax.grad(loss)) if traced else jax.grad(loss))([x.value for x in weights])
    else:
        model.zero_grad()
        loss_of().backward()
        found = [x.value.grad for x in weights]
    return np.concatenate([ops.convert_to_numpy(x).ravel() for x in found])


def of_rates(model):
    """Marks the rates' entries in the result of `gradients`."""
    weights = model.trainable_weights
    return np.concatenate([np.full(x.shape, "dropout" in x.path).ravel() for x in weights])


def forward(model):
    return nll(model(X, training=True), from_logits=not isinstance(model, BayesianModel))


def kl(model):
    return kl_divergence(getattr(model, "network", model)) / N


LOOPS = {
    "losses": lambda model: forward(model) + sum(model.losses),
    "kl after": lambda model: forward(model) + kl(model),
    "kl before": lambda model: kl(model) + forward(model),
    "both": lambda model: forward(model) + sum(model.losses) + kl(model),
    "neither": forward,
    "compute_loss": lambda model: model.compute_loss(X, Y, model(X, training=True)),
    "compute_loss and losses": lambda model: LOOPS["compute_loss"](model) + sum(model.losses),
    "compute_loss and kl": lambda model: LOOPS["compute_loss"](model) + kl(model),
}


def loop_gradients(model, loop, traced=False):
    """Also gives all the warnings about the KL term, as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = gradients(model, lambda: LOOPS[loop](model), traced)
    return found, " ".join(str(x.message) for x in caught if "KL term" in str(x.message))


@pytest.fixture(scope="module")
def right():
    return loop_gradients(network(num_examples=N), "losses")[0]


@pytest.mark.parametrize("wrapped", [False, True], ids=["stock", "BayesianModel"])
def test_darn_has_the_mean_of_the_trapezoid_rule(wrapped):
    """The answer enumerates all masks in NumPy, and has the KL term and the path through 1 / p."""
    kernel = np.array([[1.0, -0.5], [-1.2, 0.3], [0.4, 0.9]])
    dropout, head = Dropout(0.3, seed=0, num_examples=N, entropy_weight=2), layers.Dense(2)
    model = keras.Sequential([keras.Input((3,)), dropout, head])
    head.kernel.assign(kernel)
    x, y = np.tile(X, (20_000, 1)), np.tile(Y, 20_000)
    if wrapped:
        model = BayesianModel(model, estimator="darn", entropy_weight=2)
        found = gradients(model, lambda: model.compute_loss(x, y, model(x, training=True)))
    else:
        found = gradients(model, lambda: nll(model(x, training=True), y=y) + sum(model.losses))

    p, logit, masks = 0.7, math.log(0.7 / 0.3), np.array([*itertools.product([0, 1], repeat=3)])
    errors = softmax(X * masks[:, None] / p @ kernel, axis=-1) - np.eye(2)[Y]
    by_scale = (errors @ kernel.T * X).mean(axis=1)  # of the loss, by each unit's multiplier
    chances = np.where(masks, p, 1 - p)
    by_keep = chances.prod(axis=1) @ (by_scale * (0.5 / chances / p - masks / p**2))
    by_keep += (2 * logit - np.square(kernel).sum(axis=1) / (2 * p**2)) / N
    slope = p * (1 - p) * OFFSET_GAIN * (1 - (logit / LOGIT_BOUND) ** 2)
    np.testing.assert_allclose(found[1:4] / slope, by_keep, atol=0.01)


def test_darn_is_unbiased_for_a_quadratic_loss():
    """The mean square of a mask is `1 / p`, whose derivative by the logit is `-(1 - p) / p`."""
    dropout = Dropout(0.3, seed=0, num_examples=10**9)
    model, x = keras.Sequential([keras.Input((1,)), dropout, layers.Dense(1)]), np.ones((10**5, 1))
    model.layers[1].kernel.assign([[1.0]])
    found = gradients(model, lambda: ops.mean((model(x, training=True) - 2) ** 2) + model.losses[0])
    slope = OFFSET_GAIN * (1 - (math.log(0.7 / 0.3) / LOGIT_BOUND) ** 2)
    assert found[1] / slope == pytest.approx(-0.3 / 0.7, rel=0.02)


@pytest.mark.parametrize(
    ("build", "loop", "warning", "traced"),
    [
        ("scaled", "kl after", "", False),
        ("scaled", "kl before", "", False),
        ("scaled", "both", "twice", False),
        ("scaled", "neither", "added for you", False),
        ("scaled", "neither", "added for you", True),
        ("bare", "kl after", "", False),
        ("bare", "kl before", "", False),
        ("bare", "kl before", "", True),
        ("wrapped", "losses", "", False),
        ("wrapped", "kl after", "", True),
        ("wrapped", "neither", "added for you", False),
        ("wrapped scaled", "losses", "", False),
        ("wrapped bare", "kl before", "", False),
    ],
)
def test_every_loop_gets_the_same_gradient(right, build, loop, warning, traced):
    model = network(num_examples=N if "scaled" in build else None)
    if "wrapped" in build:
        model = BayesianModel(model, num_examples=N if build == "wrapped" else None)
    found, said = loop_gradients(model, loop, traced)
    np.testing.assert_allclose(found, right, atol=2e-5)
    assert warning in said
    assert bool(said) == bool(warning)


@pytest.mark.parametrize("loop", [name for name in LOOPS if "compute_loss" in name])
def test_compute_loss_keeps_disarm_and_counts_the_kl_once(right, loop):
    as_in_fit = BayesianModel(network(), num_examples=N)
    with as_in_fit._fitting():
        expected = loop_gradients(as_in_fit, "compute_loss")[0]
    found, said = loop_gradients(BayesianModel(network(num_examples=5), num_examples=N), loop)
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert np.abs(found - right).max() > 0.01
    assert ("twice" in said) == (loop != "compute_loss")


@pytest.mark.parametrize("strategy", [*LEARNED, "wrapped"])
def test_without_any_kl_term_rates_stay_fixed_and_a_warning_says_so(strategy):
    model = BayesianModel(network()) if strategy == "wrapped" else network(strategy)
    assert np.isfinite(ops.convert_to_numpy(kl(model)))  # to print it is not to train on it
    found, said = loop_gradients(model, "losses", traced=strategy == "lbd")
    assert not found[of_rates(model)].any()
    assert found[~of_rates(model)].all()
    assert "stay fixed" in said
    assert "num_examples" in said


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX keeps the weights apart from the model")
@pytest.mark.parametrize("count", [None, N])
def test_a_kl_term_outside_the_stateless_call_has_no_gradient_and_is_not_trusted(right, count):
    import jax

    model = network(num_examples=count)

    def loss(weights):
        outputs, _ = model.stateless_call(weights, model.non_trainable_variables, X, training=True)
        return nll(outputs) + kl(model)

    with pytest.warns(UserWarning, match="added for you" if count else "stay fixed"):
        found = jax.jit(jax.grad(loss))([x.value for x in model.trainable_variables])
    found, rates = np.concatenate([np.ravel(x) for x in found]), of_rates(model)
    np.testing.assert_allclose(found[rates], right[rates] * bool(count), atol=2e-5)


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX keeps the weights apart from the model")
def test_compute_loss_may_follow_the_stateless_call():
    import jax

    same, model = (BayesianModel(network(), "gaussian", num_examples=N) for _ in range(2))
    expected = gradients(same, lambda: same.compute_loss(X, X[:, :2], same(X, training=True)))

    def loss(weights):
        outputs, _ = model.stateless_call(weights, model.non_trainable_variables, X, training=True)
        return model.compute_loss(X, X[:, :2], outputs)

    found = jax.jit(jax.grad(loss))([x.value for x in model.trainable_variables])
    np.testing.assert_allclose(np.concatenate([np.ravel(x) for x in found]), expected, atol=2e-5)
    assert np.isfinite([x.numpy() for x in model.metrics_variables]).all()  # and not tracers


def test_two_calls_in_one_step_count_the_kl_once():
    def loss(model, penalty):
        return forward(model) + forward(model) + penalty(model)

    scaled, bare = network(num_examples=N), network()
    found = gradients(scaled, lambda: loss(scaled, lambda model: sum(model.losses)))
    np.testing.assert_allclose(found, gradients(bare, lambda: loss(bare, kl)), atol=2e-5)


class Subclassed(keras.Model):
    """It calls one dropout layer at two widths, takes two inputs, and never calls one layer."""

    def __init__(self):
        super().__init__()
        self.unused, self.dropout = Dropout(num_examples=N), Dropout(0.3, num_examples=N)
        self.first, self.second, self.head = layers.Dense(4), layers.Dense(5), layers.Dense(2)

    def call(self, x, scale=1.0, training=False):
        x = self.dropout(self.first(x * scale), training=training)
        return self.head(self.dropout(self.second(x), training=training))

    def dropout_consumers(self):
        return [(self.dropout, self.second)]


def called_twice():
    inputs, dropout = keras.Input((3,)), Dropout(0.3, num_examples=N)
    block = keras.Sequential([keras.Input((3,)), layers.Dense(3), dropout])
    return keras.Model(inputs, layers.Dense(2)(block(block(inputs))))


def only_one_is_scaled():
    hidden = [Dropout(0.1), layers.Dense(4), Dropout(0.3, num_examples=N)]
    return keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(2)])


@pytest.mark.parametrize(
    "build",
    [*(lambda s=s: network(s, num_examples=N) for s in LEARNED), called_twice, only_one_is_scaled],
    ids=[*LEARNED, "called twice", "only one is scaled"],
)
def test_the_stock_fit_adds_the_kl_once_and_learns_all_rates(build):
    model = build()
    model.compile("adam", lambda y, outputs: 0 * ops.sum(outputs, axis=1))
    expected = float(kl(model))
    assert model.train_on_batch(X, Y) == pytest.approx(expected, rel=1e-5)
    assert all(np.abs(x.rate - x.initial_rate).min() > 1e-4 for x in dropout_layers(model))
    assert model.test_on_batch(X, Y) == 0


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called", "ignore:No kernel.*dropout")
def test_a_subclassed_model_learns_its_rates():
    model = Subclassed()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(X, Y, verbose=0)
    assert np.abs(model.dropout.rate - 0.3).min() > 1e-4
    model(X, scale=2.0, training=True)
    norms = [np.square(x.kernel.numpy()).sum(1) for x in (model.first, model.second, model.head)]
    keep = 1 - model.dropout.rate
    expected = (norms[0].sum() + (norms[1] / keep).sum() + norms[2].sum()) / 2
    expected -= 4 * bernoulli(keep).entropy().sum()
    assert [float(x) for x in model.losses] == pytest.approx([expected / N], rel=1e-4)


def test_the_stock_fit_without_num_examples_keeps_the_rates():
    model = network()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.warns(UserWarning, match="cannot learn.*num_examples.*BayesianModel"):
        model.fit(X, Y, verbose=0)
    np.testing.assert_allclose(model.layers[1].rate, 0.3, rtol=1e-5)


def test_sgd_moves_the_shared_logit_as_it_would_any_weight(right):
    """With the gain of 30 that suits Adam, its step would be 900 times as long."""
    model = network(num_examples=N)
    model.compile(keras.optimizers.SGD(1.0), lambda y, outputs: nll(outputs, y=y), run_eagerly=True)
    model.train_on_batch(X, Y)
    assert -model.layers[1].shared.numpy() == pytest.approx(right[of_rates(model)][0] / 900, 1e-3)


def test_a_bayesian_model_ignores_the_layers_own_kl():
    losses = []
    for options in ({}, {"num_examples": 3, "entropy_weight": 9, "prior_std": 0.1}):
        model = BayesianModel(network(**options))
        model.compile("adam", jit_compile=False, run_eagerly=BACKEND != "jax")
        losses.append(model.fit(X, Y, shuffle=False, verbose=0).history["loss"])
    assert losses[0] == pytest.approx(losses[1])


def test_a_subclass_with_a_loss_of_its_own_gets_darn_in_fit(right):
    class OwnLoss(BayesianModel):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return nll(y_pred, from_logits=False, y=y) + sum(self.losses)

    model = OwnLoss(network(), num_examples=N)
    model.compile(keras.optimizers.SGD(1.0), jit_compile=BACKEND == "jax")
    before = np.concatenate([x.numpy().ravel() for x in model.trainable_weights])
    model.fit(X, Y, shuffle=False, verbose=0)
    after = np.concatenate([x.numpy().ravel() for x in model.trainable_weights])
    np.testing.assert_allclose(before - after, right, atol=2e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_the_kl_term_follows_loss_scaling_in_mixed_precision(right, policy):
    model = network(num_examples=N, dtype=policy)
    found = gradients(model, lambda: 1024 * LOOPS["losses"](model)) / 1024
    np.testing.assert_allclose(found, right, atol=0.02 * np.abs(right).max())


@pytest.mark.parametrize("options", [{"trainable": False}, {"rate": 0}], ids=["frozen", "rate 0"])
@pytest.mark.parametrize("strategy", LEARNED)
def test_a_layer_that_cannot_learn_adds_nothing_and_says_nothing(strategy, options):
    dropout = make_dropout(strategy, num_examples=N, **options)
    model = keras.Sequential([keras.Input((3,)), dropout, layers.Dense(2)])
    assert np.isfinite(gradients(model, lambda: forward(model))).all()
    assert not model.losses
    assert not dropout.trainable_weights
    is_identity = np.array_equal(ops.convert_to_numpy(dropout(X, training=True)), X)
    assert is_identity == ("rate" in options)
    wrapped = BayesianModel(model, num_examples=N)
    assert np.isfinite(loop_gradients(wrapped, "compute_loss")[0]).all()
    assert np.isfinite(wrapped.predict_distribution(X, samples=2).entropy).all()


def test_padding_masks_pass_through():
    dropout = Dropout(1e-9, num_examples=N)
    stack = [layers.Embedding(5, 4, mask_zero=True), dropout, layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack, layers.Dense(2)])
    padded, short = (model(np.array(ids), training=True) for ids in ([[1, 2, 0, 0]], [[1, 2]]))
    np.testing.assert_allclose(*map(ops.convert_to_numpy, (padded, short)), rtol=1e-5)


def test_a_layer_in_a_symbolic_loop_leaves_the_kl_to_another_or_says_why_it_cannot_learn():
    def step(*others):
        looped = Dropout(0.3, num_examples=N)
        stack = [layers.TimeDistributed(looped), layers.GlobalAveragePooling1D(), *others]
        model = keras.Sequential([keras.Input((None, 1)), *stack, layers.Dense(2)])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.train_on_batch(X[..., None], Y)
        return abs(looped.rate.item() - 0.3), " ".join(str(x.message) for x in caught)

    moved, said = step()
    assert moved < 1e-6
    assert "kl_divergence(model)" in said
    moved, said = step(Dropout())
    assert moved > 1e-4
    assert "cannot learn" not in said


def test_one_layer_takes_inputs_of_several_shapes():
    dropout = Dropout(0.5, seed=0)
    dropout.build((None, 2, 3))
    dropout.offsets.assign(np.array([[0.0, 0.5, -0.5]] * 2))
    for shape, rate in [((5, 3), dropout.rate[0]), ((2, 1), None), ((7,), None)]:
        drawn = ops.convert_to_numpy(dropout(np.ones((4000, *shape), "float32"), training=True))
        assert drawn.shape[1:] == shape
        expected = np.broadcast_to(dropout.rate.mean() if rate is None else rate, shape)
        np.testing.assert_allclose((drawn == 0).mean(axis=0), expected, atol=0.03)


@pytest.mark.parametrize("strategy", [*LEARNED, "mc", "none"])
def test_takes_the_arguments_of_keras_dropout(strategy):
    kind, rate = type(make_dropout(strategy)), 0 if strategy == "none" else 0.4
    config = layers.Dropout(0.4, (None, 1), 7).get_config()
    for layer in kind(0.4, (None, 1), 7), kind.from_config(config):
        assert (layer.initial_rate, layer.noise_shape, layer.seed) == (rate, (None, 1), 7)


def test_a_saved_stock_model_keeps_its_kl_term(tmp_path):
    model = network(num_examples=N, entropy_weight=1.5, prior_std=math.inf, prior_rate=0.1)
    model.save(tmp_path / "stock.keras")
    loaded = keras.saving.load_model(tmp_path / "stock.keras")
    loaded(X, training=True)
    divergence = 0.3 * math.log(0.3 / 0.1) + 0.7 * math.log(0.7 / 0.9)
    assert [float(x) for x in loaded.losses] == pytest.approx([1.5 * 7 * divergence / N], rel=1e-4)


def test_layers_that_disagree_on_the_kl_term_are_reported():
    model = network(num_examples=N)
    model.layers[3].prior_std = 2.0
    with pytest.warns(UserWarning, match="differ in `num_examples` or `prior_std`"):
        model(X, training=True)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "tensorflow", reason="tests/test_docs.py runs that loop")
def test_the_manuals_loop_for_this_backend_learns_the_rates_of_the_stock_fit():
    page = (Path(__file__).parents[2] / "docs/drop-in.md").read_text()
    blocks, names = re.findall(r"(?ms)^```python\n(.*?)^```", page), {}
    exec(blocks[0].partition("model = build()")[0], names)
    for block in blocks:
        if block.startswith(("batches =", f"import {BACKEND}")):
            exec(block, names)
    shown = float(re.search(r"mean rate: (0\.\d+)", page)[1])
    assert names["model"].get_layer("dropout").rate.mean() == pytest.approx(shown, abs=0.05)
