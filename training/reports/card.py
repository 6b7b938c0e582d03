"""A run in words: its model card, and what MLflow's UI says of it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import PurePath

import numpy as np

from keras_lbd.training import pages
from keras_lbd.training.config.run_config import RunConfig, logged_path, with_logged_paths
from keras_lbd.training.data.dataset import TEST_TAG, TRAINING_TAG, Dataset
from keras_lbd.training.data.tables.values import reader_of
from keras_lbd.training.evaluation.metrics import format_number, in_words
from keras_lbd.training.fit.plan import Plan
from keras_lbd.training.reports.result import RunResult
from keras_lbd.training.tasks import fitted_scales
from keras_lbd.training.tasks.base import TESTING
from keras_lbd.training.tasks.wording import OTHER_MODELS, Description, counted, percent
from keras_lbd.training.tracking import store

_CAPTIONS = {
    "reliability": (
        "On the dotted line the model is right as often as it claims, and below it less often. "
        "A bar is the sampling error: where it crosses the line, the gap may be chance."
    ),
    "risk_coverage": (
        "How good the answers are if the model keeps only those it is surest of, and leaves the "
        "others to a person. The left end rests on few rows, so it is the least certain."
    ),
    "confusion": "Counts of test rows. Those on the diagonal were answered right.",
    "importance": "A longer bar matters more. The thin line is its sampling error.",
    "rates_over_time": "The first network's rates, after each round of training (epoch).",
    "rate_histograms": "How the final rates differ among each layer's units.",
    "rate_by_popularity": "Each dot is an item.",
    "gates": "How much of each column the networks let in. It is no measure of importance.",
    "units_left": "How the first network shed units. The smaller network then trained on.",
    "segmentations": "Test images, their masks, and the model's answer and doubt.",
    "latent_space": "Each dot is a test row. Rows that are alike lie close.",
    "reconstructions": "What the model rebuilds from its summary of each row.",
    "samples": "What the model makes up.",
    "anomalies": "A higher score is more unusual.",
}
_IN_THEIR_OWN_SECTIONS = ("reliability", "risk_", "importance", "rate", "gates", "units")
_MAX_LISTED_COLUMNS = 100


def model_name(config: RunConfig) -> str:
    """Names the logged model."""
    stem = PurePath(config.data).name.split(".")[0]
    return f"{stem[:60]}-{config.model_name.rsplit('.', 1)[0][:60]}-{config.dropout}"


def data_inputs(
    config: RunConfig, dataset: Dataset, tags: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """Describes the training and test rows as MLflow's inputs."""
    used = dataset.spec.schema.features if dataset.spec.schema else ()
    columns = [
        {"name": column.name, "type": "double" if reader_of(column).is_numeric else "string"}
        for column in used
    ]
    parts = {
        "training": (config.data, tags[TRAINING_TAG], dataset.training_rows),
        "testing": (config.test or config.data, tags[TEST_TAG], len(dataset.test)),
    }
    schema = (
        {"schema": json.dumps({"mlflow_colspec": columns[:_MAX_LISTED_COLUMNS]})} if columns else {}
    )
    return {
        use: {
            "name": PurePath(source).name[:200] or source,
            "digest": digest,
            "source_type": "local",
            "source": json.dumps({"uri": logged_path(source)}),
            "profile": json.dumps({"num_rows": rows}),
        }
        | schema
        for use, (source, digest, rows) in parts.items()
    }


def run_description(result: RunResult, plan: Plan, has_card: bool) -> str:
    """Returns Markdown with the result and the next commands.

    A comparison's run has neither a card nor a model to serve.
    """
    results, description = _results(result), _description(result, plan)
    rows = [
        [
            name,
            in_words(name),
            *(format_number(x[name]) if name in x else "" for x in results.values()),
        ]
        for name in result.summary_metrics
    ]
    parts = [
        pages.plain(f"{description.purpose} {description.quality}"),
        pages.code(_commands(result) if has_card else result.next_commands(result.run_id[:8])),
        f"The model card is `{store.CARD_FILE}`, under Artifacts."
        if has_card
        else f"The comparison's `{store.CARD_FILE}` is under its parent run's Artifacts.",
        *(
            [f"Each curve's last point is that of the epoch that was kept, `{store.KEPT_EPOCH}`."]
            if result.config.keep_best and not plan.looks_ahead
            else []
        ),
        pages.table(["Test rows", "What it is", *results], rows),
        *(f"**Warning:** {pages.plain(each)}" for each in result.warnings),
    ]
    return "\n\n".join(parts)


