"""The zoo's recommender: a multinomial VAE with a dropout rate for each item, and a linear term."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.sparse import csr_array, issparse, vstack

from keras_lbd.layers.noise import Tensor
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.arguments import named_arguments, require
from keras_lbd.models.engine import data, speed
from keras_lbd.models.engine.objective import Forward
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES, Samplers
from keras_lbd.models.likelihoods.base import BaseLikelihood, Tensors
from keras_lbd.models.likelihoods.categorical import Multinomial
from keras_lbd.models.predictor import Batch
from keras_lbd.models.zoo.autoencoder import (
    Autoencoder,
    AutoencoderPredictor,
    Posterior,
    dense_decoder,
)
from keras_lbd.models.zoo.blocks import Activation, dense
from keras_lbd.models.zoo.linear_term import LinearTerm

MAX_RECOMMENDED = 100
_HIDDEN_SHARE = 0.2
_MAX_TUNING_CELLS = 2**23  # of validation users by items


def recommender(
    num_items: int,
    latent: int = 200,
    *,
    neighbours: int = 300,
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

    It blends a VAE with a linear item-to-item term. The other arguments are as in `vae`. With
    `dropout="standard"` and `neighbours=0` it is Mult-VAE (Liang et al., 2018).

    Args:
        num_items: The size of the catalogue.
        latent: The number of latent units.
        neighbours: From up to how many others the linear term predicts an item; 0 for no term.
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
    encoder = keras.Sequential(stack, name="encoder")
    return Recommender(encoder, Multinomial(), decoder=decoder, neighbours=neighbours, **kwargs)


class RecommenderPredictor(AutoencoderPredictor):
    """Predicts the item that a user will pick next."""

    def samplers(self, features: Any) -> Samplers:
        samplers, logits_of = super().samplers(features), self.model.item_logits(features)

        def draw(seed: Tensor, index: Tensor) -> Tensor:
            return logits_of(Posterior.of(samplers.first.draw(seed, index)).means)

        return replace(samplers, each=[replace(samplers.first, draw=draw)])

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
    """A multinomial VAE. `predict_distribution` gives the probabilities of a user's next item.

    With `neighbours`, a linear item-to-item term is blended into every sampled network's logits.
    The loss, and all that is reported during `fit`, are the VAE's alone.
    """

    _PREDICTOR_CLASS = RecommenderPredictor
    predictor: RecommenderPredictor

    def __init__(
        self,
        network: keras.Layer,
        likelihood: BaseLikelihood,
        *,
        neighbours: int = 0,
        **kwargs: Any,
    ) -> None:
        is_count = isinstance(neighbours, Integral) and neighbours >= 0
        require("neighbours", neighbours, is_count, "a count, or 0")
        self.neighbours = int(neighbours)  # the base class builds the model
        super().__init__(network, likelihood, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains the VAE, and then calls `fit_linear_term` with the training and validation users.

        A generator, or a data set that is read by `steps_per_epoch`, has no end to read up to. The
        model is then the VAE alone until you call `fit_linear_term`.
        """
        if self.linear_term is None:
            return super().fit(x, y, *args, **kwargs)
        given = named_arguments(keras.Model.fit, self, x, y, *args, **kwargs)
        del given["self"]

        def finish(logs: Any) -> None:
            users, held_out = _all_users(x, given["steps_per_epoch"]), given["validation_data"]
            if users is None:
                return
            count = users.shape[0]
            if held_out is None and given["validation_split"]:
                count = data.count_examples(users, given["validation_split"])
                held_out = users[count:]
            kept = np.arange(count)
            if given["sample_weight"] is not None:
                kept = np.flatnonzero(np.ravel(given["sample_weight"])[:count])
            held_out = held_out[0] if isinstance(held_out, tuple | list) else held_out
            self.fit_linear_term(users[kept], _all_users(held_out, given["validation_steps"]))

        # As a callback, it follows `EarlyStopping`, and comes before a logger saves the model.
        finishing = keras.callbacks.LambdaCallback(on_train_end=finish)
        given["callbacks"] = [*speed.callback_list(given["callbacks"]), finishing]
        self.linear_term.clear()  # its blend was chosen for the old weights
        return super().fit(**given)

    def fit_linear_term(self, x: Any, validation_data: Any = None) -> None:
        """Fits the linear item-to-item term, and blends it with the VAE as it now is.

        `fit` ends with this. Call it yourself after a custom training loop, after `fit` on an
        endless stream, or on a model that a checkpoint saved during `fit`.

        Args:
            x: The training users' interactions, dense or as a SciPy sparse array; `(users, items)`.
            validation_data: Other users. A fifth of their items are hidden, and the blend that
                makes those likeliest is chosen. Without them, a default blend is used.

        Example:
            >>> from keras_lbd.models import recommender
            >>> model = recommender(num_items=4, latent=2, hidden=(8,))
            >>> model.fit_linear_term([[1, 0, 1, 0], [0, 1, 0, 1]] * 50)
            >>> model.recommend([[1, 0, 0, 0]], top=1)[0].tolist()
            [[2]]
        """
        if self.linear_term is None:
            raise ValueError("This recommender has no linear term. Build it with `neighbours=300`.")
        users = self._as_users("x", x)
        held_out = users[:0]
        if validation_data is not None:
            held_out = self._as_users("validation_data", validation_data)
        self.linear_term.fit(users)
        shown, hidden = hide_items(held_out, seed=0)
        if shown.nnz:
            step = math.ceil(math.prod(shown.shape) / _MAX_TUNING_CELLS)
            shown, hidden = shown[::step], hidden[::step]
            means = self._posterior(self._forward(shown.toarray(), training=False)).means[0]
            self.linear_term.tune(ops.convert_to_numpy(self.decoder_outputs(means)), shown, hidden)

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

    def item_logits(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function from these users' latent codes to their logits, with the linear term.

        The term is computed here, once for any number of sampled codes.
        """
        if self.linear_term is None:
            return self.decoder_outputs
        scale, offsets = self.linear_term.scale_and_offsets(x)
        return lambda z: scale * self.decoder_outputs(z) + offsets

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"neighbours": self.neighbours}

    def _build_likelihood(self) -> None:
        super()._build_likelihood()
        items = self.likelihood.width
        self.linear_term = LinearTerm(items, self.neighbours) if self.neighbours else None

    def _prediction(self, forward: Forward) -> Tensor:
        means = self._posterior(forward).means[0]
        return self.likelihood.mean(self.item_logits(forward.inputs)(means))

    def _as_users(self, name: str, x: Any) -> csr_array:
        """Checks the interactions, and returns them as a sparse array of 0 and 1."""
        x, items = x if issparse(x) else np.asarray(x, "float32"), self.likelihood.width
        require(name, x.shape, x.shape[1:] == (items,), f"of the shape (users, {items})")
        x = csr_array(x)
        self._check_arrays(x, None, ())
        return (x > 0).astype("float32")


def _all_users(source: Any, steps: int | None) -> csr_array | None:
    """Returns the users in arrays or a finite data set, or None if they cannot be read again."""
    if source is None or hasattr(source, "__next__"):
        return None
    if data.is_arrays(source):
        return _sparse(source)
    if steps or data.is_endless(source):
        return None
    return vstack([_sparse(batch[0]) for batch in data.read_stream(source)], format="csr")


def _sparse(x: Any) -> csr_array:
    return csr_array((ops.convert_to_numpy(x) if ops.is_tensor(x) else x) > 0)


def hide_items(x: csr_array, seed: int) -> tuple[csr_array, csr_array]:
    """Returns the items shown and those hidden, for each user with at least two."""
    x = x[np.diff(x.indptr) >= 2].sorted_indices()
    counts = np.diff(x.indptr)
    users = np.repeat(np.arange(len(counts)), counts)
    shuffled = np.lexsort((np.random.default_rng(seed).random(x.nnz), users))
    is_hidden = np.empty(x.nnz, bool)
    places = np.arange(x.nnz) - x.indptr[users]
    is_hidden[shuffled] = places < np.maximum(np.round(_HIDDEN_SHARE * counts), 1)[users]
    shown, hidden = (
        csr_array((x.data[part], (users[part], x.indices[part])), x.shape)
        for part in (~is_hidden, is_hidden)
    )
    return shown, hidden


def top_unseen(scores: Tensor, seen: Tensor) -> Tensors:
    """Returns the best items that are 0 in `seen`, with their scores."""
    scores = ops.where(seen > 0, -math.inf, scores)
    best, items = ops.top_k(scores, min(MAX_RECOMMENDED, scores.shape[-1]))
    exists = best > -math.inf
    return {"top_items": ops.where(exists, items, -1), "top_scores": ops.where(exists, best, 0.0)}
