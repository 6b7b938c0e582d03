"""What differs from task to task: how a model is finished, scored, pictured and asked."""

from keras_lbd.models.likelihoods import Gaussian
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.recommending import Recommender
from keras_lbd.models.variational import Vae
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.tasks.density import Density
from keras_lbd.training.tasks.ranking import Ranking
from keras_lbd.training.tasks.segmentation import Segmentation
from keras_lbd.training.tasks.supervised import Classification, Regression

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "regression": Regression(),
    "segmentation": Segmentation(),
    "density": Density(),
    "ranking": Ranking(),
}


def task_of(model: Predictor) -> Task:
    """Told from the model itself, which need not come from `lbd train`."""
    if isinstance(model, Vae | Recommender):
        return TASKS["density" if isinstance(model, Vae) else "ranking"]
    if isinstance(model.likelihood, Gaussian):
        return TASKS["regression"]
    is_pixels = model.likelihood.kind == "categorical" and model.likelihood.rank == 4
    return TASKS["segmentation" if is_pixels else "classification"]