def model_card(result: RunResult, plan: Plan, plots: Mapping[str, bytes]) -> str:
    """Returns the page. `plots` are the run's own plots, so that none is drawn twice."""
    config, dataset, evaluation = result.config, plan.dataset, result.evaluation
    settings, noun = with_logged_paths(config.to_json()).items(), plan.task.noun(dataset)
    captions = _CAPTIONS | evaluation.captions
    return pages.render(
        "card",
        title=f"Model card: {PurePath(config.data).name}",
        description=_description(result, plan),
        warnings=[*dataset.warnings, *result.warnings],
        noun=noun,
        tested=counted(len(dataset.test), noun),
        results={_heading(name): x for name, x in _results(result).items()},
        intervals={k: x for k, x in evaluation.intervals.items() if np.isfinite(x).all()},
        by_group=result.by_group,
        tests_new_groups=dataset.split.kind == "group" and bool(dataset.split.test_ids),
        was_refitted=result.was_refitted,
        shown=result.summary_metrics,
        calibration=_calibration(result),
        explanation=evaluation.explanation,
        unfamiliar=_unfamiliar(result, noun),
        accounts=row_accounts(plan, result.was_refitted),
        folds=len(plan.rows.folds),
        notes=result.notes,
        columns=_columns(dataset),
        dropout=config.dropout,
        rates=", ".join(f"{x.mean():.3f} in {layer}" for layer, x in result.rates.items()),
        pruning=result.pruning,
        figures={k: (pages.data_uri(png), _caption(k, captions)) for k, png in plots.items()},
        task_figures=tuple(name for name in plots if not name.startswith(_IN_THEIR_OWN_SECTIONS)),
        commands=_commands(result),
        settings={k: x for k, x in settings if k not in plan.unused and x not in (None, [])},
        run_id=result.run_id,
        version=version("keras-lbd"),
    )


def row_accounts(plan: Plan, was_refitted: bool) -> list[tuple[str, dict[str, int]]]:
    """Returns each source of rows, with counts by use that add up to all of its rows."""
    config, dataset = plan.config, plan.dataset
    uses, name = plan.task.row_uses(dataset, plan.rows), PurePath(config.data).name
    sources = [(name, uses, dataset.left_out)]
    if TESTING in uses and (config.test or dataset.left_out_of_test is not None):
        name = PurePath(config.test).name if config.test else "the test data"
        sources.append((name, {TESTING: uses.pop(TESTING)}, dataset.left_out_of_test or {}))
    renamed = {TESTING: f"{TESTING}, and afterwards training"} if was_refitted else {}
    return [
        (
            name,
            {renamed.get(use, use): count for use, count in used.items() if count}
            | {f"Left out: {why[0].lower()}{why[1:]}": n for why, n in left_out.items() if n},
        )
        for name, used, left_out in sources
    ]


def _description(result: RunResult, plan: Plan) -> Description:
    found = plan.task.describe(result.model, result.evaluation, plan.dataset)
    if result.is_update:
        found = replace(found, purpose=f"{found.purpose} It is an earlier model, updated.")
    return found


def _results(result: RunResult) -> dict[str, Mapping[str, float]]:
    return {"this model": result.metrics, **result.baselines}


def _heading(model: str) -> str:
    words = OTHER_MODELS.get(model, model.replace("_", " ")).removeprefix("a ").removeprefix("the ")
    return words[0].upper() + words[1:]


def _calibration(result: RunResult) -> str:
    if not fitted_scales(result.model):
        return ""
    if not result.config.calibrate:
        return "Its confidence was never checked, so it may be surer than it should be."
    text = (
        "A network tends to be surer than it should be. So this one's confidence was rescaled to "
        "match how it did on rows that it had not learned from, which is called calibration."
    )
    kinds = {"coverage": "ranges (intervals)", "set_coverage": "shortlists (prediction sets)"}
    for name, what in kinds.items():
        if name in result.metrics:
            level, share = f"{result.config.level * 100:g}%", percent(result.metrics[name])
            text += f" Its {what} are meant to hold the truth {level} of the time, and in the test"
            text += f" they did {share} of the time."
    return text + " That need not last if new data differs from this."


def _unfamiliar(result: RunResult, noun: str) -> str:
    if not (novelty := result.model.novelty):
        return f"This model does not flag {noun}s that are unlike those it learned from."
    causes = "if the network finds it unlike those it learned from"
    if novelty.columns and noun == "row":
        causes = (
            "if a number is far outside its range below, a category was rare or never seen, "
            f"a cell is missing that never was, or {causes}"
        )
    share = result.metrics.get("unfamiliar", np.nan)
    return (
        f"Any {noun} is flagged as unfamiliar {causes}. The model is then less sure of it, and a "
        f"person should look. About {novelty.share * 100:g}% of ordinary {noun}s should be "
        f"flagged, and {share:.1%} of the test {noun}s were."
    )


def _columns(dataset: Dataset) -> list[tuple[str, str, str]]:
    schema = dataset.spec.schema
    return [(x.name, x.kind, x.reason) for x in schema.columns] if schema else []


def _commands(result: RunResult) -> list[str]:
    run, uri = result.run_id[:8], result.model_uri or f"runs:/{result.run_id}/model"
    return [
        *([] if result.is_update else [f"lbd train --config {run}"]),
        *result.next_commands(run),
        store.serving_command(uri),
    ]


def _caption(name: str, captions: Mapping[str, str]) -> str:
    stem = max((stem for stem in captions if name.startswith(stem)), key=len, default="")
    return captions.get(stem, "")
