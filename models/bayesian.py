"""The model that trains a network's weights and dropout rates together."""

import math
import warnings
from numbers import Integral
from typing import Any, Self

import keras
from keras import tree

from keras_lbd.layers.consumers import warn_of_lost_masks
from keras_lbd.layers.estimators import ESTIMATORS
from keras_lbd.layers.graph import dropout_layers, inputs_of, is_transparent, nested_layers
from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD, graph_kl
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.passes import Pass, Sampling
from keras_lbd.models import fit_data, objective, speed
from keras_lbd.models.calibration import Calibration
from keras_lbd.models.fused_steps import MOST_PARAMETERS, fuse_steps
from keras_lbd.models.likelihoods import LIKELIHOODS, Likelihood
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.runner import NetworkRunner
from keras_lbd.models.sampling import Sampler
from keras_lbd.models.tracing import ON_TENSORFLOW, batch_spec


class _Scratch:
    """State that Keras must neither track nor save."""

    last_pass: tuple[Tensor, objective.Forward] | None = None  # from `call` to `compute_loss`
    validation_data: Any = None  # for callbacks, which Keras does not show it to


@keras.saving.register_keras_serializable("keras_lbd")
class BayesianModel(Predictor):
    """Trains any network with our dropout layers in it, through the stock `fit`, on

        loss = mean_i E_masks[ -log p(y_i | network(x_i, masks)) ]  +  KL / num_examples

    and reports the two terms as `nll` and `kl`. Calling it, `predict` and compiled metrics see
    probabilities or the predicted value, with no masks unless training. `predict_distribution`
    samples masks.

    Args:
        network: Returns logits or predicted values. A final softmax or sigmoid is detected. A
            subclassed network names the layers that consume its masks with a method
            `dropout_consumers()`, which returns pairs of (dropout layer, consuming layer).
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"` or `"heteroscedastic"`.
        estimator: For the rates' gradient: `"disarm"`, `"arm"` or `"reinforce"`.
        prior_std: Of the Gaussian prior on each kernel weight. Smaller is stronger weight decay.
        entropy_weight: How hard rates are pulled towards 0.5. The paper's objective has 1.
        num_examples: The size of the training set. `fit` counts it when it can.
    """

    steps_per_execution: int

    def __init__(
        self,
        network: keras.Layer,
        likelihood: str | Likelihood = "categorical",
        *,
        estimator: str = "disarm",
        prior_std: float = DEFAULT_PRIOR_STD,
        entropy_weight: float = DEFAULT_ENTROPY_WEIGHT,
        num_examples: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        _require("network", network, isinstance(network, keras.Layer), "a Keras model")
        known = isinstance(likelihood, Likelihood) or likelihood in LIKELIHOODS
        _require("likelihood", likelihood, known, f"one of {tuple(LIKELIHOODS)}")
        _require("estimator", estimator, estimator in ESTIMATORS, f"one of {tuple(ESTIMATORS)}")
        _require("prior_std", prior_std, prior_std > 0, "positive")
        _require("entropy_weight", entropy_weight, 0 <= entropy_weight < math.inf, "at least 0")
        countable = isinstance(num_examples, Integral) and num_examples > 0
        _require("num_examples", num_examples, num_examples is None or countable, "a count")
        self.network = network
        self.likelihood = LIKELIHOODS[likelihood]() if isinstance(likelihood, str) else likelihood
        self.estimator = estimator
        self.prior_std = float(prior_std)
        self.entropy_weight = float(entropy_weight)
        self.num_examples = num_examples and int(num_examples)
        self._counts_examples = num_examples is None
        self._nll_tracker = keras.metrics.Mean(name="nll")
        self._kl_tracker = keras.metrics.Mean(name="kl")
        self._scratch = _Scratch()
        self._fit_steps = 1
        if is_transparent(network):
            self.build(tree.map_structure(lambda x: x.shape, inputs_of(network)))

    def build(self, input_shape: Any) -> None:
        if hasattr(self, "_runner"):
            return
        if not self.network.built:
            self.network(tree.map_shape_structure(lambda s: keras.Input(s[1:]), input_shape))
        self._runner = NetworkRunner(self.network, input_shape)
        if not self.likelihood.built:  # as it is when loaded from a file
            self.likelihood.build(self._runner.output.shape)
        self._check_final_activation()
        warn_of_lost_masks(self._runner.graph)
        has_stock = any(isinstance(x, keras.layers.Dropout) for x in nested_layers(self.network))
        if has_stock and not dropout_layers(self.network):
            warnings.warn(
                "The network has only Keras's own Dropout, which neither learns nor is sampled, so "
                "it has no epistemic uncertainty. Use `LearnableBernoulliDropout` in its place.",
                stacklevel=2,
            )

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        if training:
            estimator = ESTIMATORS[self.estimator]
            forward = objective.training_pass(self._runner, self.network, estimator, inputs)
        else:
            forward = objective.unmasked_pass(self._runner, inputs)
        prediction = self.likelihood.mean(forward.outputs)
        self._scratch.last_pass = prediction, forward
        return prediction

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if self.num_examples is None:
            raise ValueError(fit_data.ASK_FOR_COUNT.format(reason="only `fit` can count"))
        if self._scratch.last_pass is None or self._scratch.last_pass[0] is not y_pred:
            self(x, training=training)
        assert self._scratch.last_pass is not None
        (_, forward), self._scratch.last_pass = self._scratch.last_pass, None
        y = keras.ops.convert_to_tensor(y)
        nll, surrogate = objective.likelihood_terms(
            forward, self.likelihood, ESTIMATORS[self.estimator], y, sample_weight
        )
        kl = graph_kl(self._runner.graph, self.prior_std, self.entropy_weight) / self.num_examples
        rows = keras.ops.shape(y)[0]
        self._nll_tracker.update_state(nll, sample_weight=rows)
        self._kl_tracker.update_state(kl, sample_weight=rows)
        return nll + kl + objective.total_penalty(self) + surrogate

    def compile(
        self,
        optimizer: Any = "adam",
        loss: None = None,
        *args: Any,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        """As in Keras, but with no `loss`, and with the two speed settings chosen by `fit`."""
        if loss is not None:
            raise ValueError(
                "`BayesianModel` takes no `loss`: the rates' gradient and the KL term need the "
                f"likelihood ({self.likelihood.kind!r}) that it was built with. Call "
                "`compile(optimizer=..., metrics=...)`, and give `likelihood=` to the model."
            )
        self._auto_steps, self._auto_xla = steps_per_execution == "auto", jit_compile == "auto"
        super().compile(
            optimizer,
            None,
            *args,
            steps_per_execution=1 if self._auto_steps else steps_per_execution,
            jit_compile=jit_compile,
            **kwargs,
        )
        self._xla_is_chosen = not self._auto_xla or self.run_eagerly

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The stock `fit`, after checking the data, counting it and choosing speed settings."""
        if not self.compiled:
            raise ValueError("Call `compile(optimizer=...)` before `fit`.")
        given = fit_data.named_arguments(super().fit, x, y, *args, **kwargs)
        validation_data = given["validation_data"]
        split = given["validation_split"] if validation_data is None else 0.0
        if not self.built and (shape := fit_data.input_shape(x)) is not None:
            self.build(shape)
        if fit_data.is_arrays(x):
            fit_data.check_arrays(x, y, self.likelihood)
        if self._counts_examples:
            self._update(num_examples=fit_data.count_examples(x, split))
        if self.built and not self._xla_is_chosen:
            self._update(jit_compile=speed.should_use_xla(self, self._runner.graph))
            self._xla_is_chosen = True
        self.calibration = Calibration()  # it was fitted to the old weights
        self._scratch.validation_data = fit_data.held_out(x, y, split, validation_data)
        usual_steps = self.steps_per_execution
        if self._auto_steps and not self.run_eagerly:
            limits = given["steps_per_epoch"], given["validation_steps"]
            self._update(_fit_steps=speed.steps_per_execution(given["callbacks"], limits))
            self.steps_per_execution = self._fit_steps
            self.predict_function = None  # a callback's `predict` must be traced for as many
        if isinstance(callbacks := given["callbacks"], list | tuple):
            # A logger must save the weights that `EarlyStopping` restores.
            given["callbacks"] = sorted(callbacks, key=lambda c: getattr(c, "runs_last", False))
        try:
            return super().fit(**given)
        finally:
            self.steps_per_execution = usual_steps  # `evaluate(steps=...)` would overshoot
            self._scratch.validation_data = self._scratch.last_pass = None

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            super().make_train_function(force=True)
            if (
                ON_TENSORFLOW
                and self.built
                and self.jit_compile
                and self.count_params() <= MOST_PARAMETERS
            ):
                self.train_function: Any = fuse_steps(self, self.train_function)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "network": keras.saving.serialize_keras_object(self.network),
            "likelihood": keras.saving.serialize_keras_object(self.likelihood),
            "estimator": self.estimator,
            "prior_std": self.prior_std,
            "entropy_weight": self.entropy_weight,
            "num_examples": self.num_examples,
            "counts_examples": self._counts_examples,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        counts_examples = config.pop("counts_examples")
        for name in ("network", "likelihood"):
            config[name] = keras.saving.deserialize_keras_object(config[name])
        model = super().from_config(config)
        model._counts_examples = counts_examples
        return model

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if config and self._auto_steps:
            config["steps_per_execution"] = "auto"
        if config and self._auto_xla:
            config["jit_compile"] = "auto"
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.built:
                self.optimizer.build(self.trainable_variables)

    def _input_specs(self) -> Any:
        return tree.map_structure(batch_spec, self._runner.graph.inputs)

    def _samplers(self, x: Any) -> list[Sampler]:
        with Pass():
            finish = self._runner.prepare(x, False, lambda layer: layer.samples_at_prediction)

        def sample(seed: Tensor, index: Tensor) -> Tensor:
            with Sampling(seed, index):
                return finish()

        return [Sampler(self.likelihood, sample)]

    def _update(self, **settings: Any) -> None:
        """Changes settings that are baked into the traced steps, which then must be traced anew."""
        for name, value in settings.items():
            if getattr(self, name) != value:
                setattr(self, name, value)
                self.train_function = self.test_function = self.predict_function = None

    def _check_final_activation(self) -> None:
        squash, kind = self._runner.squash, self.likelihood.kind
        single = self.likelihood.width == 1
        fits = {"categorical": "sigmoid" if single else "softmax", "bernoulli": "sigmoid"}
        if kind not in fits:
            self._runner.keep_final_activation()  # a regressor may well squash its prediction
        elif squash not in (None, fits[kind]):
            raise ValueError(
                f"The network's {self.likelihood.width} output(s) end in a {squash}, which does "
                f"not suit the {kind!r} likelihood. Remove the activation, or use "
                "'categorical' for one class out of several and 'bernoulli' for yes-or-no outputs."
            )


def validation_data_of(model: keras.Model) -> Any:
    """What the `fit` under way validates on, if `model` is a `BayesianModel`."""
    return model._scratch.validation_data if isinstance(model, BayesianModel) else None


def _require(name: str, value: Any, holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"`{name}` must be {expected}. Received: {value!r}")
