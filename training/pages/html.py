"""Fills the templates of self-contained pages. Whatever goes into one is escaped."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from keras_lbd.training.evaluation.words import explained, figure

_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
_TEMPLATES.filters.update(figure=figure, explained=explained)


def render(page: str, **values: Any) -> str:
    """Gives the text of the page of that name."""
    return _TEMPLATES.get_template(f"{page}.html.jinja").render(**values)


def glossary(names: Iterable[str]) -> dict[str, str]:
    """Says what each of the names that is a metric means, and which way is better."""
    return {name: words for name in names if (words := explained(name))}


def data_uri(png: bytes) -> str:
    """Makes a picture part of the page."""
    return "data:image/png;base64," + base64.b64encode(png).decode()
