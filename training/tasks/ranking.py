"""The items that each user has not seen, best first."""

from typing import TYPE_CHECKING, Any

import keras
from matplotlib.figure import Figure
from scipy.sparse import csr_array

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.export import DEFAULT_SAMPLES
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.data.dataset import Inputs, Rows
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation import pictures
from keras_lbd.training.evaluation.ranking import HEADLINE, hide_items, means, user_metrics
from keras_lbd.training.evaluation.ranking_baselines import baseline_scorers
from keras_lbd.training.evaluation.scoring import Scores
from keras_lbd.training.tasks.base import Evaluation, Finished, Task, validation_names

if TYPE_CHECKING:
    from keras_lbd.training.plan import Fold, Plan

Hidden = tuple[csr_array, csr_array]  # the items shown, and those to be found


class Ranking(Task):
    """Every model, strategy and seed is asked for the same hidden items."""

    monitor = (f"val_{HEADLINE}", "max")
    held_out_share = 0.1
    logged_rows = 100

    def callbacks(self, plan: "Plan", fold: "Fold") -> list[keras.callbacks.Callback]:
        return [_RankValidationUsers(_validation(plan))]

    def finish(self, plan: "Plan", members: list[BayesianModel], worker: BayesianModel) -> Finished:
        return worker, means(by_user(worker, _validation(plan)))

    def evaluate(self, plan: "Plan", model: Predictor, other_inputs: Inputs | None) -> Evaluation:
        test, fitted = hidden_items(plan.dataset.test.x), plan.features[plan.folds[0].fit]
        found = Evaluation(Scores(means(by_user(model, test))))
        if plan.config.baselines:
            for name, scorer in baseline_scorers(fitted, _validation(plan)).items():
                found.others[name] = means(user_metrics(scorer, *test))
        found.figures = self.pictures(model, fitted, None, DEFAULT_SAMPLES)
        return found

    def score(self, model: Predictor, rows: Rows) -> Scores:
        return Scores(means(by_user(model, hidden_items(rows.x))))

    def validate(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, float]:
        users = hide_items(csr_array(x), seed=0)
        metrics = means(by_user(model, users, samples)) if users[0].nnz else {}
        return validation_names(metrics, unmasked=metrics)

    def pictures(self, model: Predictor, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        users = (csr_array(x) > 0).sum(axis=0)
        return {"rate_by_popularity": pictures.item_rates(users, dropout_layers(model)[0].rate)}


def hidden_items(x: Any) -> Hidden:
    """The split of these users' items on which all are scored."""
    shown, hidden = hide_items(x, seed=0)
    if not shown.nnz:
        raise UserError("No held-out user has two known items, so none can be scored. Add users.")
    return shown, hidden


def by_user(model: Predictor, users: Hidden, samples: int = DEFAULT_SAMPLES) -> dict[str, Any]:
    """Each user's metrics."""
    return user_metrics(lambda x: model.predict_distribution(x, samples).mean, *users, True)


def _validation(plan: "Plan") -> Hidden:
    return hidden_items(plan.features[plan.folds[0].validation])


class _RankValidationUsers(keras.callbacks.Callback):
    """With no masks, like Keras's own validation."""

    def __init__(self, users: Hidden) -> None:
        super().__init__()
        self._users = users

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = user_metrics(lambda x: self.model(x.toarray()), *self._users)
        logs.update({f"val_{name}": value for name, value in means(metrics).items()})
