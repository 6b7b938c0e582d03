"""Fits the user's own network to a data set, with fixed layers before and after it.

Those layers pick a table's columns, scale and reshape the inputs, and put a regressor's outputs on
the likelihood's scale. They are stock layers with names of their own, so that they export as the
zoo's do and never clash with the user's.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops, tree

from keras_lbd.layers.converted import PRIOR_MEAN
from keras_lbd.layers.graph import dropout_layers, inputs_of, is_graph_model, nested_layers
from keras_lbd.layers.pruning import KeptFeatures
from keras_lbd.layers.resizing import AntialiasedResizing
from keras_lbd.layers.strategies import make_dropout
from keras_lbd.models.bayesian import BayesianModel
from keras_lbd.models.conversion import convert
from keras_lbd.models.encoders import ArrayEncoder
from keras_lbd.models.engine.runner import NetworkRunner
from keras_lbd.models.export.files import signature_names
from keras_lbd.models.fresh_weights import learned_weights, reinitialise
from keras_lbd.models.likelihoods import Categorical, Gaussian, family_of
from keras_lbd.models.likelihoods.regression import NumberLikelihood
from keras_lbd.models.likelihoods.target_scale import TargetScale
from keras_lbd.models.tabular.encoder import TableEncoder
from keras_lbd.models.zoo.blocks import image_shape
from keras_lbd.training.config.run_config import RunConfig
from keras_lbd.training.data.dataset import Dataset, InputScaling, OutputUnits, OwnNetwork
from keras_lbd.training.errors import UserError, as_user_error
from keras_lbd.training.recipes.base import Setup, array_scaling, likelihood_for
from keras_lbd.training.recipes.network_files import (
    Shape,
    fingerprint,
    is_fitted_to_inputs,
    is_scale_free,
    opened,
    reason_of,
    starts_dense,
    takes_features,
    wanted_shape,
)

_MODEL_OPTIONS = ("estimator", "prior_std", "entropy_weight", "num_examples")
_TRIAL_ROWS, _TRIAL_BATCH = 128, 16
_MAX_NAMED = 4

_RANGES = {"sigmoid": (0, 1), "tanh": (-1, 1)} | dict.fromkeys(
    ("relu", "softplus", "exponential", "exp"), (0, math.inf)
)
_MAX_OUT_OF_RANGE = 0.05  # the share of the targets that a final activation need not reach
_NEAR_TIE = 1.05
_INPUT_NOTES: dict[InputScaling, str] = {
    "standardised": "Its inputs are standardised.",
    "raw": "It gets the inputs as they are, unscaled.",
    "unit": "It gets the pixels divided by 255, on which it predicts best.",
}


class Wrapper:
    """Checks that the network suits the data, and builds models of it.

    Attributes:
        network: A private copy of the user's network.
    """

    def __init__(
        self, config: RunConfig, dataset: Dataset, setup: Setup, network: keras.Model | None = None
    ) -> None:
        assert dataset.network is not None
        self._config, self._dataset, self._setup = config, dataset, setup
        self._own, self._name = dataset.network, config.model_name
        self.network = opened(self._own.content, self._name)[0] if network is None else network
        self._positions: list[int] | None = None  # of the features that a table gives it
        self._shape = self._fit_input()
        if not is_graph_model(self.network):
            self.network = self._built()
        self._outputs = self._fit_outputs()

    def build(self) -> BayesianModel:
        """Returns a new model, with fresh weights unless the run fine-tunes."""
        return self.model_for(self._own)

    def model_for(self, own: OwnNetwork) -> BayesianModel:
        """Returns a new model with that scaling."""
        if not self._config.fine_tune:
            reinitialise(self.network)
        return self._model(self._converted(), own.inputs, own.outputs)

    def _converted(self) -> keras.Model:
        config = self._config
        pretrained = None if config.fine_tune else False  # None leaves a new head's prior at zero
        with as_user_error(f"Cannot use {self._name}. "):
            return convert(
                self.network, config.dropout, config.rate, pretrained=pretrained, verbose=False
            )

    def _model(
        self, network: keras.Model, scaling: InputScaling, units: Sequence[OutputUnits]
    ) -> BayesianModel:
        likelihoods, options = self._likelihoods(), self._setup.options
        given = {name: options[name] for name in _MODEL_OPTIONS if name in options}
        with as_user_error(f"Cannot use {self._name}. "):
            wrapped = self._wrapped(network, scaling, units, likelihoods)
            return BayesianModel(wrapped, likelihoods.get("", likelihoods), **given)

    # Shapes.

    def _fit_input(self) -> tuple[int, ...]:
        """Returns the shape in which the network gets a row, or refuses the data."""
        shape, wanted = self._setup.shape, wanted_shape(self.network, self._name)
        if isinstance(encoder := self._setup.encoder, TableEncoder):
            are_numbers = all(each.kind in ("number", "boolean") for each in encoder.columns)
            columns = (len(encoder.columns),)
            fitted = _reshaped(columns, wanted or columns)
            if fitted and are_numbers and not self._config.bins:
                self._positions = np.sort(
                    np.unique(encoder.owners(), return_index=True)[1]
                ).tolist()
                return fitted
        if wanted is None:
            inside = nested_layers(self.network)
            is_2d = any(len(getattr(x, "kernel_size", ())) == 2 for x in inside)
            return (is_2d and image_shape(shape)) or shape
        if fitted := _reshaped(shape, wanted):
            return fitted
        if self._dataset.spec.is_image_folder and len(wanted) == 3 and wanted[2] in (3, shape[2]):
            return wanted[0] or shape[0], wanted[1] or shape[1], wanted[2] or shape[2]
        if self._own.outputs and self._dataset.is_table:  # a refit has found another category
            self.network = keras.models.clone_model(self.network, keras.Input(shape))
            return shape
        raise UserError(
            f"{self._name} takes rows of the shape {wanted}, but the data's have the shape "
            f"{shape}{self._input_fix(wanted)}"
        )

    def _built(self) -> keras.Model:
        """Returns the same layers behind an input, for a network that has none."""
        network, inputs = self.network, keras.Input(self._shape)
        if self._config.fine_tune and not network.built:
            raise UserError(
                f"{self._name} was never built, so it has no weights to fine-tune. Start it with a "
                "keras.Input, or leave out --fine-tune."
            )
        try:
            if type(network) is keras.Sequential:
                return keras.Sequential([inputs, *network.layers], name=network.name)
            return keras.Model(inputs, network(inputs), name="subclassed")
        except Exception as error:  # a custom `call` fails in its own way
            raise UserError(
                f"{self._name} cannot take rows of the shape {self._shape} ({reason_of(error)}). "
                "Start it with a keras.Input of the shape that it takes."
            ) from error

    def _input_fix(self, wanted: Shape) -> str:
        shape, encoder = self._setup.shape, self._setup.encoder
        fix = f"Start the network with keras.Input({shape})"
        if not isinstance(encoder, TableEncoder):
            is_square = len(wanted) > 1 and wanted[0] == wanted[1] and wanted[0] != shape[0]
            if is_square and self._config.data.lower().startswith("tfds:"):
                return f". {fix}, or resize the images with --image-size {wanted[0]}."
            return f". {fix}, or reshape the data."
        assert self._dataset.spec.schema is not None
        widths = zip(encoder.read_order, np.bincount(encoder.owners()), strict=True)
        causes = [f"{column.name!r} has {width} features" for column, width in widths if width > 1]
        left_out = [each for each in self._dataset.spec.schema.columns if each.is_dropped]
        causes += [f"{each.name!r} is left out ({each.reason})" for each in left_out]
        more = f", and {len(causes) - _MAX_NAMED} more" if len(causes) > _MAX_NAMED else ""
        why = f": {', '.join(causes[:_MAX_NAMED])}{more}" if causes else ""
        return f" once encoded{why}. {fix}, or choose the columns with --drop and --type."

    def _fit_outputs(self) -> dict[str, tuple[int, range | None]]:
        """Returns each target's output, and its units there if the targets share that output."""
        targets, heads = self._dataset.classes_by_target, NetworkRunner(self.network, None).heads
        shapes, names = [tuple(x.output.shape[1:]) for x in heads], [x.name for x in heads]
        places = self._setup.shape[:2] if self._dataset.task == "segmentation" else ()
        widths = {
            name: len(targets[name]) or likelihood.outputs_per_target
            for name, likelihood in zip(targets, self._likelihoods().values(), strict=True)
        }
        if len(heads) == 1 < len(targets) and shapes[0] == (sum(widths.values()),):
            ends = np.cumsum(list(widths.values())).tolist()
            each = zip(widths.items(), ends, strict=True)
            return {name: (0, range(end - width, end)) for (name, width), end in each}
        needed = [(*places, width) for width in widths.values()]
        is_named = len(targets) > 1 and set(names) == set(targets)
        order = list(map(names.index, targets)) if is_named else list(range(len(targets)))
        fits = len(heads) == len(targets) and all(
            _matches(shapes[index], shape)
            or (len(classes) == 2 and _matches(shapes[index], (*places, 1)))
            for index, shape, classes in zip(order, needed, targets.values(), strict=True)
        )
        if not fits:
            has, needs = (" and ".join(map(str, each)) for each in (shapes, needed))
            raise UserError(
                f"{self._name} gives outputs of the shape {has}, but the data needs {needs}"
                f"{self._output_fix(shapes[0])}"
            )
        return {name: (index, None) for name, index in zip(targets, order, strict=True)}

    def _output_fix(self, shape: Shape) -> str:
        dataset, classes = self._dataset, len(self._dataset.class_names)
        if dataset.spec.targets:
            names = ", ".join(map(repr, dataset.spec.targets))
            return f", for the targets {names}. Give it one output for each, in that order."
        if dataset.task == "segmentation":
            return f", for masks of {classes} classes. End it with Conv2D({classes}, 1)."
        flatten = " after a Flatten or a global pooling" if len(shape) > 1 else ""
        if classes:
            other = ", or pass --task regression" if shape == (1,) else ""
            return f", for its {classes} classes. End it with Dense({classes}){flatten}{other}."
        width = self._likelihoods()[""].outputs_per_target
        other = ", or pass --likelihood heteroscedastic" if shape == (2,) else ""
        other = other or (", or pass --task classification" if shape[-1] != 1 else "")
        why = f"regression with --likelihood {self._config.likelihood}"
        return f", for {why}. End it with Dense({width}){flatten}{other}."

    def _likelihoods(self) -> dict[str, Any]:
        """Returns a new likelihood for each target, by the name of its output."""
        dataset = self._dataset
        numbers, targets = dataset.numeric_targets(dataset.train), dataset.classes_by_target
        names = signature_names(targets) if len(targets) > 1 else {"": ""}
        unlabelled = -1 if dataset.task == "segmentation" else None
        return {
            names[name]: Categorical(unlabelled)
            if classes
            else likelihood_for(self._config, numbers[name])
            for name, classes in targets.items()
        }

    # The layers around the network.

    def _wrapped(
        self,
        network: keras.Model,
        scaling: InputScaling,
        units: Sequence[OutputUnits],
        likelihoods: dict[str, Any],
    ) -> keras.Model:
        inputs = keras.Input(self._setup.shape, name="inputs")
        x = self._scaled(inputs, scaling)
        if input_rate := self._config.input_rate:
            x = make_dropout(self._config.dropout, input_rate, name="lbd_input_dropout")(x)
        given = tree.flatten(network(tree.pack_sequence_as(inputs_of(network), [self._shaped(x)])))
        outputs, numbers = {}, self._dataset.numeric_targets(self._dataset.train)
        each = zip(likelihoods.items(), self._outputs.items(), units, strict=True)
        for (name, likelihood), (target, (index, positions)), unit in each:
            y = given[index]
            if positions:
                y = _selected(y, positions, f"lbd_output_{name}")
            if unit != "standardised":
                y = _standardised(y, likelihood.target, unit, numbers[target], f"lbd_units{name}")
            outputs[name] = y
        return keras.Model(inputs, outputs.get("", outputs), name="own_network")

    def _scaled(self, x: KerasTensor, scaling: InputScaling) -> KerasTensor:
        encoder = self._setup.encoder
        if isinstance(encoder, TableEncoder):
            if self._positions and len(self._positions) < x.shape[1]:
                x = _selected(x, self._positions, "lbd_columns")
            return x if scaling == "standardised" else _raw_columns(x, encoder)
        if scaling == "standardised":
            mean, std = array_scaling(self._setup.features)
            axis = -1 if mean.ndim else None
            return layers.Normalization(axis, mean.tolist(), (std**2).tolist(), name="lbd_scale")(x)
        if isinstance(encoder, ArrayEncoder):
            return layers.Rescaling(1.0, encoder.offsets.tolist(), name="lbd_offsets")(x)
        return layers.Rescaling(1 / 255, name="lbd_scale")(x) if scaling == "unit" else x

    def _shaped(self, x: KerasTensor) -> KerasTensor:
        shape = self._shape
        if x.shape[1:] == shape:
            return x
        if _reshaped(x.shape[1:], shape):
            return layers.Reshape(shape, name="lbd_reshape")(x)
        if x.shape[1:3] != shape[:2]:
            x = AntialiasedResizing(shape[0], shape[1], name="lbd_resize")(x)
        return layers.Concatenate(name="lbd_rgb")([x] * 3) if x.shape[3] != shape[2] else x

    # What the network expects of its inputs and outputs.

    def choose_scaling(self) -> tuple[InputScaling, tuple[OutputUnits, ...]]:
        """Returns how to scale the inputs, and the units of each output."""
        is_trained = bool(self._config.fine_tune) or not learned_weights(self.network)
        scaling: InputScaling = "raw"
        units = tuple(map(self._units_of, self._outputs, self._likelihoods().values()))
        if self._dataset.is_table and self._positions is None:
            if is_trained or is_fitted_to_inputs(self.network):
                raise UserError(
                    f"{self._name} has weights or a scaling that were fitted to your encoding of "
                    "the table, which may differ from this run's. Give it a table with a column of "
                    "numbers for each input, or your encoded rows as arrays."
                )
            scaling = "standardised"
        elif is_trained:
            scaling, units = self._best_scaling(units, takes_features(self.network))
        elif takes_features(self.network) and not is_fitted_to_inputs(self.network):
            scaling = "standardised"
        if self._config.input_rate and scaling == "raw":
            raise UserError(
                f"{self._name} takes unscaled inputs, which --input-rate would distort. Leave it "
                "out, and put a Dropout layer after the network's own scaling."
            )
        return scaling, units

    def _units_of(self, target: str, likelihood: Any) -> OutputUnits:
        """Returns the units in which an untrained network's last layer can give the target."""
        if isinstance(likelihood, Categorical):
            return "standardised"
        last = NetworkRunner(self.network, None).heads[self._outputs[target][0]].last.operation
        kind = getattr(getattr(last, "activation", None), "__name__", type(last).__name__).lower()
        if kind == "linear" or is_scale_free(last):
            return "standardised"
        y = self._dataset.numeric_targets(self._dataset.train)[target]
        low, high = _RANGES.get(kind, (-math.inf, math.inf))
        fix = "End it with a Dense layer that has no activation"
        if kind == "softmax" or np.mean((y < low) | (y > high)) > _MAX_OUT_OF_RANGE:
            raise UserError(
                f"{self._name} ends in a {kind}, which cannot give targets from {y.min():g} to "
                f"{y.max():g}. {fix}, or pass --task classification."
            )
        if not _can_rescale(likelihood):
            raise UserError(
                f"{self._name} ends in a {kind}, which does not suit this --likelihood or "
                f"--target-transform. {fix}."
            )
        return "scaled" if (low, high) == (0, math.inf) else "raw"

    def _best_scaling(
        self, usual: tuple[OutputUnits, ...], may_scale: bool
    ) -> tuple[InputScaling, tuple[OutputUnits, ...]]:
        """Finds the scaling that the weights were trained with, which no file records.

        It is the one with the least loss on some training rows, if that beats a constant guess.
        """
        scalings: list[InputScaling] = ["raw", "standardised"] if may_scale else ["raw"]
        scalings += ["unit"] if may_scale and self._dataset.spec.reads_images else []
        can = list(map(_can_rescale, self._likelihoods().values()))
        kinds: tuple[OutputUnits, ...] = ("raw", "standardised")
        units = (tuple(x if each else "standardised" for each in can) for x in kinds)
        trials = list(product(scalings, dict.fromkeys(units)))
        if len(trials) == 1:
            return "raw", usual
        network = self._converted()
        losses = [self._relative_loss(self._model(network, *trial)) for trial in trials]
        # Raw inputs keep their place against a near tie, as for data that is standardised already.
        is_good = np.less(losses, min(1.0, _NEAR_TIE * np.nanmin([*losses, 1.0]) + 1e-6))
        return trials[int(is_good.argmax())] if is_good.any() else ("raw", usual)

    def _relative_loss(self, model: BayesianModel) -> float:
        """Returns the log loss or squared error, as a share of that of the best constant."""
        step = math.ceil(len(self._dataset.train) / _TRIAL_ROWS)
        x, y = self._setup.features[::step].astype("float32"), self._dataset.train.y[::step]
        batches = np.array_split(x, math.ceil(len(x) / _TRIAL_BATCH))
        outputs = [model.runner.unpack_outputs(model(batch)) for batch in batches]
        shares = []
        for index, part in enumerate(model.likelihood.parts()):
            mean = np.concatenate([ops.convert_to_numpy(each[index]) for each in outputs])
            targets = (y[:, index] if self._dataset.spec.targets else y).ravel()
            if isinstance(part, Categorical):
                rows = np.flatnonzero(targets >= 0)  # a mask may have unlabelled pixels
                labels = targets[rows].astype(int)
                right = mean.reshape(len(targets), -1)[rows, labels]
                guess = np.bincount(labels)[labels] / len(labels)
                loss, constant = (-np.log(np.maximum(p, 1e-30)).mean() for p in (right, guess))
            else:
                loss, constant = np.square(mean[:, 0] - targets).mean(), targets.var()
            shares.append(loss / max(constant, 1e-30))
        return float(np.mean(shares))


