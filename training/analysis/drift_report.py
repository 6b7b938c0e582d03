"""`lbd drift`: whether a batch still looks like a stored model's training rows."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_lbd.models.asking import inspect
from keras_lbd.models.predictor import Predictor
from keras_lbd.training.analysis.drift import (
    Comparison,
    Finding,
    Reference,
    columns_of,
    worst_columns,
)
from keras_lbd.training.config.options import TableOptions
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.evaluation.unfamiliar import Tally
from keras_lbd.training.files import write_plot
from keras_lbd.training.predicting import new_rows_for
from keras_lbd.training.tasks import task_of


@dataclass(frozen=True)
class Drift:
    """The tests on one batch, with those that found drift first."""

    findings: list[Finding]
    tally: Tally
    reference: Reference

    @property
    def drifted(self) -> bool:
        """Whether any test found more change than chance explains."""
        return any(each.drifted for each in self.findings)

    def draw(self, path: Path) -> None:
        """Writes a picture of the worst columns."""
        write_plot(worst_columns(self.findings), path)

    def log(self, run_id: str | None, data: Any) -> tuple[str, int]:
        """Adds the batch to the model's drift run in MLflow, and gives its id and the step."""
        from keras_lbd.training.tracking.drift_log import log_drift  # MLflow is slow to import

        # A model has the same reference in its run and in all its exports.
        key = hashlib.sha256(self.reference.to_text().encode()).hexdigest()
        source = {"file": Path(data).name} if isinstance(data, str | Path) else {}
        report, figure = source | self.to_json(), worst_columns(self.findings)
        return log_drift(key, run_id, self._metrics(), report, figure)

    def to_json(self) -> dict[str, Any]:
        """Gives what `--json` prints, and Python returns."""
        return {
            "drifted": self.drifted,
            "columns": [each.name for each in self.findings if each.drifted and each.is_column],
            "rows": self.tally.rows,
            **self.tally.to_json(),
            "untested": self.reference.untested,
            "tests": [each.to_json() for each in self.findings],
        }

    def _metrics(self) -> dict[str, float]:
        """Gives what is charted from batch to batch."""
        metrics = {
            "drifted": float(self.drifted),
            "rows": self.tally.rows,
            "unfamiliar": self.tally.flagged / self.tally.rows,
            "drifted_columns": sum(each.drifted and each.is_column for each in self.findings),
        }
        for each in self.findings:
            metrics[f"{'column' if each.is_column else 'answer'}/{each.name}"] = each.effect
        return metrics


def measure_drift(model: Predictor, data: Any, options: TableOptions) -> Drift:
    """Reads the rows a chunk at a time, and tests them against the model's reference."""
    if not (model.novelty and model.novelty.reference):
        raise UserError(
            "This model keeps no summary of its training rows, so retrain it with `lbd train`. "
            "Models from before 0.3.0 have none, and nor do recommenders, models that were fitted "
            "by hand, or runs with --unfamiliar-share 0. With --config, pass "
            "--unfamiliar-share 0.01 too."
        )
    reference = Reference.from_text(model.novelty.reference)
    comparison, tally, task = Comparison(reference), Tally(model), task_of(model)
    for _, x in new_rows_for(model, data, options).chunks():
        with as_user_error():
            judged, gist, values = inspect(model, x)
        tally.add(judged)
        answers = task.watched(model, gist) | {"novelty": judged.novelty}
        comparison.add(columns_of(x, model.encoder, values), answers)  # type: ignore[arg-type]
    findings = comparison.findings(tally.rows, tally.flagged, tally.usual_share)
    return Drift(findings, tally, reference)
