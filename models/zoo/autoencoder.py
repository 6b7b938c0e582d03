"""Trains an encoder with dropout, and its decoder, on the semi-implicit bound."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from scipy.sparse import issparse

from keras_lbd.layers.dropout import to_normal
from keras_lbd.layers.graph import Graph, dropout_layers
from keras_lbd.layers.kl import graph_kl
from keras_lbd.layers.noise import Tensor, uniform
from keras_lbd.models.arguments import require
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine import data
from keras_lbd.models.engine.entropy_control import AUTO
from keras_lbd.models.engine.objective import Forward
from keras_lbd.models.likelihoods.base import BaseLikelihood
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.zoo.blocks import Activation, dense

_LOG_STD_BOUND = 8.0


@dataclass(frozen=True)
class Posterior:
    """The posterior, an equal mixture of Gaussians. Both fields are `(masks, rows, latent)`."""

    means: Tensor
    log_stds: Tensor

    @classmethod
    def of(cls, outputs: Tensor) -> Self:
        """Reads the encoder's outputs: all the means, then all the log standard deviations."""
        means, free = ops.split(outputs, 2, axis=-1)
        return cls(means, _LOG_STD_BOUND * ops.tanh(free / _LOG_STD_BOUND))

    def log_ratio(self, z: Tensor) -> Tensor:
        """Returns `log q(z | x) - log p(z)` for `z` of the shape `(draws, rows, latent)`."""
        errors = (z[:, None] - self.means) * ops.exp(-self.log_stds)
        components = -ops.sum(ops.square(errors) / 2 + self.log_stds, axis=-1)
        masks = ops.cast(ops.shape(self.means)[0], "float32")
        return ops.logsumexp(components, axis=1) - ops.log(masks) + ops.sum(ops.square(z), -1) / 2

    def moments(self) -> tuple[Tensor, Tensor]:
        """Returns the mixture's mean and standard deviation."""
        variance = ops.var(self.means, axis=0) + ops.mean(ops.exp(2 * self.log_stds), axis=0)
        return ops.mean(self.means, axis=0), ops.sqrt(variance)


class AutoencoderPredictor(Predictor):
    """The base class of the VAE's and the recommender's predictors."""

    def one_pass_obstacle(self) -> str | None:
        return "an autoencoder's latent units"


