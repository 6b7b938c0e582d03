"""The explanation that a run kept. Reading and drawing it need no TensorFlow."""

import json
from pathlib import Path
from typing import Any

from keras_lbd.training.errors import UserError
from keras_lbd.training.evaluation.plots import importance_figure
from keras_lbd.training.files import write_plot

_GIVE_ROWS = "Give it a file of labelled rows that it was not trained on."


def kept_explanation(run: str | None) -> dict[str, Any]:
    """Reads what the run measured on its test rows."""
    if run is None or (run != "latest" and Path(run).expanduser().exists()):
        raise UserError(f"A model outside MLflow keeps no test rows to explain it on. {_GIVE_ROWS}")
    from keras_lbd.training.tracking import store  # MLflow is slow to import

    client = store.connect()
    found = store.find_run(client, run)
    if all(x.path != store.EXPLANATION_FILE for x in client.list_artifacts(found.info.run_id)):
        raise UserError(f"Run {found.info.run_id[:8]} kept no explanation. {_GIVE_ROWS}")
    with store.downloaded(client, found, store.EXPLANATION_FILE) as copy:
        return json.loads(copy.read_bytes())


def draw(explanation: dict[str, Any], path: Path) -> None:
    """Writes a picture of the columns' importance."""
    write_plot(importance_figure(explanation), path)
