"""The items that each user has not seen, best first."""

import logging
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.engine.data import rows_per_batch
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.ensemble import Model
from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.models.zoo.recommender import MAX_RECOMMENDED, Recommender, hide_items, top_unseen
from keras_lbd.training.config.fields import TaskTrait
from keras_lbd.training.config.options import PredictOptions
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Catalogue, Dataset, Inputs, Rows
from keras_lbd.training.data.interactions import read_users, scorable_users
from keras_lbd.training.data.new_rows import NewRows, Notes
from keras_lbd.training.data.splits import TrainingRows
from keras_lbd.training.data.tables.writing import join_outputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.diagnostics import is_gain_beyond_chance, no_skill_warning
from keras_lbd.training.evaluation.metrics import Headline, Scores
from keras_lbd.training.evaluation.plots import Figure, item_rates
from keras_lbd.training.evaluation.ranking import (
    HEADLINE,
    baseline_scorers,
    means,
    popularity,
    user_metrics,
)
from keras_lbd.training.evaluation.sampling_error import lead, mean_interval
from keras_lbd.training.evaluation.unfamiliar import Tally
from keras_lbd.training.tasks import wording
from keras_lbd.training.tasks.base import (
    HELD_OUT,
    TESTING,
    TRAINING,
    Evaluation,
    ServedColumn,
    Task,
    held_out_of_all,
    validation_names,
)
from keras_lbd.training.tasks.wording import Description, percent

Hidden = tuple[csr_array, csr_array]  # the items shown, and those to be found

_DEFAULT_TOP, _PLAIN_METRIC = 10, "recall_at_20"
_log = logging.getLogger(__name__)


