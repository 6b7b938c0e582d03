"""The model that trains a network's weights and dropout rates together, and samples it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree
from keras.callbacks import History
from scipy.sparse import issparse

from keras_lbd.layers.base import DEFAULT_ENTROPY_WEIGHT, DEFAULT_PRIOR_STD
from keras_lbd.layers.consumers import warn_of_unconsumed_masks
from keras_lbd.layers.converted import store_prior_means
from keras_lbd.layers.estimators import ESTIMATORS
from keras_lbd.layers.graph import inputs_of, is_graph_model
from keras_lbd.layers.kl import graph_kl
from keras_lbd.layers.noise import Tensor
from keras_lbd.models.arguments import check_file_name, named_arguments, require
from keras_lbd.models.backend import backend
from keras_lbd.models.encoders import Encoder
from keras_lbd.models.engine import data, objective, speed
from keras_lbd.models.engine.dropout_warnings import (
    warn_of_collapse,
    warn_of_unapplied_preprocessor,
    warn_of_unsampled_dropout,
)
from keras_lbd.models.engine.entropy_control import (
    AUTO,
    EntropyControl,
    EntropyControlConfig,
    SteeredWeight,
)
from keras_lbd.models.engine.outputs import adapt_metrics, attach_likelihood, for_each_output
from keras_lbd.models.engine.runner import (
    NetworkRunner,
    apply_mask,
    padding_mask_of,
    tokenized,
    with_padding_mask,
)
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES
from keras_lbd.models.likelihoods import Likelihoods, make_likelihood
from keras_lbd.models.posthoc.calibrate import calibrate_model
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.posthoc.novelty import NoveltyDetector
from keras_lbd.models.predictions import Predictions
from keras_lbd.models.predictor import Predictor, restore


class FitState:
    """The state of `fit`, kept in a plain object so that Keras neither tracks nor saves it."""

    last_pass: Any = None  # `call` leaves its forward pass here for `compute_loss`
    validation_data: Any = None  # for callbacks, since Keras does not pass it to them
    loss_weights: Any = None
    has_unbuilt_metrics = False
    uses_own_loss = False  # whether all outputs in training are sure to go to our `compute_loss`
    listeners: Sequence[Any] = ()  # the last fit's callbacks that have `on_calibrated`
    has_joined_batches = False  # whether each element of the data holds a call's batches
    callbacks: Sequence[Any] = ()  # those of the fit that is running

    def while_compiling(self) -> None:
        """Calls each callback's `on_compiling`, in which it may trace but must change nothing."""
        for callback in self.callbacks:
            if hasattr(callback, "on_compiling"):
                callback.on_compiling()


