import zlib

import numpy as np
import pytest
from PIL import Image

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data import images
from keras_lbd.training.data.sources import load_dataset, load_ood_inputs
from keras_lbd.training.errors import UserError

SHADES = {"dark": 40, "light": 200}


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (6, 4))).save(path, **options)


def fill(folder, count=6):
    for name, shade in SHADES.items():
        for number in range(count):
            save(folder / name / f"{number}.png", Image.new("L", (6, 4), shade))
    return folder


def load(folder, **settings):
    return load_dataset(RunConfig(str(folder), **settings))


def assert_shades_match_classes(rows, names):
    assert rows.x[:, 0, 0, 0].tolist() == [SHADES[names[label]] for label in rows.y]


def test_a_folder_as_an_archive_leaves_it(tmp_path):
    folder = fill(tmp_path / "pets")
    save(folder / "dark" / "more" / "A.PNG", Image.new("L", (6, 4), 40))
    (folder / "dark" / "loop").symlink_to(folder)
    for junk in ("__MACOSX/pets/a.png", "pets/.cache/a.png", "pets/dark/._0.png", "pets/Thumbs.db"):
        (tmp_path / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / junk).write_text("junk")
    dataset = load(tmp_path)
    assert (dataset.task, dataset.class_names) == ("classification", ("dark", "light"))
    assert (dataset.train.x.dtype, dataset.spec.is_image_folder) == ("uint8", True)
    assert (dataset.train.x.shape, len(dataset.test)) == ((11, 4, 6, 1), 2)
    assert_shades_match_classes(dataset.train, dataset.class_names)

    assert load(folder, image_size=8).train.x.shape[1:] == (8, 8, 1)
    save(folder / "light" / "big.jpg", Image.new("RGB", (300, 200)))
    assert load(folder).train.x.shape[1:] == (64, 64, 3)


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [
        ({"Train": 6, "test": 2, "val": 1}, (14, 4)),
        ({"seg_train/seg_train": 6, "validation": 1}, (12, 2)),
        ({"train": 10}, (16, 4)),
    ],
)
def test_given_splits(tmp_path, parts, sizes):
    for name, count in parts.items():
        fill(tmp_path / name, count)
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.test)) == sizes
    assert_shades_match_classes(dataset.test, dataset.class_names)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("train", "test1"), "a class, or the training images"),
        (("train", "aug_train", "test"), "Both .*aug_train and .* look like the train images"),
        (("train", "val/images", "val/more", "test"), "images is none of the training classes"),
    ],
)
def test_splits_that_could_be_misread(tmp_path, parts, message):
    for name in parts:
        fill(tmp_path / name)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_a_folder_beside_the_splits_is_named(tmp_path):
    for name in ("train/train", "eval", "extra"):
        fill(tmp_path / name)
    left_out = [note for note in load(tmp_path).notes if note.startswith("Left out")]
    assert left_out == [f"Left out {tmp_path / 'extra'}, which is not named train, val or test."]


def test_train_may_be_a_class_and_the_vae_needs_none(tmp_path):
    (fill(tmp_path) / "light").rename(tmp_path / "train")
    assert load(tmp_path).class_names == ("dark", "train")
    assert load(tmp_path, model="vae").class_names == ("dark", "train")
    flat = load(fill(tmp_path, 10) / "dark", model="vae")
    assert (flat.task, flat.class_names, len(flat.train)) == ("density", (), 8)


def test_folders_for_test_and_ood(tmp_path):
    save(tmp_path / "new" / "LIGHT" / "a.png", Image.new("RGB", (9, 9), (200,) * 3))
    new = str(tmp_path / "new")
    config = RunConfig(str(fill(tmp_path / "data")), test=new, ood=new)
    dataset = load_dataset(config)
    assert dataset.test.y.tolist() == [1]
    np.testing.assert_array_equal(load_ood_inputs(config, dataset), np.full((1, 4, 6, 1), 200))
    assert images.read_labelled(new, (4, 6, 1), ["light", "dark"]).y.tolist() == [0]
    with pytest.raises(UserError, match=r"never saw the test labels \['LIGHT'\]"):
        images.read_labelled(new, (4, 6, 1), ["cat", "dog"])

    x, y, config = dataset.train.x, np.repeat(["dark", "light"], 6), RunConfig("arrays", test=new)
    assert load_dataset(config, (x, y)).test.y.tolist() == [1]
    with pytest.raises(UserError, match="Save those as uint8"):
        load_dataset(config, (x / 255, y))


