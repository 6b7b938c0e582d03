"""Finds the reader for `DATA`. Readers are imported on demand, so a wrong path fails at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from keras_lbd.training.config.fields import Data, Need
from keras_lbd.training.config.run_config import RunConfig, refuse_unusable
from keras_lbd.training.data import images
from keras_lbd.training.data.dataset import Dataset, Inputs
from keras_lbd.training.data.formats.suffixes import TABLE_SUFFIXES, is_parquet, is_table
from keras_lbd.training.errors import UserError, suggest
from keras_lbd.training.libraries import import_tensorflow
from keras_lbd.training.recipes import recipe_of

ARRAYS_IN_MEMORY, TABLE_IN_MEMORY = "arrays", "DataFrame"  # as a config's `data`
_BUNDLED = ("digits", "diabetes")


@dataclass(frozen=True)
class DataSource:
    """A `module:function` under `data/` that loads a `Dataset`, and the names that it reads."""

    function: str
    reads: Callable[[str], bool]
    has: tuple[Data, ...] = ()
    is_path: bool = True


_NPZ = DataSource("npz:load", lambda name: name.lower().endswith(".npz"))
_IMAGES = DataSource("image_folders:load", images.names_images, (Data.RESIZABLE,))
_TFDS = DataSource(
    "tfds:load",
    lambda name: name.lower().startswith("tfds:"),
    (Data.TFDS, Data.STREAMABLE, Data.RESIZABLE),
    is_path=False,
)
_SAMPLES = DataSource("npz:load_bundled", lambda name: name.lower() in _BUNDLED, is_path=False)
SOURCES = (_SAMPLES, _TFDS, _NPZ, _IMAGES)  # whatever none of them reads is a table


def check_sources(config: RunConfig) -> None:
    """Refuses names and paths that lead nowhere, without reading anything."""
    for name in filter(None, (config.data, config.ood)):
        if not (source := _source(name)) or source.is_path:
            check_file(name, also=_BUNDLED)
    if config.test is not None:
        check_file(config.test)
    for folder in filter(None, (config.manual_dir, config.ood_manual_dir)):
        if not Path(folder).expanduser().is_dir():
            raise UserError(f"There is no folder {folder!r}. Name the one with the data's files.")
    _check_settings(config)


def check_file(name: str, also: tuple[str, ...] = ()) -> None:
    """Refuses a path that is no data file or folder of images, and suggests a neighbour."""
    path = Path(name).expanduser()
    if not (path.is_file() or (path.exists() and (images.names_images(name) or is_table(name)))):
        beside = path.parent.iterdir() if path.parent.is_dir() else ()
        known = [*also, *(str(other) for other in sorted(beside) if _is_data_file(other.name))]
        raise UserError(f"There is no file {name!r}. {suggest(name, known) if known else ''}")
    if not (_is_data_file(name) or images.names_images(name)):
        endings = ", ".join((*TABLE_SUFFIXES, ".npz", ".png", ".jpg"))
        raise UserError(f"Cannot read {name!r}. Save it as one of: {endings}.")


def load_dataset(config: RunConfig, frame: Any = None, test_frame: Any = None) -> Dataset:
    """Loads the data that `config` names. DataFrames or `(x, y)` replace its `data` and `test`."""
    if frame is None:
        check_sources(config)
    else:
        _check_settings(config)
    reader = _source(config.data) if frame is None else None
    if test_frame is not None and (
        reader or isinstance(frame, tuple) != isinstance(test_frame, tuple)
    ):
        raise UserError("Give `test` as a file, or in the same form as the data.")
    if reader:
        if reader is _TFDS:
            import_tensorflow()
        return resolve_name(f"{__package__}.{reader.function}")(config)
    if isinstance(frame, tuple):
        from keras_lbd.training.data import arrays, npz

        return arrays.to_dataset(frame, test_frame or npz.read_test(config, frame), config)
    source = config.data if frame is None else frame
    test = config.test if test_frame is None else test_frame
    if config.horizon:
        from keras_lbd.training.data.series import load_series

        return load_series(source, config)
    if recipe_of(config).reads_pairs:
        from keras_lbd.training.data.interactions import load_interactions

        return load_interactions(source, test, config)
    from keras_lbd.training.data import streaming
    from keras_lbd.training.data.tables.loading import load_table

    may_stream = frame is None and is_parquet(source) and not config.split_by
    if config.stream or (may_stream and config.stream is None and streaming.is_too_large(source)):
        return streaming.load_streamed_table(streaming.parquet_reader(source), test, config)
    options = config.table_options()
    return load_table(
        source, test, options, config.split_seed, supervised=recipe_of(config).needs_labels
    )


def load_ood_inputs(config: RunConfig, dataset: Dataset) -> Inputs | None:
    """Loads the inputs of `--ood`, in the same form as the data set's."""
    if config.ood is None:
        return None
    if schema := dataset.spec.schema:
        from keras_lbd.training.data.tables.apply_schema import read_inputs

        if not is_table(config.ood):
            raise UserError(f"--ood must be a table with the same columns; got {config.ood!r}.")
        options = replace(config.table_options(), missing=())
        return read_inputs(config.ood, schema, options)
    if _source(config.ood) is _NPZ:
        from keras_lbd.training.data.npz import read_inputs as read_array

        x: Inputs = read_array(config.ood)
    elif _source(config.ood) is _IMAGES:
        images.check_like_images(dataset.array, "--ood")
        x = images.read_images(config.ood, dataset.array.shape[1:], bool(config.backbone))[1]
    else:
        side = config.image_size if _source(config.ood) is _TFDS else None
        model = None if recipe_of(config).needs_labels else config.model
        other = RunConfig(
            config.ood, manual_dir=config.ood_manual_dir, image_size=side, model=model
        )
        x = load_dataset(other).test.x
    if isinstance(x, dict) or x.shape[1:] != dataset.array.shape[1:]:
        raise UserError(f"--ood must hold inputs of the data's shape, {dataset.array.shape[1:]}.")
    return x


