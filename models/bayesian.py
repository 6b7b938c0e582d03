"""The model that trains a network's weights and dropout rates together."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from keras_lbd.layers.consumers import warn_of_lost_masks
from keras_lbd.layers.estimators import ESTIMATORS
from keras_lbd.layers.graph import inputs_of, is_transparent
from keras_lbd.layers.kl import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD, graph_kl
from keras_lbd.layers.noise import Pass, Sampling, Tensor
from keras_lbd.models.arguments import require
from keras_lbd.models.calibrating import calibrate_network
from keras_lbd.models.engine import fit_data, objective, replicas
from keras_lbd.models.engine.advice import warn_of_unsampled_dropout
from keras_lbd.models.engine.batches import conform
from keras_lbd.models.engine.entropy_control import (
    AUTO,
    SteeredWeight,
    copy_course,
    steering_losses,
)
from keras_lbd.models.engine.outputs import attach_likelihood, for_each_output
from keras_lbd.models.engine.padding import apply_mask, kept_of, with_padding
from keras_lbd.models.engine.runner import NetworkRunner, is_sampled
from keras_lbd.models.engine.sampling import Sampler
from keras_lbd.models.engine.tracing import array_spec, batch_spec, trace_once
from keras_lbd.models.export.constant_masks import stack_with_constant_masks
from keras_lbd.models.likelihoods import Likelihoods, make_likelihood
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
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"`, `"heteroscedastic"`,
            `"student_t"`, `"negative_binomial"` or a `Likelihood` of your own. For several outputs,
            a dict of those by output name, or a list.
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
    _output_trackers: Sequence[keras.Metric] = ()
    _ADDS_LAYERS = False  # a subclass that does must build itself: Keras locks a built model

    def __init__(
        self,
        network: keras.Layer,
        likelihood: Likelihoods = "categorical",
        *,
        estimator: str = "disarm",
        prior_std: float = DEFAULT_PRIOR_STD,
        entropy_weight: float | str = DEFAULT_ENTROPY_WEIGHT,
        num_examples: int | None = None,
        **kwargs: Any,
    ) -> None:
        require("network", network, isinstance(network, keras.Layer), "a Keras model")
        require("estimator", estimator, estimator in ESTIMATORS, f"one of {tuple(ESTIMATORS)}")
        require("prior_std", prior_std, prior_std > 0, "positive")
        is_weight = isinstance(entropy_weight, Real) and 0 <= float(entropy_weight) < math.inf
        is_weight |= entropy_weight == AUTO
        require("entropy_weight", entropy_weight, is_weight, "at least 0, or 'auto'")
        countable = isinstance(num_examples, Integral) and num_examples > 0
        require("num_examples", num_examples, num_examples is None or countable, "a count")
        super().__init__(num_examples, **kwargs)
        self.network = network
        self.likelihood = make_likelihood(likelihood)
        self.estimator = estimator
        self.prior_std = float(prior_std)
        self.entropy_weight = AUTO if entropy_weight == AUTO else float(entropy_weight)
        if entropy_weight == AUTO:
            self._steered = SteeredWeight()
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
        if len(endings := self._runner.endings) > 1:
            self._output_trackers = [keras.metrics.Mean(name=f"{x.name}_nll") for x in endings]
        warn_of_lost_masks(self._runner.graph)
        warn_of_unsampled_dropout(self._runner.graph)

    def call(self, inputs: Any, training: bool = False) -> Any:
        forward = self._forward(inputs, training)
        prediction = self._prediction(forward)
        self._scratch.last_pass = tree.flatten(prediction)[0], forward
        return prediction

    def calibrate(self, x: Any, y: Any = None, level: float = 0.9) -> None:
        """Fits the model's uncertainty to rows that it was not trained on, in place.

        It fits the temperature or the scales, the conformal scores and the novelty threshold.
        They are saved and exported with the model, until it is fitted again. If the last `fit` had
        an `MlflowLogger`, its run gets the calibrated model, ready to serve.

        Args:
            x: Arrays, or a finite data set of `(x, y)` batches. A few hundred rows will do.
            y: The targets, if `x` is arrays.
            level: The share of new targets that the sets or intervals should hold.

        Example:
            >>> model.calibrate(x_held_out, y_held_out, level=0.9)
            >>> result = model.predict_distribution(x_new)
            >>> result.interval(0.9), result.unfamiliar
        """
        calibrate_network(self, x, y, level)
        for callback in self._scratch.listeners:
            callback.on_calibrated(self)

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
        last_pass = self._scratch.last_pass
        if last_pass is None or last_pass[0] is not tree.flatten(y_pred)[0]:
            self(x, training=training)
        (_, forward), self._scratch.last_pass = self._scratch.last_pass, None
        terms = objective.data_terms(
            forward,
            self._nll_of(y, forward, training),
            ESTIMATORS[self.estimator],
            for_each_output(sample_weight, self._runner.endings),
            for_each_output(self._scratch.loss_weights, self._runner.endings, 1.0),
        )
        kl, rows = self._kl() / self.num_examples, ops.sum(terms.counts)
        self._nll_tracker.update_state(terms.losses, sample_weight=terms.counts)
        self._kl_tracker.update_state(kl, sample_weight=rows)
        for tracker, losses in zip(self._output_trackers, terms.by_output, strict=False):
            tracker.update_state(losses, sample_weight=terms.counts)
        nll = ops.sum(terms.losses) / ops.maximum(rows, 1)  # a replica may get none
        loss = nll + kl + objective.total_penalty(self) + terms.surrogate
        return replicas.replica_share(objective.after_the_twin(loss, terms.surrogate), rows)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        runner, targets = self._runner, self.likelihood.split(y)
        weights = for_each_output(sample_weight, runner.endings)
        predictions = runner.by_ending(y_pred)
        for index, part in enumerate(self.likelihood.parts()):
            kept = kept_of(predictions[index])
            if kept is not None:
                targets[index] = apply_mask(targets[index], kept)
                weights[index] = objective.weighted(ops.cast(kept, "float32"), weights[index])
            if part.ignore_label is not None:
                targets[index], labelled = part.labelled(targets[index], predictions[index])
                weights[index] = objective.weighted(labelled, weights[index])
        y, sample_weight = map(runner.as_the_network_gives, (targets, weights))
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

    def _prediction(self, forward: objective.Forward) -> Any:
        each = zip(
            self.likelihood.parts(), tree.flatten(forward.outputs), forward.kept, strict=True
        )
        means = [with_padding(part.mean(outputs), kept) for part, outputs, kept in each]
        return self._runner.as_the_network_gives(means)

    def _nll_of(self, y: Any, forward: objective.Forward, training: bool) -> Callable[[Any], Any]:
        """The batch's losses as a function of the network's outputs, which both passes use."""
        targets = map(
            apply_mask, map(ops.convert_to_tensor, self.likelihood.split(y)), forward.kept
        )
        nlls = [partial(x.nll, y) for x, y in zip(self.likelihood.parts(), targets, strict=True)]
        return lambda outputs: [nll(x) for nll, x in zip(nlls, tree.flatten(outputs), strict=True)]

    def _kl(self) -> Tensor:
        weight: Any = self.entropy_weight if self._steered is None else self._steered.value()
        return graph_kl(self._runner.graph, self.prior_std, weight)

    def _softened_nlls(self, x: Any, y: Any, seed: int, aim: float) -> np.ndarray:
        def measure(rows: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensor:
            (sampler,) = self._samplers(rows[0])
            return steering_losses(sampler, seed, rows[1], aim)

        specs, targets = self._input_specs(), tuple(self.likelihood.split(y))
        target_specs = tuple(map(array_spec, targets))
        if (name := f"steering on {target_specs}") not in self._plain.traced:
            self._plain.traced[name] = trace_once(measure, (specs, target_specs), ())
        nlls = self._plain.traced[name]((conform(x, specs), targets), 1, seed, ())
        return ops.convert_to_numpy(nlls)

    def _input_specs(self) -> Any:
        return tree.map_structure(batch_spec, self._runner.graph.inputs)

    def _samplers(self, features: Any) -> list[Sampler]:
        with Pass():
            finish = self._runner.prepare(features, False, is_sampled)
        keeps = {layer: layer.keep_probability() for layer in self._runner.graph.training_masks()}

        def sample(seed: Tensor, index: Tensor) -> Tensor:
            with Sampling(seed, index, keeps):
                return finish()

        ways = finish.moments, partial(stack_with_constant_masks, finish)
        return [
            Sampler(self.likelihood, sample, finish.unmasked, finish.kept, *ways, finish.widest)
        ]

    def _one_pass_obstacle(self) -> str | None:
        return self._runner.one_pass_obstacle()

    def _values_per_sample(self) -> int:
        shapes = (ending.output.shape[1:] for ending in self._runner.endings)
        sizes = (math.prod(size or 1 for size in shape) for shape in shapes)
        return self.likelihood.keeps_samples * sum(sizes)

    def _build_likelihood(self) -> None:
        attach_likelihood(self._runner, self.likelihood)


def like(model: BayesianModel, network: keras.Layer, likelihood: Any = None) -> BayesianModel:
    """Gives a model of another network, with this one's settings and likelihood."""
    names = ("estimator", "prior_std", "entropy_weight", "num_examples")
    settings = {name: getattr(model, name) for name in names}
    return copy_course(model, BayesianModel(network, likelihood or model.likelihood, **settings))
