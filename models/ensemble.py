"""Trained networks that predict as one model, from raw inputs."""

from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Encoder, ImageEncoder, encoder_config, with_encoder
from keras_lbd.models.engine.sampling import Sampler
from keras_lbd.models.predictor import Predictor


@keras.saving.register_keras_serializable("keras_lbd")
class Ensemble(Predictor):
    """An equal mixture of `members`. With an `encoder`, it takes the rows that that does."""

    def __init__(
        self,
        members: Sequence[BayesianModel],
        encoder: Encoder | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.members = list(members)
        self.encoder = encoder
        if isinstance(encoder, ImageEncoder):
            self.backbone = encoder.backbone  # so that Keras stores its weights
        self.built = True

    @property
    def likelihood(self) -> Any:  # type: ignore[override]
        """The members differ at most in their learned noise."""
        return self.members[0].likelihood

    def call(self, inputs: Any) -> Tensor:
        features = self._features(inputs)
        return sum(member(features) for member in self.members) / len(self.members)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("An ensemble is trained one fold at a time. Train its `members` instead.")

    def get_config(self) -> dict[str, Any]:
        members = [keras.saving.serialize_keras_object(member) for member in self.members]
        return super().get_config() | {"members": members} | encoder_config(self.encoder)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        members = keras.saving.deserialize_keras_object(config["members"])
        return super().from_config(with_encoder(config) | {"members": members})

    def _input_specs(self) -> Any:
        return self.encoder.specs if self.encoder else self.members[0]._input_specs()

    def _samplers(self, features: Any) -> list[Sampler]:
        return [sampler for member in self.members for sampler in member._samplers(features)]

    def _one_pass_obstacle(self) -> str | None:
        return self.members[0]._one_pass_obstacle()

    def _values_per_sample(self) -> int:
        return sum(member._values_per_sample() for member in self.members)


def behind_backbone(model: Predictor, backbone: keras.Model) -> Ensemble:
    """Gives the same answers for images as `model` does for the backbone's features of them."""
    whole = Ensemble(getattr(model, "members", [model]), ImageEncoder(backbone))
    whole.calibration, whole.novelty = model.calibration, model.novelty
    whole.metadata.update(model.metadata)
    return whole
