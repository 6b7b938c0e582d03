"""The Keras callback that tracks a fit in MLflow.

MLflow's UI sorts charts into sections by what precedes the last slash, and titles each with what
follows it. A step is a count of epochs done, so the rates begin at their start value.
A run's overview shows each metric's last value, so a curve ends with that of the kept epoch.
"""

import platform
import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import keras
import mlflow
import numpy as np
from keras import tree
from mlflow.utils.autologging_utils import autologging_is_disabled

from keras_lbd.layers.graph import dropout_layers
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.engine.data import subsample
from keras_lbd.training.data.dataset import DataSpec
from keras_lbd.training.evaluation.plots import rate_histograms, rates_over_time
from keras_lbd.training.tasks import fitted_scales, task_of
from keras_lbd.training.tracking import artifacts, store
from keras_lbd.training.tracking.delivery import MissingLibraryError, briefly, check_client_library
from keras_lbd.training.tracking.outbox import log, unfinished_folder
from keras_lbd.training.tracking.writer import RunWriter, Writer, metric_name

_RATES = "1 Dropout rates"
_CURVES = {
    "2 Loss": {
        "nll": "training log loss",
        "val_nll": "validation log loss",
        "loss": "training loss",
        "val_loss": "validation loss",
    },
    "3 Uncertainty on validation rows": {
        "val_entropy": "total entropy",
        "val_mutual_information": "mutual information",
        "val_ece": "calibration error",
        "val_std": "total std",
        "val_epistemic_std": "epistemic std",
        "val_coverage": "coverage of 90 percent intervals",
    },
}

_OF_OTHER_FITS = ("member_", "pruning/")
_PACKAGES = ("keras-lbd", "keras", "tensorflow", "mlflow", "numpy", "scikit-learn")


def overview(metrics: Mapping[str, float], subject: str = "") -> dict[str, float]:
    """Picks an epoch's main metrics, under names that MLflow's UI sorts first.

    The UI draws all runs' curves of one name in one chart, where a price's would flatten a class's.
    So a curve whose scale depends on what is predicted is named after that `subject`.
    """
    if "nll" in metrics:  # the whole loss also moves with the entropy weight, which would mislead
        metrics = {name: x for name, x in metrics.items() if name not in ("loss", "val_loss")}
    chosen = {}
    for name, value in metrics.items():
        if name.startswith("rate/") and name.endswith("/mean"):
            chosen[f"{_RATES}/rate of {name.split('/')[1]}"] = value
        for section, titles in _CURVES.items():
            for stem, title in titles.items():
                if name == stem:
                    chosen[f"{section}/{title}{subject and f' of {subject}'}"] = value
                elif name.startswith(f"{stem}_"):  # of one of several targets
                    chosen[f"{section}/{title}{name.removeprefix(stem).replace('_', ' ')}"] = value
    return chosen


