"""The zoo's recommender: a multinomial VAE that learns one dropout rate for each item."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.arguments import require
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES, Sampler
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.likelihoods.categorical import Multinomial
from keras_lbd.models.predictor import Batch
from keras_lbd.models.zoo.autoencoder import (
    Autoencoder,
    AutoencoderPredictor,
    Posterior,
    dense_decoder,
)
from keras_lbd.models.zoo.blocks import Activation, dense

MAX_RECOMMENDED = 100


def recommender(
    num_items: int,
    latent: int = 200,
    *,
    hidden: Sequence[int] = (600,),
    activation: Activation = "tanh",
    dropout: str = "lbd",
    rate: float = 0.5,
    l2: float = 0.0,
    masks: int = 3,
    beta: float = 0.25,
    warm_up_steps: int = 0,
    estimator: str = "disarm",
    prior_std: float = math.inf,
    entropy_weight: float = 0.3,
    num_examples: int | None = None,
    **kwargs: Any,
) -> "Recommender":
    """Builds a recommender, which trains on users by items, dense or as a SciPy sparse array.

    The other arguments are as in `vae`. With `dropout="standard"` it is Mult-VAE (Liang et
    al., 2018).

    Args:
        num_items: The size of the catalogue.
        latent: The number of latent units.
        entropy_weight: Holds the rates near 0.5. Training loss rewards removing input noise, so
            with 0 they fall, and rankings get worse.

    Returns:
        An uncompiled model from interactions to item probabilities, both `(users, num_items)`.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import recommender
        >>> x = (np.random.default_rng(0).random((32, 20)) < 0.2).astype("float32")
        >>> model = recommender(num_items=20, latent=2, hidden=(8,))
        >>> model.compile(optimizer="adam", jit_compile=False)  # XLA pays off in longer fits
        >>> history = model.fit(x, epochs=2, verbose=0)
        >>> model.predict_distribution(x[:5]).mean.shape
        (5, 20)
    """
    require("num_items", num_items, num_items >= 2, "at least 2")
    decoder = dense_decoder(latent, hidden, num_items, activation, l2)
    stack = [
        keras.Input((num_items,)),
        keras.layers.UnitNormalization(),
        make_dropout(dropout, rate, name="item_dropout"),
        *(dense(width, activation, l2, f"dense_{i}") for i, width in enumerate(hidden, start=1)),
        dense(2 * latent, None, l2, "posterior"),
    ]
    kwargs.update(masks=masks, beta=beta, warm_up_steps=warm_up_steps, estimator=estimator)
    kwargs.update(prior_std=prior_std, entropy_weight=entropy_weight, num_examples=num_examples)
    return Recommender(
        keras.Sequential(stack, name="encoder"), Multinomial(), decoder=decoder, **kwargs
    )


class RecommenderPredictor(AutoencoderPredictor):
    """Predicts the item that a user will pick next."""

    def samplers(self, features: Any) -> list[Sampler]:
        (encoder,) = super().samplers(features)

        def draw(seed: Tensor, index: Tensor) -> Tensor:
            return self.model.decoder_outputs(Posterior.of(encoder.draw(seed, index)).means)

        return [replace(encoder, draw=draw)]

    def summarise(self, batch: Batch, samples: Tensor, seed: Tensor, scales: Tensor) -> Tensors:
        return super().summarise(batch, samples if self.model.is_mixture else 1, seed, scales)

    def top_unseen_step(
        self, x: Any, samples: Tensor, seed: Tensor, scales: Tensor
    ) -> dict[str, Any]:
        return top_unseen(self.predict_step(x, samples, seed, scales)["mean"], x)

    def export_summary(self, batch: Batch, summary: Tensors, scales: Any) -> Tensors:
        outputs = super().export_summary(batch, summary, scales)
        outputs |= top_unseen(outputs["mean"], batch.features)
        if ids := self.metadata.get("items"):
            import tensorflow as tf  # for its strings; only an export gets here

            outputs["top_item_ids"] = tf.gather(["", *ids], outputs["top_items"] + 1)
        return outputs


@keras.saving.register_keras_serializable("keras_lbd")
class Recommender(Autoencoder):
    """A multinomial VAE. `predict_distribution` gives the probabilities of a user's next item."""

    _PREDICTOR_CLASS = RecommenderPredictor
    predictor: RecommenderPredictor

    def recommend(
        self, x: Any, top: int = 10, samples: int = DEFAULT_SAMPLES, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each user's best unseen items, best first, and their probabilities.

        Args:
            x: The users' interactions, dense or as a SciPy sparse array; `(users, items)`.
            top: The number of items for each user, from 1 to 100.
            samples: The number of networks to sample.
            seed: The same seed gives the same networks.

        Returns:
            The items, as column indices of `x`, and their probabilities. Both are `(users, top)`,
            or narrower if the catalogue is. A user with too few unseen items gets -1 for the rest.

        Example:
            >>> from keras_lbd.models import recommender
            >>> model = recommender(num_items=4, latent=2, hidden=(8,))
            >>> items, probabilities = model.recommend([[1, 1, 0, 1]], top=2)
            >>> items.tolist()
            [[2, -1]]
        """
        require("top", top, 1 <= top <= MAX_RECOMMENDED, f"from 1 to {MAX_RECOMMENDED}")
        found = self.predictor.run(self.predictor.top_unseen_step, x, samples, seed)
        return found["top_items"][:, :top], found["top_scores"][:, :top]


def top_unseen(scores: Tensor, seen: Tensor) -> Tensors:
    """Returns the best items that are 0 in `seen`, with their scores."""
    scores = ops.where(seen > 0, -math.inf, scores)
    best, items = ops.top_k(scores, min(MAX_RECOMMENDED, scores.shape[-1]))
    exists = best > -math.inf
    return {"top_items": ops.where(exists, items, -1), "top_scores": ops.where(exists, best, 0.0)}
