"""A table of support messages, from training to serving, with hashed text and with a backbone."""

import json
import sys
import zipfile

import mlflow
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_lbd
from keras_lbd.sklearn import LBDClassifier
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.embedding import open_text_backbone
from keras_lbd.training.recipes.backbone import TEXT_EXAMPLE, locate

pytestmark = pytest.mark.slow

FILLERS = "the my order app account today again please with since last week was is not very"
KEYWORDS = {"billing": "refund", "login": "password", "shipping": "parcel"}
TINY = {"folds": 1, "epochs": 3, "hidden": (16,)}
OTHER = ["Wie wird morgen das Wetter in Berlin?", "明天天气怎么样", "Bake chocolate muffins slowly"]


def messages(rows, seed=0, keywords=KEYWORDS):
    random = np.random.default_rng(seed)
    teams = random.choice(list(keywords), rows)
    words = ([*random.choice(FILLERS.split(), 7), keywords[team]] for team in teams)
    return pd.DataFrame(
        {"message": [" ".join(random.permutation(x)) for x in words], "team": teams}
    )


@pytest.fixture(scope="module")
def run(module_store):
    table = messages(500)
    table.loc[::50, "message"] = None
    return keras_lbd.train(table, "team", verbose=False, **TINY)


def test_it_learns_from_text_alone_and_stores_no_word(run, tmp_path):
    assert run.metrics["accuracy"] > 0.9
    assert run.explain()["importance"]["message"] > 0.5
    run.export(tmp_path / "export")
    stored = [x.read_bytes() for x in (tmp_path / "export").rglob("*") if x.is_file()]
    with zipfile.ZipFile(next((tmp_path / "export").rglob("*.keras"))) as archive:
        stored += map(archive.read, archive.namelist())
    assert not any(word.encode() in content for word in KEYWORDS.values() for content in stored)
    real = run.model.encoder.encode({"message": messages(500).message.to_numpy(object)}).numpy()
    assert np.abs(run.model.background[:, None] - real).max(axis=2).min() > 0.05


def test_reasons_name_the_word_and_serving_agrees(run):
    rows = messages(6, seed=1)
    rows.loc[0, "message"] += " " + " ".join(f"{word}{word}" for word in FILLERS.split())
    odd = pd.DataFrame({"message": ["", "refund " * 5000, *OTHER]})
    rows = pd.concat([rows, odd], ignore_index=True)
    ours = run.predict(rows[["message"]], reasons=1)
    for team, reason in zip(rows.team[:6], ours.reason_1, strict=False):
        assert KEYWORDS[team] in reason
        assert f"raises P({team})" in reason
        assert reason.count(" ") < 14
    assert ours.reason_1[6].startswith("message = missing")
    model = mlflow.pyfunc.load_model(f"runs:/{run.run_id}/model")
    served = model.predict(rows[["message"]], params={"reasons": 1})
    for name in ("prediction", "unfamiliar", "unfamiliar_because"):
        assert list(served[name]) == list(ours[name])
    assert list(served.reason_1[:8]) == list(ours.reason_1[:8])
    np.testing.assert_allclose(served.novelty, ours.novelty, atol=1e-4)


def test_other_subjects_and_languages_are_unfamiliar_and_drift(run):
    assert run.predict({"message": OTHER}).unfamiliar.all()
    assert not run.predict({"message": "please, I want a refund for my order"}).unfamiliar[0]
    usual = messages(300, seed=2)
    assert run.predict(usual).unfamiliar.mean() < 0.06
    assert "message" not in run.drift(usual)["columns"]
    assert "message" in run.drift({"message": OTHER * 20})["columns"]
    assert len(run.select(usual.drop(columns="team"), 5)) == 5


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_formats_without_strings_refuse(run, tmp_path, format):
    with pytest.raises(UserError, match=r"cannot read text.*'message'"):
        run.export(tmp_path / f"model.{format.replace('litert', 'tflite')}", format)


@pytest.mark.exhaustive
def test_an_update_learns_a_new_intent_and_keeps_the_old_ones(run):
    new = {"privacy": "gdpr"}
    updated = run.update(messages(100, seed=3, keywords=new))
    rows = messages(200, seed=4, keywords=KEYWORDS | new)
    predicted = updated.predict(rows[["message"]])
    assert (predicted.prediction == rows.team).groupby(rows.team).mean().min() > 0.9
    assert predicted.unfamiliar.mean() < 0.1


# A pretrained backbone.


