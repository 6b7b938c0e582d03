"""`lbd train` with no arguments in an empty folder, then MLflow's UI and the export."""

import json
import subprocess
import sys

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn.datasets import load_digits

import keras_lbd
from keras_lbd.training.tasks.wording import percent


@pytest.fixture(scope="module")
def trained(tmp_path_factory, shell):
    folder = tmp_path_factory.mktemp("digits")
    for name in ("pyproject.toml", "uv.lock"):  # of the user's own project
        (folder / name).write_text("")
    done = shell(folder, "lbd", "train", "--json")
    return folder, json.loads(done.stdout), done.stderr


@pytest.mark.slow
def test_it_is_accurate_and_quiet(trained):
    _, result, messages = trained
    assert result["metrics"]["accuracy"] >= 0.97
    assert result["metrics"]["ece"] < 0.05
    assert f"lbd export {result['run_id'][:8]}" in messages
    for noise in ("oneDNN", "WARNING", "UserWarning", "INFO", "cuda"):
        assert noise not in messages


@pytest.mark.slow
def test_the_run_keeps_everything(trained):
    folder, result, _ = trained
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    run = client.get_run(result["run_id"])
    assert run.data.metrics["test_nll"] == result["metrics"]["nll"]
    assert {"uncalibrated/test_nll", "val_mutual_information", "kl"} <= set(run.data.metrics)
    assert (run.data.params["seed"], run.data.params["hidden"]) == ("0", "(256, 256)")
    rates = client.get_metric_history(run.info.run_id, "rate/dropout_1/mean")
    kept = int(run.data.metrics.get("kept_epoch", 12))
    assert len(rates) - (kept < 12) == int(run.data.params["epochs"]) == 12
    assert run.data.metrics["rate/dropout_1/mean"] == rates[kept - 1].value
    linked = {x.key for x in client.get_logged_model(result["model_uri"].split("/")[-1]).metrics}
    assert {"test_nll", "held_out_nll", "uncalibrated/test_nll"} <= linked
    assert len(client.get_metric_history(run.info.run_id, "held_out_nll")) == 1
    files = {path.name for path in (folder / "mlruns/0" / run.info.run_id).rglob("*")}
    assert {"config.json", "model.keras", "saved_model.pb", "risk_coverage.png"} <= files


@pytest.mark.slow
def test_the_run_explains_itself(trained, monkeypatch):
    folder, result, _ = trained
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    client = MlflowClient()
    run = client.get_run(result["run_id"])
    assert {x.tags[0].value for x in run.inputs.dataset_inputs} == {"training", "testing"}
    assert f"lbd predict {result['run_id'][:8]}" in run.data.tags["mlflow.note.content"]
    rates = client.get_metric_history(run.info.run_id, "1 Dropout rates/rate of dropout_1")
    assert (rates[0].step, rates[0].value) == (0, pytest.approx(float(run.data.params["rate"])))
    assert min(name for name in run.data.metrics if "/" in name).startswith("1 Dropout rates")
    first = {name for name in run.data.metrics if name.startswith("2 Loss/")}
    assert first == {"2 Loss/training log loss", "2 Loss/validation log loss"}

    logged = client.get_logged_model(result["model_uri"].split("/")[-1])
    assert (logged.name, logged.tags["model"]) == ("digits-mlp-lbd", "mlp")
    outputs = mlflow.models.get_model_info(f"runs:/{run.info.run_id}/model").signature.outputs
    assert outputs.input_names()[:2] == ["prediction", "confidence"]
    assert keras_lbd.load(result["model_uri"]).run_id == run.info.run_id
    assert not {"uv.lock", "pyproject.toml"} & {x.name for x in (folder / "mlruns").rglob("*")}


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_export_gives_the_numbers_of_lbd_predict(trained, shell):
    folder = trained[0]
    x, y = load_digits(return_X_y=True)
    np.savez(folder / "new.npz", x=x[:40])
    shell(folder, "lbd", "export", "latest", "exported")
    shell(folder, "lbd", "predict", "exported", "new.npz", "--output", "out.csv")
    script = """
import numpy as np, tensorflow as tf
serve = tf.saved_model.load("exported").signatures["serving_default"]
np.save("served.npy", serve(inputs=tf.constant(np.load("new.npz")["x"], "float32"))["mean"])
"""
    shell(folder, sys.executable, "-c", script)
    written = pd.read_csv(folder / "out.csv")
    np.testing.assert_allclose(
        written.filter(like="probability_"), np.load(folder / "served.npy"), atol=1e-6
    )
    assert (written.prediction == y[:40]).mean() > 0.9


@pytest.mark.slow
def test_the_ui_opens_on_the_run_and_shows_its_plots(trained, background, port, page):
    folder, result, _ = trained
    with background(folder, "lbd", "ui", "--port", port, stdout=subprocess.PIPE) as server:
        link = server.stdout.readline().split()[-1]
        assert link.startswith(f"http://127.0.0.1:{port}/")
        page.goto(link)
        page.get_by_text(f"digits-mlp-lbd-{result['run_id'][:4]}").first.wait_for()
        page.goto(f"{link.split('?')[0]}/{result['run_id']}/artifacts/plots/rates_over_time.png")
        page.wait_for_function("[...document.images].some(image => image.naturalWidth == 660)")

    page.set_viewport_size({"width": 375, "height": 700})
    page.goto((folder / "mlruns/0" / result["run_id"] / "artifacts/report.html").as_uri())
    assert f"right {percent(result['metrics']['accuracy'])} of" in page.inner_text(".summary")
    assert page.inner_text(".rows tfoot").split()[-1] == "1,797"
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 6
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--help"], 0, "compare"),
        (["train", "--epoch", "3"], 2, "--epochs"),
        (["train", "--dropout", "lbdd"], 2, "Did you mean 'lbd'?"),
        (["train", "digit"], 2, "Did you mean 'digits'?"),
        (["train", "house.csv"], 2, "Did you mean 'houses.csv'?"),
        (["train", "houses.csv", "--target", "prize"], 2, "Did you mean 'price'?"),
        (["train", "tfds:mnist", "--manual-dir", "nowhere"], 2, "no folder 'nowhere'"),
        (["compare", "--dropout", "lbd,cm"], 2, "no --dropout 'cm'"),
        (["compare", "--output", "houses.csv"], 2, "must be a folder"),
        (["predict", "latest", "houses.csv", "--output", "houses.csv"], 2, "is the input file"),
        (["predict", "latest", "houses.csv", "--output", "runs.csv"], 2, "holds something else"),
        (["compare", "--output", "."], 2, "holds something else"),
        (["export", "latest", "out"], 2, "no finished run"),
    ],
)
def test_help_and_mistakes_need_no_tensorflow(
    store, tmp_path, shell, make_houses, arguments, code, message
):
    make_houses(20).to_csv(tmp_path / "houses.csv", index=False)
    (tmp_path / "runs.csv").write_text("my,own\n1,2\n")
    script = "import sys; sys.modules['tensorflow'] = None; import keras_lbd.cli.app as a; a.main()"
    done = shell(tmp_path, sys.executable, "-c", script, *arguments, expect=code)
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
