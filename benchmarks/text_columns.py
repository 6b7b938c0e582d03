"""Text columns: Banking77, two tables beside TF-IDF and CatBoost, and a text that is noise."""

import json
import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from harness import data_folder, print_table, results_of
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from suite import REGRESSIONS, TARGETS, rows_of, task_of

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import TABLE_IN_MEMORY, load_dataset
from keras_lbd.training.observer import Observer
from keras_lbd.training.recipes.backbone import TEXT_EXAMPLE
from keras_lbd.training.request import with_pretrained

TEXTS = {
    "clothing_reviews": ["title", "review_text"],
    "employee_salaries": ["division", "employee_position_title"],
}
NOISY = ("abalone", "german_credit")
FEW_ROWS, UNSEEN_INTENTS = 10, 19  # for each intent; a quarter of the 77


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(data_folder() / "text" / f"{name}.csv.gz")


def fitted(config: RunConfig, dataset: Any) -> tuple[Any, dict[str, float]]:
    """Gives the model that `lbd train` would, and its test metrics."""
    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    plan = make_plan(config, dataset)
    model = fit_model(plan)[0]
    return model, plan.task.score(model, dataset.test).metrics


def banking(encoder: str) -> dict[str, Any]:
    """Trains on all rows, on a few of each intent, and without some intents."""
    train, test = read("banking77_train"), read("banking77_test")
    backbone = TEXT_EXAMPLE if encoder == "minilm" else None
    config = RunConfig(TABLE_IN_MEMORY, target="target", backbone=backbone)
    whole = with_pretrained(config, load_dataset(config, train, test), None, Observer())[0]
    found = fitted(config, whole)[1] | cost()

    def refitted(train: pd.DataFrame, test: pd.DataFrame) -> tuple[Any, dict[str, float]]:
        dataset = load_dataset(config, train, test)
        return fitted(config, replace(dataset, text_backbone=whole.text_backbone))

    found["few"] = refitted(train.groupby("target").sample(FEW_ROWS, random_state=0), test)[1]
    unseen = np.random.default_rng(0).choice(train.target.unique(), UNSEEN_INTENTS, replace=False)
    is_unseen = test.target.isin(unseen).to_numpy()
    model = refitted(train[~train.target.isin(unseen)], test[~is_unseen])[0]
    answers = model.predict_distribution(whole.test.x)
    return found | {
        "novelty_auroc": roc_auc_score(is_unseen, answers.novelty),
        "unseen_flagged": float(answers.unfamiliar[is_unseen].mean()),
        "seen_flagged": float(answers.unfamiliar[~is_unseen].mean()),
    }


def mixed_table(name: str, method: str) -> dict[str, Any]:
    """Scores one method on a random fifth of the distinct rows."""
    rows = read(name)
    rows = rows.drop_duplicates(rows.columns.drop("target")).sample(frac=1, random_state=0)
    test, train = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    if method == "lbd":
        config = RunConfig(TABLE_IN_MEMORY, target="target", random_split=True)
        return fitted(config, load_dataset(config, train, test))[1] | cost()
    x, new = (_for_baselines(each) for each in (train, test))
    is_regression = train.target.nunique() > 2
    make = _linear if method == "tfidf" else _catboost
    model = make(x, TEXTS[name], is_regression).fit(x, train.target)
    if is_regression:
        return {"rmse": root_mean_squared_error(test.target, model.predict(new))} | cost()
    yes = model.predict_proba(new)[:, 1]
    return {"nll": log_loss(test.target, yes), "roc_auc": roc_auc_score(test.target, yes)} | cost()


def _for_baselines(rows: pd.DataFrame) -> pd.DataFrame:
    x = rows.drop(columns="target")
    if "date_first_hired" in x:
        x["date_first_hired"] = pd.to_datetime(x.date_first_hired).map(pd.Timestamp.toordinal)
    if "clothing_id" in x:
        x["clothing_id"] = x.clothing_id.astype(str)
    return x.assign(**x.select_dtypes(exclude="number").fillna("").astype(object))


