"""Makes command-line flags from the fields of `RunConfig`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_lbd.training.config.fields import value_type
from keras_lbd.training.config.run_config import RunConfig

Command = Callable[..., None]

DataName = Annotated[
    str | None,
    typer.Argument(
        metavar="DATA",
        help="digits (the default), diabetes, tfds:NAME, a table, an .npz or a folder of images.",
        show_default=False,
    ),
]
Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run id or its start, latest, a models:/ URI or an export."
    ),
]
StoredConfig = Annotated[
    str | None,
    typer.Option("--config", metavar="RUN_OR_FILE", help="Repeat stored settings. Flags overrule."),
]
ReportFolder = Annotated[Path, typer.Option(metavar="DIR", help="For the report and its tables.")]
OnePass = Annotated[
    bool, typer.Option("--one-pass", help="Carry means and variances, in place of 50 samples.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def with_settings(*only: str, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Gives a command flags for a run's settings. Those that were typed arrive as `settings`."""
    chosen = [
        setting
        for setting in fields(RunConfig)
        if setting.metadata["group"]
        and setting.name not in without
        and (not only or setting.name in only)
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            typed = {setting.name: arguments.pop(setting.name) for setting in chosen}
            command(settings={name: v for name, v in typed.items() if v is not None}, **arguments)

        declared = [
            p for p in inspect.signature(command).parameters.values() if p.name != "settings"
        ]
        signature = inspect.Signature([*declared, *map(_parameter, chosen)])
        wrapper.__signature__ = signature  # type: ignore[attr-defined]
        wrapper.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}
        return wrapper

    return decorate


def _parameter(setting: Field[Any]) -> inspect.Parameter:
    kinds: dict[Any, Any] = {tuple[str, ...]: list[str], tuple[int, ...]: str}
    kind, text = value_type(setting), setting.metadata["help"]
    if setting.metadata.keys() & {"words", "parse"}:
        kind = str
    if "one_or_more" in setting.metadata:
        kind = tuple[str, ...]
    if choices := setting.metadata.get("choices"):
        text += f" One of: {', '.join(choices)}."
    if setting.default not in (None, ()):
        text += f" Default: {str(setting.default).lower()}."
    option = typer.Option(
        help=text,
        metavar=setting.metadata.get("metavar"),
        rich_help_panel=setting.metadata["group"],
        show_default=False,
        hidden=setting.metadata.get("hidden", False),
    )
    annotation = Annotated[kinds.get(kind, kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
