"""A run in words: its model card, and what MLflow's UI says of it."""

import json
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import PurePath

import numpy as np

from keras_lbd.training import pages
from keras_lbd.training.config.run_config import RunConfig, logged_path, with_logged_paths
from keras_lbd.training.data.dataset import TEST_TAG, TRAINING_TAG, Dataset
from keras_lbd.training.data.tables.values import reader_of
from keras_lbd.training.evaluation.metrics import explained, format_number, in_words
from keras_lbd.training.reports.result import RunResult
from keras_lbd.training.tasks import fitted_scales
from keras_lbd.training.tracking import store

_CAPTIONS = {
    "reliability": "On the dotted line the model is as right as it claims; below, it is less so.",
    "risk_coverage": "How good the answers are if the least certain rows are left to a person.",
    "confusion": "Counts of rows. Those on the diagonal are predicted right.",
    "importance": "A longer bar matters more.",
    "rates_over_time": "The rates while the first network trained.",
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


def run_description(result: RunResult, has_card: bool) -> str:
    """Returns Markdown with the result and the next commands.

    A comparison's run has neither a card nor a model to serve.
    """
    results = _results(result)
    rows = [
        [
            name,
            in_words(name),
            *(format_number(x[name]) if name in x else "" for x in results.values()),
        ]
        for name in result.summary_metrics
    ]
    parts = [
        pages.plain(_headline(result)),
        pages.code(_commands(result) if has_card else result.next_commands(result.run_id[:8])),
        f"The model card is `{store.CARD_FILE}`, under Artifacts."
        if has_card
        else f"The comparison's `{store.CARD_FILE}` is under its parent run's Artifacts.",
        pages.table(["Test rows", "What it is", *results], rows),
        *(f"**Warning:** {pages.plain(each)}" for each in result.warnings),
    ]
    return "\n\n".join(parts)


def model_card(
    result: RunResult, dataset: Dataset, unused: Collection[str], plots: Mapping[str, bytes]
) -> str:
    """Returns the page. `plots` are the run's own plots, so that none is drawn twice."""
    config = result.config
    settings = with_logged_paths(config.to_json()).items()
    return pages.render(
        "card",
        title=f"Model card: {PurePath(config.data).name}",
        headline=_headline(result),
        warnings=[*dataset.warnings, *result.warnings],
        results=_results(result),
        by_group=result.by_group,
        tests_new_groups=dataset.split.kind == "group" and bool(dataset.split.test_ids),
        shown=result.summary_metrics,
        calibration=_calibration(result),
        explanation=result.evaluation.explanation,
        unfamiliar=_unfamiliar(result),
        data=PurePath(config.data).name,
        training_rows=dataset.training_rows + (len(dataset.test) if result.was_refitted else 0),
        was_refitted=result.was_refitted,
        test_rows=len(dataset.test),
        notes=result.notes,
        columns=_columns(dataset),
        rates=", ".join(f"{x.mean():.3f} in {layer}" for layer, x in result.rates.items()),
        pruning=result.pruning,
        figures={name: (pages.data_uri(png), _caption(name)) for name, png in plots.items()},
        task_figures=tuple(name for name in plots if not name.startswith(_IN_THEIR_OWN_SECTIONS)),
        commands=_commands(result),
        settings={k: x for k, x in settings if k not in unused and x not in (None, [])},
        run_id=result.run_id,
        version=version("keras-lbd"),
    )


def _results(result: RunResult) -> dict[str, Mapping[str, float]]:
    return {"this model": result.metrics, **result.baselines}


def _headline(result: RunResult) -> str:
    config, name = result.config, result.summary_metrics[0]
    targets = config.table_options().targets
    has_targets = targets and (config.model == "mlp" or config.has_own_network)
    what = f"network, {config.model_name}," if config.has_own_network else config.model
    job = f"model predicts {', '.join(targets)}" if has_targets else f"{what} was trained"
    baselines = [
        f"{format_number(x[name])} for {k}" for k, x in result.baselines.items() if name in x
    ]
    meaning = explained(name)
    beside = f", against {' and '.join(baselines)}" if baselines else ""
    return (
        f"This {job} on {PurePath(config.data).name}. On test rows its {name} is "
        f"{format_number(result.metrics[name])}{beside}. That is {meaning[0].lower()}{meaning[1:]}"
    )


def _calibration(result: RunResult) -> str:
    if not fitted_scales(result.model):
        return ""
    if not result.config.calibrate:
        return "This model was not calibrated, so it may be surer than it should be."
    text = "Its confidence was corrected on held-out rows."
    if before := result.evaluation.others.get("uncalibrated"):
        start, end = format_number(before["nll"]), format_number(result.metrics["nll"])
        text += f" That took its log loss on the test rows from {start} to {end}."
    for name, what in (("coverage", "intervals"), ("set_coverage", "prediction sets")):
        if name in result.metrics:
            level, share = f"{result.config.level * 100:g}%", result.metrics[name]
            text += f" Its {level} {what} hold the truth for {share:.1%} of the test rows."
    return text + " That need not last if new rows differ from these."


def _unfamiliar(result: RunResult) -> str:
    if not (novelty := result.model.novelty):
        return "This model does not flag rows that are unlike its training rows."
    causes = "if the network finds it unlike the training rows"
    if novelty.columns:
        causes = (
            "if a number is far outside its range below, a category was rare or never seen, "
            f"a cell is missing that never was, or {causes}"
        )
    share = result.metrics.get("unfamiliar", np.nan)
    return (
        f"A row is flagged as unfamiliar {causes}. The model is then less sure of it, and a person "
        f"should look. About {novelty.share * 100:g}% of ordinary rows should be flagged, and "
        f"{share:.1%} of the test rows were."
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


def _caption(name: str) -> str:
    return next((caption for stem, caption in _CAPTIONS.items() if name.startswith(stem)), "")
