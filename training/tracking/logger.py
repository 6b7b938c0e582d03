"""The Keras callback that tracks a fit in MLflow."""

import platform
import tempfile
import warnings
import weakref
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import mlflow
import numpy as np

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.bayesian import BayesianModel, validation_data_of
from keras_lbd.models.predictions import ClassPrediction
from keras_lbd.training.evaluation.scoring import reliability_curve
from keras_lbd.training.tracking import plots, store, validation

_PACKAGES = ("keras-lbd", "keras", "tensorflow", "mlflow", "numpy", "scikit-learn")


class MlflowLogger(keras.callbacks.Callback):
    """Logs losses, metrics, dropout rates and validation uncertainty, in one batch per epoch.

    It logs to the active MLflow run and leaves it open; with none, it starts and ends its own.
    At the end it adds plots and the `.keras` file, from which `lbd export` makes a SavedModel.

    Args:
        validation_data: For the uncertainty metrics. By default, what `fit` validates on.
        max_rows: How many validation rows the uncertainty metrics use; 0 turns them off.
        samples: How many networks they sample.
        log_artifacts: Whether to log the plots and the model.
        prefix: Goes before each metric's name, to tell several fits in one run apart.
        experiment, run_name: For a run that the logger starts.

    Attributes:
        run_id: Of the run last logged to.
    """

    runs_last = True  # `BayesianModel.fit` moves it behind the other callbacks

    def __init__(
        self,
        validation_data: Any = None,
        *,
        max_rows: int = 1000,
        samples: int = 10,
        log_artifacts: bool = True,
        prefix: str = "",
        experiment: str | None = None,
        run_name: str | None = None,
    ) -> None:
        super().__init__()
        self._validation_data, self._max_rows, self._samples = validation_data, max_rows, samples
        self._log_artifacts, self._prefix = log_artifacts, prefix
        self._experiment, self._run_name = experiment, run_name
        self.run_id = ""

    def on_train_begin(self, logs: Any = None) -> None:
        self._client = store.connect()
        self._open_run()
        self._history: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
        self._sample = None
        if isinstance(self.model, BayesianModel) and self._max_rows:
            given = self._validation_data
            data = validation_data_of(self.model) if given is None else given
            self._sample = validation.subsample(data, self._max_rows)
        if not self._prefix:
            store.log_new_params(self._client, self.run_id, self._params())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._history:
            self._record_rates(epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
        metrics |= self._record_rates(epoch + 1)
        if scored := self._predict_sample():
            metrics |= validation.uncertainty_metrics(*scored)
        named = {self._prefix + name: value for name, value in metrics.items()}
        store.log_metrics(self._client, self.run_id, named, step=epoch)

    def on_train_end(self, logs: Any = None) -> None:
        if self._log_artifacts:
            self._log_plots()
            self._log_model()
        if self._mark_failed is not None:
            self._mark_failed.detach()
            self._client.set_terminated(self.run_id)

    def _open_run(self) -> None:
        self._mark_failed = None
        if active := mlflow.active_run():
            self.run_id = active.info.run_id
            return
        # Keras tells a callback nothing of a crash. A run left active would swallow the next fit,
        # so this one is not made active, and counts as failed unless the fit ends.
        experiment = store.experiment_id(self._client, self._experiment)
        with mlflow.start_run(experiment_id=experiment, run_name=self._run_name) as run:
            self.run_id = run.info.run_id
        self._client.update_run(self.run_id, status="RUNNING")
        self._mark_failed = weakref.finalize(
            self, self._client.set_terminated, self.run_id, "FAILED"
        )

    def _params(self) -> dict[str, Any]:
        params = {"epochs": self.params["epochs"], "optimizer": self.model.optimizer.name}
        params["learning_rate"] = f"{float(self.model.optimizer.learning_rate):.6g}"
        if isinstance(self.model, BayesianModel):
            names = ("estimator", "prior_std", "entropy_weight", "num_examples")
            params |= {name: getattr(self.model, name) for name in names}
            params["likelihood"] = self.model.likelihood.kind
        params["version.python"] = platform.python_version()
        return params | {f"version.{package}": version(package) for package in _PACKAGES}

    def _record_rates(self, epochs_done: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for layer, rate in rates_by_layer(self.model).items():
            mean, spread = float(rate.mean()), float(rate.std())
            self._history[layer].append((epochs_done, mean, spread))
            metrics |= {f"rate/{layer}/mean": mean, f"rate/{layer}/std": spread}
        return metrics

    def _predict_sample(self) -> tuple[np.ndarray, Any] | None:
        if self._sample is None:
            return None
        y, prediction = validation.predict_flat(self.model, *self._sample, self._samples)
        return (y, prediction) if np.isfinite(prediction.mean).all() else None

    def _log_plots(self) -> None:
        figures = rate_figures(self, rates_by_layer(self.model))
        if scored := self._predict_sample():
            curves = {"model": reliability_curve(*scored)}
            classification = isinstance(scored[1], ClassPrediction)
            figures["reliability"] = plots.reliability_diagram(
                curves, classification, "validation rows"
            )
        for name, figure in figures.items():
            self._client.log_figure(self.run_id, figure, f"{self._prefix}plots/{name}.png")

    def _log_model(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, store.MODEL_FILE)
            try:
                self.model.save(path)
            except (NotImplementedError, TypeError, ValueError) as error:
                # The training is done; a layer with no `get_config` must not make it fail now.
                warnings.warn(f"The model could not be saved to MLflow: {error}", stacklevel=2)
                return
            self._client.log_artifact(self.run_id, str(path), self._prefix.strip("/") or None)
        if isinstance(self.model, BayesianModel) and not self._prefix:
            self._client.set_tag(self.run_id, store.MODEL_TAG, "true")


def rates_by_layer(model: keras.Layer) -> dict[str, np.ndarray]:
    """Each dropout layer's rates. Nested models may repeat a name, which then gets a number."""
    rates, seen = {}, Counter[str]()
    for layer in dropout_layers(model):
        seen[layer.name] += 1
        rates[layer.name + (f"_{seen[layer.name]}" if seen[layer.name] > 1 else "")] = layer.rate
    return rates


def rate_figures(logger: MlflowLogger, rates: dict[str, np.ndarray]) -> dict[str, Any]:
    """The rates over the logger's last fit, and histograms of `rates`."""
    if not logger._history or not all(np.isfinite(rate).all() for rate in rates.values()):
        return {}
    return {
        "rates_over_time": plots.rates_over_time(logger._history),
        "rate_histograms": plots.rate_histograms(rates),
    }
