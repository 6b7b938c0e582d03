"""An ensemble of trained networks that predicts as one model, from raw inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.arguments import check_file_name
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.encoders import Encoder, ImageEncoder, encoder_config, with_encoder
from keras_lbd.models.engine.groups import GroupRouting, by_group
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.novelty import NoveltyDetector, as_text, from_text
from keras_lbd.models.predictions import Predictions
from keras_lbd.models.predictor import Predictor, restore


@keras.saving.register_keras_serializable("keras_lbd")
class Ensemble(keras.Model):
    """An equal mixture of `members`. With an `encoder`, it takes raw rows, such as a table.

    With `routing`, the rows whose id it did not learn go to `new_group_members` instead.
    """

    # What `predict_distribution` applies beside the weights. A run or `calibrate` fits them.
    calibration = Calibration()
    novelty: NoveltyDetector | None = None
    background: np.ndarray | None = None  # synthetic rows, the baseline of explanations
    encoder: Encoder | None = None

    def __init__(
        self,
        members: Sequence[BayesianModel],
        encoder: Encoder | None = None,
        new_group_members: Sequence[BayesianModel] = (),
        routing: GroupRouting | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.predictor = Predictor(self, members, new_group_members, routing)
        self.members = list(members)
        if routing:
            self.new_group_members = list(new_group_members)  # so that Keras stores their weights
        self.encoder = encoder
        if isinstance(encoder, ImageEncoder):
            self.backbone = encoder.backbone  # so that Keras stores its weights
        elif (embedder := getattr(encoder, "embedder", None)) is not None:
            self.embedder = embedder  # likewise
        self.built = True

    @property
    def likelihood(self) -> Any:
        """The first member's likelihood. The others' differ at most in their learned noise."""
        return self.members[0].likelihood

    @property
    def metadata(self) -> dict[str, Any]:
        """JSON values that are saved and exported with the model, such as `class_names`."""
        return self.predictor.metadata

    def call(self, inputs: Any) -> Tensor:
        features = self.predictor.encode(inputs)

        def average(members: Sequence[BayesianModel], x: Tensor) -> Tensor:
            predictions = [member(x) for member in members]
            return tree.map_structure(lambda *each: sum(each) / len(each), *predictions)

        known = average(self.members, features)
        if not (routing := self.predictor.routing):
            return known
        new = average(self.new_group_members, features * routing.visible)
        return by_group(routing.is_new(features), new, known)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("An ensemble is trained one fold at a time. Train its `members` instead.")

    def predict_distribution(
        self,
        x: Any,
        samples: int = DEFAULT_SAMPLES,
        seed: int = 0,
        batch_size: int | None = None,
        *,
        one_pass: bool = False,
    ) -> Predictions:
        """Predicts as `BayesianModel.predict_distribution` does, from all members."""
        return self.predictor.predict(x, samples, seed, batch_size, one_pass=one_pass)

    def predict_samples(
        self, x: Any, samples: int = DEFAULT_SAMPLES, seed: int = 0, batch_size: int | None = None
    ) -> Any:
        """Predicts as `BayesianModel.predict_samples` does, with `samples` from each member."""
        return self.predictor.predict_samples(x, samples, seed, batch_size)

    def export(
        self,
        filepath: str | Path,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        one_pass: bool = False,
        **kwargs: Any,
    ) -> None:
        """Exports as `BayesianModel.export` does."""
        self.predictor.export(filepath, format, verbose, input_signature, one_pass, kwargs)

    def save(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """Saves as Keras does, in a file whose name ends in `.keras`."""
        check_file_name(filepath)
        super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        members = [keras.saving.serialize_keras_object(member) for member in self.members]
        config = self.predictor.get_config() | {"members": members} | encoder_config(self.encoder)
        if routing := self.predictor.routing:
            others = list(map(keras.saving.serialize_keras_object, self.new_group_members))
            config |= {"new_group_members": others, "routing": as_text(**vars(routing))}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = with_encoder(config)
        for name in ("members", "new_group_members"):
            config[name] = keras.saving.deserialize_keras_object(config.get(name, []))
        if "routing" in config:
            config["routing"] = GroupRouting(**from_text(config["routing"]))
        return restore(cls, config)


Model = BayesianModel | Ensemble  # whatever has `predict_distribution`


def behind_backbone(model: Model, backbone: keras.Model) -> Ensemble:
    """Returns a model of images that applies `model` to the features from `backbone`."""
    whole = Ensemble(model.predictor.members, ImageEncoder(backbone))
    whole.calibration, whole.novelty = model.calibration, model.novelty
    whole.metadata.update(model.metadata)
    return whole
