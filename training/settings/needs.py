"""What a setting may need of a run in order to have any effect.

Each value is the sentence for a run that lacks it.
"""

import tomllib
from enum import Enum
from importlib import resources


class Data(Enum):
    """What the name of the data tells, before any of it is read."""

    TABLE = "{flag} is for tables, which {data!r} is not."
    ARRAYS = "{flag} is for masks. For a table's labels, use --missing."
    TABLE_FILE = "{flag} is for tables in files, and this run reads none."
    STREAMABLE = "{flag} reads TFDS and Parquet files, and {data!r} is neither."
    RESIZABLE = "{flag} is for a folder of images or TFDS."
    TFDS = "{flag} is for TFDS, which {data!r} is not."
    OTHER_TFDS = "{flag} is for an --ood set from TFDS."
    PAIRS = "{flag} is for --model recommender."
    ROWS = "{flag} does not apply to the {model}, which reads a user and an item from each row."


class Model(Enum):
    """What only some networks have."""

    LATENT = "The {model} has no use for {flag}, as it has no latent units."
    DENSITY = "{flag} is for the vae."
    INPUT_DROPOUT = "The {model} has no use for {flag}."
    CHAIN = "{flag} is for the mlp and the convnet."
    BACKBONE = "{flag} is for a pretrained network from --backbone, not for --model {model}."


class Job(Enum):
    """What only some tasks have, or only on some data."""

    NOISE = "{flag} is for regression and the VAE, and this run is neither."
    TARGET_VALUES = "{flag} is for regression, which this run is not."
    CLASS_SETS = "{flag} is for a classifier with prediction sets, which this run does not make."
    COVERAGE = "{flag} is for a model with intervals or prediction sets, which the {model} is not."
    CALIBRATION = "{flag} has no effect, because the {model} is not calibrated."
    MASKS = "{flag} is for a segmenter's masks, which this run does not use."
    COLUMNS = "{flag} is for a table's columns, which this {model} does not take."
    GATES = "{flag} is for the columns of a table with a target."
    IMAGES = "{flag} is for images that each have a class or a value."
    BASELINES = "{flag} is for a table with a target, and for the recommender."


class Strategy(Enum):
    """What only some dropout strategies have, as `layers/strategies.toml` lists it."""

    DROPS = "{flag} has no effect with --dropout {dropout}, which drops nothing."
    SAMPLES = "{flag} has no effect with --dropout {dropout}, which is not sampled."
    LEARNS = "{flag} has no effect with --dropout {dropout}, which learns no rates."
    ESTIMATOR = "{flag} has no effect with --dropout {dropout}, which needs no estimator."


Need = Data | Model | Job | Strategy

_REGISTRY = (resources.files("keras_lbd") / "layers/strategies.toml").read_text(encoding="utf-8")
STRATEGIES = {
    name: {Strategy[trait.upper()] for trait in entry["has"]}
    for name, entry in tomllib.loads(_REGISTRY).items()
}
