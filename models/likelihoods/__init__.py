"""What a network's outputs say about the target. Each family summarises its own samples."""

from keras_lbd.models.likelihoods.base import Likelihood
from keras_lbd.models.likelihoods.bernoulli import Bernoulli
from keras_lbd.models.likelihoods.categorical import Categorical
from keras_lbd.models.likelihoods.gaussian import Gaussian, Heteroscedastic

LIKELIHOODS: dict[str, type[Likelihood]] = {
    family.kind: family for family in (Categorical, Bernoulli, Gaussian, Heteroscedastic)
}
