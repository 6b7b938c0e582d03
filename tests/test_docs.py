"""Runs the manual's commands and snippets, each page in a folder of its own.

A `console` block is run, and each line that it shows must be printed, but for its figures. A
`python` block is run unless `<!-- not run -->` is above it, and a `text` block after it is what it
prints. An `sh` block needs a server or the reader's own files, so its flags are only parsed.
"""

import io
import logging
import re
import runpy
import shlex
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

import pytest
from typer.main import get_command

from keras_lbd.cli.app import app
from keras_lbd.display import console

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?ms)^(<!-- not run -->\n)?```(\w*)\n(.*?)^```")


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [(kind, text) for is_skipped, kind, text in found if not is_skipped]


def printed_by(action, *arguments):
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        action(*arguments)
    return output.getvalue()


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "lbd":
        assert not app(arguments, standalone_mode=False)
    elif program == "python":
        runpy.run_path(str(ROOT / arguments[0]))
    else:
        assert program == "head"
        print(*Path(arguments[1]).read_text().splitlines()[: -int(arguments[0])], sep="\n")


def outputs(page):
    """Gives what the page shows, and what is really printed."""
    names, printed = {}, ""
    for kind, text in blocks(page):
        if kind == "console":
            for line, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
                yield shown, printed_by(run_command, line)
        elif kind == "python":
            printed = printed_by(exec, text, names)
        elif kind == "text":
            yield text, printed


def first_word(line):
    """Figures, and what follows from them, differ between processors. A line's label does not."""
    return re.findall(r"^\s*([A-Za-z_]{2,})[ :]", line)


def is_runnable(page):
    return page.name != "development.md" and {"console", "python"} & dict(blocks(page)).keys()


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", list(filter(is_runnable, PAGES)), ids=lambda page: page.name)
def test_a_page_runs_and_shows_what_is_printed(page, store, monkeypatch):
    for screen in (console.results, console.messages):
        monkeypatch.setattr(screen, "_width", 100)
    # As `lbd` does before it runs a command.
    monkeypatch.setattr(logging.getLogger("keras_lbd"), "handlers", [console._Notices()])
    run_command("python examples/make_data.py")
    for shown, printed in outputs(page):
        for line in shown.splitlines():
            assert all(word in printed for word in first_word(line)), f"{line}\nnot in\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    text, commands = page.read_text(), get_command(app).commands
    scripts = "".join(text for kind, text in blocks(page) if kind in ("sh", "console"))
    for line in re.findall(r"(?m)^(?:\$ |uv run )?lbd (.*)", scripts.replace("\\\n", "")):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
            assert anchor in anchors or anchors.count(anchor.removesuffix("-1")) > 1


def test_the_reference_is_current():
    built = runpy.run_path(str(ROOT / "docs/build_reference.py"))["page"]()
    is_current = (ROOT / "docs/reference.md").read_text(encoding="utf-8") == built
    assert is_current, "Run `python docs/build_reference.py`."
    for package in ("", ".layers", ".models", ".sklearn", ".training"):
        for name in import_module(f"keras_lbd{package}").__all__:
            assert f"### `{name}`" in built, "Run `python tests/test_public_interface.py` first."


def test_the_index_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(([\w-]+\.md)\)", (ROOT / "docs/index.md").read_text())
    assert sorted([*listed, "index.md"]) == sorted(page.name for page in ROOT.glob("docs/*.md"))
