"""A setting that would have no effect is warned of, and logged nowhere."""

import pytest

import keras_lbd
from keras_lbd.training.config.fields import flag
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.request import Request
from keras_lbd.training.tracking.store import read_config


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        ({"bins": 8, "encoding": "cp1252", "baselines": True}, {"bins", "encoding", "baselines"}),
        ({"data": "diabetes", "per_class": True, "level": 0.8}, {"per_class"}),
        ({"model": "vae", "level": 0.8, "ignore_label": 0}, {"level", "ignore_label"}),
        (
            {"dropout": "mc", "estimator": "arm", "entropy_weight": 2, "rate": 0.3},
            {"estimator", "entropy_weight"},
        ),
        ({"dropout": "none", "rate": 0.3, "manual_dir": "."}, {"rate", "manual_dir"}),
        ({"bins": 0, "baselines": False, "stream": False, "per_class": True}, set()),
    ],
)
def test_only_what_has_no_effect_is_warned_of(settings, ignored):
    request = Request(settings)
    plan = make_plan(config := request.config(), load_dataset(config))
    warned = {warning.split()[0] for warning in request.warnings(plan.unused)}
    assert warned == set(map(flag, ignored))
    for name in settings.keys() - ignored:
        assert getattr(plan.config, name) == settings[name]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_an_unused_setting_is_logged_nowhere(store, capsys):
    settings = {"dropout": "mc", "estimator": "arm", "bins": 8, "epochs": 1, "folds": 1}
    run = keras_lbd.train("diabetes", hidden=2, verbose=False, **settings)
    assert "Warning: --bins is for a table's columns" in capsys.readouterr().err
    for logged in (store.get_run(run.run_id).data.params, read_config(run.run_id)):
        assert "rate" in logged
        assert not {"estimator", "bins", "entropy_weight", "per_class"} & set(logged)
    assert Request({}, run.run_id).warnings({"rate": "It has no effect."}) == []
