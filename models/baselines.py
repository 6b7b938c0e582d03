"""The usual baselines for uncertainty, each of which takes an ordinary Keras model.

They return the same kind of model as the rest of the package, so `predict_distribution`, `save` and
`export` work alike for all.
"""

import math
import random
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import keras
import numpy as np

from keras_lbd.layers.graph import dropout_layers, is_graph_model, nested_layers
from keras_lbd.layers.noise import Pass
from keras_lbd.models.arguments import require
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine import data
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Ensemble
from keras_lbd.models.fresh_weights import learned_weights, reinitialise
from keras_lbd.models.likelihoods import Likelihoods
from keras_lbd.models.likelihoods.regression import Gaussian, Heteroscedastic
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.held_out import HeldOut
from keras_lbd.models.posthoc.laplace import Curvature, LaplaceDense, best_prior_precision
from keras_lbd.models.posthoc.temperature import VarianceScaling, best_temperature

_MAX_HELD_OUT_ROWS, _MAX_HELD_OUT_VALUES = 20_000, 10_000_000
_MAX_TUNING_ROWS = 2_000
_PRECISION_FACTORS = np.logspace(-2, 4, 13)  # around the marginal likelihood's choice


def temperature_scaling(
    model: keras.Model, x: Any, y: Any = None, *, likelihood: Likelihoods = "categorical"
) -> BayesianModel:
    """Divides a trained model's logits by the temperature that suits held-out rows best.

    That is the one with the lowest negative log-likelihood (Guo et al., 2017). A prior that is
    worth one row keeps it finite. For regression, the standard deviation is scaled in the same way.
    Nothing else is fitted.

    Args:
        model: A trained Keras model or `BayesianModel`. It may end in a softmax or sigmoid.
        x: Rows that it was not trained on: arrays `(rows, ...)`, or a data set of `(x, y)` batches.
        y: Their targets, if `x` is arrays.
        likelihood: As in `BayesianModel`, which keeps its own.

    Returns:
        A model that shares its layers with `model`. Its `predict_distribution` applies
        `calibration.temperature`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras_lbd.models import temperature_scaling
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> trained = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "softmax")])
        >>> scaled = temperature_scaling(trained, x, x.argmax(axis=1))
        >>> scaled.predict_distribution(x[:5]).mean.shape
        (5, 4)
    """
    scaled = _with_likelihood(model, likelihood)
    is_random = any(layer.samples_at_prediction for layer in dropout_layers(model))
    samples = DEFAULT_SAMPLES if is_random else 1
    rows = _labelled_rows(scaled, x if y is None and not data.is_arrays(x) else (x, y), samples)
    if not isinstance(model, BayesianModel):
        _fit_noise(scaled, rows)

    def fit(held: HeldOut) -> Calibration:
        if held.noise is None:
            return Calibration(best_temperature(held))
        scales = VarianceScaling.fit(held)
        return Calibration(spread_scale=scales.spread, noise_scale=scales.noise)

    scaled.calibration = Calibration.joined(list(map(fit, _held_out(scaled, *rows, samples))))
    return scaled


