import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_lbd
from keras_lbd.layers.converted import kernels_in, prior_mean_of
from keras_lbd.training.errors import UserError
from keras_lbd.training.fit.members import fit_model
from keras_lbd.training.fit.plan import make_plan
from keras_lbd.training.observer import Observer
from keras_lbd.training.recipes.backbone import locate
from keras_lbd.training.request import Request

SCALE, OFFSET = [0.01, 0.02, 0.03], [-1.0, -2.0, -3.0]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir()
        for number in range(40):
            pixels = random.integers(0, 120, (20, 24, 3)) + 100 * np.eye(3, dtype=int)[channel]
            Image.fromarray(pixels.astype("uint8")).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    import keras_hub

    keras.utils.set_random_seed(0)
    folder = tmp_path_factory.mktemp("preset")
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")
    backbone.save_to_preset(folder)
    converter = keras_hub.layers.ResNetImageConverter((16, 16), scale=SCALE, offset=OFFSET)
    converter.save_to_preset(folder)
    return folder, backbone


def planned(**settings):
    request = Request({name: str(x) if hasattr(x, "parent") else x for name, x in settings.items()})
    return make_plan(config := request.config(), request.load(config, Observer())[0])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_frozen_backbone_takes_raw_images_through_every_door(store, photos, preset, tmp_path):
    copy = shutil.copytree(preset[0], tmp_path / "preset")
    trained = keras_lbd.train(photos, backbone=copy, folds=2, epochs=6)
    shutil.rmtree(copy)
    loaded = keras_lbd.load("latest")
    assert trained.metrics["accuracy"] == loaded.evaluate(photos)["accuracy"] == 1
    assert not loaded.drift(photos)["columns"]

    image = np.asarray(Image.open(photos / "blue/0.png"), "float32")[None]
    prepared = tf.image.resize(image, (16, 16), antialias=True) * SCALE + OFFSET
    last_stage = np.mean(preset[1](prepared), axis=(1, 2))
    np.testing.assert_allclose(loaded.model.backbone(image)[:, -8:], last_stage, atol=1e-5)

    saved = tf.saved_model.load(store.download_artifacts(trained.run_id, "saved_model"))
    answer = loaded.predict(photos / "blue/0.png").iloc[0]
    np.testing.assert_allclose(saved.serve(image)["mean"][0, 0], answer.probability_blue, 1e-5)
    assert np.argmax(saved.serve(np.repeat(image, 3, axis=1))["mean"]) == 0  # at another size
    assert saved.serve(np.full_like(image, 255))["unfamiliar"]

    large = Image.open(photos / "blue/0.png").resize((333, 251), Image.Resampling.NEAREST)
    large.save(file := tmp_path / "large.jpg")
    of_file, of_array = loaded.predict(file), loaded.predict(np.asarray(Image.open(file))[None])
    np.testing.assert_allclose(of_array.novelty, of_file.novelty, atol=2e-4)

    mixed = shutil.copytree(photos, tmp_path / "mixed")
    (mixed / "red/0.png").rename(mixed / "blue/strayed.png")
    assert loaded.select(mixed, 1, wrong_labels=True).file.tolist() == ["blue/strayed.png"]


@pytest.mark.slow
def test_fine_tuning_moves_the_backbone_of_a_keras_file(photos, tmp_path):
    keras.utils.set_random_seed(0)
    own = [keras.Input((8, 8, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(8, 1)]
    keras.Sequential(own).save(tmp_path / "own.keras")
    plan = planned(
        data=photos, backbone=tmp_path / "own.keras", fine_tune=True, learning_rate=0.03, epochs=3
    )
    model, _ = fit_model(plan)
    assert plan.config.augment
    assert np.abs(model.get_weights()[0] - own[-1].kernel.numpy()).max() > 0.05
    assert plan.task.score(model, plan.test_rows).metrics["accuracy"] == 1


def test_fine_tuning_starts_from_a_fitted_head_and_the_pretrained_prior(photos, tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    first, last = layers.Conv2D(4, 1), layers.Conv2D(32, 3, kernel_initializer="random_normal")
    stack = [keras.Input((8, 8, 3)), layers.Rescaling(1 / 255), first, last]
    keras.Sequential(stack).save(tmp_path / "own.keras")
    settings = {"data": photos, "backbone": tmp_path / "own.keras", "fine_tune": True}
    plan = planned(**settings)
    sizes = [np.std(layer.kernel.numpy()) for layer in (first, last)]
    assert plan.config.learning_rate == pytest.approx(0.001 * np.mean(sizes), rel=0.05)
    model = plan.build()
    assert np.mean(np.argmax(model(plan.test_rows.x), axis=1) == plan.test_rows.y) == 1
    frozen, tuned, *head = kernels_in(model)
    assert (frozen.trainable, tuned.trainable) == (False, True)
    np.testing.assert_array_equal(prior_mean_of(tuned), last.kernel)
    assert all(prior_mean_of(kernel) is None for kernel in head)

    as_stored = kernels_in(planned(**settings, format_version=2).build())
    assert all(kernel.trainable and prior_mean_of(kernel) is None for kernel in as_stored)


def test_a_folder_is_augmented_unless_that_is_turned_off_and_gets_a_hint(photos):
    plan = planned(data=photos)
    assert plan.config.augment
    assert "try --backbone hf://" in plan.notes[-1]
    assert float(plan.build()._steered.value()) == 1
    assert not planned(data=photos, augment=False).config.augment
    assert not planned(data=photos, format_version=1).config.augment


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "weights.pth"}, "neither a .keras file nor a preset's folder"),
        ({"backbone": "resnet_19"}, "Cannot use resnet_19 as a backbone"),
        ({"backbone": "hf://no slash"}, "neither a .keras file"),
        ({"backbone": "hf://resnet"}, "Hugging Face has no open model 'resnet'"),
        ({"backbone": "resnet_19", "augment": True}, "--augment needs --fine-tune"),
        ({"backbone": "resnet_19", "prune": 0.5}, "--prune is for the mlp"),
        ({"backbone": "resnet_19", "model": "convnet"}, "not for --model convnet"),
        ({"backbone": "resnet_19", "data": "diabetes"}, "needs grey or RGB images"),
        ({"backbone": "resnet_19", "fine_tune": True, "batch_size": 1}, "at least 4; got 1"),
        ({"fine_tune": True}, "--fine-tune is for a pretrained network from --backbone"),
    ],
)
def test_mistakes_show_before_training(photos, settings, message):
    with pytest.raises(UserError, match=message):
        planned(**{"data": photos} | settings)


def test_with_no_network_the_message_comes_before_tensorflow(shell, photos, port, tmp_path):
    away = [f"HF_ENDPOINT=http://127.0.0.1:{port}", f"HF_HOME={tmp_path}", "NO_PROXY=127.0.0.1"]
    command = ["lbd", "train", photos, "--backbone", "hf://timm/resnet18.a1_in1k"]
    done = shell(tmp_path, "env", *away, "PYTHONPROFILEIMPORTTIME=1", *command, expect=2)
    assert "Check the network" in done.stderr
    assert " tensorflow\n" not in done.stderr


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(UserError, match=r"pip install 'keras-lbd\[backbones\]'"):
        locate("hf://timm/resnet18.a1_in1k")
