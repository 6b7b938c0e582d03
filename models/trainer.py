"""The stock `compile` and `fit`, with the checks and speed settings that our models add."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.callbacks import History
from scipy.sparse import issparse

from keras_lbd.models.asking import kept_positions, rows_with_steps
from keras_lbd.models.engine import fit_data, replicas, speed
from keras_lbd.models.engine.advice import warn_of_collapse
from keras_lbd.models.engine.entropy_control import SteeredWeight, Steering
from keras_lbd.models.engine.outputs import for_each_output, for_two_classes
from keras_lbd.models.engine.runner import NetworkRunner
from keras_lbd.models.engine.speed import MAX_FUSED_PARAMETERS, fuse_steps
from keras_lbd.models.engine.tracing import ON_TENSORFLOW
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictor import Predictor


class _Scratch:
    """State that Keras must neither track nor save."""

    last_pass: Any = None  # from `call` to `compute_loss`
    validation_data: Any = None  # for callbacks, which Keras does not show it to
    loss_weights: Any = None
    has_unbuilt_metrics = False
    listeners: Sequence[Any] = ()  # the last fit's callbacks that want to hear of `calibrate`


class Trainer(Predictor):
    """The part of `BayesianModel` that knows nothing of its loss."""

    steps_per_execution: int
    jit_compile: bool
    _runner: NetworkRunner
    _steered: SteeredWeight | None = None

    def __init__(self, num_examples: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_examples = num_examples and int(num_examples)
        self._counts_examples = num_examples is None
        self._scratch = _Scratch()
        self._fit_steps = 1

    @property
    def input_shape(self) -> Any:
        """The shape of the network's inputs, as on any Keras model."""
        return tree.map_structure(lambda x: x.shape, self._runner.graph.inputs)

    @property
    def output_shape(self) -> Any:
        """The shape of what `predict` gives."""
        shapes = [
            (None, *x.output.shape[1:-1], part.predicted_width())
            for x, part in zip(self._runner.endings, self.likelihood.parts(), strict=True)
        ]
        return self._runner.as_the_network_gives(shapes)

    @property
    def output_names(self) -> list[str] | None:
        """The names by which `compile` takes each output's metrics."""
        runner = getattr(self, "_runner", None)
        names = runner.as_the_network_gives([x.name for x in runner.endings]) if runner else None
        return tree.flatten(names) if runner else None

    def compile(
        self,
        optimizer: Any = "adam",
        loss: None = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        steps_per_execution: int | str = "auto",
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        """Compiles as Keras does, but takes no `loss`, and lets `fit` choose the speed settings."""
        if loss is not None:
            raise ValueError(
                "`BayesianModel` takes no `loss`: the rates' gradient and the KL term need the "
                f"likelihood ({self.likelihood.kind!r}) that it was built with. Call "
                "`compile(optimizer=..., metrics=...)`, and give `likelihood=` to the model."
            )
        if self.likelihood.ignore_label is not None and metrics:
            # Only weighted metrics can leave out the unlabelled positions.
            metrics, weighted_metrics = None, [*metrics, *(weighted_metrics or [])]
        if self.built:
            for_each_output(loss_weights, self._runner.endings)  # to refuse a wrong name now
        self._scratch.loss_weights = loss_weights
        self._scratch.has_unbuilt_metrics = bool(metrics or weighted_metrics)
        self._auto_steps, self._auto_xla = steps_per_execution == "auto", jit_compile == "auto"
        super().compile(
            optimizer,
            None,
            loss_weights,
            self._suited(metrics),
            self._suited(weighted_metrics),
            *args,
            steps_per_execution=1 if self._auto_steps else steps_per_execution,
            jit_compile=jit_compile,
            **kwargs,
        )
        self._xla_is_chosen = not self._auto_xla or self.run_eagerly
        self.loss = self.likelihood.kind  # Keras's scikit-learn wrappers look for one

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> History:
        """Runs the stock `fit`, after checking and counting the data and choosing its speed."""
        if not self.compiled:
            raise ValueError("Call `compile(optimizer=...)` before `fit`.")
        given = fit_data.named_arguments(super().fit, x, y, *args, **kwargs)
        validation_data = given["validation_data"]
        split = given["validation_split"] if validation_data is None else 0.0
        if not self.built and (shape := fit_data.input_shape(x)) is not None:
            with replicas.scope_of(self):
                self.build(shape)
        callbacks = speed.listed(given["callbacks"])
        for callback in callbacks:
            fit_data.check_file_name(getattr(callback, "filepath", ""))
        self._check_and_count(x, y, split)
        # Keras does this itself on other backends, and under a distribution strategy.
        if self.built and ON_TENSORFLOW and not replicas.has_strategy(self):
            self._build_training_state(fit_data.zero_targets(x, y))
        if self.built and not self._xla_is_chosen:
            # XLA would compile a sparse batch afresh for each number of entries.
            use_xla = not issparse(x) and speed.should_use_xla(self, self._runner.graph)
            self._update(jit_compile=use_xla)
            self._xla_is_chosen = True
        self.calibration, self.novelty = Calibration(), None  # both were fitted to the old weights
        self._scratch.validation_data = fit_data.held_out(x, y, split, validation_data)
        self._scratch.listeners = [each for each in callbacks if hasattr(each, "on_calibrated")]
        if self._steered is not None:
            given["callbacks"] = [Steering(self._scratch.validation_data), *callbacks]
        usual_steps = self.steps_per_execution
        if self._auto_steps and not self.run_eagerly:
            limits = given["steps_per_epoch"], given["validation_steps"]
            self._update(_fit_steps=speed.steps_per_execution(self, given["callbacks"], limits))
            self.steps_per_execution = self._fit_steps
            self.predict_function = None  # a callback's `predict` must be traced for as many
        if isinstance(given["callbacks"], list | tuple):
            # A logger must save the weights that `EarlyStopping` restores.
            given["callbacks"] = sorted(given["callbacks"], key=_runs_last)
        try:
            # MLflow's autologging expects `x` by position, and no argument that was left out.
            history = super().fit(
                given.pop("x"), **{k: v for k, v in given.items() if v is not None}
            )
        finally:
            self.steps_per_execution = usual_steps  # `evaluate(steps=...)` would overshoot
            self._scratch.validation_data = self._scratch.last_pass = None
        warn_of_collapse(self)
        return history

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            super().make_train_function(force=True)
            if (
                ON_TENSORFLOW
                and self.built
                and self.jit_compile
                and self.count_params() <= MAX_FUSED_PARAMETERS
            ):
                self.train_function: Any = fuse_steps(self, self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        # XLA would compile afresh for each size of batch, which a mere forward pass never repays.
        usual = self.jit_compile
        self.jit_compile = usual and not (ON_TENSORFLOW and self._auto_xla)
        try:
            super().make_test_function(force)
        finally:
            self.jit_compile = usual

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if config and self._auto_steps:
            config["steps_per_execution"] = "auto"
        if config and self._auto_xla:
            config["jit_compile"] = "auto"
        return config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.built:
                self.optimizer.build(self.trainable_variables)

    def _suited(self, metrics: Any) -> Any:
        """Shows binary metrics one probability, where a categorical output predicts two."""
        parts = self.likelihood.parts()
        if not parts[1:]:
            is_categorical = parts[0].kind == "categorical" and not isinstance(metrics, dict)
            return for_two_classes(metrics) if is_categorical else metrics
        if not (metrics and self.built):
            return metrics
        kinds = {x.name: part.kind for x, part in zip(self._runner.endings, parts, strict=True)}
        if not isinstance(metrics, dict):
            if len(metrics) != len(parts):
                return metrics  # Keras says what is wrong
            metrics = dict(zip(self.output_names or (), metrics, strict=True))
        return {
            name: for_two_classes(own) if kinds.get(name) == "categorical" else own
            for name, own in metrics.items()
        }

    def _build_training_state(self, y: Any) -> None:
        """Creates the optimizer's and the metrics' variables, without running the network.

        TensorFlow traces a step twice if it has to create variables.

        Args:
            y: One row of targets, or None if their shape is not known yet.
        """
        if not self.optimizer.built and self.trainable_weights:
            self.optimizer.build(self.trainable_weights)
        if y is None or not self._scratch.has_unbuilt_metrics:
            return
        split, predictions = self.likelihood.split, []
        for shape, target in zip(split(self.output_shape), split(y), strict=True):
            # An axis of any length, such as time, is as long as in the targets.
            sizes = zip(shape, chain(target.shape, repeat(1)), strict=False)
            predictions.append(ops.zeros([own or of_target for own, of_target in sizes]))
        self.compute_metrics(None, y, self._runner.as_the_network_gives(predictions))
        self.reset_metrics()
        self._scratch.has_unbuilt_metrics = False

    def _check_and_count(self, x: Any, y: Any, split: float) -> None:
        """Rows that are all padding are no examples."""
        is_arrays = fit_data.is_arrays(x)
        count = fit_data.count_examples(x, split) if self._counts_examples else None
        is_padded = self.built and self._runner.may_pad and bool(count or is_arrays)
        if is_arrays:
            self._check_arrays(x, y, kept_positions(self, x) if is_padded else ())
        if count is not None:
            count = max(int(rows_with_steps(self, x)[:count].sum()), 1) if is_padded else count
            self._update(num_examples=count * replicas.data_shards())

    def _check_arrays(self, x: Any, y: Any, kept: Sequence[np.ndarray | None]) -> None:
        fit_data.check_finite("x", x)
        fit_data.check_targets(y, self.likelihood, kept)

    def _update(self, **settings: Any) -> None:
        """Changes settings that are baked into the traced steps, which then must be traced anew."""
        for name, value in settings.items():
            if getattr(self, name) != value:
                setattr(self, name, value)
                self.train_function = self.test_function = self.predict_function = None


def _runs_last(callback: keras.callbacks.Callback) -> bool:
    return getattr(callback, "runs_last", False)


def validation_data_of(model: keras.Model) -> Any:
    """What the `fit` under way validates on, if `model` is one of ours."""
    return model._scratch.validation_data if isinstance(model, Trainer) else None
