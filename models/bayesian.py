"""The model that trains a network's weights and dropout rates together."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.consumers import warn_of_lost_masks
from keras_lbd.layers.estimators import ESTIMATORS
from keras_lbd.layers.graph import dropout_layers, inputs_of, is_transparent, nested_layers
from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD, graph_kl
from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.passes import Pass, Sampling
from keras_lbd.models.arguments import require
from keras_lbd.models.engine import fit_data, objective, replicas
from keras_lbd.models.engine.runner import NetworkRunner
from keras_lbd.models.engine.tracing import array_spec, batch_spec, trace_once
from keras_lbd.models.inference.batches import conform
from keras_lbd.models.inference.sampling import Sampler
from keras_lbd.models.likelihoods import LIKELIHOODS
from keras_lbd.models.likelihoods.base import Likelihood
from keras_lbd.models.steering import AUTO, SteeredWeight, softened_nlls
from keras_lbd.models.trainer import Trainer


@keras.saving.register_keras_serializable("keras_lbd")
class BayesianModel(Trainer):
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
        entropy_weight: How hard rates are pulled towards 0.5. The paper's objective has 1. With
            `"auto"`, the validation data raises it while the model is overconfident.
        num_examples: The size of the training set. `fit` counts it when it can.
        **kwargs: Keras's own arguments, such as `name` and `dtype`.

    Example:
        >>> hidden = [keras.layers.Dense(128, "relu"), LearnableBernoulliDropout()]
        >>> network = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
        >>> model = BayesianModel(network, likelihood="categorical")
        >>> model.compile(optimizer="adam", metrics=["accuracy"])
        >>> model.fit(x, y, epochs=30)
    """

    _DATA_TERM = "nll"
    _masks_per_row = 1
    _ADDS_LAYERS = False  # a subclass that does must build itself: Keras locks a built model

    def __init__(
        self,
        network: keras.Layer,
        likelihood: str | Likelihood = "categorical",
        *,
        estimator: str = "disarm",
        prior_std: float = DEFAULT_PRIOR_STD,
        entropy_weight: float | str = DEFAULT_ENTROPY_WEIGHT,
        num_examples: int | None = None,
        **kwargs: Any,
    ) -> None:
        require("network", network, isinstance(network, keras.Layer), "a Keras model")
        known = isinstance(likelihood, Likelihood) or likelihood in LIKELIHOODS
        require("likelihood", likelihood, known, f"one of {tuple(LIKELIHOODS)}")
        require("estimator", estimator, estimator in ESTIMATORS, f"one of {tuple(ESTIMATORS)}")
        require("prior_std", prior_std, prior_std > 0, "positive")
        is_weight = isinstance(entropy_weight, Real) and 0 <= float(entropy_weight) < math.inf
        is_weight |= entropy_weight == AUTO
        require("entropy_weight", entropy_weight, is_weight, "at least 0, or 'auto'")
        countable = isinstance(num_examples, Integral) and num_examples > 0
        require("num_examples", num_examples, num_examples is None or countable, "a count")
        super().__init__(num_examples, **kwargs)
        self.network = network
        self.likelihood = LIKELIHOODS[likelihood]() if isinstance(likelihood, str) else likelihood
        self.estimator = estimator
        self.prior_std = float(prior_std)
        self.entropy_weight = AUTO if entropy_weight == AUTO else float(entropy_weight)
        if entropy_weight == AUTO:
            self._steered = SteeredWeight(DEFAULT_ENTROPY_WEIGHT)
        self._nll_tracker = keras.metrics.Mean(name=self._DATA_TERM)
        self._kl_tracker = keras.metrics.Mean(name="kl")
        if is_transparent(network) and not self._ADDS_LAYERS:
            self.build(tree.map_structure(lambda x: x.shape, inputs_of(network)))

    def build(self, input_shape: Any) -> None:
        if hasattr(self, "_runner"):
            return
        if not self.network.built:
            self.network(tree.map_shape_structure(lambda s: keras.Input(s[1:]), input_shape))
        self._runner = NetworkRunner(self.network, input_shape)
        self._build_likelihood()
        warn_of_lost_masks(self._runner.graph)
        has_stock = any(isinstance(x, keras.layers.Dropout) for x in nested_layers(self.network))
        if has_stock and not dropout_layers(self.network):
            warnings.warn(
                "The network has only Keras's own Dropout, which neither learns nor is sampled, so "
                "it has no epistemic uncertainty. Use `LearnableBernoulliDropout` in its place.",
                stacklevel=2,
            )

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        forward = self._forward(inputs, training)
        prediction = self._prediction(forward)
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
        losses, surrogate = objective.data_terms(
            forward, self._nll_of(y, forward, training), ESTIMATORS[self.estimator], sample_weight
        )
        kl = self._kl() / self.num_examples
        rows = ops.shape(losses)[0]
        self._nll_tracker.update_state(losses)
        self._kl_tracker.update_state(kl, sample_weight=rows)
        nll = ops.sum(losses) / ops.maximum(ops.cast(rows, "float32"), 1)  # a replica may get none
        return replicas.replica_share(nll + kl + objective.total_penalty(self) + surrogate, rows)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if self.likelihood.ignore_label is not None:
            y, labelled = self.likelihood.labelled(y, y_pred)
            sample_weight = objective.weighted(labelled, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "network": keras.saving.serialize_keras_object(self.network),
            "likelihood": keras.saving.serialize_keras_object(self.likelihood),
            "estimator": self.estimator,
            "prior_std": self.prior_std if self.prior_std < math.inf else None,  # JSON has no inf
            "entropy_weight": self.entropy_weight,
            "num_examples": self.num_examples,
            "counts_examples": self._counts_examples,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        counts_examples = config.pop("counts_examples")
        config["prior_std"] = config["prior_std"] or math.inf
        for name in ("network", "likelihood"):
            config[name] = keras.saving.deserialize_keras_object(config[name])
        model = super().from_config(config)
        model._counts_examples = counts_examples
        return model

    def _forward(self, x: Any, training: bool) -> objective.Forward:
        if not training:
            return objective.unmasked_pass(self._runner, x)
        estimator = ESTIMATORS[self.estimator]
        return objective.training_pass(
            self._runner, self.network, estimator, x, self._masks_per_row
        )

    def _prediction(self, forward: objective.Forward) -> Tensor:
        return self.likelihood.mean(forward.outputs)

    def _nll_of(
        self, y: Any, forward: objective.Forward, training: bool
    ) -> Callable[[Tensor], Tensor]:
        """The batch's losses as a function of the network's outputs, which both passes use."""
        return partial(self.likelihood.nll, ops.convert_to_tensor(y))

    def _kl(self) -> Tensor:
        weight: Any = self.entropy_weight if self._steered is None else self._steered.value()
        return graph_kl(self._runner.graph, self.prior_std, weight)

    def _softened_nlls(self, x: Any, y: np.ndarray, seed: int, aim: float) -> np.ndarray:
        def measure(rows: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensor:
            (sampler,) = self._samplers(rows[0])
            return softened_nlls(partial(sampler.draw, seed), self.likelihood, rows[1], aim)

        specs = self._input_specs()
        if (name := f"steering on {y.dtype}") not in self._plain.traced:
            self._plain.traced[name] = trace_once(measure, (specs, array_spec(y)))
        nlls = self._plain.traced[name]((conform(x, specs), y), 1, seed, self.calibration.scales())
        return ops.convert_to_numpy(nlls)

    def _input_specs(self) -> Any:
        return tree.map_structure(batch_spec, self._runner.graph.inputs)

    def _samplers(self, features: Any) -> list[Sampler]:
        with Pass():
            finish = self._runner.prepare(
                features, False, lambda layer: layer.samples_at_prediction
            )

        def sample(seed: Tensor, index: Tensor) -> Tensor:
            with Sampling(seed, index):
                return finish()

        return [Sampler(self.likelihood, sample, finish.unmasked)]

    def _build_likelihood(self) -> None:
        if not self.likelihood.built:  # as it is when loaded from a file
            self.likelihood.build(self._runner.output.shape)
        squash, kind = self._runner.squash, self.likelihood.kind
        if self.likelihood.squash is None:
            self._runner.keep_final_activation()  # a regressor may well squash its prediction
        elif squash not in (None, self.likelihood.squash):
            raise ValueError(
                f"The network's {self.likelihood.width} output(s) end in a {squash}, which does "
                f"not suit the {kind!r} likelihood. Remove the activation, or use "
                "'categorical' for one class out of several and 'bernoulli' for yes-or-no outputs."
            )
