"""The stock `compile` and `fit`, with the checks and speed settings that our models add."""

from typing import Any

import keras
from keras.callbacks import History
from scipy.sparse import issparse

from keras_lbd.models.engine import fit_data, replicas, speed
from keras_lbd.models.engine.fused_steps import MOST_FUSED_PARAMETERS, fuse_steps
from keras_lbd.models.engine.runner import NetworkRunner
from keras_lbd.models.engine.tracing import ON_TENSORFLOW
from keras_lbd.models.inference.calibration import Calibration
from keras_lbd.models.predictor import Predictor
from keras_lbd.models.steering import SteeredWeight, Steering


class _Scratch:
    """State that Keras must neither track nor save."""

    last_pass: Any = None  # from `call` to `compute_loss`
    validation_data: Any = None  # for callbacks, which Keras does not show it to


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

    def compile(
        self,
        optimizer: Any = "adam",
        loss: None = None,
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
        if self.likelihood.ignore_label is not None and kwargs.get("metrics"):
            # Only weighted metrics can leave out the unlabelled positions.
            weighted = kwargs.get("weighted_metrics") or []
            kwargs["weighted_metrics"] = [*kwargs.pop("metrics"), *weighted]
        self._auto_steps, self._auto_xla = steps_per_execution == "auto", jit_compile == "auto"
        super().compile(
            optimizer,
            None,
            *args,
            steps_per_execution=1 if self._auto_steps else steps_per_execution,
            jit_compile=jit_compile,
            **kwargs,
        )
        self._xla_is_chosen = not self._auto_xla or self.run_eagerly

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
        if fit_data.is_arrays(x):
            self._check_arrays(x, y)
        if self._counts_examples:
            self._update(num_examples=fit_data.count_examples(x, split) * replicas.data_shards())
        if self.built and not self._xla_is_chosen:
            # XLA would compile a sparse batch afresh for each number of entries.
            use_xla = not issparse(x) and speed.should_use_xla(self, self._runner.graph)
            self._update(jit_compile=use_xla)
            self._xla_is_chosen = True
        self.calibration, self.novelty = Calibration(), None  # both were fitted to the old weights
        self._scratch.validation_data = fit_data.held_out(x, y, split, validation_data)
        if self._steered is not None:
            given["callbacks"] = [
                Steering(self._scratch.validation_data),
                *speed.listed(given["callbacks"]),
            ]
        usual_steps = self.steps_per_execution
        if self._auto_steps and not self.run_eagerly:
            limits = given["steps_per_epoch"], given["validation_steps"]
            self._update(_fit_steps=speed.steps_per_execution(self, given["callbacks"], limits))
            self.steps_per_execution = self._fit_steps
            self.predict_function = None  # a callback's `predict` must be traced for as many
        if isinstance(callbacks := given["callbacks"], list | tuple):
            # A logger must save the weights that `EarlyStopping` restores.
            given["callbacks"] = sorted(callbacks, key=lambda c: getattr(c, "runs_last", False))
        try:
            return super().fit(**given)
        finally:
            self.steps_per_execution = usual_steps  # `evaluate(steps=...)` would overshoot
            self._scratch.validation_data = self._scratch.last_pass = None

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            super().make_train_function(force=True)
            if (
                ON_TENSORFLOW
                and self.built
                and self.jit_compile
                and self.count_params() <= MOST_FUSED_PARAMETERS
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

    def _check_arrays(self, x: Any, y: Any) -> None:
        fit_data.check_finite("x", x)
        fit_data.check_targets(y, self.likelihood)

    def _update(self, **settings: Any) -> None:
        """Changes settings that are baked into the traced steps, which then must be traced anew."""
        for name, value in settings.items():
            if getattr(self, name) != value:
                setattr(self, name, value)
                self.train_function = self.test_function = self.predict_function = None


def validation_data_of(model: keras.Model) -> Any:
    """What the `fit` under way validates on, if `model` is one of ours."""
    return model._scratch.validation_data if isinstance(model, Trainer) else None