def laplace(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    likelihood: Likelihoods = "categorical",
    validation_data: Any = None,
    prior_precision: float | None = None,
    sample_weight: Any = None,
) -> BayesianModel:
    """Gives a trained model's last layer a Gaussian posterior, by the Laplace approximation.

    The posterior's precision is the generalised Gauss-Newton matrix plus the prior's. That matrix
    is exact for up to 2,048 weights, and Kronecker-factored for more. A factor with a side above
    2,048 keeps only its diagonal. `predict_distribution` samples the last layer's weights.

    Args:
        model: A trained Sequential or functional model that ends in a `Dense` layer, or a
            `BayesianModel` of one. An activation or a rescaling may follow that layer.
        x: Its training rows: arrays `(rows, ...)`, or a finite data set of `(x, y)` batches.
        y: Their targets, if `x` is arrays. Only a regressor needs them, for the size of its noise.
        likelihood: As in `BayesianModel`, which keeps its own.
        validation_data: Held-out `(x, y)` or batches. If given, they set that noise, and choose
            the prior's precision by their negative log-likelihood.
        prior_precision: Of each weight. By default, without `validation_data`, it maximises the
            marginal likelihood.
        sample_weight: How much each row of `x` counts; `(rows,)`.

    Returns:
        A model that shares all layers but the last with `model`. The precision that was used is
        its `metadata["prior_precision"]`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras_lbd.models import laplace
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(4, "softmax")]
        >>> trained = keras.Sequential([keras.Input((4,)), *layers])
        >>> result = laplace(trained, x).predict_distribution(x[:5])
        >>> result.mean.shape, bool(result.mutual_information.min() > 0)
        ((5, 4), True)
    """
    is_valid = prior_precision is None or 0 < prior_precision < math.inf
    require("prior_precision", prior_precision, is_valid, "positive")
    plain = _with_likelihood(model, likelihood)
    held = None if validation_data is None else _labelled_rows(plain, validation_data)
    if not isinstance(model, BayesianModel) and _constant_noises(plain):
        _fit_noise(plain, held or _labelled_rows(plain, (x, y) if data.is_arrays(x) else x))
    curvatures = _curvatures(plain, x, sample_weight)
    bases = [each.eigenbasis() for each in curvatures]
    layers = [LaplaceDense.of(x.dense, basis) for x, basis in zip(curvatures, bases, strict=True)]
    replaced = {id(old.dense): new for old, new in zip(curvatures, layers, strict=True)}
    sampled = _with_network(plain, _rebuilt(plain.network, lambda x: replaced.get(id(x), x)))

    def use(precision: float) -> None:
        sampled.metadata["prior_precision"] = float(precision)
        for layer, basis in zip(layers, bases, strict=True):
            layer.set_precision(basis.values + precision)

    def held_out_nll(precision: float, rows: Any) -> float:
        use(precision)
        return sum(Calibration().nll(each) for each in _held_out(sampled, *rows))

    if prior_precision is None:
        eigenvalues = np.concatenate([basis.values for basis in bases], axis=None)
        squared_norm = sum(np.square(each.weights).sum() for each in curvatures)
        prior_precision = best_prior_precision(eigenvalues, squared_norm)
        if held and (tuning := data.subsample(held, _MAX_TUNING_ROWS)):
            candidates = prior_precision * _PRECISION_FACTORS
            prior_precision = min(candidates, key=lambda each: held_out_nll(each, tuning))
    use(prior_precision)
    return sampled


def deep_ensemble(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    likelihood: Likelihoods = "categorical",
    members: int = 5,
    seed: int = 0,
    **fit_arguments: Any,
) -> Ensemble:
    """Trains copies of a model from different random starts (Lakshminarayanan et al., 2017).

    Each copy learns from all rows, with the model's optimizer and loss. Frozen weights are kept.

    Args:
        model: A compiled Sequential or functional model, or a `BayesianModel` of one. It is left
            as it is.
        x: The training rows, as `fit` takes them.
        y: Their targets, if `x` is arrays.
        likelihood: As in `BayesianModel`, which keeps its own. The noise of a plain regressor is
            that of its errors on any `validation_data`, or else on the training rows.
        members: How many copies to train.
        seed: Seeds their initial weights.
        **fit_arguments: For each copy's `fit`, such as `epochs`.

    Returns:
        A model whose `predict_distribution` is the equal mixture of its `members`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras_lbd.models import deep_ensemble
        >>> x = np.random.default_rng(0).normal(size=(64, 4))
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "softmax")])
        >>> model.compile("adam", "sparse_categorical_crossentropy")
        >>> ensemble = deep_ensemble(model, x, x.argmax(axis=1), members=2, verbose=0)
        >>> ensemble.predict_distribution(x[:5]).mutual_information.shape
        (5,)
    """
    require("members", members, isinstance(members, Integral) and members > 1, "at least 2")
    is_bayesian = isinstance(model, BayesianModel)
    if not (is_graph_model(model.network if is_bayesian else model) and model.compiled):
        raise ValueError(
            "`deep_ensemble` needs a built and compiled Sequential or functional model."
        )
    state = random.getstate()
    random.seed(seed)  # from which Keras seeds each initializer
    try:
        copies = [_fresh_copy(model) for _ in range(members)]
    finally:
        random.setstate(state)
    wrapped = [each if is_bayesian else _with_likelihood(each, likelihood) for each in copies]
    for copy, member in zip(copies, wrapped, strict=True):
        copy.fit(x, y, **fit_arguments)
        if not is_bayesian and _constant_noises(member):
            training = (x, y) if data.is_arrays(x) else x
            rows = fit_arguments.get("validation_data")
            _fit_noise(member, _labelled_rows(member, training if rows is None else rows))
    return Ensemble(wrapped)


