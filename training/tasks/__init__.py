"""The registry of tasks. A task is a kind of likelihood, its metrics and its output columns."""

from keras_lbd.models.ensemble import Model
from keras_lbd.training.evaluation.heads import heads_of
from keras_lbd.training.tasks.base import Task
from keras_lbd.training.tasks.classification import Classification
from keras_lbd.training.tasks.density import Density
from keras_lbd.training.tasks.forecasting import Forecasting
from keras_lbd.training.tasks.multi_output import MultiOutput
from keras_lbd.training.tasks.ranking import Ranking
from keras_lbd.training.tasks.regression import Regression
from keras_lbd.training.tasks.segmentation import Segmentation

# A model that `lbd train` did not make belongs to the first task that recognises it.
TASKS: dict[str, Task] = {
    "forecasting": Forecasting(),
    "several": MultiOutput(),
    "density": Density(),
    "ranking": Ranking(),
    "regression": Regression(),
    "segmentation": Segmentation(),
    "classification": Classification(),
}


def task_of(model: Model) -> Task:
    """Tells the task from the model itself."""
    return next(task for task in TASKS.values() if task.recognises(model))


def fitted_scales(model: Model) -> dict[str, float]:
    """Returns the scales that calibration fitted for each of the model's outputs, by name."""
    task = task_of(model)
    return {
        head.named(name): float(getattr(head.calibration.scales(), name))
        for head in heads_of(model)
        for name in (task.task_for(head) if isinstance(task, MultiOutput) else task).scales
    }
