"""What a user asks to train: makes its config, and loads its data before TensorFlow loads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from keras_lbd.training.config.run_config import (
    RunConfig,
    logged_path,
    merge_settings,
    path_settings,
    read_config_file,
)
from keras_lbd.training.data.dataset import Dataset, Inputs
from keras_lbd.training.data.sources import data_lacks, load_dataset, load_ood_inputs
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.observer import Observer
from keras_lbd.training.recipes import backbone, recipe_of
from keras_lbd.training.recipes.backbone import locate


@dataclass(frozen=True)
class Request:
    """What the user asked for, on the command line or in Python.

    Attributes:
        settings: The fields of `RunConfig` that were given.
        config_source: A run or JSON file whose settings those overrule.
        resume: An unfinished run to carry on.
        frame, test_frame: DataFrames or `(x, y)` that stand in for `data` and `test`.
    """

    settings: dict[str, Any]
    config_source: str | Path | None = None
    resume: str | None = None
    frame: Any = None
    test_frame: Any = None

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The settings that `config_source` holds."""
        if self.config_source is None:
            return {}
        path = Path(self.config_source).expanduser()
        if path.suffix or path.exists():
            return read_config_file(path)
        from keras_lbd.training.tracking import store

        return store.read_config(str(self.config_source))

    def config(self) -> RunConfig:
        """Makes the config of a new run."""
        return merge_settings(self.stored, self.settings, data_lacks)

    def warnings(self, unused: Mapping[str, str]) -> list[str]:
        """Warns of each unused setting that the user chose. A run's own config chose them all."""
        chosen = self.settings if "format_version" in self.stored else self.stored | self.settings
        given = (name for name in unused if chosen.get(name) not in (None, (), []))
        return [f"{unused[name]} It is ignored." for name in given]

    def load(self, config: RunConfig, observer: Observer) -> tuple[Dataset, Inputs | None]:
        """Reads the data, any out-of-distribution rows, and any backbone."""
        takes_backbone = config.backbone and recipe_of(config).name == backbone.RECIPE.name
        source = locate(str(config.backbone)) if takes_backbone else None
        dataset = load_dataset(config, self.frame, self.test_frame)
        observer.loaded(dataset)
        observer.warn(dataset.warnings)
        dataset = _without_paths(dataset, config)
        ood_inputs = load_ood_inputs(config, dataset)
        if source is None:
            return dataset, ood_inputs
        backbone.check_data(config, dataset)
        import_tensorflow()
        from keras_lbd.training.fit.embedding import with_backbone
        from keras_lbd.training.fit.plan import with_defaults

        with_defaults(config, dataset)  # so that a mistake shows before the images are embedded
        return with_backbone(source, config, dataset, ood_inputs, observer)


def _without_paths(dataset: Dataset, config: RunConfig) -> Dataset:
    """Shortens the paths in the notes and warnings, which go into the run and its model card."""
    typed = [x for x in path_settings(vars(config)).values() if logged_path(x) != x]
    names = {str(form): Path(x).name for x in typed for form in (x, Path(x).expanduser())}

    def shortened(text: str) -> str:
        for path in sorted(names, key=len, reverse=True):
            text = text.replace(path, names[path]) if names[path] else text
        return text

    notes, warnings = (tuple(map(shortened, x)) for x in (dataset.notes, dataset.warnings))
    return replace(dataset, notes=notes, warnings=warnings)
