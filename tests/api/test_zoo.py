"""Each model beside the MLP, from its data to predictions, export and serving."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image
from scipy import stats
from typer.testing import CliRunner

import keras_lbd
from keras_lbd.cli.app import app
from keras_lbd.training.errors import UserError


def lbd(*arguments):
    """In this process, since starting TensorFlow takes longer than any of these commands."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def train(store, *arguments):
    """The test metrics, the MLflow model, and the names of the run's plots."""
    result = json.loads(lbd("train", *arguments, "--json"))
    plots = {found.path[6:-4] for found in store.list_artifacts(result["run_id"], "plots")}
    return result, mlflow.pyfunc.load_model(result["model_uri"]), plots


def evaluate(file):
    return json.loads(lbd("evaluate", "latest", file, "--json"))["metrics"]


def test_models_lists_the_zoo():
    assert all(name in lbd("models") for name in ("convnet", "segmenter", "vae", "recommender"))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_folder_of_images_trains_the_convnet(store, tmp_path):
    random = np.random.default_rng(0)
    for name, axis in (("across", 0), ("down", 1)):
        (tmp_path / "stripes" / name).mkdir(parents=True)
        for number in range(40):
            lines = np.expand_dims(random.integers(0, 256, 12, "uint8"), 1 - axis)
            image = Image.fromarray(np.broadcast_to(lines, (12, 12)).copy())
            image.save(tmp_path / "stripes" / name / f"{number}.png")
    result, _, _ = train(store, "stripes", "--hidden", "4,4", "--epochs", 8)
    assert store.get_run(result["run_id"]).data.params["model"] == "convnet"
    assert result["metrics"]["accuracy"] > 0.9
    lbd("predict", "latest", "stripes", "--output", "out.csv")
    table = pd.read_csv("out.csv")
    accuracy = np.mean(table["file"].str.split("/").str[0] == table["prediction"])
    assert accuracy == pytest.approx(evaluate("stripes")["accuracy"])
    assert accuracy > 0.9
    assert table["unfamiliar"].mean() < 0.1
    trained = keras_lbd.load("latest")
    assert not trained.drift("stripes")["drifted"]
    from_0_to_1 = random.random((30, 12, 12, 1))
    assert trained.predict(from_0_to_1)["unfamiliar"].all()
    assert trained.drift(from_0_to_1)["columns"] == ["brightness", "contrast"]

    lbd("train", "stripes", "--model", "mlp", "--hidden", "4", "--epochs", 1)
    lbd("report", "--experiment", "Default", "--output", "both")
    variants = sorted(pd.read_csv("both/runs.csv")["variant"])
    assert ["model=convnet" in each for each in variants].count(True) == 1
    assert len(variants) == 2


@pytest.mark.exhaustive
@pytest.mark.slow
def test_masks_train_the_segmenter(store):
    x = np.random.default_rng(0).integers(0, 2, (30, 3, 3), "uint8").repeat(3, 1).repeat(4, 2)
    x, y = 255 * x, np.where(x, 7, 3)
    y[:, 0] = 9
    np.savez("masks.npz", x_train=x[:24], y_train=y[:24], x_test=x[24:], y_test=y[24:])
    options = "--ignore-label", 9, "--hidden", "4,4", "--epochs", 8, "--learning-rate", 0.02
    result, served, plots = train(store, "masks.npz", *options)
    assert result["metrics"]["mean_iou"] > 0.9
    assert "segmentations" in plots
    assert evaluate("masks.npz") == pytest.approx(result["metrics"])

    lbd("predict", "latest", "masks.npz", "--output", "maps.npz")
    maps = np.load("maps.npz")
    accuracy = np.mean((maps["prediction"] == y[24:])[:, 1:])
    assert accuracy == pytest.approx(result["metrics"]["accuracy"])
    rows = served.predict(x[24:].astype("float32"))
    np.testing.assert_array_equal(rows["prediction"].tolist(), maps["prediction"])
    np.testing.assert_allclose(rows["entropy"].tolist(), maps["entropy"], atol=1e-5)
    np.testing.assert_allclose(rows["novelty"], maps["novelty"], atol=1e-4)
    assert keras_lbd.load("latest").predict(x[:3] / 255)["unfamiliar"].all()
    Image.fromarray(x[24]).save("street.png")
    lbd("predict", "latest", "street.png", "--output", "maps.npz")
    one = np.load("maps.npz")
    assert one["filename"].tolist() == ["street.png"]
    np.testing.assert_array_equal(one["prediction"][0], rows["prediction"][0])
    with pytest.raises(UserError, match="holds something else"):
        lbd("predict", "latest", "masks.npz", "--output", "masks.npz")
    np.savez("maps.npz", **dict(one), checked=[True])
    with pytest.raises(UserError, match="was changed"):
        lbd("predict", "latest", "street.png", "--output", "maps.npz")


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_vae_finds_rows_that_break_a_tables_pattern(store):
    random = np.random.default_rng(0)
    size = random.uniform(1, 9, 400)
    weight, kind = 100 * size + random.normal(0, 20, 400), np.where(size > 5, "big", "small")
    table = pd.DataFrame({"size": size, "weight (g)": weight, "kind": kind, "faults": 0}).round(2)
    table.to_csv("usual.csv", index=False)
    table.assign(size=10 - size)[np.abs(size - 5) > 1].to_csv("odd.csv", index=False)
    options = "--model", "vae", "--ood", "odd.csv", "--epochs", 6, "--latent", 2
    result, served, plots = train(store, "usual.csv", *options)
    assert result["metrics"]["ood_auroc"] > 0.95
    assert 1 <= result["metrics"]["active_units"] <= 2
    # The best that a model can do without the pattern: two standardised Gaussians, two coin flips
    # for the one-hot kind, and the constant at the least noise allowed.
    independent = 2 * stats.norm.entropy() + 2 * np.log(2) - stats.norm.logpdf(0, scale=0.05)
    assert result["metrics"]["nll"] < independent - 1
    assert {"reconstructions", "samples", "latent_space", "anomaly_scores"} <= plots
    assert evaluate("odd.csv")["nll"] > result["metrics"]["nll"] + 3

    trained = keras_lbd.load("latest")
    scores = trained.predict(table)["anomaly_score"]
    np.testing.assert_allclose(served.predict(table)["anomaly_score"], scores, atol=1e-3)
    for change in ({"kind": "never seen"}, {"size": np.nan}, {"faults": 1}):
        assert (trained.predict(table.assign(**change))["anomaly_score"] > scores).all(), change
    odd = trained.predict("odd.csv")
    is_high = (
        odd["anomaly_score"] > store.get_run(result["run_id"]).data.metrics["anomaly_threshold"]
    )
    assert is_high.mean() > 0.8
    assert odd["unfamiliar"][is_high].all()
    assert odd["unfamiliar_because"][is_high].str.contains("size = ").mean() > 0.8
    assert "anomaly_score" in {t["name"] for t in trained.drift("odd.csv")["tests"] if t["drifted"]}
    made = pd.DataFrame(trained.model.generate(300))
    assert np.median(np.abs(made["weight (g)"] - 100 * made["size"])) < 40
    assert np.mean((made["size"] > 5) == (made["kind"] == "big")) > 0.85


