"""What a model's exports compute, whatever their format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops, tree

from keras_lbd.layers.base import BayesianDropout
from keras_lbd.layers.gates import ColumnGates
from keras_lbd.layers.graph import nested_layers
from keras_lbd.layers.noise import Pass, Sampling, Tensor
from keras_lbd.models.encoders import Endpoints
from keras_lbd.models.engine.groups import NEW_GROUP, by_group
from keras_lbd.models.engine.sampling import DEFAULT_SAMPLES, Sampler, Samplers
from keras_lbd.models.export.files import SAVED_MODEL, format_of
from keras_lbd.models.export.portable import write_portable
from keras_lbd.models.export.saved_model import (
    Serving,
    write_saved_model,
)
from keras_lbd.models.likelihoods.base import Tensors
from keras_lbd.models.posthoc.calibration import Calibration
from keras_lbd.models.predictor import Batch, Predictor

# For so few rows of so narrow a network, a loop over the samples would take most of the time.
_MAX_UNROLLED_ROWS, _MAX_UNROLLED_WIDTH = 16, 1024

# A block's values per row, and its fewest samples. Larger blocks need more memory, and smaller ones
# make a larger graph.
_BLOCK_VALUES, _MIN_BLOCK = 2**14, 5

_MAX_CONSTANT_WEIGHTS = 1_000_000


def export_model(
    predictor: Predictor, path: Path, format: str, input_signature: Any, one_pass: bool
) -> None:
    """Writes the model to `path` as a SavedModel, an ONNX file or a LiteRT file."""
    format = format_of(path, format)
    if not predictor.model.built:
        raise ValueError("Train the model, or call it once, before exporting it.")
    if one_pass:
        predictor.check_one_pass()
    constant = _constant_layers(predictor.model)
    if (embedder := getattr(predictor.model.encoder, "embedder", None)) is not None:
        embedder.remember({})  # or the graph would look the training texts up in Python
    serving = Serving(
        summarise=_with_constant_weights(partial(_summarise, predictor), constant),
        constant_layers=constant,
        summarise_default=partial(_summarise_default, predictor),
        to_outputs=partial(_outputs, predictor),
        level=predictor.model.calibration.level,
        has_every_level=predictor.model.calibration.has_every_level,
        has_one_pass=not predictor.one_pass_obstacle(),
        prefers_one_pass=one_pass,
        values_per_sample=predictor.values_per_sample,
        specs=predictor.input_specs,
        extra_endpoints=predictor.endpoints() | _explaining_endpoints(predictor, constant),
        background=predictor.model.background,
    )
    if format == SAVED_MODEL:
        write_saved_model(predictor.model, serving, input_signature, predictor.manifest(), path)
    else:
        write_portable(serving, input_signature, predictor.manifest(), path, format)


def _constant_layers(model: keras.Model) -> list[keras.Layer]:
    """Returns the layers whose weights become constants of the graph, if the model is small.

    Each signature has to pass every variable on, which for an ensemble is much of an export's time.
    """
    kinds = keras.layers.Dense, BayesianDropout, ColumnGates
    is_small = model.count_params() <= _MAX_CONSTANT_WEIGHTS
    return [x for x in nested_layers(model) if is_small and isinstance(x, kinds) and x.built]


def _with_constant_weights(
    function: Callable[..., Any], layers: Sequence[keras.Layer]
) -> Callable[..., Any]:
    values = [(weight, weight.numpy()) for layer in layers for weight in layer.weights]

    @wraps(function)
    def with_constants(*inputs: Any) -> Any:
        with keras.StatelessScope(values):
            return function(*inputs)

    return with_constants


def _summarise(
    predictor: Predictor, x: Any, samples: Tensor, seed: Tensor, one_pass: Tensor
) -> Tensors:
    """Summarises a batch by sampling or in one pass. One graph has both, to trace the rest once."""
    batch, scales = predictor.prepare(x), predictor.likelihood.scales(predictor.model.calibration)

    def in_a_loop() -> tuple[Tensors, Any]:
        return predictor.summarise(batch, samples, seed, scales), scales

    def sampled() -> tuple[Tensors, Any]:
        if batch.samplers.first.prefix.max_width > _MAX_UNROLLED_WIDTH:
            return in_a_loop()
        is_default = ops.equal(samples, DEFAULT_SAMPLES) & ops.equal(seed, 0)
        are_few = ops.shape(tree.flatten(x)[0])[0] <= _MAX_UNROLLED_ROWS
        return ops.cond(
            is_default & are_few, partial(_with_constant_masks, predictor, batch), in_a_loop
        )

    if predictor.one_pass_obstacle():  # its layers may also depend on how rows are batched
        summary = in_a_loop()
    else:
        in_one_pass = partial(_in_one_pass, predictor, batch.with_samplers(_with_own_prefixes))
        summary = ops.cond(one_pass, in_one_pass, sampled)
    return predictor.export_summary(batch, *summary) | _encoded(predictor, x, batch)


def _with_own_prefixes(samplers: Samplers) -> Samplers:
    """A prefix keeps what one pass computes, which is of no use outside that branch of a graph."""
    return replace(samplers, each=[replace(x, prefix=replace(x.prefix)) for x in samplers.each])


def _encoded(predictor: Predictor, x: Any, batch: Batch) -> Tensors:
    """Returns the rows' features and the values that were read, if the model can give reasons."""
    if predictor.model.background is None:
        return {}
    values = batch.table.values[:2] if batch.table else [x]
    values = ops.concatenate([ops.cast(each, "float64") for each in values], axis=1)
    return {"_features": batch.features, "_values": values}


