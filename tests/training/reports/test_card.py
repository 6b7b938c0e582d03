"""The model card's opening sentences and its count of rows, from runs without MLflow."""

import re
from html import unescape

import numpy as np
import pandas as pd
import pytest

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.reports import card
from keras_lbd.training.reports.result import evaluate, make_result
from keras_lbd.training.tasks.wording import amount, listed, percent

QUICK = {"folds": 1, "epochs": 2, "hidden": (8,), "explain": False}


def planned(path, **settings):
    config = RunConfig(str(path), **settings)
    return make_plan(config, load_dataset(config))


def parcels(count):
    random = np.random.default_rng(0)
    size = random.uniform(1, 9, count).round(2)
    rows = pd.DataFrame({"size": size, "<b>zone": random.choice(["near", "far"], count)})
    rows["weight"] = [f"{x:.1f} kg" for x in 3 * size + random.normal(0, 1, count)]
    return rows.assign(lost=random.choice(["no", "yes"], count, p=[0.7, 0.3]))


def test_every_row_of_both_files_is_accounted_for(tmp_path):
    header, *rows = parcels(130).drop(columns="lost").to_csv(index=False).splitlines()
    odd = [",,", ",,", "2.5,far,", header, rows[0]]
    (tmp_path / "a.csv").write_text(
        "\n".join([header, *rows[:50], *odd, *rows[50:100], "Total,,9"])
    )
    (tmp_path / "b.csv").write_text("\n".join([header, "3,far,", *rows[100:]]))
    plan = planned(tmp_path / "a.csv", target="weight", test=str(tmp_path / "b.csv"), **QUICK)
    (first, counts), (second, of_test) = card.row_accounts(plan, was_refitted=False)
    assert (first, sum(counts.values())) == ("a.csv", len(pd.read_csv(tmp_path / "a.csv")))
    assert counts["Training"] == len(plan.rows.folds[0].fit)
    assert {name: count for name, count in counts.items() if name.startswith("Left out")} == {
        "Left out: empty": 2,
        "Left out: no target": 1,
        "Left out: repeats of the header": 1,
        "Left out: totals or footnotes": 1,
    }
    assert (second, of_test) == ("b.csv", {"Testing": 30, "Left out: no target": 1})


def test_every_pair_of_a_user_and_an_item_is_accounted_for(tmp_path):
    random = np.random.default_rng(0)
    pairs = pd.DataFrame({"user": random.integers(60, size=500), "item": random.zipf(1.4, 500)})
    pairs.astype(object).mask(random.random((500, 2)) < 0.02).to_csv(
        tmp_path / "a.csv", index=False
    )
    [(_, counts)] = card.row_accounts(planned(tmp_path / "a.csv", model="recommender"), False)
    assert sum(counts.values()) == 500
    assert counts["Left out: repeats of a user and an item"] > 0


@pytest.mark.slow
def test_the_opening_gives_units_baselines_and_what_not_to_rely_on(tmp_path):
    parcels(300).to_csv(tmp_path / "a.csv", index=False)
    plan = planned(tmp_path / "a.csv", target=("weight", "lost"), learning_rate=0.02, **QUICK)
    model = fit_model(plan)[0]
    result = make_result("0" * 32, plan.config, model, evaluate(model, plan, None), [])
    page = card.model_card(result, plan, {})
    assert "<b>zone" not in page
    opening = unescape(re.search('<dl class="summary">(.*?)</dl>', page, re.DOTALL)[1])
    error, (low, high) = result.metrics["mae_weight"], result.evaluation.intervals["mae_weight"]
    assert low < error < high
    for words in (
        "predicts “weight” (mostly",
        "and “lost” (“no” or “yes”) from “size” and “<b>zone”",
        f"off by {amount(error)} kg on average (allowing for chance, {amount(low)} kg to",
        "clearly better than always answering the average",
        "the best standard method",
        "Do not rely on it for “lost”",
    ):
        assert words in opening
    assert not re.search(r"\b(nll|ece|rmse|lbd|calibrat\w*|entropy)\b", opening.lower())


def test_figures_are_rounded_without_misleading():
    assert list(map(percent, (0.823, 0.012, 0.9999, 0))) == ["82%", "1.2%", "over 99.9%", "0%"]
    assert [amount(12345.6, "$"), amount(-5, "€"), amount(0.5, "%"), amount(0)] == [
        *("$12,300", "-€5.00", "0.500%", "0")
    ]
    assert listed("abcdef") == "a, b, c and 3 others"
