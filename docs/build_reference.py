"""Writes docs/reference.md from the docstrings: `python docs/build_reference.py`.

The public names are those that tests/test_public_interface.py has listed. The source is parsed and
not imported, so each type appears as it is written there, and TensorFlow is not loaded.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from textwrap import dedent

from keras_lbd.training.config.run_config import RunConfig, registered_likelihoods

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
PUBLIC = list(json.loads((ROOT / "tests/fixtures/public_interface.json").read_text()))

INTRODUCTION = """\
# Python reference

<!-- Written by build_reference.py from the docstrings. Edit those, and run it again. -->

These names and their arguments are kept in later releases; anything else may change. `help(name)`
also shows an example. Arguments after `*` are given by keyword. [Type aliases](#type-aliases) are
at the end, and the [command line](command-line.md) has its own page."""

SETTINGS = """\
`train` and `compare` take the flags of `lbd train` as keywords, with underscores for hyphens. The
scikit-learn estimators take those that apply to a table in memory. A setting that is repeatable
takes a list. Where the default is `None`, the setting is unused or
[depends on the data and the model](command-line.md#defaults)."""

# The page that explains a name.
GUIDES = {
    "comparing.md": "compare deep_ensemble laplace temperature_scaling",
    "drop-in.md": "LearnableBernoulliDropout",
    "extending.md": "ColumnType Method Recipe register_column_type register_likelihood "
    "register_method register_recipe",
    "method.md": "kl_divergence make_dropout",
    "own-model.md": "BayesianModel Likelihood convert ClassPrediction RegressionPrediction",
    "own-table.md": "train load TrainedModel",
    "scikit-learn.md": "LBDClassifier LBDRegressor",
    "tracking.md": "MlflowLogger",
    "zoo.md": "convnet mlp_classifier mlp_regressor recommender segmenter vae Recommender Vae "
    "VaePrediction",
}

Definition = ast.ClassDef | ast.FunctionDef


@cache
def statements() -> list[ast.stmt]:
    """Returns the top-level statements of all the package's modules."""
    folders = (ROOT / name for name in ("api", "layers", "models", "training"))
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    modules = [ast.parse(file.read_text(encoding="utf-8")) for file in files]
    constants = [assignments(module.body) for module in modules]
    shared = {name: value for each in constants for name, value in each.items()}
    for module, own in zip(modules, constants, strict=True):
        for node in ast.walk(module):
            if isinstance(node, ast.arguments):  # a default shows its value, not its name
                for defaults in (node.defaults, node.kw_defaults):
                    names = [getattr(x, "id", "") for x in defaults]
                    pairs = zip(names, defaults, strict=True)
                    defaults[:] = [own.get(name) or shared.get(name, x) for name, x in pairs]
    return [node for module in modules for node in module.body]


def assignments(body: list[ast.stmt]) -> dict[str, ast.expr]:
    """Returns the values of the constants and type aliases among the statements."""
    found = {}
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                found.update(zip(map(ast.unparse, target.elts), node.value.elts, strict=True))
            else:
                found[ast.unparse(target)] = node.value
    return found


def definition(name: str) -> Definition | None:
    """Finds a class or function. Of several with one name, the public one has an example."""
    found = [x for x in statements() if isinstance(x, Definition) and x.name == name]
    return max(found, key=lambda x: ">>> " in (ast.get_docstring(x) or ""), default=None)


def lineage(node: ast.ClassDef) -> Iterator[ast.ClassDef]:
    """Yields a class, and then those of ours that it inherits from."""
    yield node
    for base in map(ast.unparse, node.bases):
        if isinstance(parent := definition(base), ast.ClassDef):
            yield from lineage(parent)


def member(node: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    methods = (x for each in lineage(node) for x in each.body if isinstance(x, ast.FunctionDef))
    return next((x for x in methods if x.name == name), None)


def annotated(node: ast.ClassDef) -> dict[str, ast.AnnAssign]:
    """Returns the attributes that a class declares with a type, inherited ones first."""
    declared = (x for each in reversed([*lineage(node)]) for x in ast.walk(each))
    return {
        ast.unparse(x.target).removeprefix("self."): x
        for x in declared
        if isinstance(x, ast.AnnAssign)
    }


def code(node: ast.expr | None) -> str:
    """Returns a type or a default as Markdown code."""
    if isinstance(node, ast.Lambda) or "field(" in (text := ast.unparse(node) if node else ""):
        return "optional"
    return "`" + text.replace("'", '"') + "`" if text else ""


def type_of(annotation: ast.expr | None) -> str:
    """Returns a type as Markdown code, without the quotes of a forward reference."""
    text = code(annotation)
    return text if "Literal[" in text else text.replace('"', "")


def arguments(node: Definition) -> list[tuple[str, ast.expr | None, ast.expr | None]]:
    """Returns each argument's name, type and default, with a `*` before the keyword-only ones."""
    if isinstance(node, ast.ClassDef):
        if any("dataclass" in ast.unparse(x) for x in node.decorator_list):
            return [(name, x.annotation, x.value) for name, x in annotated(node).items()]
        return arguments(init) if (init := member(node, "__init__")) else []
    given = node.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + [*given.defaults]
    found = [(x.arg, x.annotation, y) for x, y in zip(given.args, defaults, strict=True)]
    if given.vararg or given.kwonlyargs:
        found.append(("*" + (given.vararg.arg if given.vararg else ""), None, None))
    for x, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found.append((x.arg, x.annotation, default))
    if given.kwarg:
        found.append(("**" + given.kwarg.arg, None, None))
    return [each for each in found if each[0] != "self"]


def typed(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    """Returns an argument as it stands in a signature."""
    text = name + f": {type_of(annotation)}" * bool(annotation)
    return (text + f" = {code(default)}" * bool(default)).replace("`", "")


def sections(node: Definition) -> dict[str, str]:
    """Splits a docstring at its headings. What stands before the first is under ""."""
    text, *rest = re.split(r"(?m)^([A-Z][a-z]+(?: shape)?):\n", ast.get_docstring(node) or "")
    bodies = (dedent(body).strip() for body in rest[1::2])
    return {"": text.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def entries(section: str) -> dict[str, str]:
    """Reads lines such as `x, y: Their meaning`, which may go on in indented lines."""
    found = re.findall(r"(?m)^(\S[^:\n]*): (.*(?:\n .*)*)", section)
    found = [(names, " ".join(text.split()).replace("These are as", "As")) for names, text in found]
    return {name: text for names, text in found for name in names.split(", ")}


def table(header: str, rows: list[list[str]]) -> str:
    lines = [header.split(), ["---"] * len(header.split()), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join("| " + " | ".join(line) + " |" for line in cells) if rows else ""


def describe(node: Definition, title: str, *, is_called: bool = True) -> Iterator[str]:
    """Yields the paragraphs about one function, method or class."""
    parts = sections(node)
    given = arguments(node) if is_called else []
    returned = type_of(getattr(node, "returns", None))
    meanings = entries(parts.get("Args", "")) if is_called else {}
    like = re.search(r"arguments\s+are\s+as\s+in\s+(`[\w.]+`)", parts[""])
    has_table = bool(meanings or like)
    if is_called:
        listed = (each[0] if has_table else typed(*each) for each in given)
        call = f"`{title}({', '.join(listed)})`"
        yield call + (f" returns {returned}." if returned not in ("", "`None`") else "")
    elif returned:
        yield f"A property, of the type {returned}."
    yield parts[""]
    otherwise = f"As in {like[1]}." if like else ""
    rows = [
        [f"`{name}`", type_of(kind), code(default), meanings.pop(name, otherwise)]
        for name, kind, default in given
        if has_table and name != "*"
    ]
    rows += [[f"`{name}`", "", "", text] for name, text in meanings.items()]  # through `**`
    yield table("Argument Type Default Meaning", [row for row in rows if any(row[1:])])
    for heading, text in parts.items():
        if heading not in ("", "Args", "Attributes", "Example"):
            yield f"**{heading}:** {text}"


def describe_name(name: str, *, is_called: bool = True) -> Iterator[str]:
    """Yields the section of a public name, with a class's attributes and public methods."""
    node = definition(name)
    yield f"### `{name}`"
    yield from describe(node, name, is_called=is_called)
    yield from (f"See [{x}]({x})." for x, names in GUIDES.items() if name in names.split())
    if not isinstance(node, ast.ClassDef):
        return
    listed = {each.split(".")[1] for each in PUBLIC if each.startswith(f"{name}.")}
    types = {name: type_of(annotation) for name, annotation, _ in arguments(node)}
    types |= {name: type_of(x.annotation) for name, x in annotated(node).items()}
    rows = [
        [f"`{attribute}`", types.get(attribute, ""), text]
        for each in lineage(node)
        for attribute, text in entries(sections(each).get("Attributes", "")).items()
        if each is node or attribute in listed
    ]
    yield table("Attribute Type Meaning", rows)
    methods = filter(None, (member(node, x) for x in sorted(listed)))
    for method in filter(ast.get_docstring, methods):  # the others are Keras's own
        is_property = "property" in map(ast.unparse, method.decorator_list)
        yield f"#### `{name}.{method.name}`"
        yield from describe(method, method.name, is_called=not is_property)


def describe_settings() -> Iterator[str]:
    """Yields a table for each panel of `lbd train --help`."""
    types, groups = annotated(definition("RunConfig")), {}
    for each in fields(RunConfig):
        if (about := each.metadata)["group"] and not about.get("hidden"):
            # The user's own likelihoods come after ours, and only once they are registered.
            choices = [x for x in about.get("choices", ()) if x not in registered_likelihoods()]
            text = about["help"] + (f" One of `{'`, `'.join(choices)}`." if choices else "")
            kind, default = type_of(types[each.name].annotation), ast.Constant(each.default)
            row = [f"`{each.name}`", kind, code(default), text]
            groups.setdefault(about["group"], []).append(row)
    yield from ("## Settings of a run", SETTINGS)
    for group, rows in groups.items():
        yield from (f"### {group}", table("Keyword Type Default Meaning", rows))


def describe_aliases(text: str) -> Iterator[str]:
    """Yields a table of the type aliases that the text uses, and of those that they use."""
    known, used = assignments(statements()), {}
    known.pop("Path", None)  # in the reference it is always pathlib's
    while True:
        quoted = " ".join([*re.findall("`.*?`", text), *used.values()])
        names = known.keys() & set(re.findall(r"(?<![.\w])[A-Z][a-z]\w+", quoted))
        if names == used.keys():
            break
        used = {name: type_of(known[name]) for name in sorted(names)}
    yield "## Type aliases"
    yield table("Name Type", [[f"`{name}`", kind] for name, kind in used.items()])


def page() -> str:
    """Returns the whole page."""
    packages: dict[str, list[str]] = {}
    for package, _, name in (x.rpartition(".") for x in PUBLIC if x.startswith("keras_lbd.")):
        packages.setdefault(package, []).append(name)
    owners = {x.split(".")[0] for x in PUBLIC if x[0].isupper()}
    returned = sorted(owners.difference(*packages.values()))
    groups = {f"`{name}`": packages[name] for name in sorted(packages)}
    groups["Returned objects"] = returned

    def link(name: str) -> str:
        # `Vae` and `vae` share an anchor, so the later one's ends in a number.
        is_second = name in returned and any(name.lower() in x for x in packages.values())
        return f"[`{name}`](#{name.lower()}{'-1' * is_second})"

    contents = [[title, ", ".join(map(link, names))] for title, names in groups.items()]
    contents.append(["[Settings of a run](#settings-of-a-run)", "The keywords of `train`"])
    paragraphs = [INTRODUCTION, table("Where Names", contents)]
    for title, names in groups.items():
        paragraphs.append(f"## {title}")
        for name in names:
            paragraphs += describe_name(name, is_called=name not in returned)
    paragraphs += [*describe_settings(), *describe_aliases("\n".join(paragraphs))]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