def test_every_mode_gives_the_same_picture(tmp_path):
    picture = np.array([[0, 51, 102], [153, 204, 255]], "uint8")
    grey = Image.fromarray(picture)
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        save(tmp_path / f"{mode}.png", grey.convert(mode))
    save(tmp_path / "cmyk.tif", grey.convert("CMYK"))
    for name in ("deep/16.png", "deep/16.pgm", "deep/16.tiff"):
        save(tmp_path / name, Image.fromarray(picture.astype("uint16") * 257))
    save(tmp_path / "ink.png", Image.fromarray(np.dstack([picture * 0, 255 - picture])))
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "turned.png", grey.rotate(90, expand=True), exif=exif)

    names, x = images.read_images(tmp_path, (2, 3, 3))
    assert (len(names), "deep/16.png" in names) == (11, True)
    np.testing.assert_array_equal(x, np.broadcast_to(picture[..., None], x.shape))
    assert images.common_shape([tmp_path / name for name in names], None) == (2, 3, 3)
    names, x = images.read_images(tmp_path / "RGB.png", (2, 3))
    assert (names, x.tolist()) == (["RGB.png"], [picture.tolist()])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "dark/3.png").write_text("<html>"), r"dark/3\.png.*Remove it"),
        (lambda folder: (folder / "dark/a.HEIC").write_text("?"), r"a\.HEIC.*PNG or JPEG"),
        (lambda folder: save(folder / "dark/f.tif", Image.new("F", (6, 4))), "16-bit levels"),
        (lambda folder: (folder / "pale").mkdir(), "pale has no images"),
        (lambda folder: save(folder / "stray.png"), r"stray\.png is in no class"),
        (lambda folder: (folder / "dark").rename(folder / ".dark"), "only the class 'light'"),
    ],
)
def test_mistakes(tmp_path, spoil, message):
    spoil(fill(tmp_path))
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_the_limit_on_decoded_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_ARRAY_BYTES", 12 * 24 - 1)
    with pytest.raises(UserError, match=r"the limit.*--image-size"):
        load(fill(tmp_path))


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_turned_tiff_comes_out_upright(tmp_path, mode, options):
    picture, exif = np.arange(24, dtype="uint8").reshape(4, 6), Image.Exif()
    exif[0x0112] = 6
    turned = Image.fromarray(picture).convert(mode).rotate(90, expand=True)
    save(path := tmp_path / "turned.tif", turned, exif=exif, **options)
    assert images.common_shape([path], None)[:2] == (4, 6)
    np.testing.assert_array_equal(images.decode([path], (4, 6))[0], picture)


def test_12_bit_data_in_a_16_bit_file_is_warned_of(tmp_path, caplog):
    for step, warned in ((16, False), (1, True)):
        levels = step * np.arange(4096, dtype="uint16").reshape(64, 64)
        save(tmp_path / "a.png", Image.fromarray(levels))
        images.decode([tmp_path / "a.png"], (64, 64))
        assert ("12-bit" in caplog.text) == warned


def test_12_bit_colour_is_warned_of_too(tmp_path, caplog):
    def chunk(body):
        return (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)

    for level, warned in ((60_000, False), (4_095, True)):
        # Pillow writes no 16-bit colour, so this is one such pixel as a PNG.
        header = b"IHDR" + 2 * (1).to_bytes(4) + bytes([16, 2, 0, 0, 0])
        pixels = b"IDAT" + zlib.compress(b"\0" + 3 * level.to_bytes(2))
        content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))
        (tmp_path / "a.png").write_bytes(content)
        images.decode([tmp_path / "a.png"], (1, 1, 3))
        assert ("12-bit" in caplog.text) == warned


def test_copies_of_an_image_stay_in_one_split(tmp_path):
    for number in range(90):
        shade = number // 3
        save(tmp_path / "ab"[shade % 2] / f"{number}.png", Image.new("L", (6, 4), shade))
    for group_copies in (True, False):
        dataset = load(tmp_path, group_copies=group_copies)
        assert set(dataset.train.x.flat).isdisjoint(dataset.test.x.flat) == group_copies