class Ranking(Task):
    """Ranking. Every model, strategy and seed is scored on the same hidden items."""

    monitor = (f"val_{HEADLINE}", "max")
    held_out_share = 0.1
    logged_rows = 100
    has = (TaskTrait.BASELINES,)
    predict_flags = ("top",)
    row_word = "user"
    headline = Headline(HEADLINE, "NDCG@100", sign=-1)
    compared_metrics = (HEADLINE, "recall_at_20", "recall_at_50", "nll")
    progress_metrics = ("val_negative_bound", f"val_{HEADLINE}")

    def recognises(self, model: Model) -> bool:
        return isinstance(model, Recommender)

    def evaluate(
        self,
        model: Model,
        test: Rows,
        ood_inputs: Inputs | None,
        rows: TrainingRows,
        config: RunConfig,
    ) -> Evaluation:
        hidden, fitted = hidden_items(test.x), rows.features[rows.folds[0].fit]
        ours, constant = by_user(model, hidden), user_metrics(popularity(fitted), *hidden)
        evaluation, others = Evaluation(Scores(means(ours))), {"popularity": constant}
        if not is_gain_beyond_chance(ours[HEADLINE] - constant[HEADLINE]):
            evaluation.no_skill.append("")
            own, other = ours[HEADLINE].mean(), constant[HEADLINE].mean()
            words = "a constant (the most popular items for everyone)"
            evaluation.warnings.append(
                no_skill_warning(model, words, HEADLINE, own, other, own > other)
            )
        if config.baselines:
            for name, scorer in baseline_scorers(fitted, validation_users(rows)).items():
                others[name] = user_metrics(scorer, *hidden)
        for name, theirs in others.items():
            gains = ours[_PLAIN_METRIC] - theirs[_PLAIN_METRIC]
            evaluation.others[name], evaluation.leads[name] = (
                means(theirs),
                {_PLAIN_METRIC: lead(gains)},
            )
        for name, values in ours.items():
            low, high = mean_interval(values)
            evaluation.intervals[name] = max(low, 0), high if name == "nll" else min(high, 1)
        evaluation.figures = self.plots(model, fitted, None, DEFAULT_SAMPLES)
        return evaluation

    def describe(self, model: Model, evaluation: Evaluation, dataset: Dataset) -> Description:
        catalogue, name = dataset.spec.catalogue, _PLAIN_METRIC
        assert catalogue is not None
        titles = {
            "popularity": "showing everyone the most popular items",
            "ease": "a standard method",
        }
        beside = [
            f"{wording.COMPARED[x[name]]} {titles[k]} ({percent(evaluation.others[k][name])})"
            for k, x in evaluation.leads.items()
        ]
        return Description(
            f"This model recommends items ({wording.quoted(catalogue.item_column)}) to a user "
            f"({wording.quoted(catalogue.user_column)}), from those that the user already has. It "
            f"knows {wording.counted(len(catalogue.items), 'item')}.",
            f"For {wording.counted(len(dataset.test), 'user')} whom it had not learned from, some "
            f"items were hidden. Its top 20 found {percent(evaluation.scores.metrics[name])} of "
            f"those that would fit{wording.margin(evaluation.intervals[name], percent)}. That is "
            f"{', and '.join(beside)}.",
            wording.NOT_AUTOMATED
            if evaluation.no_skill
            else "It can make every user's list by itself, but promises nothing of any one item.",
            wording.joined(
                wording.NO_SKILL if evaluation.no_skill else "",
                "It cannot recommend a new item, and users with no known item all get one list. It "
                "was tested on what users had chosen anyway, not on how they respond to its lists.",
            ),
        )

    def row_uses(self, dataset: Dataset, rows: TrainingRows) -> dict[str, int]:
        """Counts pairs of a user and an item, since the file has a row for each."""
        x: Any = dataset.train.x
        held = x[held_out_of_all(rows)].nnz
        return {TRAINING: x.nnz - held, HELD_OUT: held, TESTING: cast(Any, dataset.test.x).nnz}

    def read_labelled(self, model: Model, new: NewRows) -> tuple[Rows, Notes]:
        _, x, notes = _read_users(new)
        rows, skipped = scorable_users(x)
        return rows, (*notes, *skipped)

    def score(self, model: Model, rows: Rows) -> Scores:
        return Scores(means(by_user(model, hidden_items(rows.x))))

    def predict_chunks(
        self, model: Model, new: NewRows, options: PredictOptions, tally: Tally
    ) -> Iterator[pd.DataFrame]:
        """Yields a row for each user and recommended item, with the user's uncertainty."""
        top = _DEFAULT_TOP if options.top is None else options.top
        if not 1 <= top <= MAX_RECOMMENDED:
            raise UserError(f"--top must be from 1 to {MAX_RECOMMENDED}; got {top}.")
        users, x, notes = _read_users(new)
        known_items = np.diff(x.indptr)
        if blind := np.count_nonzero(known_items == 0):
            notes += (
                f"Users with no known item all get the same list: {blind:,} of {len(users):,}.",
            )
        for note in notes:
            _log.warning(note)
        catalogue, step = _catalogue(new), rows_per_batch(x.shape[1])
        ids, samples = np.array(catalogue.items, object), options.samples or DEFAULT_SAMPLES
        for start in range(0, len(users), step):
            seen = x[start : start + step].toarray()
            prediction = cast(ClassPrediction, model.predict_distribution(seen, samples))
            items, scores = (
                np.asarray(v)[:, :top] for v in top_unseen(prediction.mean, seen).values()
            )
            row, place = np.nonzero(items >= 0)
            pairs = {
                catalogue.user_column: users[start + row],
                catalogue.item_column: ids[items[row, place]],
            }
            outputs = {"rank": place + 1, "probability": scores[row, place]}
            outputs |= {
                name: getattr(prediction, name)[row] for name in ("entropy", "mutual_information")
            }
            outputs["known_items"] = known_items[start + row]
            yield join_outputs(pd.DataFrame(pairs), outputs)

    def served_columns(self, model: Model) -> list[ServedColumn]:
        items = ServedColumn("top_items", "top_item_ids", "text")
        uncertainties = map(ServedColumn, ("entropy", "mutual_information"))
        return [*uncertainties, items, ServedColumn("top_scores")]

    def validate(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, float]:
        users = hide_items(csr_array(x), seed=0)
        metrics = means(by_user(model, users, samples)) if users[0].nnz else {}
        return validation_names(metrics, unmasked=metrics)

    def plots(self, model: Model, x: Any, y: Any, samples: int) -> dict[str, Figure]:
        users = (csr_array(x) > 0).sum(axis=0)
        return {"rate_by_popularity": item_rates(users, dropout_layers(model)[0].rate)}


def fit_linear_term(model: Model, rows: TrainingRows) -> None:
    """Fits a trained recommender's linear term, since `fit` could not read its endless batches."""
    if isinstance(model, Recommender) and model.neighbours:
        fold = rows.folds[0]
        model.fit_linear_term(rows.features[fold.fit], rows.features[fold.validation])


def hidden_items(x: Any) -> Hidden:
    """Returns the split of these users' items on which all are scored."""
    shown, hidden = hide_items(x, seed=0)
    if not shown.nnz:
        raise UserError("No held-out user has two known items, so none can be scored. Add users.")
    return shown, hidden


def by_user(model: Model, users: Hidden, samples: int = DEFAULT_SAMPLES) -> dict[str, Any]:
    """Returns each user's metrics."""

    def scores(x: Any) -> np.ndarray:
        return cast(ClassPrediction, model.predict_distribution(x, samples)).mean

    return user_metrics(scores, *users, True)


def _catalogue(new: NewRows) -> Catalogue:
    if new.spec.catalogue is None:
        raise UserError("This model was not trained by `lbd train`. Use its `recommend` method.")
    return new.spec.catalogue


def _read_users(new: NewRows) -> tuple[np.ndarray, csr_array, Notes]:
    catalogue = _catalogue(new)
    new.check_is_table("a table of users and items")
    return read_users(new.data, catalogue, new.options)


def validation_users(rows: TrainingRows) -> Hidden:
    """Returns the shown and hidden items of the users that were held out from training."""
    return hidden_items(rows.features[rows.folds[0].validation])
