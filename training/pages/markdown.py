"""Markdown for MLflow's descriptions, in which users' text stays text."""

import re
from collections.abc import Sequence


def plain(text: str) -> str:
    """Writes each character that Markdown or HTML would obey as its number."""
    return re.sub(
        r"[\\`*_\[\]<>|&#~!:@$\r\n]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text
    )


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Gives a table of text."""
    lines = [map(plain, headers), ["---"] * len(headers), *(map(plain, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(lines: Sequence[str]) -> str:
    """Gives a block of commands. It is indented, since nothing inside can end that."""
    return "\n".join(f"    {part}" for line in lines for part in line.splitlines())
