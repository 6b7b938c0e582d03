"""Which columns are text, what their features are, and what the targets decide about them."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

import keras_lbd
from keras_lbd.models.tabular.ngrams import MAX_CHARACTERS, Buckets
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.data.tables.text import _cross_fitted_ridge, _training_weights
from keras_lbd.training.fit.plan import make_plan

ROWS = 400
WORDS = "the my order app account today again please with since last week was is not very"


def phrases(*parts, between=" "):
    """Each cell has one random word of each part."""
    random = np.random.default_rng(len(parts))
    return [between.join(random.choice(part.split()) for part in parts) for _ in range(ROWS)]


SENTENCES = phrases(*[WORDS] * 8)
JOBS = phrases(
    "Senior Junior Chief Deputy Assistant Lead",
    "Police Fire Library Transit Health Budget",
    "Officer Manager Analyst Clerk Inspector",
)
SYLLABLES = "Ka Lo Mi Ru Te Vo Ze Ba"
RARE_NAMES = [
    f"{a.title()} {b.title()}"
    for a, b in zip(*(phrases(*[SYLLABLES] * n, between="") for n in (2, 3)), strict=True)
]


def loaded(columns, **flags):
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=ROWS)} | columns)
    table["y"] = table.get("y", np.arange(ROWS) % 2)
    config = RunConfig("DataFrame", target="y", **flags)
    return config, load_dataset(config, table)


def kind_of(name, values, **flags):
    return loaded({name: values}, **flags)[1].spec.schema.columns[1].kind


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("v", SENTENCES, "text"),
        ("v", JOBS, "text"),
        ("v", phrases(*["我 的 卡 还 没 有 到 退 款 密 码"] * 12, between=""), "text"),
        ("v", phrases(*["บัตร ของ ฉัน ยัง ไม่ มา เงิน คืน"] * 6, between=""), "text"),
        ("v", RARE_NAMES, "dropped"),
        ("customer", [name.lower() for name in RARE_NAMES], "dropped"),
        ("v", [f"{name}, Mrs. Edith Maud" for name in RARE_NAMES], "dropped"),
        ("v", phrases(*["王 李 张 刘 陈 杨 伟 芳 娜 敏"] * 3, between=""), "dropped"),
        ("v", [f"{name.replace(' ', '.')}@example.com" for name in RARE_NAMES], "dropped"),
        ("v", [f"INV {n:05d}-X" for n in range(ROWS)], "dropped"),
        ("v", [f"North store {n % 120}" for n in range(ROWS)], "category"),
        ("email_subject", phrases(*[WORDS] * 4), "text"),
        ("message_from_customer", phrases(*[WORDS] * 5), "text"),
        ("message", SENTENCES[:50] * 8, "text"),
        ("v", [job.replace("Senior", "Sr.").replace("Lead", "Sr") for job in JOBS], "text"),
        ("product", [*dict.fromkeys(JOBS), *JOBS[:5] * 80][:ROWS], "text"),
        ("tags", phrases(*[WORDS] * 5, between=","), "text"),
        ("v", phrases(*[" ".join(f"E{n}" for n in range(50))] * 8), "text"),
        ("policyholder", [f"{name} Kalo" for name in RARE_NAMES], "dropped"),
        ("authors", [f"{name}, {name}, {name}" for name in RARE_NAMES], "dropped"),
        ("v", [name.replace(" ", " B. ") for name in RARE_NAMES], "dropped"),
        ("v", [f"{name} Kalo <{name[:4]}@example.com>" for name in RARE_NAMES], "dropped"),
        ("v", phrases("very quite", "good bad poor"), "category"),
    ],
)
def test_prose_and_titles_are_text_but_names_and_ids_are_not(name, values, kind):
    assert kind_of(name, values) == kind


def test_flags_and_stored_configs_overrule():
    assert kind_of("v", RARE_NAMES, type=("v=text",)) == "text"
    assert kind_of("v", JOBS, type=("v=category",)) == "category"
    for version in (1, 2, 3):
        assert not RunConfig.from_settings({"format_version": version}).text_columns
    assert RunConfig.from_settings(RunConfig().to_json()).text_columns
    assert kind_of("v", SENTENCES, text_columns=False) == "dropped"
    assert kind_of("v", JOBS, text_columns=False) == "category"


def test_a_users_type_cannot_take_the_name():
    with pytest.raises(ValueError, match=r"other than .*text"):
        keras_lbd.register_column_type(type("Mine", (keras_lbd.ColumnType,), {"name": "text"}))


def test_the_vectors_are_scikit_learns_tf_idf_under_other_numbers():
    texts = SENTENCES[:60]
    ours = Buckets.fit(texts, 1).matrix(texts)
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit_transform(texts)
    characters = TfidfVectorizer(analyzer="char", ngram_range=(3, 4), sublinear_tf=True)
    characters = characters.fit_transform(f" {text} " for text in texts)
    expected = (words @ words.T + characters @ characters.T).toarray()
    # A few n-grams share a bucket.
    assert np.mean(np.abs((ours @ ours.T).toarray() - expected) < 0.01) > 0.98


def test_features_ignore_spelling_other_rows_and_the_end_of_a_very_long_cell():
    buckets, long = Buckets.fit(SENTENCES, 3), "word " * MAX_CHARACTERS
    same = ["Café order", "CAFE\u0301\u00a0 order", "\uff43\uff41\uff46\uff45\torder"]
    texts = tf.constant([*same, long, long + "refund", b"\xff", "\u200b", "🙂", *SENTENCES])
    features = buckets.features(texts, 64, 1.0).numpy()
    assert np.isfinite(features).all()
    np.testing.assert_array_equal(features[[0, 0, 3]], features[[1, 2, 4]])
    np.testing.assert_array_equal(features[-1:], buckets.features(texts[-1:], 64, 1.0))
    assert buckets.features(texts[:0], 64, 1.0).shape == (0, 64)


def test_new_texts_become_familiar_and_keep_their_features():
    old, texts = Buckets.fit(SENTENCES, 3), tf.constant([*JOBS[:5], *SENTENCES[:5]])
    new = old.extended(JOBS, 3)
    np.testing.assert_array_equal(old.features(texts, 64, 1.0), new.features(texts, 64, 1.0))
    assert np.min(old.rarity(texts[:5])) > 0.8 > 0.3 > np.max(new.rarity(texts[:5]))


def test_the_regression_is_a_ridge_that_never_sees_a_rows_own_fold():
    random = np.random.default_rng(0)
    x, y, folds = random.normal(size=(50, 6)), random.normal(size=(50, 2)), np.arange(50) % 5
    weights = random.uniform(0.5, 2, 50)
    slopes, held_out = _cross_fitted_ridge(x, y, list(_training_weights(folds, weights)))
    ridge, rest = Ridge(fit_intercept=False), folds != 2
    np.testing.assert_allclose(slopes, ridge.fit(x, y, weights).coef_.T, atol=1e-6)
    expected = ridge.fit(x[rest], y[rest], weights[rest]).predict(x[~rest])
    np.testing.assert_allclose(held_out[~rest], expected, atol=1e-6)


def test_a_text_that_says_nothing_is_shut_out_and_each_text_has_one_gate():
    y = np.random.default_rng(1).random(ROWS) < 0.5
    ticket = [f"{text} {'refund' if k else 'login'}" for text, k in zip(SENTENCES, y, strict=True)]
    plan = make_plan(*loaded({"ticket": ticket, "notes": phrases(*[WORDS] * 9), "y": y}))
    encoder, features = plan.rows.encoder, plan.rows.features
    assert not features[:, encoder.positions("notes")].any()
    assert [note for note in plan.notes if "'notes' says nothing" in note]
    # Otherwise it would be named as the cause of every unusual row.
    measures = encoder.read(plan.rows.raw.x).numbers[:, -1]
    assert np.allclose(measures, encoder.measured[-1].centre)
    assert len(set(np.array(encoder.gate_owners())[encoder.positions("ticket")])) == 1
    effects = features[:, encoder.effect_positions("ticket")[0]]
    assert np.mean((effects > 0) == plan.rows.raw.y) > 0.95


def test_screening_can_be_turned_off():
    plan = make_plan(*loaded({"notes": SENTENCES}, screen_columns=False))
    assert plan.rows.features[:, plan.rows.encoder.positions("notes")].any()


def test_many_classes_get_a_wide_vector():
    y = [f"intent {chr(97 + n % 20)}" for n in range(ROWS)]
    ticket = [f"{text} topic{name[-1] * 3}" for text, name in zip(SENTENCES, y, strict=True)]
    plan = make_plan(*loaded({"ticket": ticket, "y": y}, drop=("x",)))
    assert plan.rows.features.shape[1] == 2048
    assert (plan.config.hidden, plan.config.input_rate) == ((256,), 0)