@keras.saving.register_keras_serializable("keras_lbd")
class BayesianModel(keras.Model):
    """Trains any network with our dropout layers in it, through the stock `fit`, on

        loss = mean_i E_masks[ -log p(y_i | network(x_i, masks)) ]  +  KL / num_examples

    and reports the two terms as `nll` and `kl`. Calling it, `predict` and compiled metrics see
    probabilities or the predicted value, with no masks unless training. `predict_distribution`
    samples masks.

    Args:
        network: Returns logits or predicted values. A final softmax or sigmoid is detected. A
            subclassed network names the layers that consume its masks with a method
            `dropout_consumers()`, which returns pairs of (dropout layer, consuming layer).
        likelihood: `"categorical"`, `"bernoulli"`, `"gaussian"`, `"heteroscedastic"`,
            `"student_t"`, `"negative_binomial"`, `"quantile"` or a `Likelihood` of your own. For
            several outputs, a dict of those by output name, or a list.
        estimator: The estimator of the rates' gradient: `"disarm"`, `"arm"`, `"reinforce"`, or
            `"darn"`, which is biased but saves the second pass. A custom loop that computes its
            own loss, and not `compute_loss`, always gets `"darn"`.
        prior_std: The standard deviation of the Gaussian prior on each kernel weight. Smaller
            values give stronger weight decay.
        entropy_weight: How hard rates are pulled towards 0.5. The paper's objective has 1. With
            `"auto"`, the validation data raises it while the model is overconfident, and with it a
            floor under a classifier's rates, of up to 0.1.
        num_examples: The size of the training set. `fit` counts it when it can.
        **kwargs: Keras's own arguments, such as `name` and `dtype`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> from keras_lbd.layers import LearnableBernoulliDropout
        >>> from keras_lbd.models import BayesianModel
        >>> x = np.random.default_rng(0).normal(size=(200, 4))
        >>> y = x.argmax(axis=1)
        >>> hidden = [keras.layers.Dense(16, "relu"), LearnableBernoulliDropout()]
        >>> network = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(4)])
        >>> model = BayesianModel(network, likelihood="categorical")
        >>> model.compile(optimizer="adam", metrics=["accuracy"])
        >>> history = model.fit(x, y, epochs=2, verbose=0)
        >>> model.predict_distribution(x[:5]).mean.shape
        (5, 4)
    """

    # What `predict_distribution` applies beside the weights. A run or `calibrate` fits them.
    calibration = Calibration()
    novelty: NoveltyDetector | None = None
    background: np.ndarray | None = None  # synthetic rows, the baseline of explanations
    encoder: Encoder | None = None

    runner: NetworkRunner
    steps_per_execution: int
    jit_compile: bool
    train_function: Any
    test_function: Any

    _PREDICTOR_CLASS = Predictor
    _LOSS_METRIC_NAME = "nll"
    _BUILDS_ITSELF = False  # for a subclass that adds layers, since Keras locks a built model
    _masks_per_row = 1
    _output_trackers: Sequence[keras.Metric] = ()

    def __init__(
        self,
        network: keras.Layer,
        likelihood: Likelihoods = "categorical",
        *,
        estimator: str = "disarm",
        prior_std: float = DEFAULT_PRIOR_STD,
        entropy_weight: float | str = DEFAULT_ENTROPY_WEIGHT,
        num_examples: int | None = None,
        **kwargs: Any,
    ) -> None:
        require("network", network, isinstance(network, keras.Layer), "a Keras model")
        require("estimator", estimator, estimator in ESTIMATORS, f"one of {tuple(ESTIMATORS)}")
        require("prior_std", prior_std, prior_std > 0, "positive")
        is_weight = isinstance(entropy_weight, Real) and 0 <= float(entropy_weight) < math.inf
        is_weight |= entropy_weight == AUTO
        require("entropy_weight", entropy_weight, is_weight, "at least 0, or 'auto'")
        countable = isinstance(num_examples, Integral) and num_examples > 0
        require("num_examples", num_examples, num_examples is None or countable, "a count")
        super().__init__(**kwargs | {"autocast": False})
        self.predictor = self._PREDICTOR_CLASS(self, [self])
        self.fit_state = FitState()
        self.num_examples = num_examples and int(num_examples)
        self._counts_examples = num_examples is None
        self._fit_steps = 1
        self.network = network
        self.likelihood = make_likelihood(likelihood)
        self.estimator = estimator
        self.prior_std = float(prior_std)
        self.entropy_weight = AUTO if entropy_weight == AUTO else float(entropy_weight)
        # On PyTorch, a default on the class would hide the layer.
        has_floor = self.likelihood.kind == "categorical"
        self._steered = SteeredWeight(has_floor) if entropy_weight == AUTO else None
        self._nll_tracker = keras.metrics.Mean(name=self._LOSS_METRIC_NAME)
        self._kl_tracker = keras.metrics.Mean(name="kl")
        if is_graph_model(network) and not self._BUILDS_ITSELF:
            self.build(tree.map_structure(lambda x: x.shape, inputs_of(network)))

    @property
    def metadata(self) -> dict[str, Any]:
        """JSON values that are saved and exported with the model, such as `class_names`.

        Example:
            >>> from keras_lbd.models import mlp_classifier
            >>> model = mlp_classifier(4, num_classes=2, hidden=(8,))
            >>> model.metadata["class_names"] = ["no", "yes"]
            >>> model.metadata
            {'class_names': ['no', 'yes']}
        """
        return self.predictor.metadata

    @property
    def input_shape(self) -> Any:
        """The shape of the network's inputs, as on any Keras model."""
        return tree.map_structure(lambda x: x.shape, self.runner.graph.inputs)

    @property
    def output_shape(self) -> Any:
        """The shape of the output of `predict`."""
        shapes = [
            (None, *x.output.shape[1:-1], part.predicted_width())
            for x, part in zip(self.runner.heads, self.likelihood.parts(), strict=True)
        ]
        return self.runner.pack_outputs(shapes)

    @property
    def output_names(self) -> list[str] | None:
        """The names by which `compile` takes each output's metrics."""
        return self.runner.output_names if hasattr(self, "runner") else None

    def build(self, input_shape: Any) -> None:
        if hasattr(self, "runner"):
            return
        if not self.network.built:
            self.network(tree.map_shape_structure(lambda s: keras.Input(s[1:]), input_shape))
        self.runner = NetworkRunner(self.network, input_shape)
        self._build_likelihood()
        if len(heads := self.runner.heads) > 1:
            self._output_trackers = [keras.metrics.Mean(name=f"{x.name}_nll") for x in heads]
        if self.num_examples is None:  # for a custom loop, where `fit` does not count
            counts = (mask.num_examples for mask in self.runner.graph.training_masks())
            self.num_examples = next(filter(None, counts), None)
        warn_of_unconsumed_masks(self.runner.graph)
        warn_of_unsampled_dropout(self.runner.graph)
        warn_of_unapplied_preprocessor(self.network)

    def call(self, inputs: Any, training: bool = False) -> Any:
        forward = self._forward(inputs, training)
        if isinstance(forward.mode, objective.AnyLossTraining) and self.num_examples:
            forward = objective.with_kl(forward, self._kl() / self.num_examples, self.runner)
            self.add_loss(forward.added_kl)
        prediction = self._prediction(forward)
        self.fit_state.last_pass = tree.flatten(prediction)[0], forward
        return prediction

    # Training.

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
            for_each_output(loss_weights, self.runner.heads)  # to refuse a wrong name now
        self.fit_state.loss_weights = loss_weights
        self.fit_state.has_unbuilt_metrics = bool(metrics or weighted_metrics)
        self._auto_steps, self._auto_xla = steps_per_execution == "auto", jit_compile == "auto"
        runner = self.runner if self.built else None
        super().compile(
            optimizer,
            None,
            loss_weights,
            adapt_metrics(metrics, self.likelihood, runner),
            adapt_metrics(weighted_metrics, self.likelihood, runner),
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
        store_prior_means(self.network)  # of a pretrained part that has been unfrozen
        blocks = x if isinstance(x, speed.Blocks) else None
        x = tokenized(self.network, blocks.batches if blocks else x)
        given = named_arguments(super().fit, x, y, *args, **kwargs)
        validation_data = given["validation_data"] = self._tokenized_rows(given["validation_data"])
        split = given["validation_split"] if validation_data is None else 0.0
        if not self.built and (shape := data.input_shape(x)) is not None:
            with backend.distribution_scope(self):
                self.build(shape)
        callbacks = speed.callback_list(given["callbacks"])
        for callback in callbacks:
            check_file_name(getattr(callback, "filepath", ""))
        self._check_and_count(x, y, split)
        # Keras does this itself on other backends, and under a distribution strategy.
        if self.built and backend.builds_state_lazily and not backend.has_replicas(self):
            self._build_training_state(backend.zero_targets(x, y))
        if self.built and not self._xla_is_chosen:
            # XLA would compile a sparse batch afresh for each number of entries.
            is_sparse = issparse(x) and backend.keeps_batches_sparse
            with self._fitting():
                use_xla = not is_sparse and speed.should_use_xla(self, self.runner.graph)
            self._update(jit_compile=use_xla)
            self._xla_is_chosen = True
        self.calibration, self.novelty = Calibration(), None  # both were fitted to the old weights
        self.fit_state.validation_data = data.validation_rows(x, y, split, validation_data)
        self.fit_state.listeners = [each for each in callbacks if hasattr(each, "on_calibrated")]
        if self._steered is not None:
            control = EntropyControl(self._steered, self.fit_state.validation_data)
            given["callbacks"] = [control, *callbacks]
        usual_steps = self.steps_per_execution
        if self._auto_steps and not self.run_eagerly:
            limits = given["steps_per_epoch"], given["validation_steps"]
            self._update(_fit_steps=speed.steps_per_execution(self, given["callbacks"], limits))
            self.steps_per_execution = self._fit_steps
            self.predict_function = None  # a callback's `predict` needs the same step count
        if isinstance(given["callbacks"], list | tuple):
            # A logger must save the weights that `EarlyStopping` restores.
            given["callbacks"] = sorted(given["callbacks"], key=_runs_last)
        self.fit_state.callbacks = speed.callback_list(given["callbacks"])
        if blocks and self._fuses_steps and self.steps_per_execution == blocks.steps > 1:
            given["x"], self.fit_state.has_joined_batches = blocks.joined, True
        try:
            # MLflow's autologging expects `x` by position, and no argument that was left out.
            with self._fitting(), self._compiling():
                history = super().fit(
                    given.pop("x"), **{k: v for k, v in given.items() if v is not None}
                )
        finally:
            self.steps_per_execution = usual_steps  # `evaluate(steps=...)` would overshoot
            self.fit_state.validation_data = self.fit_state.last_pass = None
            self.fit_state.callbacks, self.fit_state.has_joined_batches = (), False
        warn_of_collapse(self)
        return history

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock `evaluate`. Text goes through a keras-hub task's preprocessor."""
        return super().evaluate(tokenized(self.network, x), *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock `predict`. Text goes through a keras-hub task's preprocessor."""
        return super().predict(tokenized(self.network, x), *args, **kwargs)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if self.num_examples is None:
            raise ValueError(data.MISSING_COUNT_MESSAGE.format(reason="only `fit` can count"))
        last_pass = self.fit_state.last_pass
        if last_pass is None or last_pass[0] is not tree.flatten(y_pred)[0]:
            self(x, training=training)
        (_, forward), self.fit_state.last_pass = self.fit_state.last_pass, None
        with objective.weights_of(forward):
            return self._loss(forward, y, sample_weight, training)

    def _loss(
        self, forward: objective.Forward, y: Any, sample_weight: Any, training: bool
    ) -> Tensor:
        terms = objective.data_terms(
            forward,
            self._nll_of(y, forward, training),
            ESTIMATORS[self.estimator],
            for_each_output(sample_weight, self.runner.heads),
            for_each_output(self.fit_state.loss_weights, self.runner.heads, 1.0),
        )
        kl = self._kl() / self.num_examples if forward.kl is None else forward.kl
        rows = ops.sum(terms.counts)
        self._nll_tracker.update_state(terms.losses, sample_weight=terms.counts)
        self._kl_tracker.update_state(kl, sample_weight=rows)
        for tracker, losses in zip(self._output_trackers, terms.by_output, strict=False):
            tracker.update_state(losses, sample_weight=terms.counts)
        nll = ops.sum(terms.losses) / ops.maximum(rows, 1)  # a replica may get none
        loss = nll + kl + objective.total_penalty(self, but=forward.added_kl) + terms.surrogate
        return backend.replica_share(objective.after_antithetic_pass(loss, terms.surrogate), rows)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        runner, targets = self.runner, self.likelihood.split(y)
        weights = for_each_output(sample_weight, runner.heads)
        predictions = runner.unpack_outputs(y_pred)
        for index, part in enumerate(self.likelihood.parts()):
            padding_mask = padding_mask_of(predictions[index])
            if padding_mask is not None:
                targets[index] = apply_mask(targets[index], padding_mask)
                weights[index] = objective.weighted(
                    ops.cast(padding_mask, "float32"), weights[index]
                )
            if part.ignore_label is not None:
                targets[index], labelled = part.labelled(targets[index], predictions[index])
                weights[index] = objective.weighted(labelled, weights[index])
        y, sample_weight = map(runner.pack_outputs, (targets, weights))
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            super().make_train_function(force=True)
            self.train_function = backend.with_dense_batches(self.train_function)
            if self._fuses_steps:
                self.train_function = backend.fuse_steps(self, self.train_function, self.fit_state)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is not None and not force:
            return
        # XLA would compile afresh for each size of batch, which costs more than it saves here.
        usual = self.jit_compile
        self.jit_compile = usual and not (backend.xla_is_optional and self._auto_xla)
        try:
            super().make_test_function(force=True)
            self.test_function = backend.with_dense_batches(self.test_function)
        finally:
            self.jit_compile = usual

    def configure_entropy_control(self, config: EntropyControlConfig) -> Self:
        """Sets the start, target and bounds of `entropy_weight="auto"`, and returns the model."""
        if self._steered is not None:
            self._steered.configure(config)
        return self

    def with_min_rate(self, min_rate: float) -> Self:
        """Sets how high `entropy_weight="auto"` may raise the rates' floor. Returns the model."""
        if self._steered is not None:
            self._steered.settings = replace(self._steered.settings, min_rate=min_rate)
        return self

    def with_network(self, network: keras.Layer, likelihood: Any = None) -> "BayesianModel":
        """Returns a model of another network, with this one's settings and likelihood."""
        names = ("estimator", "prior_std", "entropy_weight", "num_examples")
        settings = {name: getattr(self, name) for name in names}
        model = BayesianModel(network, likelihood or self.likelihood, **settings)
        return model.configure_entropy_control(self._steered.state()) if self._steered else model

    # Predicting.

    def calibrate(
        self, x: Any, y: Any = None, level: float = 0.9, *, per_class: bool = False
    ) -> None:
        """Fits the model's uncertainty to rows that it was not trained on, in place.

        It fits what `lbd train` fits: the temperature or the scales, the conformal scores, the
        novelty threshold, the distance variance, limits on inputs, and the reference for drift
        tests. They are saved and exported with the model, until it is fitted again. If the last
        `fit` had an `MlflowLogger`, its run gets the calibrated model, ready to serve.

        Args:
            x: Arrays of the shape `(rows, ...)`, or a finite data set of `(x, y)` batches. A few
                hundred rows will do.
            y: The targets, if `x` is arrays.
            level: The share of new targets that the sets or intervals should hold.
            per_class: Whether the sets should hold that share of every class, and not just
                of all rows.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_classifier
            >>> x = np.random.default_rng(0).normal(size=(200, 4))
            >>> y = (x[:, 0] > 0).astype(int)
            >>> model = mlp_classifier(4, num_classes=2, hidden=(16,))
            >>> model.compile(optimizer="adam")
            >>> history = model.fit(x[:100], y[:100], verbose=0)
            >>> model.calibrate(x[100:], y[100:], level=0.9)
            >>> result = model.predict_distribution(x[:5] + [1000, 0, 0, 0])
            >>> result.sets().shape, bool(result.unfamiliar.all())
            ((5, 2), True)
        """
        x, y = data.on_host((tokenized(self.network, x), y))
        calibrate_model(self, x, y, level, per_class)
        for callback in self.fit_state.listeners:
            callback.on_calibrated(self)

    def predict_distribution(
        self,
        x: Any,
        samples: int = DEFAULT_SAMPLES,
        seed: int = 0,
        batch_size: int | None = None,
        *,
        one_pass: bool = False,
    ) -> Predictions:
        """Averages the prediction over sampled networks, and measures its uncertainty.

        All rows share each sample's masks, so a row's prediction depends on neither its batch nor
        its position. BatchNorm is in inference mode.

        Args:
            x: Arrays of the shape `(rows, ...)`, or batches from a `tf.data.Dataset`, a
                PyTorch `DataLoader` or a `PyDataset`. Targets are ignored.
            samples: How many networks to sample; in an ensemble, from each member.
            seed: The same seed gives the same networks.
            batch_size: Rows at a time, for arrays. It affects only speed and memory.
            one_pass: Whether to carry means and variances through the network, which is several
                times faster than sampling it. `samples` and `seed` then have no effect.

        Returns:
            A `ClassPrediction`, a `RegressionPrediction` or a `VaePrediction`. For several outputs,
            a dict or list of those, as `likelihood` was given.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_classifier
            >>> x = np.random.default_rng(0).normal(size=(200, 4))
            >>> model = mlp_classifier(4, num_classes=2, hidden=(16,))
            >>> result = model.predict_distribution(x[:5], samples=20)
            >>> result.mean.shape, result.entropy.shape
            ((5, 2), (5,))
        """
        x = tokenized(self.network, x)
        return self.predictor.predict(x, samples, seed, batch_size, one_pass=one_pass)

    def predict_samples(
        self, x: Any, samples: int = DEFAULT_SAMPLES, seed: int = 0, batch_size: int | None = None
    ) -> Any:
        """Returns each sampled network's prediction, for measures of your own.

        These are the networks that `predict_distribution` averages for the same `samples` and
        `seed`. They have the model's temperature or scales, but no distance variance, which is not
        the disagreement of networks. A VAE gives the reconstruction under each mask.

        Args:
            x, samples, seed, batch_size: These are as in `predict_distribution`.

        Returns:
            Probabilities or predicted values, as `(samples, rows, ...)`. Each sample has the shape
            of `predict_distribution(x).mean`. For several outputs, a dict or list of those.

        Example:
            >>> import numpy as np
            >>> from keras_lbd.models import mlp_classifier
            >>> x = np.random.default_rng(0).normal(size=(5, 4))
            >>> model = mlp_classifier(4, num_classes=3, hidden=(16,))
            >>> sampled = model.predict_samples(x, samples=20, seed=1)
            >>> sampled.shape
            (20, 5, 3)
            >>> np.allclose(sampled.mean(axis=0), model.predict_distribution(x, 20, seed=1).mean)
            True
        """
        return self.predictor.predict_samples(tokenized(self.network, x), samples, seed, batch_size)

    # Saving and exporting.

    def export(
        self,
        filepath: str | Path,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        *,
        one_pass: bool = False,
        **kwargs: Any,
    ) -> None:
        """Writes a SavedModel that needs only TensorFlow, or an ONNX or LiteRT file.

        `serving_default` takes raw inputs and returns `mean` and the uncertainty outputs, from 50
        samples and seed 0. `sample` also takes `samples` (int32) and `seed` (int64). For a
        calibrated model, `at_level` takes those and `level` (float32). `one_pass` samples nothing.
        An ONNX or LiteRT file has the outputs of `serving_default`.

        Args:
            filepath: A new file, a new or empty folder, or an earlier export.
            format: `"tf_saved_model"`, `"onnx"` or `"litert"`. By default, the suffix `.onnx` or
                `.tflite` chooses the format.
            verbose: Whether to print where the model was saved.
            input_signature: As in Keras: specs that name the inputs, or fix more of their shape.
            one_pass: Whether the default signature predicts in one pass, without sampling.

        Example:
            >>> import tempfile
            >>> import numpy as np
            >>> import tensorflow as tf
            >>> from keras_lbd.models import mlp_classifier
            >>> model = mlp_classifier(4, num_classes=2, hidden=(8,))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.export(folder)
            ...     saved = tf.saved_model.load(folder)
            >>> saved.serve(np.ones((5, 4), "float32"))["mean"].shape
            TensorShape([5, 2])
        """
        self.predictor.export(filepath, format, verbose, input_signature, one_pass, kwargs)

    def save(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """Saves as Keras does, in a file whose name ends in `.keras`."""
        check_file_name(filepath)
        super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return self.predictor.get_config() | {
            "network": backend.portable_config(keras.saving.serialize_keras_object(self.network)),
            "likelihood": keras.saving.serialize_keras_object(self.likelihood),
            "estimator": self.estimator,
            "prior_std": self.prior_std if self.prior_std < math.inf else None,  # JSON has no inf
            "entropy_weight": self.entropy_weight,
            "num_examples": self.num_examples,
            "counts_examples": self._counts_examples,
            "min_rate": 0.0 if self._steered is None else self._steered.settings.min_rate,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        counts_examples, min_rate = config.pop("counts_examples"), config.pop("min_rate", 0.0)
        config["prior_std"] = config["prior_std"] or math.inf
        for name in ("network", "likelihood"):
            config[name] = keras.saving.deserialize_keras_object(config[name])
        count = config.pop("num_examples")
        # A count that `fit` made is kept until the next `fit` counts again.
        model = restore(cls, config | {"num_examples": None if counts_examples else count})
        model.num_examples = count
        return model.with_min_rate(min_rate)

    def get_compile_config(self) -> dict[str, Any]:
        config = backend.portable_config(super().get_compile_config())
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

    # The parts of the loss, which an autoencoder replaces.

    def _build_likelihood(self) -> None:
        attach_likelihood(self.runner, self.likelihood)

    def _forward(self, x: Any, training: bool) -> objective.Forward:
        if not training:
            return objective.unmasked_pass(self.runner, x)
        estimator = ESTIMATORS[self.estimator]
        is_own = self.fit_state.uses_own_loss
        mode = None if is_own else objective.AnyLossTraining(adds_kl=bool(self.num_examples))
        return objective.training_pass(
            self.runner, self.network, estimator, x, self._masks_per_row, mode
        )

    def _prediction(self, forward: objective.Forward) -> Any:
        each = zip(
            self.likelihood.parts(),
            tree.flatten(forward.outputs),
            forward.padding_masks,
            strict=True,
        )
        means = [
            with_padding_mask(part.mean(outputs), padding_mask)
            for part, outputs, padding_mask in each
        ]
        return self.runner.pack_outputs(means)

    def _nll_of(self, y: Any, forward: objective.Forward, training: bool) -> Callable[[Any], Any]:
        """Returns the batch's losses as a function of the network's outputs, for both passes."""
        targets = map(
            apply_mask, map(ops.convert_to_tensor, self.likelihood.split(y)), forward.padding_masks
        )
        nlls = [partial(x.nll, y) for x, y in zip(self.likelihood.parts(), targets, strict=True)]
        return lambda outputs: [nll(x) for nll, x in zip(nlls, tree.flatten(outputs), strict=True)]

    def _kl(self) -> Tensor:
        graph, steered = self.runner.graph, self._steered
        if steered is None:
            return graph_kl(graph, self.prior_std, float(self.entropy_weight))
        # The floor must hold however many examples there are, so it is not divided by their count.
        penalty = steered.floor_penalty(graph.training_masks()) * (self.num_examples or 1)
        return graph_kl(graph, self.prior_std, steered.value()) + penalty

    # The parts of `fit`.

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Spares `call` the preparations for other losses, unless a subclass may compute one."""
        steps = type(self).train_step, type(self).compute_loss
        packages = {step.__module__.partition(".")[0] for step in steps}
        self.fit_state.uses_own_loss = packages <= {"keras", "keras_lbd"}
        try:
            yield
        finally:
            self.fit_state.uses_own_loss = False

    @property
    def _fuses_steps(self) -> bool:
        return self.built and self.jit_compile and self.count_params() <= speed.MAX_FUSED_PARAMETERS

    def _compiling(self) -> AbstractContextManager[Any]:
        is_new_step = self.jit_compile and self.train_function is None
        return backend.compilation_scope() if is_new_step else nullcontext()

    def _tokenized_rows(self, rows: Any) -> Any:
        if isinstance(rows, tuple | list) and hasattr(self.network, "preprocessor"):
            return tokenized(self.network, rows[0]), *rows[1:]
        return tokenized(self.network, rows)

    def _build_training_state(self, y: Any) -> None:
        """Creates the optimizer's and the metrics' variables, without running the network.

        TensorFlow traces a step twice if it has to create variables.

        Args:
            y: One row of targets, or None if their shape is not known yet.
        """
        if not self.optimizer.built and self.trainable_weights:
            self.optimizer.build(self.trainable_weights)
        if y is None or not self.fit_state.has_unbuilt_metrics:
            return
        split, predictions = self.likelihood.split, []
        for shape, target in zip(split(self.output_shape), split(y), strict=True):
            # An axis of any length, such as time, is as long as in the targets.
            sizes = zip(shape, chain(target.shape, repeat(1)), strict=False)
            predictions.append(ops.zeros([size or target_size for size, target_size in sizes]))
        self.compute_metrics(None, y, self.runner.pack_outputs(predictions))
        self.reset_metrics()
        self.fit_state.has_unbuilt_metrics = False

    def _check_and_count(self, x: Any, y: Any, split: float) -> None:
        """Checks arrays and counts the examples. A row that is all padding is not counted."""
        is_arrays = data.is_arrays(x)
        count = data.count_examples(x, split) if self._counts_examples else None
        is_padded = self.built and self.runner.may_have_padding and bool(count or is_arrays)
        if is_arrays:
            masks = self.predictor.padding_masks(x) if is_padded else ()
            self._check_arrays(data.on_host(x), data.on_host(y), masks)
        if count is not None:
            count = (
                max(int(self.predictor.unpadded_rows(x)[:count].sum()), 1) if is_padded else count
            )
            self._update(num_examples=count * data.data_shards())

    def _check_arrays(self, x: Any, y: Any, padding_masks: Sequence[Any]) -> None:
        data.check_finite("x", x)
        data.check_targets(y, self.likelihood, padding_masks)

    def _update(self, **settings: Any) -> None:
        """Changes settings that the traced steps depend on, and discards those steps if needed."""
        for name, value in settings.items():
            if getattr(self, name) != value:
                setattr(self, name, value)
                self.train_function = self.test_function = self.predict_function = None


def _runs_last(callback: keras.callbacks.Callback) -> bool:
    return getattr(callback, "runs_last", False)