def _explaining_endpoints(predictor: Predictor, constant: Sequence[keras.Layer]) -> Endpoints:
    """Returns the `without_dropout` signature, which explanations call on encoded rows."""
    if (background := predictor.model.background) is None:
        return {}

    def average(samplers: Samplers, calibration: Calibration, features: Tensor) -> Tensor:
        members, unmasked = [], samplers.map(lambda sampler: sampler.prefix.unmasked()[0])
        for likelihood, raw in zip(samplers.likelihoods, unmasked, strict=True):
            outputs = zip(likelihood.parts(), tree.flatten(raw), strict=True)
            means = [
                ops.cast(part.mean(output / calibration.of(index).temperature), "float64")
                for index, (part, output) in enumerate(outputs)
            ]
            # An output may have a prediction at each position.
            flat = [ops.reshape(mean, (ops.shape(features)[0], -1)) for mean in means]
            members.append(ops.concatenate(flat, axis=1))
        return sum(members) / len(members)

    def without_dropout(features: Tensor) -> Tensors:
        calibration = predictor.model.calibration
        mean = average(predictor.samplers(features), calibration, features)
        if (routing := predictor.routing) and (others := predictor.new_group_samplers(features)):
            of_new = average(others, calibration.for_new_groups(), features)
            mean = by_group(routing.is_new(features), of_new, mean)
        return {"mean": mean}

    spec = tf.TensorSpec((None, background.shape[1]), "float32", "features")
    return {"without_dropout": (_with_constant_weights(without_dropout, constant), spec)}


def _summarise_default(predictor: Predictor, x: Any, one_pass: bool) -> Tensors:
    batch, summarise = predictor.prepare(x), _in_one_pass if one_pass else _with_constant_masks
    return predictor.export_summary(batch, *summarise(predictor, batch))


def _in_one_pass(predictor: Predictor, batch: Batch) -> tuple[Tensors, Any]:
    scales = predictor.likelihood.scales(predictor.model.calibration.for_mode(one_pass=True))
    return predictor.summarise_one_pass(batch, scales), scales


def _with_constant_masks(predictor: Predictor, batch: Batch) -> tuple[Tensors, Any]:
    scales = predictor.likelihood.scales(predictor.model.calibration)
    fixed = batch.with_samplers(lambda x: replace(x, drawn=x.map(_stack_with_constant_masks)))
    return predictor.summarise(fixed, DEFAULT_SAMPLES, 0, scales), scales


def _outputs(predictor: Predictor, summary: Tensors, level: Tensor, one_pass: bool) -> Tensors:
    calibration = predictor.model.calibration.for_mode(one_pass)
    outputs = predictor.likelihood.export_outputs(summary, calibration, level)
    if predictor.routing:
        of_new = predictor.likelihood.export_outputs(summary, calibration.for_new_groups(), level)
        outputs = by_group(summary[NEW_GROUP], of_new, outputs)
    return {name: values for name, values in outputs.items() if not name.startswith("_")}


# The default samples as a graph with no loop and nothing random, which any runtime can run.


class ConstantMasks(Pass):
    """A pass through some of a sampler's networks of seed 0, each on its own copy of the batch."""

    def __init__(self, sampler: Sampler, samples: range) -> None:
        self._sampler, self._samples, self._masks_drawn = sampler, samples, 0

    def masked(self, layer: BayesianDropout, inputs: Tensor) -> Tensor:
        if not layer.samples_at_prediction:
            return inputs
        shape = [1, *layer.mask_shape(inputs)[1:]]
        self._masks_drawn += 1

        def masks_of(member: int) -> np.ndarray:
            own = self._sampler.layer_of(member, layer)
            indices = [member * DEFAULT_SAMPLES + sample for sample in self._samples]
            # They are computed now, from the variables, and not by the graph.
            with tf.init_scope(), keras.StatelessScope():
                noise = _noise(indices, self._masks_drawn, shape)
                return np.asarray(own.mask(noise, own.keep_probability()))

        masks = ops.cast(self._sampler.constant(masks_of), inputs.dtype)
        by_network = _by_network(inputs, len(self._samples)) * masks
        return ops.reshape(by_network, (-1, *inputs.shape[1:]))


def _stack_with_constant_masks(sampler: Sampler) -> Any:
    """Returns the raw outputs of the default samples; `(samples, rows, ...)`."""
    prefix = sampler.prefix
    if math.isinf(prefix.max_width):
        raise ValueError(
            "Masks can be constants only if the inputs have a fixed size. Give the network one, "
            "or use the SavedModel."
        )
    size = max(_BLOCK_VALUES // int(prefix.max_width), _MIN_BLOCK)
    blocks = []
    for start in range(0, DEFAULT_SAMPLES, size):
        block = range(start, min(start + size, DEFAULT_SAMPLES))
        with ConstantMasks(sampler, block):
            outputs = tree.flatten(prefix.copied(len(block))())
        blocks.append([_by_network(x, len(block)) for x in outputs])
    stacks = tuple(map(ops.concatenate, map(list, zip(*blocks, strict=True))))
    return stacks if len(stacks) > 1 else stacks[0]


@tf.function(
    input_signature=[tf.TensorSpec(shape, "int64") for shape in ([None], [], [None])],
    autograph=False,
)
def _noise(indices: Tensor, number: Tensor, shape: Tensor) -> Tensor:
    """Returns one mask's noise for all the networks, since a call for each would slow an export."""
    return tf.map_fn(
        lambda index: Sampling(0, index).noise_of(number, shape),
        indices,
        fn_output_signature=tf.float32,
    )


def _by_network(x: Tensor, networks: int) -> Tensor:
    return ops.reshape(x, (networks, -1, *x.shape[1:]))
