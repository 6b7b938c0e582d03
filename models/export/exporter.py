"""What a model's exports compute, whatever their format."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from keras import ops, tree

from keras_lbd.layers.noise import Tensor
from keras_lbd.models.engine.sampling import ONE_PASS_DRAWS
from keras_lbd.models.engine.tracing import ON_TENSORFLOW
from keras_lbd.models.export.files import SAVED_MODEL, format_of
from keras_lbd.models.export.portable import write_portable
from keras_lbd.models.export.saved_model import (
    DEFAULT_SAMPLES,
    Endpoints,
    Serving,
    write_saved_model,
)
from keras_lbd.models.likelihoods.base import Tensors

# For so few rows of so narrow a network, a loop over the samples would take most of the time.
_FEW_ROWS, _NARROW = 16, 1024


def export_model(model: Any, path: Path, format: str, input_signature: Any, one_pass: bool) -> None:
    """Does the work of `Predictor.export`."""
    format = format_of(path, format)
    if not ON_TENSORFLOW:
        raise ValueError(
            "Exporting needs the TensorFlow backend. Call `model.save('model.keras')`, then "
            "load that file with KERAS_BACKEND=tensorflow and export it there."
        )
    if not model.built:
        raise ValueError("Train the model, or call it once, before exporting it.")
    if one_pass:
        model._check_one_pass()
    serving = Serving(
        answer=partial(_answer, model),
        fixed_answer=partial(_fixed_answer, model),
        finish=partial(_outputs, model),
        level=model.calibration.level,
        has_every_level=model.calibration.has_every_level,
        has_one_pass=not model._one_pass_obstacle(),
        prefers_one_pass=one_pass,
        values_per_sample=model._values_per_sample(),
        specs=model._input_specs(),
        others=model._other_endpoints() | _explaining_endpoints(model),
        background=model._plain.background,
    )
    if format == SAVED_MODEL:
        write_saved_model(model, serving, input_signature, model._manifest(), path)
    else:
        write_portable(serving, input_signature, model._manifest(), path, format)


def _answer(model: Any, x: Any, samples: Tensor, seed: Tensor, one_pass: Tensor) -> Tensors:
    """Holds every way to predict, so that reading and judging the rows are traced only once."""
    batch, scales = model._batch(x), model.likelihood.scales(model.calibration)

    def in_a_loop() -> tuple[Tensors, Any]:
        return model._summary(batch, samples, seed, scales), scales

    def sampled() -> tuple[Tensors, Any]:
        if batch.samplers[0].widest > _NARROW:
            return in_a_loop()
        is_usual = ops.equal(samples, DEFAULT_SAMPLES) & ops.equal(seed, 0)
        are_few = ops.shape(tree.flatten(x)[0])[0] <= _FEW_ROWS
        return ops.cond(is_usual & are_few, partial(_with_constant_masks, model, batch), in_a_loop)

    if model._one_pass_obstacle():  # then it may have layers that mind how rows are batched, too
        summary = in_a_loop()
    else:
        summary = ops.cond(one_pass, partial(_in_one_pass, model, batch), sampled)
    return model._served(batch, *summary) | _encoded(model, x, batch)


def _encoded(model: Any, x: Any, batch: Any) -> Tensors:
    """Returns the rows' features and the values that were read, if the model can give reasons."""
    if model._plain.background is None:
        return {}
    values = batch.table.values if batch.table else [x]
    values = ops.concatenate([ops.cast(each, "float64") for each in values], axis=1)
    return {"_features": batch.features, "_values": values}


def _explaining_endpoints(model: Any) -> Endpoints:
    """Returns `without_dropout`, the members' mean answer for encoded rows, which reasons need."""
    if (background := model._plain.background) is None:
        return {}

    def without_dropout(features: Tensor) -> Tensors:
        members = []
        for sampler in model._samplers(features):
            outputs = zip(
                sampler.likelihood.parts(), tree.flatten(sampler.unmasked()[0]), strict=True
            )
            means = [
                ops.cast(part.mean(output / model.calibration.of(index).temperature), "float64")
                for index, (part, output) in enumerate(outputs)
            ]
            # An output may have an answer at each position.
            flat = [ops.reshape(mean, (ops.shape(features)[0], -1)) for mean in means]
            members.append(ops.concatenate(flat, axis=1))
        return {"mean": sum(members) / len(members)}

    spec = tf.TensorSpec((None, background.shape[1]), "float32", "features")
    return {"without_dropout": (without_dropout, spec)}


def _fixed_answer(model: Any, x: Any, one_pass: bool) -> Tensors:
    batch, summarise = model._batch(x), _in_one_pass if one_pass else _with_constant_masks
    return model._served(batch, *summarise(model, batch))


def _in_one_pass(model: Any, batch: Any) -> tuple[Tensors, Any]:
    scales = model.likelihood.scales(model.calibration.suited(one_pass=True))
    return model._summary(model._in_one_pass(batch, scales), ONE_PASS_DRAWS, 0, scales), scales


def _with_constant_masks(model: Any, batch: Any) -> tuple[Tensors, Any]:
    scales = model.likelihood.scales(model.calibration)
    fixed = [x.with_constant_masks(DEFAULT_SAMPLES, i) for i, x in enumerate(batch.samplers)]
    return model._summary(replace(batch, samplers=fixed), DEFAULT_SAMPLES, 0, scales), scales


def _outputs(model: Any, summary: Tensors, level: Tensor, one_pass: bool) -> Tensors:
    outputs = model.likelihood.served(summary, model.calibration.suited(one_pass), level)
    return {name: values for name, values in outputs.items() if not name.startswith("_")}
