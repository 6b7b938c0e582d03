"""The registry of recipes, which are the models that `lbd train --model` can train.

It loads no TensorFlow: each recipe imports its network only when it builds one.
"""

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.errors import UserError, check_registered_name, suggest
from keras_lbd.training.recipes import (
    backbone,
    convnet,
    forecaster,
    mlp,
    own_network,
    recommender,
    segmenter,
    vae,
)
from keras_lbd.training.recipes.base import Recipe

_BUILT_IN = {
    module.RECIPE.name: module.RECIPE
    for module in (mlp, convnet, backbone, segmenter, vae, recommender, forecaster)
}
RECIPES = dict(_BUILT_IN)


def register_recipe(recipe: Recipe) -> None:
    """Lets runs and comparisons in this process name a recipe as their `model`.

    Args:
        recipe: It replaces an earlier one of the same name, unless that is built in.

    Example:
        >>> import keras_lbd
        >>> from keras_lbd.models import mlp_classifier
        >>> def builder(config, dataset, setup):
        ...     classes = len(dataset.class_names)
        ...     return lambda: mlp_classifier(setup.shape, classes, **setup.options)
        >>> def defaults(config, dataset):
        ...     return {"hidden": (8,), "epochs": 1}
        >>> keras_lbd.register_recipe(
        ...     keras_lbd.Recipe("tiny", "Eight units.", ("classification",), builder, defaults)
        ... )
        >>> "accuracy" in keras_lbd.train("digits", model="tiny", verbose=False).metrics
        True
    """
    check_registered_name(recipe.name, _BUILT_IN)
    RECIPES[recipe.name] = recipe


def recipe_of(config: RunConfig, dataset: Dataset | None = None) -> Recipe:
    """Returns the recipe that `--model` names, or else the default one for the data."""
    if config.has_own_network:
        return own_network.RECIPE
    if config.model is None and config.horizon:
        return forecaster.RECIPE
    if config.model is None and config.backbone:
        return backbone.RECIPE
    if config.model is None:
        suited = (each for each in RECIPES.values() if dataset and each.is_default_for(dataset))
        return next(suited, mlp.RECIPE)
    if config.model not in RECIPES:
        raise UserError(
            f"There is no --model {config.model!r}. {suggest(config.model, RECIPES)} For your own "
            "network, name its .keras file."
        )
    return RECIPES[config.model]