@pytest.mark.slow
def test_the_recommender_answers_in_the_files_own_ids(store, caplog):
    random = np.random.default_rng(0)
    users = random.integers(0, 150, 1200)
    items = [f"0{user % 5}{random.integers(10)}" for user in users]
    table = pd.DataFrame({"customer": [f"Zoë {user}" for user in users], "product": items})
    table.to_csv("sales.csv", index=False)
    options = "--model", "recommender", "--hidden", 32, "--latent", 8, "--learning-rate", 0.02
    result, _, plots = train(store, "sales.csv", *options, "--epochs", 12)
    ndcg = {name: found["ndcg_at_100"] for name, found in result["compared_with"].items()}
    assert min(result["metrics"]["ndcg_at_100"], ndcg["ease"]) > ndcg["popularity"] + 0.15
    assert "rate_by_popularity" in plots
    assert keras_lbd.load("latest").model.linear_term.coefficients.numpy().any()

    for _ in range(2):  # the second time over its own output
        lbd("predict", "latest", "sales.csv", "--output", "top.csv", "--top", 3)
    top = pd.read_csv("top.csv", dtype={"product": str})
    assert top["customer"].tolist() == np.repeat(table["customer"].unique(), 3).tolist()
    assert top.merge(table).empty
    best = top[top["rank"] == 1]
    assert (
        np.mean(best["product"].str[1].astype(int) == best["customer"].str[4:].astype(int) % 5)
        > 0.9
    )

    lbd("export", "latest", "saved")
    new = pd.DataFrame({"customer": ["a", "b"], "product": [items[0], "unknown"]})
    assert keras_lbd.load("saved").predict(new, top=1)["known_items"].tolist() == [1, 0]
    assert "no known item all get the same list: 1 of 2" in caplog.text
    seen = np.isin(
        keras_lbd.load("saved").model.metadata["items"], table["product"][users == users[0]]
    )
    saved = tf.saved_model.load("saved")
    ids = saved.serve(seen[None].astype("float32"))["top_item_ids"].numpy()[0, :3]
    assert [each.decode() for each in ids] == top["product"][:3].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("diabetes", "--model", "convnet"), "needs images, each with a class"),
        (("planes.npz", "--model", "convnet"), "have their channels first"),
        (("digits", "--model", "vae", "--test", "bright.npz"), "pixels from 0 to 16, but"),
        (("digits", "--model", "segmenter"), "a mask of labels"),
        (("digits", "--latent", 3), "The mlp has no use for --latent"),
        (("digits", "--model", "vae", "--folds", 3), "single network"),
        (("diabetes", "--model", "vae", "--likelihood", "bernoulli"), "is for pixels"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_a_run_starts(store, arguments, message):
    np.savez("planes.npz", x=np.ones((20, 3, 8, 8)), y=np.arange(20) % 2)
    np.savez("bright.npz", x=np.full((20, 64), 255))
    with pytest.raises(UserError, match=message):
        lbd("train", *arguments)
    assert not store.search_runs(["0"])
