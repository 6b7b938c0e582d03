"""The registry of the models that `lbd train` can set up.

It loads no TensorFlow: each entry imports its network only when it builds one.
"""

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.recipes import backbone, convnet, mlp, recommender, segmenter, vae
from keras_lbd.training.recipes.base import ZooModel

_FILES = (mlp, convnet, backbone, segmenter, vae, recommender)
MODELS = {file.MODEL.name: file.MODEL for file in _FILES}


def model_of(config: RunConfig, dataset: Dataset | None = None) -> ZooModel:
    """Finds the model that `--model` names, or else the usual one for the data."""
    if config.model is None and config.backbone:
        return backbone.MODEL
    if config.model is None:
        usual = (model for model in MODELS.values() if dataset and model.is_usual_for(dataset))
        return next(usual, mlp.MODEL)
    if config.model not in MODELS:
        raise UserError(f"There is no --model {config.model!r}. {suggest(config.model, MODELS)}")
    return MODELS[config.model]
