"""Fills HTML templates and writes Markdown. In both, users' text is escaped and stays text."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from keras_lbd.training.evaluation import glossary
from keras_lbd.training.evaluation.metrics import explained

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("reports")), autoescape=True
)
_TEMPLATES.filters.update(
    explained=explained,
    without_exponents=glossary.without_exponents,
    metric_title=glossary.metric_title,
    metric_value=glossary.metric_value,
    method_meaning=glossary.method_meaning,
    terms_in=glossary.terms_in,
)


def render(page: str, **values: Any) -> str:
    """Returns the text of the page of that name."""
    return _TEMPLATES.get_template(f"{page}.html.jinja").render(**values)


def data_uri(png: bytes) -> str:
    """Makes a picture part of the page."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def plain(text: str) -> str:
    """Writes each character that Markdown or HTML would obey as its number."""
    return re.sub(
        r"[\\`*_\[\]<>|&#~!:@$\r\n]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text
    )


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a table of text."""
    lines = [map(plain, headers), ["---"] * len(headers), *(map(plain, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(lines: Sequence[str]) -> str:
    """Returns a block of commands. It is indented, since nothing inside can end that."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())
