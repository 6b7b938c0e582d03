"""What a run and its logged model hold of the user's rows and machine."""

import base64
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import keras_lbd

pytestmark = pytest.mark.slow


def contents(data):
    """Gives the bytes, and whatever is zipped or packed as text inside them."""
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))
    for packed in re.findall(rb'"(UEsDB[A-Za-z0-9+/=]+)"', data):
        yield from contents(base64.b64decode(packed))


def test_no_rare_value_training_row_or_path_is_stored(store, tmp_path):
    random, count = np.random.default_rng(0), 150
    rows = pd.DataFrame(
        {
            "doctor": random.choice(["a@clinic.example", "b@clinic.example"], count),
            "salary": random.integers(900, 3000, count) + 0.25,
        }
    )
    rows.loc[:29, "doctor"] = [f"private{index // 2}@home.example" for index in range(30)]
    rows["y"] = 5 * (rows.doctor == "a@clinic.example") + random.normal(size=count)
    (folder := tmp_path / "secret_project").mkdir()
    rows.to_csv(folder / "patients.csv", index=False)
    run = keras_lbd.train(folder / "patients.csv", "y", epochs=2, folds=2, verbose=False)

    logged = store.get_run(run.run_id)
    model = store.get_logged_model(logged.outputs.model_outputs[0].model_id)
    roots = [
        Path(x.removeprefix("file://")) for x in (logged.info.artifact_uri, model.artifact_location)
    ]
    files = [path for root in roots for path in root.rglob("*") if path.is_file()]
    stored = b" ".join(part for path in files for part in contents(path.read_bytes()))
    stored += repr((logged.data.params, logged.data.tags, logged.inputs, model.tags)).encode()

    assert re.search(rb'"levels": \["\(missing\)", "\(other\)", "[ab]@clinic', stored)  # for drift
    assert not re.search(rb"private\d+@|secret_project", stored)
    assert str(tmp_path).encode() not in stored
    assert not re.search(rb"\d\.25", (roots[1] / "input_example.json").read_bytes())
