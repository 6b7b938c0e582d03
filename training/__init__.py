"""Data, evaluation, tracking, runs and comparisons."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keras_lbd.training.tracking.logger import MlflowLogger

__all__ = ["MlflowLogger"]

# MLflow would otherwise contact its makers' servers. Set either variable yourself to allow that.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")


def __getattr__(name: str) -> Any:
    # Imported on demand, because the command line reads its config from this package.
    if name == "MlflowLogger":
        from keras_lbd.training.tracking.logger import MlflowLogger

        return MlflowLogger
    raise AttributeError(f"module 'keras_lbd.training' has no attribute {name!r}")