def _linear(x: pd.DataFrame, texts: list[str], is_regression: bool) -> Any:
    """TF-IDF of words and characters beside the other columns, with a cross-validated penalty."""
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = list(x.select_dtypes("number"))
    others = [name for name in x if name not in (*numbers, *texts)]
    grams = ({"ngram_range": (1, 2)}, {"ngram_range": (3, 4), "analyzer": "char_wb"})
    features = make_column_transformer(
        *((TfidfVectorizer(min_df=2, sublinear_tf=True, **g), x) for x in texts for g in grams),
        (StandardScaler(), numbers),
        (OneHotEncoder(handle_unknown="ignore"), others),
    )
    if is_regression:
        search = GridSearchCV(Ridge(), {"alpha": [0.01, 0.1, 1]}, cv=3)
    else:
        model = LogisticRegression(solver="liblinear", dual=True)
        search = GridSearchCV(model, {"C": [0.3, 1, 3]}, scoring="neg_log_loss", cv=3)
    return make_pipeline(features, search)


def _catboost(x: pd.DataFrame, texts: list[str], is_regression: bool) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    others = [name for name in x.select_dtypes(exclude="number") if name not in texts]
    kind = CatBoostRegressor if is_regression else CatBoostClassifier
    # On long texts its default of 1,000 trees is slow. It sets its learning rate by their number.
    options = {"iterations": 1000 if is_regression else 250, "allow_writing_files": False}
    return kind(cat_features=others, text_features=texts, verbose=False, **options)


def with_noise(name: str, variant: str) -> dict[str, Any]:
    """Scores a suite table as it is, or with a random Banking77 message in each row."""
    tables = rows_of(name, 0)
    if variant == "text":
        messages = read("banking77_train").text.sample(frac=1, random_state=0).to_numpy()
        tables = tuple(each.assign(remarks=messages[each.index]) for each in tables)
    config = RunConfig(TABLE_IN_MEMORY, target=TARGETS[name], task=task_of(name))
    return fitted(config, load_dataset(config, *tables))[1] | cost()


def cost() -> dict[str, float]:
    """The process's CPU time and peak memory so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"cpu_seconds": time.process_time(), "peak_gb": peak}


def print_job(name: str, variant: str) -> None:
    work = mixed_table if name in TEXTS else with_noise
    print(json.dumps(banking(variant) if name == "banking77" else work(name, variant)))


def measure(name: str, variant: str) -> dict[str, Any]:
    """Runs the job in a process of its own, so that the peak memory is its own."""
    command = [sys.executable, "-c", f"import text_columns as x; x.print_job{name, variant}"]
    output = subprocess.check_output(command, cwd=Path(__file__).parent)
    return json.loads(output.splitlines()[-1])


def main() -> None:
    jobs = [("banking77", encoder) for encoder in ("hashed", "minilm")]
    jobs += [(name, method) for name in TEXTS for method in ("lbd", "tfidf", "catboost")]
    jobs += [(name, variant) for name in NOISY for variant in ("plain", "text")]
    runs = results_of("text", measure, jobs)
    for (name, _), run in runs.items():
        run["few_accuracy"] = run.get("few", {}).get("accuracy")
        run["error"] = run.get("rmse" if name in REGRESSIONS else "nll")

    def show(names: Any, *figures: str) -> None:
        figures = (*figures, "cpu_seconds", "peak_gb")
        rows = [
            [*job, *(f"{run[x]:.5g}" if x in run else "" for x in figures)]
            for job, run in runs.items()
            if job[0] in names
        ]
        print_table(["Table", "Variant", *figures], rows)

    novelty = ("novelty_auroc", "unseen_flagged", "seen_flagged")
    show(["banking77"], "accuracy", "set_coverage", "set_size", "few_accuracy", *novelty)
    show(TEXTS, "roc_auc", "nll", "rmse")
    show(NOISY, "error")


if __name__ == "__main__":
    main()