def _with_likelihood(model: keras.Model, likelihood: Likelihoods) -> BayesianModel:
    """Returns a new, uncalibrated model of the same layers."""
    if isinstance(model, BayesianModel):
        return _with_network(model, model.network)
    is_network = isinstance(model, keras.Model) and not isinstance(model, Ensemble)
    require("model", model, is_network and model.built, "one built Keras network")
    with warnings.catch_warnings(action="ignore"):  # these methods do not need its dropout sampled
        return BayesianModel(model, likelihood)


def _with_network(model: BayesianModel, network: keras.Model, likelihood: Any = None) -> Any:
    with warnings.catch_warnings(action="ignore"):
        other = model.with_network(network, likelihood)
        if model.built:
            other.build(model.input_shape)
    other.metadata.update(model.metadata)
    return other


def _rebuilt(network: keras.Model, replace: Callable[[Any], Any]) -> keras.Model:
    """Returns a network of the same layers, but for those that `replace` swaps, at any depth."""

    def swapped(layer: Any) -> Any:
        if is_graph_model(layer) and any(replace(x) is not x for x in nested_layers(layer.layers)):
            if id(layer) not in nested:
                nested[id(layer)] = _rebuilt(layer, replace)
            return nested[id(layer)]
        return replace(layer)

    nested: dict[int, keras.Model] = {}
    if isinstance(network, keras.Sequential):
        (x,) = network.inputs
        start = keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name)
        return keras.Sequential([start, *map(swapped, network.layers)], name=network.name)
    return keras.models.clone_model(
        keras.Model(network.input, network.output, name=network.name),
        clone_function=lambda layer: layer,
        call_function=lambda layer, *args, **kwargs: swapped(layer)(*args, **kwargs),
    )


def _fresh_copy(model: keras.Model) -> keras.Model:
    """Returns a compiled copy with new initial weights. Layers that learn nothing are shared."""
    network = model.network if isinstance(model, BayesianModel) else model
    copies: dict[int, tuple[keras.Layer, keras.Layer]] = {}

    def copied(layer: Any) -> Any:
        if is_graph_model(layer) or not (isinstance(layer, keras.Layer) and learned_weights(layer)):
            return layer
        if id(layer) not in copies:
            copies[id(layer)] = layer, type(layer).from_config(layer.get_config())
        return copies[id(layer)][1]

    copy = _rebuilt(network, copied)
    for original, layer in (pair for pair in copies.values() if pair[1].built):
        for source, target in zip(original.weights, layer.weights, strict=True):
            target.assign(source)
            target.trainable = source.trainable
    reinitialise(copy)
    settings = model.get_compile_config()
    settings.pop("loss", None)  # which may be a function that Keras cannot look up by its name
    try:
        settings = keras.saving.deserialize_keras_object(settings)
    except TypeError:  # so may a metric, which training can do without
        rest = {name: value for name, value in settings.items() if not name.endswith("metrics")}
        settings = keras.saving.deserialize_keras_object(rest)
    if isinstance(model, BayesianModel):
        likelihood = type(model.likelihood).from_config(model.likelihood.get_config())
        copy = _with_network(model, copy, likelihood)
    copy.compile(**settings, loss=None if isinstance(model, BayesianModel) else model.loss)
    return copy