def with_network(
    content: bytes, config: RunConfig, dataset: Dataset, setup: Setup
) -> tuple[OwnNetwork, str]:
    """Checks the network against the data, and returns it with a note on how it is used."""
    name = config.model_name
    network, kind = opened(content, name)
    is_for_numbers = issubclass(family_of(kind or "categorical"), NumberLikelihood)
    digest = fingerprint(network, content, bool(config.fine_tune))
    own = OwnNetwork(content, digest, kind if is_for_numbers else None)
    config = replace(config, likelihood=config.likelihood or own.likelihood or "gaussian")
    wrapper = Wrapper(config, replace(dataset, network=own), setup, network)
    inputs, outputs = wrapper.choose_scaling()
    learned = set(map(id, learned_weights(wrapper.network)))
    is_trained = config.fine_tune or not learned
    # Dropped inputs help a dense classifier, most of all under shift, and harm a convolution.
    suits = dataset.task == "classification" and inputs == "standardised" and not is_trained
    suits = suits and starts_dense(wrapper.network)
    own = replace(own, inputs=inputs, outputs=outputs, suits_input_dropout=suits)
    model = wrapper.model_for(own)

    fixed = (weight for weight in wrapper.network.weights if id(weight) not in learned)
    kept = sum(math.prod(each.shape) for each in fixed if not each.name.startswith(PRIOR_MEAN))
    start = "starts from fresh weights (--fine-tune keeps its own)"
    if is_trained:
        start = "starts from its own weights, which flatters the scores if it has seen these rows"
    frozen = f" Its {kept:,} frozen or adapted weights stay as they are." if kept else ""
    count = len(dropout_layers(model.network))
    adds_one = suits and config.input_rate is None
    on_inputs = ", and gets one on its inputs (--input-rate 0 leaves it out)" if adds_one else ""
    dropout = f" It has {count} dropout layer{'s' * (count != 1)} once converted{on_inputs}."
    return own, f"{name} {start}.{frozen} {_INPUT_NOTES[inputs]}{dropout}"


