import json
import zipfile
from pathlib import Path

import pytest

from keras_lbd.training.data.dataset import DataSpec
from keras_lbd.training.data.tables.schema import Schema

STORED = sorted((Path(__file__).parents[2] / "fixtures").glob("0.[23].0/*/*.keras"))
# The model with nested inputs was fitted in Python, outside a run, so it describes no data.
MODELS = [path for path in STORED if path.parent.name != "nested_inputs"]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_a_description_of_the_data_gives_back_the_json_that_a_model_stored(path):
    with zipfile.ZipFile(path) as archive:
        stored = json.loads(json.loads(archive.read("config.json"))["config"]["metadata"])
    written = DataSpec.from_metadata(stored).to_metadata()
    if stored["schema"]:  # a weight column is written with all the fields that `Column` has now
        stored["schema"] = json.loads(json.dumps(Schema.from_json(stored["schema"]).to_json()))
    assert json.loads(json.dumps(written)) == {"reads_images": False} | stored