class MlflowLogger(keras.callbacks.Callback):
    """Logs losses, metrics, dropout rates and validation uncertainty, after each epoch.

    It logs to the active MLflow run and leaves it open; with none, it starts and ends its own.
    At the end it adds plots and the `.keras` file. If the model is then calibrated, the run gets
    the calibrated one, with a SavedModel and an MLflow model that serves it.
    If the tracking server goes away, training goes on and what was missed is delivered later.
    Of several JAX processes, only the first logs.

    Args:
        validation_data: For the uncertainty metrics. By default, what `fit` validates on.
        max_rows: How many validation rows the uncertainty metrics use; 0 turns them off.
        samples: How many networks they sample.
        log_artifacts: Whether to log the plots and the model.
        prefix: Goes before each metric's name, to tell several fits in one run apart.
        experiment, run_name: For a run that the logger starts.

    Attributes:
        run_id: The id of the run that it last logged to.

    Example:
        >>> import numpy as np
        >>> from keras_lbd.models import mlp_regressor
        >>> from keras_lbd.training import MlflowLogger
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> model = mlp_regressor(4, hidden=(8,))
        >>> model.compile("adam")
        >>> logger = MlflowLogger()
        >>> _ = model.fit(x, x[:, 0], validation_split=0.1, callbacks=[logger], verbose=0)
        >>> len(logger.run_id)
        32
    """

    _subject = ""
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
        self._abandon: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._writer = self._open_run()
        self.run_id = self._writer.run_id
        # Under the same names, MLflow's own autologging has Keras's metrics already.
        self._is_autologged = not (self._prefix or autologging_is_disabled("keras"))
        self._history: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
        self._epoch_of_weights: dict[int, int] = {}
        self._sample: tuple[Any, Any] | None = None
        if isinstance(self.model, BayesianModel) and self._max_rows:
            given = self._validation_data
            data = self.model.fit_state.validation_data if given is None else given
            self._sample = subsample(data, self._max_rows)
        if not self._prefix:
            self._writer.params(self._params())

    def rate_figures(self, rates: dict[str, np.ndarray]) -> dict[str, Any]:
        """Draws the rates over the last fit, and histograms of `rates`."""
        if not self._history or not all(np.isfinite(rate).all() for rate in rates.values()):
            return {}
        history = {
            layer: [(epoch, *point) for epoch, point in sorted(points.items())]
            for layer, points in self._history.items()
        }
        return {
            "rates_over_time": rates_over_time(history),
            "rate_histograms": rate_histograms(rates),
        }

    def on_compiling(self) -> None:
        """Traces the validation of uncertainty, while XLA compiles the training step."""
        if self._sample:
            self.model.predict_distribution(tree.map_structure(lambda x: x[:1], self._sample[0]), 1)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._history:
            self._log_overview(self._record_rates(epoch), epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        of_keras = {name: value for name, value in (logs or {}).items() if np.ndim(value) == 0}
        self._note_weights(epoch + 1)
        metrics = self._record_rates(epoch + 1)
        if self._sample and _is_finite(self.model):
            metrics |= task_of(self.model).validate(self.model, *self._sample, self._samples)
        own = metrics if self._is_autologged else of_keras | metrics
        with self._writer.epoch():
            self._log_overview(of_keras | metrics, epoch + 1)
            self._writer.metrics({self._prefix + name: x for name, x in own.items()}, step=epoch)

    def on_train_end(self, logs: Any = None) -> None:
        if epochs := self._epoch_of_weights:  # another callback may have restored earlier weights
            kept = epochs.get(_weights_hash(self.model))
            self._end_curves_at(kept if kept != max(epochs.values()) else None)
        if self._log_artifacts:
            self._log_plots()
            self._save(self._writer, self.model)
        if self._abandon and self._abandon.detach():
            self._writer.end("FINISHED")

    def on_calibrated(self, model: BayesianModel) -> None:
        """Is called by `model.calibrate`, after a fit that had this callback."""
        if self._log_artifacts and self.run_id:
            self.log_model(model)

    def log_model(self, model: BayesianModel) -> None:
        """Logs the model as it is now, with a SavedModel and an MLflow model that serves it.

        It goes to the run that this logger last logged to, or else to the active or a new one.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_regressor
            >>> from keras_lbd.training import MlflowLogger
            >>> x = np.random.default_rng(0).normal(size=(200, 4))
            >>> model = mlp_regressor(4, hidden=(8,))
            >>> model.compile("adam")
            >>> _ = model.fit(x[:100], x[:100, 0], verbose=0)
            >>> _ = model.calibrate(x[100:], x[100:, 0])
            >>> MlflowLogger(run_name="calibrated").log_model(model)
        """
        if self.run_id:
            writer: Writer = RunWriter(self._writer.client, self.run_id, owns_run=False)
        else:
            writer = self._writer = self._open_run()
            self.run_id = writer.run_id
            if self._abandon:
                self._abandon.detach()
        status, can_export = "FAILED", keras.backend.backend() == "tensorflow"
        try:
            if self._save(writer, model) and isinstance(writer, RunWriter) and can_export:
                scales = fitted_scales(model).items()
                writer.metrics({f"{self._prefix}calibration/{name}": x for name, x in scales})
                if not self._prefix:
                    name = f"{model.network.name}-servable"
                    artifacts.log_servable(writer, model, name, {"model": model.network.name})
            status = "FINISHED"
        finally:
            writer.end(status)

    def _open_run(self) -> Writer:
        if self._abandon:
            self._abandon()  # of an earlier fit that crashed
        if not _is_chief():
            return Writer()  # it must still compute what the chief does, or the chief would wait
        if run := mlflow.active_run():
            writer = RunWriter(mlflow.MlflowClient(), run.info.run_id, owns_run=False)
        else:
            # Keras tells a callback nothing of a crash. A run left active would swallow the next
            # fit, so this one is not made active, and counts as failed unless the fit ends.
            client = store.connect()
            with briefly():
                experiment = store.experiment_id(client, self._experiment)
                with store.start_run(experiment_id=experiment, run_name=self._run_name) as run:
                    writer = RunWriter(client, run.info.run_id)
                client.update_run(writer.run_id, status="RUNNING")
        self._abandon = weakref.finalize(self, _end_unfinished, writer)
        if self._log_artifacts:
            try:
                check_client_library(run.info.artifact_uri)
            except MissingLibraryError as error:  # the metrics need no library, so the fit goes on
                log.warning(f"{error} Until then, this run's files wait in {unfinished_folder()}.")
        return writer

    def _note_weights(self, epochs_done: int) -> None:
        self._epoch_of_weights[_weights_hash(self.model)] = epochs_done

    def _end_curves_at(self, kept: int | None) -> None:
        """Logs the values of the epoch `kept`, counted from 1, again after the last epoch's."""
        prefix, history = self._prefix, self._writer.history()
        own = {key for key in history if key.startswith(prefix) and len(history[key]) > 1}
        own = {key for key in own if not key.removeprefix(prefix).startswith(_OF_OTHER_FITS)}
        copies = {key for key in own if key.startswith((_RATES, *_CURVES))}
        if kept is None or own == copies:
            return
        # This goes first. If the run is stopped below, its step says where the curves had ended.
        marked = history.get(prefix + store.KEPT_EPOCH)
        epochs = max(marked) if marked else 1 + max(max(history[key]) for key in own - copies)
        if not marked:
            self._writer.metrics({prefix + store.KEPT_EPOCH: kept}, step=epochs)
        if kept < epochs:
            self._writer.repeat(own - copies, kept - 1, at=epochs)
            self._writer.repeat(copies, kept, at=epochs + 1)

    def _log_overview(self, metrics: dict[str, float], epochs_done: int) -> None:
        if not self._prefix and (chosen := overview(metrics, self._subject)):
            self._writer.metrics(chosen, step=epochs_done)

    def _params(self) -> dict[str, Any]:
        params = {"epochs": self.params["epochs"], "optimizer": self.model.optimizer.name}
        params["learning_rate"] = f"{float(self.model.optimizer.learning_rate):.6g}"
        if isinstance(self.model, BayesianModel):
            names = ("estimator", "prior_std", "entropy_weight", "num_examples")
            used = (name for name in names if name not in self._writer.unused_params)
            params |= {name: getattr(self.model, name) for name in used}
            params["likelihood"] = self.model.likelihood.kind
        params["version.python"] = platform.python_version()
        return params | {f"version.{package}": version(package) for package in _PACKAGES}

    def _record_rates(self, epochs_done: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for layer, rate in rates_by_layer(self.model).items():
            mean, spread = float(rate.mean()), float(rate.std())
            self._history[layer][epochs_done] = mean, spread
            metrics |= {f"rate/{layer}/mean": mean, f"rate/{layer}/std": spread}
        return metrics

    def _log_plots(self) -> None:
        figures = self.rate_figures(rates_by_layer(self.model))
        if self._sample and _is_finite(self.model):
            figures |= task_of(self.model).plots(self.model, *self._sample, self._samples)
        self._writer.figures(figures, self._prefix)

    def _save(self, writer: Writer, model: keras.Model) -> bool:
        try:
            artifacts.log_model_file(writer, model, self._prefix.strip("/"))
        except (NotImplementedError, TypeError, ValueError) as error:
            # The training is done; a layer with no `get_config` must not make it fail now.
            warnings.warn(f"The model could not be saved to MLflow: {error}", stacklevel=2)
            return False
        return True


class MemberLogger(MlflowLogger):
    """Logs one network's epochs to a run of `lbd train`, which logs the rest itself."""

    def __init__(self, writer: Writer, max_rows: int, prefix: str, spec: DataSpec) -> None:
        super().__init__(max_rows=max_rows, log_artifacts=False, prefix=prefix)
        self._subject = _subject_of(spec)
        self._writer = writer
        self._history = {}  # it stays empty if a compared method takes another's networks

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        for layer in rates_by_layer(self.model):  # so that a resumed run's plot has every epoch
            names = (metric_name(f"{self._prefix}rate/{layer}/{part}") for part in ("mean", "std"))
            means, spreads = (self._writer.logged.get(name, {}) for name in names)
            for step in means:
                self._history[layer][step + 1] = means[step], spreads[step]

    def log_kept_epoch(self, epoch: int | None) -> None:
        """Ends the curves with the values of the epoch that the checkpoint restored, if any."""
        self._end_curves_at(epoch)

    def _note_weights(self, epochs_done: int) -> None:
        """Does nothing, since the checkpoint knows which epoch is kept."""

    def _open_run(self) -> Writer:
        return self._writer


def _is_finite(model: keras.Model) -> bool:
    """Checks the last weight only, since a NaN loss reaches every weight."""
    return all(np.isfinite(weight.numpy()).all() for weight in model.trainable_weights[-1:])


def _subject_of(spec: DataSpec) -> str:
    """Names what a run predicts, unless that is a class, for which all losses are of one scale."""
    if spec.task in ("classification", "segmentation"):
        return ""
    parts = spec.schema.targets if spec.schema and spec.schema.is_supervised else ()
    return " and ".join(x.target for x in parts).replace("/", " ")[:60] or str(spec.task)


def _weights_hash(model: keras.Model) -> int:
    """Tells one epoch's weights from another's, by the last few."""
    return hash(tuple(weight.numpy().tobytes() for weight in model.trainable_weights[-2:]))


def _is_chief() -> bool:
    if keras.backend.backend() != "jax":
        return True
    import jax

    return jax.process_index() == 0


def _end_unfinished(writer: Writer) -> None:
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    writer.end("KILLED" if was_interrupted else "FAILED")


def rates_by_layer(model: keras.Layer) -> dict[str, np.ndarray]:
    """Returns each dropout layer's rates.

    Nested models may repeat a name, which then gets a number.
    """
    rates, seen = {}, Counter[str]()
    for layer in dropout_layers(model):
        seen[layer.name] += 1
        rates[layer.name + (f"_{seen[layer.name]}" if seen[layer.name] > 1 else "")] = layer.rate
    return rates
