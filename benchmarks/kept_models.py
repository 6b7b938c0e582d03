"""Models that several benchmarks time. Each is trained once, and then kept under `results/`."""

from typing import Any

from harness import RESULTS, data_folder

from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.sources import load_dataset


def images_config(data: str, **settings: Any) -> RunConfig:
    """Gives the config of `lbd train tfds:DATA`, with the files of the data folder."""
    return RunConfig(f"tfds:{data}", manual_dir=str(data_folder() / data), **settings)


def kept_model(name: str, config: RunConfig) -> Any:
    """Opens the model of that name, or first trains it as `lbd train` would."""
    import keras

    from keras_lbd.training.fit.members import fit_model
    from keras_lbd.training.fit.plan import make_plan

    file = RESULTS / "models" / f"{name}.keras"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        fit_model(make_plan(config, load_dataset(config)))[0].save(file)
    return keras.saving.load_model(file)