def _check_settings(config: RunConfig) -> None:
    lacking = data_lacks(config)
    has_table = Data.TABLE not in lacking
    if recipe_of(config).reads_pairs and not has_table:
        raise UserError(
            f"The {config.model} needs a table, which {config.data!r} is not. Give it one with a "
            "column of users and a column of items."
        )
    refuse_unusable(config, lacking)
    if bool(config.horizon) != ("forecasting" in recipe_of(config).tasks):
        raise UserError(
            "--horizon is for --model forecaster. Leave out --model."
            if config.horizon
            else "The forecaster needs to know how many steps to forecast. Add --horizon N."
        )
    if has_table and config.test is not None and not is_table(config.test):
        raise UserError(f"--test must be a table with the same columns; got {config.test!r}.")
    if config.stream and config.split_by:
        raise UserError("--split-by cannot be used with --stream. Give a --test file instead.")


def data_lacks(config: RunConfig) -> set[Need]:
    """Finds what the named data lacks, of the things that settings may need."""
    source = _source(config.data)
    names = filter(None, (config.data, config.test, config.ood))
    has = {
        Data.ARRAYS if source or config.data == ARRAYS_IN_MEMORY else Data.TABLE: True,
        Data.PAIRS if recipe_of(config).reads_pairs else Data.ROWS: True,
        Data.SERIES if config.horizon else Data.NO_SERIES: True,
        Data.ZOO_MODEL: not config.has_own_network,
        Data.STREAMABLE: is_parquet(config.data),
        Data.TABLE_FILE: any(map(is_table, names)),
        Data.OTHER_TFDS: _source(config.ood or "") is _TFDS,
    }
    has |= dict.fromkeys(source.has if source else (), True)
    return {need for need in Data if not has.get(need)}


def _source(name: str) -> DataSource | None:
    return next((source for source in SOURCES if source.reads(name)), None)


def _is_data_file(name: str) -> bool:
    return is_table(name) or _NPZ.reads(name)