def _matches(shape: Shape, other: Shape) -> bool:
    """Returns whether two shapes agree, where None stands for any length."""
    each = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(None in pair or pair[0] == pair[1] for pair in each)


def _reshaped(shape: tuple[int, ...], wanted: Any) -> tuple[int, ...] | None:
    """Returns the shape for a row that fits `wanted` as it is, flattened or unflattened."""
    squeezed = tuple(size for size in shape if size != 1)
    for candidate in (shape, (*shape, 1), squeezed):
        if _matches(candidate, wanted):
            return candidate
    if None in wanted or math.prod(wanted) != math.prod(shape):
        return None
    axes = tuple(size for size in wanted if size != 1)
    return wanted if axes == squeezed or min(len(axes), len(squeezed)) <= 1 else None


def _selected(x: KerasTensor, positions: Sequence[int], name: str) -> KerasTensor:
    layer = KeptFeatures(len(positions), name=name)
    layer.positions.assign(np.array(positions))
    return layer(x)


def _raw_columns(x: KerasTensor, encoder: TableEncoder) -> KerasTensor:
    """Undoes the encoder's `3 * asinh((value - centre) / (3 * scale))`. Booleans stay 0 or 1."""
    rising, falling = (
        layers.Activation("exponential", name=f"lbd_exp_{name}")(
            layers.Rescaling(sign / 3, name=f"lbd_{name}")(x)
        )
        for name, sign in (("rising", 1), ("falling", -1))  # Keras has no layer for sinh
    )
    twice_sinh = layers.Subtract(name="lbd_sinh")([rising, falling])
    scales = [0.5 / math.sinh(1 / 3) if c.levels else 1.5 * c.scale for c in encoder.columns]
    centres = [column.centre for column in encoder.columns]
    return layers.Rescaling(scales, centres, name="lbd_scale")(twice_sinh)


def _standardised(
    output: KerasTensor, target: TargetScale, units: OutputUnits, y: np.ndarray, name: str
) -> KerasTensor:
    """Puts an output that cannot be a standardised value on the likelihood's scale."""
    zero, unit = 0.0, 1.0  # what outputs of 0 and of 1 more stand for
    if units == "scaled":  # a new network then starts near the mean, and can reach every target
        zero = max(float(y.min()) - target.scale, 0.0)
        unit = max(target.shift - zero, target.scale)
    offset = (zero - target.shift) / target.scale
    return layers.Rescaling(unit / target.scale, offset, name=name)(output)


def _can_rescale(likelihood: Any) -> bool:
    """Returns whether the network's output is the target itself, shifted and scaled."""
    is_one_number = isinstance(likelihood, Gaussian) and likelihood.outputs_per_target == 1
    return is_one_number and not likelihood.target.log