@pytest.fixture
def tiny_bert(tmp_path):
    """A random one-layer BERT, in the files that sentence-transformers writes."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    pytest.importorskip("keras_hub")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "re", "##fund", "##f", "!", "cafe"]
    pieces += ["password", "parcel", *FILLERS.split()]
    sizes = {"word": len(pieces), "position": 32, "token_type": 2}
    shapes = {f"embeddings.{k}_embeddings.weight": (rows, 16) for k, rows in sizes.items()}
    dense = ["attention.self.query", "attention.self.key", "attention.self.value"]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    for name in ("pooler.dense", *(f"encoder.layer.0.{each}" for each in dense)):
        shapes |= {f"{name}.weight": (16, 16), f"{name}.bias": (16,)}
    random = np.random.default_rng(0)
    weights = {k: random.normal(0, 0.2, shape).astype("float32") for k, shape in shapes.items()}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        weights[f"{name}.LayerNorm.weight"] = np.ones(16, "float32")
        weights[f"{name}.LayerNorm.bias"] = np.zeros(16, "float32")
    (folder := tmp_path / "bert" / "1_Pooling").mkdir(parents=True)
    save_file(weights, folder.parent / "model.safetensors")
    (folder.parent / "vocab.txt").write_text("\n".join(pieces))
    files = {
        "config": {"model_type": "bert", "vocab_size": len(pieces), "max_position_embeddings": 32}
        | {"num_hidden_layers": 1, "num_attention_heads": 2}
        | {"hidden_size": 16, "intermediate_size": 16},
        "tokenizer_config": {"do_lower_case": True},
        "sentence_bert_config": {"max_seq_length": 12},
        "1_Pooling/config": {"pooling_mode_mean_tokens": True},
    }
    for name, content in files.items():
        (folder.parent / f"{name}.json").write_text(json.dumps(content))
    return folder.parent


def test_a_backbone_cuts_and_pools_as_its_files_say(tiny_bert):
    texts = ["Refund! Café rex", "cafe " * 50]
    for mode, pool in {"cls_token": lambda x: x[0], "max_tokens": lambda x: x.max(0)}.items():
        (tiny_bert / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
        embedder = open_text_backbone(tiny_bert)
        every_ids = [[2, 5, 6, 8, 9, 1, 3], [2, *[9] * 10, 3]]
        for embedding, ids in zip(embedder.embedded(texts), every_ids, strict=True):
            ids = np.array([ids])
            inputs = {"token_ids": ids, "padding_mask": ids > 0, "segment_ids": 0 * ids}
            outputs = embedder.network(inputs)["sequence_output"].numpy()[0]
            np.testing.assert_allclose(embedding, pool(outputs), atol=1e-5)
    (tiny_bert / "modules.json").write_text('[{"type": "models.Dense", "path": "2_Dense"}]')
    with pytest.raises(UserError, match="pools with Dense"):
        open_text_backbone(tiny_bert)


def test_a_backbone_needs_a_text_and_stays_frozen(tiny_bert, module_store):
    table = messages(100).assign(x=np.random.default_rng(0).normal(size=100))
    with pytest.raises(UserError, match="--type COLUMN=text"):
        keras_lbd.train(table, "team", backbone=str(tiny_bert), drop=["message"], verbose=False)
    with pytest.raises(UserError, match="stays frozen"):
        keras_lbd.train(table, "team", backbone=str(tiny_bert), fine_tune=True, verbose=False)


@pytest.mark.exhaustive
def test_a_backbone_goes_into_the_models_files(tiny_bert, tmp_path, shell):
    table, new = messages(300), messages(20, seed=1)[["message"]]
    fitted = LBDClassifier(backbone=str(tiny_bert), **TINY).fit(table[["message"]], table.team)
    expected = fitted.predict_proba(new)
    assert fitted.model_.encoder.texts[0].embedding
    assert fitted.score(new, messages(20, seed=1).team) > 0.9
    fitted.model_.save(tmp_path / "model.keras")
    fitted.model_.export(tmp_path / "export")
    x = {"message": new.message.to_numpy(object)}
    loaded = keras_lbd.load(tmp_path / "model.keras").model
    np.testing.assert_allclose(loaded.predict_distribution(x).mean, expected, atol=1e-4)
    script = """
import json, sys, tensorflow as tf
serve = tf.saved_model.load("export").signatures["serving_default"]
print(json.dumps(serve(message=tf.constant(sys.argv[1:]))["mean"].numpy().tolist()))
"""
    served = json.loads(shell(tmp_path, sys.executable, "-c", script, *new.message).stdout)
    np.testing.assert_allclose(served, expected, atol=1e-4)


@pytest.mark.exhaustive
def test_minilm_gives_the_embeddings_of_its_reference_implementation():
    """The numbers are `SentenceTransformer(name).encode(texts)[:, :4]`, from version 6.3.0."""
    try:
        folder = locate(TEXT_EXAMPLE)
    except UserError as error:
        pytest.skip(str(error))
    expected = {
        "What's the weather like in Paris tomorrow?": [0.0277, 0.0051, 0.0927, 0.0103],
        "我的卡还没有到": [0.012, 0.0453, 0.0605, 0.0307],
        "Café déjà-vu, naïve İstanbul!": [0.0259, -0.0005, 0.0428, 0.0553],
        "I was charged twice. " * 100: [0.0433, -0.0049, 0.05, 0.0038],
        "\u039f\u0394\u039f\u03a3 stra\u00dfe \uff46\uff55\uff4c\uff4c": [
            0.0152,
            0.1267,
            -0.0012,
            -0.0145,
        ],
    }
    embeddings = open_text_backbone(folder).embed(tf.constant(list(expected)))
    np.testing.assert_allclose(embeddings[:, :4], list(expected.values()), atol=5e-4)
