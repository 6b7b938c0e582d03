"""Dropout layers, gradient estimators and the KL term."""

import keras  # noqa: F401  (first, because importing it sets off the hook in the package root)

from keras_lbd.layers.dropout import LearnableBernoulliDropout
from keras_lbd.layers.kl import kl_divergence
from keras_lbd.layers.strategies import make_dropout

__all__ = ["LearnableBernoulliDropout", "kl_divergence", "make_dropout"]