def _curvatures(model: BayesianModel, x: Any, sample_weight: Any) -> list[Curvature]:
    """Sums the GGN of each output's last layer over the rows."""
    if not data.is_arrays(x) and data.is_endless(x):
        raise ValueError("The data set must end. Leave out `repeat`.")
    require("model", model, is_graph_model(model.network), "a Sequential or functional model")
    runner, start = model.runner, 0
    each = zip(runner.heads, model.likelihood.parts(), strict=True)
    curvatures = [Curvature(runner, head, part) for head, part in each]
    for batch in data.batches(x, None, max_rows=512):
        inputs = data.conform(batch, model.predictor.input_specs)
        end = start + len(keras.tree.flatten(inputs)[0])
        weights = np.ones(end - start) if sample_weight is None else sample_weight[start:end]
        with Pass():
            values = runner.run(runner.graph.steps, runner.graph.feed(inputs), training=False)
            for curvature in curvatures:
                curvature.add(values, np.asarray(weights, "float64"))
        start = end
    require("x", start, start > 0, "at least one row")
    return curvatures


def _labelled_rows(
    model: BayesianModel, rows: Any, samples: int = DEFAULT_SAMPLES
) -> tuple[Any, Any]:
    """Returns checked arrays `(x, y)` of a bounded size, from arrays or batches."""
    if isinstance(rows, tuple | list) and data.is_arrays(rows[0]) and rows[1] is not None:
        counts = {len(each) for each in keras.tree.flatten(rows[:2]) if hasattr(each, "shape")}
        require("`x` and `y`", sorted(counts), len(counts) == 1, "of as many rows")
    sample = data.subsample(rows, _MAX_HELD_OUT_ROWS)
    require("x", rows, sample is not None, "arrays, a `tf.data.Dataset` or a `PyDataset`")
    assert sample is not None
    if not model.built:
        with warnings.catch_warnings(action="ignore"):
            model.build(data.input_shape(sample[0]))
    data.check_finite("x", sample[0])
    data.check_targets(sample[1], model.likelihood)
    values = sum(math.prod(n or 1 for n in x.output.shape[1:]) for x in model.runner.heads)
    return data.subsample(sample, max(_MAX_HELD_OUT_VALUES // (samples * values), 1)) or sample


def _held_out(
    model: BayesianModel, x: Any, y: Any, samples: int = DEFAULT_SAMPLES
) -> list[HeldOut]:
    likelihood, outputs = model.likelihood, model.predictor.sample_outputs(x, samples)
    each = zip(likelihood.parts(), likelihood.split(y), outputs, strict=True)
    return [part.held_out(np.asarray(targets), sampled) for part, targets, sampled in each]


def _constant_noises(model: BayesianModel) -> Sequence[int]:
    """Returns the outputs whose noise the likelihood learns, so that a plain model has none."""
    parts = enumerate(model.likelihood.parts())
    return [i for i, x in parts if isinstance(x, Gaussian) and not isinstance(x, Heteroscedastic)]


def _fit_noise(model: BayesianModel, rows: tuple[Any, Any]) -> None:
    """Sets each constant noise to the size of its output's errors."""
    if not (outputs := _constant_noises(model)):
        return
    sampled = model.predictor.sample_outputs(rows[0], samples=1)
    for index in outputs:
        part: Any = model.likelihood.parts()[index]
        held = part.held_out(np.asarray(model.likelihood.split(rows[1])[index]), sampled[index])
        errors = (held.y - held.outputs[:, 0]).reshape(-1, part.width)
        wanted = np.log([max(part.family.rough_scale(each), 1e-12) for each in errors.T])
        at_zero, at_one = (_log_noise_at(part, weight) for weight in (0.0, 1.0))
        part.log_noise.assign((wanted - at_zero) / (at_one - at_zero))  # since that is linear


def _log_noise_at(likelihood: Gaussian, weight: float) -> np.ndarray:
    outputs = keras.ops.zeros((likelihood.width,))
    likelihood.log_noise.assign(outputs + weight)
    return np.log(keras.ops.convert_to_numpy(likelihood.parameters(outputs)[1]))
