"""The zoo's variational autoencoder."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_lbd.layers.dropout import to_normal
from keras_lbd.layers.noise import SEED_DTYPE, Tensor, portable_uniform
from keras_lbd.models.arguments import require
from keras_lbd.models.backend import backend
from keras_lbd.models.encoders import Encoder, Endpoints, encoder_config, with_encoder
from keras_lbd.models.engine.objective import Forward
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.likelihoods.bernoulli import Pixels
from keras_lbd.models.likelihoods.measurements import Measurements
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictions import VaePrediction, as_fields
from keras_lbd.models.predictor import Batch, ClassNames
from keras_lbd.models.zoo.autoencoder import (
    Autoencoder,
    AutoencoderPredictor,
    Posterior,
    dense_decoder,
)
from keras_lbd.models.zoo.blocks import Activation, Scaling, as_shape, dense, dense_body

Decoded = np.ndarray | dict[str, np.ndarray]  # rows, or a table's columns

_MAX_COMPONENTS = 50


def vae(
    input_shape: int | Sequence[int],
    latent: int = 32,
    *,
    likelihood: str | Measurements = "bernoulli",
    max_value: float = 1.0,
    hidden: Sequence[int] = (256, 256),
    activation: Activation = "silu",
    dropout: str = "lbd",
    rate: float = 0.05,
    input_rate: float = 0.0,
    l2: float = 0.0,
    standardise: Scaling | None = None,
    masks: int = 3,
    importance_weighted: bool = False,
    beta: float = 1.0,
    warm_up_steps: int = 0,
    estimator: str = "disarm",
    prior_std: float = math.inf,
    entropy_weight: float = 0.02,
    num_examples: int | None = None,
    **kwargs: Any,
) -> "Vae":
    """Builds a VAE whose posterior is a mixture over the encoder's masks.

    With `dropout="none"` it is the plain VAE. The other arguments are as in `mlp_classifier`.

    Args:
        input_shape: The shape of one example.
        latent: The number of latent units.
        likelihood: `"bernoulli"` for pixels, which training binarises afresh at every step, or
            `"gaussian"` for any numbers.
        max_value: For `"bernoulli"`, the value of a pixel that is fully on.
        entropy_weight: Keeps the rates from falling to 0, where this is the plain VAE again.
        masks: How many masks each training row gets.
        importance_weighted: Whether to train on the tighter bound that weighs those draws.
        beta: The weight of the latent KL term.
        warm_up_steps: Over how many training steps that weight rises from 0.

    Returns:
        An uncompiled model that reconstructs `(rows, *input_shape)`, and trains without targets.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import vae
        >>> images = np.random.default_rng(0).random((32, 4, 4))
        >>> model = vae((4, 4), latent=2, hidden=(8,))
        >>> model.compile(optimizer="adam", jit_compile=False)  # XLA pays off in longer fits
        >>> history = model.fit(images, epochs=2, verbose=0)
        >>> model.anomaly_score(images[:5]).shape
        (5,)
    """
    shape = as_shape(input_shape)
    observations: Any = likelihood
    if likelihood == "bernoulli":
        observations, standardise = Pixels(max_value), standardise or (0.0, max_value)
    elif likelihood == "gaussian":
        shift, scale = (
            np.broadcast_to(x, shape) if np.ndim(x) else x for x in standardise or (0, 1)
        )
        observations = Measurements(shift, scale)
    known = isinstance(observations, Pixels | Measurements)
    require("likelihood", likelihood, known, "'bernoulli' or 'gaussian'")
    decoder = dense_decoder(latent, hidden, math.prod(shape), activation, l2)
    stack = dense_body(shape, standardise, hidden, activation, l2, dropout, rate, input_rate)
    small = keras.initializers.VarianceScaling(0.1)  # so that the first posteriors are the prior
    stack.append(dense(2 * latent, None, l2, "posterior", initializer=small))
    kwargs.update(importance_weighted=importance_weighted)
    kwargs.update(masks=masks, beta=beta, warm_up_steps=warm_up_steps, estimator=estimator)
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    return Vae(keras.Sequential(stack, name="encoder"), observations, decoder=decoder, **kwargs)


class VaePredictor(AutoencoderPredictor):
    """Reconstructs rows and scores how unusual they are."""

    scores_anomalies = True

    def drift_outputs(self, points: np.ndarray, class_names: ClassNames) -> dict[str, np.ndarray]:
        return {"anomaly_score": points[:, 0]}

    def run(self, step: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.likelihood, Pixels) and isinstance(x, np.ndarray):
            self.likelihood.check_scale(x)
        return super().run(step, x, *args, **kwargs)

    def encode(self, x: Any) -> Tensor:
        return self.model.encoder.encode(x) if self.model.encoder else ops.cast(x, "float32")

    def _sampled_posterior(self, batch: Batch, samples: Tensor, seed: Tensor) -> Posterior:
        smaller = ops.minimum if ops.is_tensor(samples) else min  # JAX needs a plain count
        components = smaller(samples, _MAX_COMPONENTS if self.model.is_mixture else 1)
        return Posterior.of(batch.samplers.first.stack(components, seed))

    def latent_step(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensor:
        return self._sampled_posterior(self.prepare(x), samples, seed).moments()[0]

    def anomaly_step(self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensor:
        return self.summarise(self.prepare(x), samples, seed, scales)["anomaly_score"]

    def summarise(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        """Estimates `log p(x)` by importance sampling. All rows share the noise and the masks."""
        posterior = self._sampled_posterior(batch, samples, seed)
        x = ops.reshape(batch.features, (-1, self.likelihood.width))
        components = ops.shape(posterior.means)[0]
        draws = (samples + components - 1) // components * components  # as many from each

        def one(index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # Masks count upwards from the seed, so this noise counts downwards.
            key = ops.stack(
                [ops.cast(seed, SEED_DTYPE), ops.bitwise_invert(ops.cast(index, SEED_DTYPE))]
            )
            noise = to_normal(portable_uniform((posterior.means.shape[-1],), key))
            mask = index % components
            z = posterior.means[mask] + ops.exp(posterior.log_stds[mask]) * noise
            outputs = self.model.decoder_outputs(z)
            log_weight = -self.likelihood.nll(x, outputs) - posterior.log_ratio(z[None])[0]
            return log_weight, log_weight, self.likelihood.mean(outputs)

        def add(index: Tensor, sums: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            new = one(index)
            return ops.logaddexp(sums[0], new[0]), sums[1] + new[1], sums[2] + new[2]

        log_total, total_logs, total_mean = ops.fori_loop(1, draws, add, one(0))
        count, (latent, latent_std) = ops.cast(draws, "float32"), posterior.moments()
        nll = ops.log(count) - log_total
        return {
            "mean": self.model.in_input_shape(total_mean / count),
            "anomaly_score": nll + ops.sum(self._outlier_penalty(x), axis=1),
            "_nll": nll,
            "bound": total_logs / count,
            "latent": latent,
            "latent_std": latent_std,
        }

    def sample_predictions(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Any) -> Any:
        """Decodes the posterior's mean under each mask."""

        def one(index: Tensor) -> Tensor:
            outputs = batch.samplers.first.draw(seed, index)
            return self.model.expected_rows(Posterior.of(outputs).means)

        return ops.moveaxis(backend.stack_map(one, samples, 1), 0, 1)

    def feature_errors(self, batch: Batch) -> Tensor | None:
        if batch.table is None or not isinstance(self.likelihood, Measurements):
            return None
        centre = Posterior.of(batch.samplers.first.prefix.unmasked()[0]).means
        return self.likelihood.feature_errors(
            batch.features, self.model.decoder_outputs(centre)
        ) + self._outlier_penalty(batch.features)

    def _outlier_penalty(self, x: Tensor) -> Tensor:
        """Returns what each feature adds to the anomaly score by being far from its mean."""
        if not (self.model.extreme_weight and isinstance(self.likelihood, Measurements)):
            return ops.zeros_like(x[:, :1])
        standard = self.likelihood.standardise(x)
        return ops.where(
            self.likelihood.indicators, 0.0, self.model.extreme_weight * standard**2 / 2
        )

    def endpoints(self) -> Endpoints:
        def decode(latent: Tensor) -> Tensors:
            return {"mean": self.model.expected_rows(latent)}

        spec = backend.spec(self.model.decoder.input_shape, "float32", "latent")
        return super().endpoints() | {"decode": (decode, spec)}

    def result(self, summary: dict[str, Any], calibration: Calibration) -> VaePrediction:
        return VaePrediction(**as_fields(summary))


