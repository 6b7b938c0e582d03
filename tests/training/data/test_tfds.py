import gzip
import pickle
import socket

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.images import decode
from keras_lbd.training.data.sources import load_dataset
from keras_lbd.training.errors import UserError


class LbdShades(tfds.core.GeneratorBasedBuilder):
    """Images of different sizes, whose shade is their class. Its test labels are withheld."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "Put shades.txt in the folder."

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(None, None, 1)),
            "label": tfds.features.ClassLabel(names=["dark", "light"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
        )

    def _split_generators(self, manager):
        rows = int((manager.manual_dir / "shades.txt").read_text())
        sizes = {"train": (rows, True), "validation": (4, True), "test": (2, False)}
        return {split: self._generate_examples(*size) for split, size in sizes.items()}

    def _generate_examples(self, rows, labelled):
        for row in range(rows):
            image = np.full((4 + row, 5, 1), 200 * (row % 2), "uint8")
            yield row, {"image": image, "label": row % 2 if labelled else -1}


@pytest.fixture
def tfds_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    return tmp_path


def test_tfds_from_a_manual_folder(tfds_folder, capsys):
    (tfds_folder / "shades.txt").write_text("12")
    dataset = load_dataset(RunConfig("tfds:lbd_shades", manual_dir=str(tfds_folder)))
    assert (dataset.class_names, dataset.train.x.shape, len(dataset.test)) == (
        ("dark", "light"),
        (12, 64, 64, 1),
        4,
    )
    np.testing.assert_array_equal(dataset.train.x[:, 0, 0, 0], 200 * dataset.train.y)
    assert capsys.readouterr().out == ""


def test_tfds_streams(tfds_folder):
    (tfds_folder / "shades.txt").write_text("60")
    config = RunConfig("tfds:lbd_shades", manual_dir=str(tfds_folder), stream=True, image_size=8)
    dataset = load_dataset(config)
    [rows] = pickle.loads(pickle.dumps(dataset.stream)).chunks(0)
    assert (len(dataset.train), len(dataset.test), rows.x.shape) == (12, 4, (48, 8, 8, 1))
    assert rows.y.sum() + dataset.train.y.sum() == 30
    np.testing.assert_array_equal(rows.x[:, 0, 0, 0], 200 * rows.y)


class LbdColumns(LbdShades):
    def _info(self):
        columns = {"size": np.float32, "town": tfds.features.Text()}
        features = {"columns": columns, "label": tfds.features.ClassLabel(names=["low", "high"])}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("columns", "label"),
        )

    def _generate_examples(self, rows, labelled):
        for row in range(rows):
            columns = {"size": row + 0.5, "town": "aé"[row % 2]}
            yield row, {"columns": columns, "label": row % 2}


def test_tfds_columns_are_a_table(tfds_folder):
    (tfds_folder / "shades.txt").write_text("60")
    whole, streamed = (
        load_dataset(RunConfig("tfds:lbd_columns", manual_dir=str(tfds_folder), stream=stream))
        for stream in (None, True)
    )
    [rows] = streamed.stream.chunks(0)
    assert whole.class_names == streamed.class_names == ("high", "low")
    assert sorted([*rows.x["size"], *streamed.train.x["size"]]) == sorted(whole.train.x["size"])
    np.testing.assert_array_equal(rows.x["town"] == "é", rows.y == 0)


class LbdPictures(LbdShades):
    def _info(self):
        features = super()._info().features
        return tfds.core.DatasetInfo(builder=self, features=features)


def test_the_vae_takes_a_tfds_set_that_names_no_target(tfds_folder):
    (tfds_folder / "shades.txt").write_text("12")
    with pytest.raises(UserError, match="names no input and target"):
        load_dataset(RunConfig("tfds:lbd_pictures"))
    dataset = load_dataset(RunConfig("tfds:lbd_pictures", manual_dir=str(tfds_folder), model="vae"))
    assert (dataset.class_names, len(dataset.train), len(dataset.test)) == ((), 12, 2)


def test_tfds_with_no_network_names_the_fix(tfds_folder, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound, so that it is nobody else's, but not listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/shades.txt"
        info = tfds.download.checksums.UrlInfo(tfds.core.utils.Size(2), "0", "shades.txt")
        monkeypatch.setattr(LbdShades, "url_infos", {url: info})
        with pytest.raises(UserError, match=r"no network.*--manual-dir: .*shades.txt"):
            load_dataset(RunConfig("tfds:lbd_shades"))


def test_an_unknown_tfds_name_gets_the_nearest(tfds_folder):
    with pytest.raises(UserError, match="Did you mean 'fashion_mnist'"):
        load_dataset(RunConfig("tfds:fashionmnist"))


class LbdZipped(LbdShades):
    def _split_generators(self, manager):
        rows = int(manager.extract(manager.manual_dir / "rows.gz").read_text())
        return {"train": self._generate_examples(rows, True)}


class LbdZippedToo(LbdZipped):
    pass


def test_tfds_sets_whose_files_share_a_name_stay_apart(tfds_folder):
    for name, rows in {"lbd_zipped": 10, "lbd_zipped_too": 20}.items():
        (folder := tfds_folder / name).mkdir()
        (folder / "rows.gz").write_bytes(gzip.compress(str(rows).encode()))
        dataset = load_dataset(RunConfig(f"tfds:{name}", manual_dir=str(folder)))
        assert len(dataset.train) + len(dataset.test) == rows


def test_tfds_refuses_another_sets_files(tfds_folder):
    for name in ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"):
        (tfds_folder / f"{name}-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(UserError, match="is not the file of tfds:mnist"):
        load_dataset(RunConfig("tfds:mnist", manual_dir=str(tfds_folder)))


class LbdPassengers(LbdShades):
    """Its inputs are named by a dict, as those of `titanic` are."""

    def _info(self):
        label = tfds.features.ClassLabel
        features = {
            "age": np.float32,
            "deck": label(num_classes=3),
            "lived": label(names=["n", "y"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=({"age": "age", "deck": "deck"}, "lived"),
        )

    def _generate_examples(self, rows, labelled):
        for row in range(rows):
            yield row, {"age": row + 0.5, "deck": row % 3, "lived": row % 2}


def test_dict_keys_make_a_table_whose_class_labels_are_categories(tfds_folder):
    (tfds_folder / "shades.txt").write_text("30")
    dataset = load_dataset(RunConfig("tfds:lbd_passengers", manual_dir=str(tfds_folder)))
    assert [column.kind for column in dataset.spec.schema.columns] == ["number", "category"]
    x = dataset.train.x
    assert x["deck"].tolist() == [str(int(age) % 3) for age in x["age"]]


class LbdNoise(LbdShades):
    IMAGE = np.random.default_rng(0).integers(0, 256, (50, 70, 1), "uint8")

    def _generate_examples(self, rows, labelled):
        for row in range(rows):
            yield row, {"image": self.IMAGE, "label": row % 2}


def test_images_are_resized_as_they_will_be_for_prediction(tfds_folder):
    (tfds_folder / "shades.txt").write_text("12")
    dataset = load_dataset(RunConfig("tfds:lbd_noise", manual_dir=str(tfds_folder), image_size=8))
    Image.fromarray(LbdNoise.IMAGE[..., 0]).save(path := tfds_folder / "new.png")
    np.testing.assert_array_equal(dataset.train.x[:1], decode([path], (8, 8, 1)))
