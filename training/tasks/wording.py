"""The sentences with which a model card opens, for a reader who knows no statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keras_lbd.training.data.dataset import Dataset
from keras_lbd.training.evaluation.sampling_error import Interval

# What a page calls the models that a run is set beside.
OTHER_MODELS = {
    "constant": "guessing",
    "linear": "a linear model",
    "boosting": "boosted trees",
    "popularity": "the most popular items",
    "ease": "a linear model (EASE)",
    "previous": "the previous model",
}
COMPARED = {1: "clearly better than", 0: "not clearly different from", -1: "clearly worse than"}
NO_SKILL = "Do not rely on it at all: the test did not show that it beats guessing."
NOT_AUTOMATED = "Nothing, since it is not shown to beat guessing."


@dataclass(frozen=True)
class Description:
    """A model in plain sentences.

    Attributes:
        purpose: What it predicts, and from what.
        quality: How far off it typically is, beside guessing and beside the baselines.
        automation: How much can be left to it.
        limits: Where not to trust it.
        tested_on: What the scores are of, if not simply of test rows.
    """

    purpose: str
    quality: str
    automation: str
    limits: str
    tested_on: str = ""


def percent(share: float) -> str:
    """Formats a share, with a decimal where rounding would hide much of it or of the rest."""
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{share:.1%}" if 0 < min(share, 1 - share) < 0.095 else f"{share:.0%}"


def amount(value: float, unit: str | None = None) -> str:
    """Formats a number to three significant digits, with its unit."""
    if not math.isfinite(value) or not 1e-4 <= abs(value) < 1e15:
        text = f"{value:.3g}"
    else:
        places = 2 - math.floor(math.log10(abs(value)))
        text = f"{round(value, places):,.{max(places, 0)}f}"
    if unit and unit in "$£€¥₹":
        return f"{'-' * (value < 0)}{unit}{text.removeprefix('-')}"
    return f"{text}{'' if unit == '%' else ' '}{unit}" if unit else text


def listed(names: Sequence[str], most: int = 4, last: str = "and") -> str:
    """Joins names as a sentence does, and counts those past the first few."""
    names = [str(name) for name in names]
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} others"]
    return f" {last} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def quoted(name: object) -> str:
    """Marks a user's name for a class or a column as such."""
    return f"“{name}”"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def margin(interval: Interval | None, form: Callable[[float], str]) -> str:
    """Returns the words that follow a score to give its sampling error."""
    if not (interval and interval[0] < interval[1]):  # NaN, or rows that all scored alike
        return ""
    return f" (allowing for chance, {form(interval[0])} to {form(interval[1])})"


def joined(*sentences: str) -> str:
    """Joins the sentences that are not empty."""
    return " ".join(filter(None, sentences))


def inputs_in_words(dataset: Dataset, leading: Sequence[str] = ()) -> str:
    """Says what a model is given. `leading` are a table's most important columns, if known."""
    if schema := dataset.spec.schema:
        names = [quoted(name) for name in leading or [x.name for x in schema.features]]
        if len(names) <= 3:
            return listed(names)
        return f"{len(names):,} columns, {'chiefly' if leading else 'such as'} {listed(names[:3])}"
    if dataset.spec.reads_images or dataset.spec.is_image_folder:
        return "an image"
    return f"a row of {counted(dataset.width, 'number')}"


def unfamiliar_limit(share: float | None, noun: str) -> str:
    """Warns of unusual inputs. `share` is that of the test rows that it flagged, if it can."""
    if share is None:
        return f"Do not trust it on {noun}s unlike those it learned from; it does not flag them."
    flagged = f"{percent(share) if share else 'none'} in the test"
    return f"Do not trust it on {noun}s that it flags as unlike those it learned from ({flagged})."


def split_limit(dataset: Dataset) -> str:
    """Says what the way in which the test rows were chosen leaves open."""
    if dataset.split.kind == "time":
        return "It was tested on the latest period, and may do worse further into the future."
    return "It may do worse once circumstances change."