@keras.saving.register_keras_serializable("keras_lbd")
class Vae(Autoencoder):
    """A variational autoencoder with dropout in its encoder network. `vae` builds one.

    Args:
        encoder: Converts raw rows, such as a table's columns, to features and back.
        extreme_weight: The weight, in the anomaly score, of the squared standardised values. A VAE
            alone finds extreme rows likely if they follow the usual correlations.
    """

    _PREDICTOR_CLASS = VaePredictor
    predictor: VaePredictor

    def __init__(
        self, *args: Any, encoder: Encoder | None = None, extreme_weight: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.encoder, self.extreme_weight = encoder, extreme_weight

    def encode(self, x: Any, samples: int = DEFAULT_SAMPLES, seed: int = 0) -> np.ndarray:
        """Returns each row's latent code: its posterior mean, averaged over sampled masks.

        Args:
            x: The rows; `(rows, *input_shape)`.
            samples: The number of masks to sample.
            seed: The same seed gives the same masks.

        Returns:
            An array of the shape `(rows, latent)`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import vae
            >>> vae(6, latent=2, hidden=(8,)).encode(np.ones((5, 6))).shape
            (5, 2)
        """
        return self.predictor.run(self.predictor.latent_step, x, samples, seed)

    def decode(self, z: ArrayLike) -> Decoded:
        """Returns the expected row for each point of the latent space.

        Args:
            z: The latent codes; `(rows, latent)`.

        Returns:
            An array of the shape `(rows, *input_shape)`, or for a table a dict of columns.

        Example:
            >>> from keras_lbd.models import vae
            >>> vae((4, 4), latent=2, hidden=(8,)).decode([[0.0, 1.0]]).shape
            (1, 4, 4)
        """
        z, latent = np.asarray(z, "float32"), self.decoder.input_shape[-1]
        require("z", z.shape, z.shape[1:] == (latent,), f"of the shape (rows, {latent})")
        rows = ops.convert_to_numpy(self.expected_rows(z))
        return self.encoder.decode(rows) if self.encoder else rows

    def generate(self, rows: int = 16, seed: int = 0) -> Decoded:
        """Returns new rows, decoded from points that are drawn from the prior.

        Args:
            rows: The number of rows.
            seed: The same seed gives the same rows.

        Returns:
            An array of the shape `(rows, *input_shape)`, or for a table a dict of columns.

        Example:
            >>> from keras_lbd.models import vae
            >>> vae((4, 4), latent=2, hidden=(8,)).generate(3, seed=0).shape
            (3, 4, 4)
        """
        latent = self.decoder.input_shape[-1]
        return self.decode(np.random.default_rng(seed).normal(size=(rows, latent)))

    def anomaly_score(self, x: Any, samples: int = DEFAULT_SAMPLES, seed: int = 0) -> np.ndarray:
        """Estimates `-log p(x)` for each row, in nats. Higher is more unusual.

        Args:
            x: The rows; `(rows, *input_shape)`.
            samples: The number of importance samples.
            seed: The same seed gives the same samples.

        Returns:
            An array of the shape `(rows,)`.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import vae
            >>> model = vae(3, latent=2, likelihood="gaussian", hidden=(8,))
            >>> usual, far = model.anomaly_score(np.array([[0.0, 0, 0], [50, -50, 50]]))
            >>> bool(usual < far)
            True
        """
        return self.predictor.run(self.predictor.anomaly_step, x, samples, seed)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not training and isinstance(self.likelihood, Pixels):
            # The prediction was of the grey pixels, but the loss must be like training's.
            x, y_pred = self._binarised(self.predictor.encode(x), training), None
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def get_config(self) -> dict[str, Any]:
        settings = {"extreme_weight": self.extreme_weight} | encoder_config(self.encoder)
        return super().get_config() | settings

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(with_encoder(config))

    def _forward(self, x: Any, training: bool) -> Forward:
        x = self.predictor.encode(x)
        return super()._forward(self._binarised(x, training) if training else x, training)

    def _binarised(self, x: Tensor, training: bool) -> Tensor:
        if not isinstance(self.likelihood, Pixels):
            return x
        return self.likelihood.binarised(x, self._training_state.noise(x, training, stream=1))
