"""What a user asks to train: makes its config, and loads its data before TensorFlow loads."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from keras_lbd.training.config.run_config import (
    NETWORK_FILE,
    RunConfig,
    logged_path,
    merge_settings,
    path_settings,
    read_config_file,
)
from keras_lbd.training.data import images
from keras_lbd.training.data.dataset import Dataset, Inputs
from keras_lbd.training.data.sources import data_lacks, load_dataset, load_ood_inputs
from keras_lbd.training.errors import UserError
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.observer import Observer
from keras_lbd.training.recipes import backbone, own_network, recipe_of
from keras_lbd.training.recipes.backbone import locate
from keras_lbd.training.recipes.base import Setup

_IMAGE_SIDES = range(8, 513)  # which --image-size takes


@dataclass(frozen=True)
class Request:
    """What the user asked for, on the command line or in Python.

    Attributes:
        settings: The fields of `RunConfig` that were given. `model` may be a Keras model.
        config_source: A run or JSON file whose settings those overrule.
        resume: An unfinished run to carry on.
        frame, test_frame: DataFrames or `(x, y)` that stand in for `data` and `test`.
        network: The Keras model that was taken out of `settings`.
    """

    settings: dict[str, Any]
    config_source: str | Path | None = None
    resume: str | None = None
    frame: Any = None
    test_frame: Any = None
    network: Any = None

    def __post_init__(self) -> None:
        model = self.settings.get("model")
        if isinstance(model, os.PathLike):
            model = os.fspath(model)
        elif not isinstance(model, str | None):
            object.__setattr__(self, "network", model)
            model = NETWORK_FILE
        if model is not None:
            object.__setattr__(self, "settings", self.settings | {"model": model})

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The settings that `config_source` holds."""
        if self.config_source is None:
            return {}
        if self._config_run is None:
            return read_config_file(Path(self.config_source).expanduser())
        from keras_lbd.training.tracking import store

        return store.read_config(self._config_run)

    @property
    def _config_run(self) -> str | None:
        """The run that `config_source` names, unless that is a file."""
        path = Path(self.config_source or ".").expanduser()
        return None if path.suffix or path.exists() else str(self.config_source)

    def config(self) -> RunConfig:
        """Makes the config of a new run."""
        return merge_settings(self.stored, self.settings, data_lacks)

    def warnings(self, unused: Mapping[str, str]) -> list[str]:
        """Warns of each unused setting that the user chose. A run's own config chose them all."""
        chosen = self.settings if "format_version" in self.stored else self.stored | self.settings
        given = (name for name in unused if chosen.get(name) not in (None, (), []))
        return [f"{unused[name]} It is ignored." for name in given]

    def load(
        self, config: RunConfig, observer: Observer, resumed: str | None = None
    ) -> tuple[Dataset, Inputs | None]:
        """Reads the data, any out-of-distribution rows, and any backbone or own network.

        Args:
            resumed: The id of the run that is carried on, if any.
        """
        source = _backbone_source(config)  # first, so that a wrong name fails before a long read
        content = self._read_network(config, observer, resumed) if config.has_own_network else None
        dataset = self._load_for(content, config) if content else self._load(config)
        observer.loaded(dataset)
        observer.warn(dataset.warnings)
        dataset = _without_paths(dataset, config)
        ood_inputs = load_ood_inputs(config, dataset)
        if content:
            return _with_network(content, config, dataset, observer), ood_inputs
        return with_pretrained(config, dataset, ood_inputs, observer, source)

    def _load(self, config: RunConfig) -> Dataset:
        return load_dataset(config, self.frame, self.test_frame)

    def _read_network(self, config: RunConfig, observer: Observer, resumed: str | None) -> bytes:
        """Returns the user's network as a file's content. A run's own copy outlasts the file."""
        if run := resumed or (None if self.settings.get("model") else self._config_run):
            from keras_lbd.training.tracking import store

            observer.noted([f"Using the run's own copy of {config.model_name}."])
            return own_network.check_archive(store.read_network(run), "The run's network")
        if self.network is None:
            return own_network.read_file(str(config.model))
        import_tensorflow()
        from keras_lbd.training.recipes.network_files import packed

        return own_network.check_archive(packed(self.network), "The model")

    def _load_for(self, content: bytes, config: RunConfig) -> Dataset:
        """Loads the data as the network takes it, where the reader would otherwise choose."""
        if self.frame is None and images.names_images(config.data) and not config.image_size:
            size = _input_shape(content, config)[:2]
            if len(size) == 2 and all(side in _IMAGE_SIDES for side in size):
                if size[0] != size[1] and (own := self._load(config)).array.shape[1:3] == size:
                    return own
                return self._load(replace(config, image_size=max(size)))
        dataset = self._load(config)
        # A constant column is left out, but the network may well have an input for it.
        columns = dataset.spec.schema.columns if dataset.spec.schema else ()
        constant = [x.name for x in columns if x.is_dropped and x.reason == "constant"]
        if constant and _input_shape(content, config) == (dataset.width + len(constant),):
            kept = (f"{name}=number" for name in constant)
            with suppress(UserError):  # one holds text
                return self._load(replace(config, type=(*config.type, *kept)))
        return dataset


def with_pretrained(
    config: RunConfig,
    dataset: Dataset,
    ood_inputs: Inputs | None,
    observer: Observer,
    source: Path | str | None = None,
) -> tuple[Dataset, Inputs | None]:
    """Adds the run's backbone to its data, if it has one. `source` is where, if that is known."""
    if (source := source or _backbone_source(config)) is None:
        return dataset, ood_inputs
    backbone.check_data(config, dataset)
    import_tensorflow()
    from keras_lbd.training.fit.embedding import with_backbone
    from keras_lbd.training.fit.plan import with_defaults

    with_defaults(config, dataset)  # so that a mistake shows before the rows are embedded
    return with_backbone(source, config, dataset, ood_inputs, observer)


def _backbone_source(config: RunConfig) -> Path | str | None:
    takes_backbone = config.backbone and recipe_of(config).name == backbone.RECIPE.name
    return locate(str(config.backbone)) if takes_backbone else None


def _input_shape(content: bytes, config: RunConfig) -> tuple[Any, ...]:
    import_tensorflow()
    from keras_lbd.training.recipes.network_files import opened, wanted_shape

    return wanted_shape(opened(content, config.model_name)[0], config.model_name) or ()


def _with_network(
    content: bytes, config: RunConfig, dataset: Dataset, observer: Observer
) -> Dataset:
    """Returns the data set with the user's network, which is first checked against it."""
    import_tensorflow()
    from keras_lbd.training.fit.encoding import encode_training_rows
    from keras_lbd.training.fit.plan import with_defaults
    from keras_lbd.training.recipes.wrapping import with_network

    with_defaults(config, dataset)  # so that a mistake in the flags shows first
    encoder, features = encode_training_rows(dataset, config)
    network, note = with_network(content, config, dataset, Setup(features, [], 0, {}, encoder))
    observer.noted([note])
    return replace(dataset, network=network, notes=(*dataset.notes, note))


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
