"""`BayesianModel`, its predictions and export, and the zoo."""

import keras  # noqa: F401  (first, because importing it sets off the hook in the package root)

# Importing these modules registers their classes, which `load_model` needs.
from keras_lbd.layers import gates, pruning, resizing  # noqa: F401
from keras_lbd.models import ensemble, optimizers  # noqa: F401
from keras_lbd.models.baselines import deep_ensemble, laplace, temperature_scaling
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.conversion import convert
from keras_lbd.models.likelihoods import register_likelihood
from keras_lbd.models.likelihoods.custom import Likelihood
from keras_lbd.models.zoo import forecaster  # noqa: F401  (which registers its classes too)
from keras_lbd.models.zoo.convolutional import convnet, segmenter
from keras_lbd.models.zoo.mlp import mlp_classifier, mlp_regressor
from keras_lbd.models.zoo.recommender import recommender
from keras_lbd.models.zoo.vae import vae

__all__ = [
    "BayesianModel",
    "Likelihood",
    "convert",
    "convnet",
    "deep_ensemble",
    "laplace",
    "mlp_classifier",
    "mlp_regressor",
    "recommender",
    "register_likelihood",
    "segmenter",
    "temperature_scaling",
    "vae",
]
