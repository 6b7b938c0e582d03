"""Writes an ONNX or LiteRT file, whose masks are constants."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_lbd.models.inference.arithmetic import plain_arithmetic
from keras_lbd.models.serving.drafts import DRAFT, move_over, scratch_folder
from keras_lbd.models.serving.export import Serving
from keras_lbd.models.serving.formats import ONNX, TITLES
from keras_lbd.models.serving.runtimes import MANIFEST_KEY, RUNTIMES

_KINDS_WITHOUT = ("multinomial",)
_TRIAL_ROWS, _TOLERANCE = 3, 1e-3
_INSTEAD = "Use the SavedModel."


def write_portable(
    serving: Serving, input_signature: Any, manifest: dict[str, Any], file: Path, format: str
) -> None:
    """Exports to a new file, or over an earlier export, once its runtime has agreed with ours."""
    inputs = serving.inputs(input_signature)
    _check_portable(serving, inputs, manifest, format)
    if file.exists() and not (file.is_file() and _is_empty_or_ours(file.read_bytes())):
        raise FileExistsError(f"{file} already holds something else. Export to a new file.")

    @tf.function(input_signature=inputs, autograph=False)
    def serve(*x: tf.Tensor) -> dict[str, tf.Tensor]:
        summary = serving.fixed_answer(serving.packed(x), serving.prefers_one_pass)
        outputs = serving.finish(summary, serving.level, serving.prefers_one_pass)
        return {name: x for name, x in sorted(outputs.items()) if x.dtype != tf.string}

    with plain_arithmetic():
        serve.get_concrete_function()
    runtime, rows = RUNTIMES[format], _trial_rows(inputs)
    try:
        content = runtime.convert(serve, json.dumps(manifest | serving.described(inputs)))
        answers = runtime.run(content, rows)
    except Exception as error:  # each converter and runtime has errors of its own
        raise ValueError(
            f"{TITLES[format]} cannot run this network ({runtime.reason(error)}). {_INSTEAD}"
        ) from error
    _check_agreement(answers, serve(*rows.values()), format)
    with scratch_folder(file.resolve().parent) as scratch:
        draft = scratch / DRAFT
        draft.write_bytes(content)
        move_over(draft, file.resolve())


def _check_portable(
    serving: Serving, inputs: list[tf.TensorSpec], manifest: dict[str, Any], format: str
) -> None:
    title = TITLES[format]
    if manifest["likelihood"] in _KINDS_WITHOUT or "decode" in serving.others:
        raise ValueError(f"Only classifiers and regressors are exported to {title}. {_INSTEAD}")
    if texts := [spec.name for spec in inputs if spec.dtype == tf.string]:
        raise ValueError(
            f"{title} cannot read text by the rules that this model was trained with, as it would "
            f"have to for {texts[0]!r}. {_INSTEAD}"
        )
    if format != ONNX and any(spec.dtype == tf.float64 for spec in inputs):
        raise ValueError(
            f"{title} has no float64, in which this model takes its numbers. Use ONNX, or the "
            "SavedModel."
        )


def _is_empty_or_ours(content: bytes) -> bool:
    return not content or MANIFEST_KEY.encode() in content


def _trial_rows(inputs: list[tf.TensorSpec]) -> dict[str, np.ndarray]:
    random, rows = np.random.default_rng(0), {}
    for spec in inputs:
        shape = [spec.shape[0] or _TRIAL_ROWS, *(size or 32 for size in spec.shape[1:])]
        rows[spec.name] = random.random(shape).astype(spec.dtype.as_numpy_dtype)
    return rows


def _check_agreement(theirs: dict[str, np.ndarray], ours: dict[str, Any], format: str) -> None:
    """A converter may change what a graph computes, and raise nothing."""
    for name in (name for name, x in ours.items() if x.dtype.is_floating):
        expected = ours[name].numpy()
        scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
        if theirs[name].shape != expected.shape or not np.allclose(
            theirs[name], expected, rtol=0, atol=_TOLERANCE * scale, equal_nan=True
        ):
            raise ValueError(f"{TITLES[format]} gets this network's {name} wrong. {_INSTEAD}")
