"""Runs one training with its decisions, progress and results on show."""

from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console

from keras_lbd.display import console, tables
from keras_lbd.display.progress import ProgressShown
from keras_lbd.training.start import Request, train

if TYPE_CHECKING:
    from keras_lbd.training.outcome import RunResult


def train_and_show(
    request: Request, quiet: bool = False, results_to: Console = console.results
) -> "RunResult":
    """Trains with the progress on show, and then prints the metrics, rates and warnings."""
    shown = ProgressShown(quiet, is_resumed=request.resume is not None)
    try:
        with closing(shown):
            result = train(request, shown)
    except KeyboardInterrupt:
        if run_id := shown.run_id[:8]:
            in_python = f"keras_lbd.train(data, resume={run_id!r})"
            command = f"lbd train --resume {run_id}" if request.frame is None else in_python
            console.say([f"Stopped. To carry on: {command}"])
        raise
    if not quiet:
        models = {result.strategy: result.metrics, **result.baselines}
        results_to.print(tables.metrics_table(models, result.closing))
        if result.explanation:
            names = ", ".join(list(result.explanation["importance"])[:3])
            console.say([f"The columns that matter most: {names}."])
        rates = ", ".join(f"{layer} {rate.mean():.3f}" for layer, rate in result.rates.items())
        console.say([f"Mean dropout rates: {rates}."] if rates else [])
        console.say([result.pruning] if result.pruning else [])
    console.warn(result.warnings)
    return result
