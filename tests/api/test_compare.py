"""`lbd compare` on a fresh store: killed on the way, finished, and reported on."""

import json
import subprocess
from collections import Counter
from functools import partial

import pandas as pd
import pytest
from mlflow import MlflowClient

from keras_lbd.training.comparison.compare import Comparison
from keras_lbd.training.comparison.methods import parse_variants
from keras_lbd.training.comparison.records import choose_runs, read_records
from keras_lbd.training.comparison.report import write_report
from keras_lbd.training.comparison.summary import summarise
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.workers import run_jobs

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

NAME = "<img src=x onerror=alert(1)>.csv"
COMMAND = [
    *("lbd", "compare", NAME, "--target", "town", "--dropout", "lbd,mc:0.1,mc:0.95"),
    *("--seeds", "2", "--epochs", "2", "--folds", "1", "--jobs", "2", "--json"),
    *("--experiment", "towns", "--ood", "other.csv"),
]


@pytest.fixture(scope="module")
def compared(tmp_path_factory, shell, background, make_houses):
    folder = tmp_path_factory.mktemp("compare")
    make_houses(500).to_csv(folder / NAME, index=False)
    make_houses(50).assign(seed=30).to_csv(folder / "other.csv", index=False)
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    # A scheduler may name a run for the whole job. The children must not write into it.
    environment = shell.environment() | {"MLFLOW_RUN_ID": client.create_run("0").info.run_id}
    with background(folder, *COMMAND, stderr=subprocess.PIPE, env=environment) as first:
        assert any("finished." in line for line in first.stderr)
        first.kill()
        first.stderr.read()  # ends when the workers, which share it, have gone too
    before = {run.info.run_id for run in choose_runs(client, [], "towns")}
    return folder, client, before, json.loads(shell(folder, *COMMAND).stdout)


def test_running_it_again_does_only_what_is_missing(compared):
    _, client, before, result = compared
    runs = client.search_runs([client.get_run(result["run_id"]).info.experiment_id])
    children = [run for run in runs if run.info.run_id != result["run_id"]]
    finished = {run.info.run_id: run for run in children if run.info.status == "FINISHED"}
    assert len(finished) == len({run.info.run_name for run in finished.values()}) == 6
    assert set() < before < set(finished)
    assert {run.info.status for run in runs} <= {"FINISHED", "KILLED"}
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {result["run_id"]}
    assert len({run.data.tags["data.test"] for run in children}) == 1
    assert [run.data.metrics for run in client.search_runs(["0"])] == [{}]
    groups = Counter(run.data.tags["compared_as"] for run in finished.values())
    assert list(groups.values()) == [2, 2, 2]
    assert "mlflow.note.content" in client.get_run(result["run_id"]).data.tags
    notes = [run.data.tags["mlflow.note.content"] for run in finished.values()]
    assert not any("model card" in note or "models serve" in note for note in notes)


def test_the_fixed_rate_is_chosen_on_validation_rows(compared):
    folder, client, _, result = compared
    runs = pd.read_csv(folder / "comparison/runs.csv")
    means = runs.groupby("variant")[["held_out_nll", "nll"]].mean()
    assert means.held_out_nll["mc:0.1"] < means.held_out_nll["mc:0.95"]
    ranking = {row["name"]: row["metrics"]["nll"]["mean"] for row in result["ranking"]}
    assert ranking == pytest.approx(means.nll.drop("mc:0.95").to_dict())
    assert list(ranking.values()) == sorted(ranking.values())
    assert {file.path for file in client.list_artifacts(result["run_id"])} == {
        "report.html",
        "runs.csv",
        *(f"table.{ending}" for ending in ("csv", "md", "tex")),
    }


@pytest.mark.parametrize("width", [1400, 360])
def test_the_page_stands_alone_and_names_stay_text(compared, page, width):
    folder, *_, result = compared
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((folder / "comparison/report.html").as_uri())
    assert page.inner_text("h1") == f"Dropout strategies on {NAME}"
    assert page.inner_text(".verdict") == result["verdict"]
    opening = page.inner_text(".summary")
    assert "(learned Bernoulli dropout)" in opening or "(Monte Carlo dropout)" in opening
    assert "NLL" not in opening
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [900] * 8
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate("document.querySelector('.scroll').scrollLeft = 1000")
    assert page.locator("tbody td").first.bounding_box()["x"] >= 0
    assert len([url for url in requested if not url.startswith("data:")]) == 1


def test_a_report_from_stored_runs(compared, shell):
    folder, client, _, result = compared
    again = json.loads(
        shell(folder, "lbd", "report", result["run_id"][:8], "--output", "again", "--json").stdout
    )
    assert (again["ranking"], again["warnings"]) == (result["ranking"], [])

    runs = choose_runs(client, [], "towns")
    runs[0].data.tags["data.test"] = "another split"
    assert "differ in their test rows" in summarise(read_records(client, runs)).warnings[0]


def test_other_rows_under_one_file_name_stay_apart_and_old_paths_are_not_shown(compared, tmp_path):
    client = compared[1]
    runs = choose_runs(client, [], "towns")
    for run in runs:
        run.data.params["data"] = "/home/ada/rows.csv"  # as 0.3.0 logged it
    runs[0].data.tags["data.train"] = "abcdef0123456789"
    records = read_records(client, runs)
    assert [x.name.endswith(" rows=abcdef") for x in records] == [True] + [False] * 5
    for file in write_report(summarise(records, ["Cannot read '/home/ada/x'."]), tmp_path):
        assert "/home/ada" not in file.read_text(encoding="utf-8")


def comparison(houses, dropout="lbd,mc", **settings):
    config = RunConfig("houses.csv", target="price", folds=1, **settings)
    return Comparison(config, parse_variants(dropout), 1, load_dataset(config, houses), None)


def test_a_changed_file_or_setting_is_another_comparison(store, make_houses):
    houses = make_houses(50)
    edited = houses.assign(price=houses.price + (houses.index == 7))
    same, again, *others = (
        comparison(houses),
        comparison(houses),
        comparison(edited),
        comparison(houses, epochs=3),
    )
    assert (same.run_id, same.children) == (again.run_id, again.children)
    assert len({child.key for each in (same, *others) for child in each.children}) == 6


def test_a_failing_child_is_reported_and_the_others_finish(store, make_houses):
    both = comparison(make_houses(50), "none,standard", epochs=1)
    broken = both.children[0]
    object.__setattr__(broken.config, "learning_rate", 1e30)
    outcomes = {
        child.variant: error
        for child, error in both.train(partial(run_jobs, processes=1, setup=dict))
    }
    assert "diverged" in outcomes["none"]
    assert outcomes["standard"] is None
    assert both.missing() == [broken]
    assert sorted(run.info.status for run in store.search_runs(["0"])) == [
        "FAILED",
        "FAILED",
        "FINISHED",
    ]