class Autoencoder(BayesianModel):
    """The base class of the VAE and the recommender.

    With K masks `m_k` for a row, and `z_k ~ q(z | x, m_k)`, the row's loss is

        mean_k [ -log p(x | z_k) + beta * (log mean_j q(z_k | x, m_j) - log p(z_k)) ]

    which is reported as `negative_bound`, and its second part, without beta, as `latent_kl`.
    `fit` needs no targets. Calling the model decodes the posterior's mean.

    Args:
        network: The encoder. It returns each latent unit's mean, then each one's log spread.
        likelihood: The likelihood of a flattened row, given the decoder's outputs.
        decoder: A model from latent units to one output for each of a row's values.
        masks: K. It is 1, the ordinary bound, if no masks are sampled at prediction.
        importance_weighted: Whether the loss is `-log mean_k exp(-[...])` instead: the tighter
            bound of Burda et al. (2016), from the same draws.
        beta: The weight of the latent KL term.
        warm_up_steps: Over how many training steps that weight rises from 0.
        entropy_weight: The weight of each mask's Bernoulli KL towards rate 0.5. The masks are a
            row's latent variables, so that term is not divided by `num_examples`.
        prior_std: As in `BayesianModel`, but by default the weights have no prior.
    """

    _LOSS_METRIC_NAME = "negative_bound"
    _BUILDS_ITSELF = True

    def __init__(
        self,
        network: keras.Layer,
        likelihood: BaseLikelihood,
        *,
        decoder: keras.Model,
        masks: int = 3,
        importance_weighted: bool = False,
        beta: float = 1.0,
        warm_up_steps: int = 0,
        prior_std: float = math.inf,
        **kwargs: Any,
    ) -> None:
        require("masks", masks, isinstance(masks, Integral) and masks >= 1, "a count")
        weight = kwargs.get("entropy_weight")
        require("entropy_weight", weight, weight != AUTO, "a number for an autoencoder")
        require("beta", beta, 0 <= beta < math.inf, "at least 0")
        require("warm_up_steps", warm_up_steps, warm_up_steps >= 0, "at least 0")
        super().__init__(network, likelihood, prior_std=prior_std, **kwargs)
        self.decoder = decoder
        self.is_mixture = any(layer.samples_at_prediction for layer in dropout_layers(network))
        self.masks = self._masks_per_row = int(masks) if self.is_mixture else 1
        self.importance_weighted = bool(importance_weighted)
        self.beta, self.warm_up_steps = float(beta), int(warm_up_steps)
        self._training_state = _TrainingState()
        if network.built:  # Keras builds it later when it loads a file
            self.build(network.input_shape)

    @property
    def output_shape(self) -> Any:
        """The shape of the reconstruction, which is that of the inputs."""
        return self.input_shape

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, x if y is None else y, y_pred, sample_weight)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as `BayesianModel.fit` does, but needs no targets, even in `validation_data`."""
        if hasattr(kwargs.get("validation_data"), "shape"):
            kwargs["validation_data"] = kwargs["validation_data"], None
        return super().fit(x, y, *args, **kwargs)

    def calibrate(
        self, x: Any, y: Any = None, level: float = 0.9, *, per_class: bool = False
    ) -> None:
        """Refuses, since there is no target to calibrate on."""
        raise ValueError(
            "`calibrate` is for classifiers and regressors. For a VAE with a novelty threshold, "
            'use `keras_lbd.train(x, model="vae")`.'
        )

    def get_config(self) -> dict[str, Any]:
        names = ("masks", "importance_weighted", "beta", "warm_up_steps")
        settings = {name: getattr(self, name) for name in names}
        decoder = keras.saving.serialize_keras_object(self.decoder)
        return super().get_config() | settings | {"decoder": decoder}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        decoder = keras.saving.deserialize_keras_object(config["decoder"])
        return super().from_config(config | {"decoder": decoder})

    def _build_likelihood(self) -> None:
        if not self.decoder.built:
            self.decoder.build((None, self.runner.graph.outputs[0].shape[-1] // 2))
        self._decoder_graph = Graph(self.decoder)
        if not self.likelihood.built:
            self.likelihood.build(self.decoder.output_shape)

    def _check_arrays(self, x: Any, y: Any, padding_masks: Sequence[Any]) -> None:
        values = x.tocsr().data if issparse(x) else np.asarray(x)
        data.check_finite("x", values)
        self.likelihood.check_targets(values)

    def _forward(self, x: Any, training: bool) -> Forward:
        x = ops.cast(ops.convert_to_tensor(x, sparse=False), "float32")
        return super()._forward(x, training)

    def _prediction(self, forward: Forward) -> Tensor:
        return self.expected_rows(self._posterior(forward).means[0])

    def _nll_of(self, y: Any, forward: Forward, training: bool) -> Callable[[Tensor], Tensor]:
        x = ops.reshape(forward.inputs, (1, -1, self.likelihood.width))
        # Drawn once, so that the antithetic pass differs in nothing but its masks.
        noise = to_normal(self._training_state.noise(self._posterior(forward).means, training))
        beta = self.beta * (
            self._training_state.advance_warm_up(self.warm_up_steps) if training else 1.0
        )

        def losses(outputs: Tensor) -> Tensor:
            posterior = self._posterior(forward, outputs)
            z = posterior.means + ops.exp(posterior.log_stds) * noise
            log_ratios = posterior.log_ratio(z)
            if outputs is forward.outputs:
                self._training_state.latent_kl.update_state(ops.mean(log_ratios, axis=0))
            each = self.likelihood.nll(x, self.decoder_outputs(z)) + beta * log_ratios
            if self.importance_weighted:
                return math.log(forward.copies) - ops.logsumexp(-each, axis=0)
            return ops.mean(each, axis=0)

        return losses

    def _kl(self) -> Tensor:
        of_masks = float(self.entropy_weight) * (self.num_examples or 1)
        encoder = graph_kl(self.runner.graph, self.prior_std, of_masks)
        return encoder + graph_kl(self._decoder_graph, self.prior_std, 0.0)

    def _posterior(self, forward: Forward, outputs: Tensor | None = None) -> Posterior:
        outputs = forward.outputs if outputs is None else outputs
        return Posterior.of(ops.reshape(outputs, (forward.copies, -1, outputs.shape[-1])))

    def decoder_outputs(self, z: Tensor) -> Tensor:
        """Returns the decoder's raw outputs for `(rows, latent)` codes, or several draws."""
        outputs = ops.cast(self.decoder(ops.reshape(z, (-1, z.shape[-1]))), "float32")
        return ops.reshape(outputs, (*ops.shape(z)[:-1], self.likelihood.width))

    def expected_rows(self, z: Tensor) -> Tensor:
        """Returns the mean reconstruction of each latent code, in the shape of the inputs."""
        return self.in_input_shape(self.likelihood.mean(self.decoder_outputs(z)))

    def in_input_shape(self, rows: Tensor) -> Tensor:
        """Reshapes flat rows to the shape of the inputs."""
        return ops.reshape(rows, (-1, *self.runner.graph.inputs.shape[1:]))


class _TrainingState(keras.layers.Layer):
    """Holds the seed of the latent noise, the step count, and the latent KL term's metric."""

    def __init__(self) -> None:
        super().__init__(name="training_state")
        self.seed_generator = keras.random.SeedGenerator()
        self.latent_kl = keras.metrics.Mean(name="latent_kl")
        self.steps = self.add_weight(
            (), "zeros", "float32", trainable=False, autocast=False,
            aggregation="only_first_replica", name="steps",
        )  # fmt: skip
        self.built = True

    def noise(self, like: Tensor, training: bool, stream: int = 0) -> Tensor:
        """Returns uniform noise. In validation it is fixed, so that epochs can be compared."""
        seed = self.seed_generator.next() if training else ops.array([0, stream])
        return uniform(ops.shape(like), seed)

    def advance_warm_up(self, warm_up_steps: int) -> Tensor:
        """Counts a step, and returns the share of the warm-up that is then done."""
        steps = self.steps + 1
        self.steps.assign(steps)
        return ops.minimum(steps / max(warm_up_steps, 1), 1.0)


def dense_decoder(
    latent: int, hidden: Sequence[int], outputs: int, activation: Activation, l2: float
) -> keras.Model:
    """Returns the decoder that mirrors an encoder with those `hidden` widths."""
    require("latent", latent, latent >= 1, "at least 1")
    widths = enumerate(reversed(hidden), start=1)
    stack = [dense(width, activation, l2, f"decoder_{number}") for number, width in widths]
    output = dense(outputs, None, l2, "output")
    return keras.Sequential([keras.Input((latent,)), *stack, output], name="decoder")
