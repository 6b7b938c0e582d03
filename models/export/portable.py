"""Writes an ONNX or LiteRT file, whose masks are constants, and checks it in its runtime."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_lbd.models.backend.arithmetic import plain_arithmetic
from keras_lbd.models.export.files import DRAFT, LITERT, ONNX, TITLES, move_over, scratch_folder
from keras_lbd.models.export.saved_model import Serving

MANIFEST_KEY = "keras_lbd.json"  # in the file's metadata

_UNSUPPORTED_LIKELIHOODS = ("multinomial",)
_TRIAL_ROWS, _TOLERANCE = 3, 1e-3
_USE_SAVED_MODEL = "Use the SavedModel."

Arrays = dict[str, np.ndarray]


class Runtime:
    """Converts to one format, and runs it. Its packages are extras, so methods import them."""

    def convert(self, function: Any, manifest: str) -> bytes:
        """Returns the file's content. Inputs and outputs keep the function's names."""
        raise NotImplementedError

    def run(self, content: bytes, inputs: Arrays) -> Arrays:
        """Runs the converted model on the inputs, and returns its outputs."""
        raise NotImplementedError

    def reason(self, error: Exception) -> str:
        """Shortens the error of a conversion or a run."""
        lacked = re.search(r"(?:TF Select ops|Custom ops): (.+)", str(error))
        return f"it lacks {lacked[1]}" if lacked else str(error).strip().partition("\n")[0][:200]


class Onnx(Runtime):
    """ONNX, run by onnxruntime."""

    _OPSET = 18

    def convert(self, function: Any, manifest: str) -> bytes:
        import tf2onnx

        # Left to itself it would choose by multiplying, which lets a NaN through.
        as_where = {"SelectV2": (lambda *_: None, ["Where"])}
        model, _ = tf2onnx.convert.from_function(
            function, function.input_signature, self._OPSET, custom_op_handlers=as_where
        )
        self._keep_constants_inside(model.graph, function)
        for value in (*model.graph.input, *model.graph.output):
            for rows in value.type.tensor_type.shape.dim[:1]:
                if not rows.dim_value:
                    rows.dim_param = "rows"
        model.metadata_props.add(key=MANIFEST_KEY, value=manifest)
        return model.SerializeToString()

    def _keep_constants_inside(self, graph: Any, function: Any) -> None:
        """Embeds the large constants, such as `Normalization`'s, that tf2onnx leaves as inputs."""
        from onnx.numpy_helper import from_array

        captured = {x.name: value for value, x in function.get_concrete_function().graph.captures}
        nodes = b"".join(node.SerializeToString() for node in graph.node)  # with loops' bodies
        for given in [each for each in graph.input if each.name in captured]:
            graph.input.remove(given)
            if given.name.encode() in nodes:  # onnxruntime warns of one that nothing reads
                graph.initializer.append(from_array(captured[given.name].numpy(), given.name))

    def run(self, content: bytes, inputs: Arrays) -> Arrays:
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


class LiteRt(Runtime):
    """LiteRT, with its built-in operations alone."""

    def convert(self, function: Any, manifest: str) -> bytes:
        traced, holder = function.get_concrete_function(), tf.Module()
        holder.weights = list(traced.variables)
        with tempfile.TemporaryDirectory() as folder:  # only a SavedModel gives it a signature
            tf.saved_model.save(holder, folder, signatures=traced)
            content = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
        return self._with_manifest(content, manifest)

    def _with_manifest(self, content: bytes, manifest: str) -> bytes:
        import flatbuffers
        from ai_edge_litert import schema_py_generated as schema

        model = schema.ModelT.InitFromPackedBuf(content)
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(manifest.encode(), "uint8")
        entry = schema.MetadataT()
        entry.name = MANIFEST_KEY
        entry.buffer = len(model.buffers)
        model.buffers = [*model.buffers, buffer]
        model.metadata = [*model.metadata, entry]
        builder = flatbuffers.Builder(len(content) + len(manifest))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def run(self, content: bytes, inputs: Arrays) -> Arrays:
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(model_content=content).get_signature_runner()(**inputs)


RUNTIMES = {ONNX: Onnx(), LITERT: LiteRt()}


def write_portable(
    serving: Serving, input_signature: Any, manifest: dict[str, Any], file: Path, format: str
) -> None:
    """Exports to a new file or over an earlier export, after checking the runtime's outputs."""
    inputs = serving.inputs(input_signature)
    _check_portable(serving, inputs, manifest, format)
    if file.exists() and not (file.is_file() and _is_empty_or_ours(file.read_bytes())):
        raise FileExistsError(f"{file} already holds something else. Export to a new file.")

    @tf.function(input_signature=inputs, autograph=False)
    def serve(*x: tf.Tensor) -> dict[str, tf.Tensor]:
        summary = serving.summarise_default(serving.pack_inputs(x), serving.prefers_one_pass)
        outputs = serving.to_outputs(summary, serving.level, serving.prefers_one_pass)
        return {name: x for name, x in sorted(outputs.items()) if x.dtype != tf.string}

    with plain_arithmetic():
        serve.get_concrete_function()
    runtime, rows = RUNTIMES[format], _trial_rows(inputs)
    try:
        content = runtime.convert(serve, json.dumps(manifest | serving.manifest_entries(inputs)))
        converted_outputs = runtime.run(content, rows)
    except Exception as error:  # each converter and runtime has errors of its own
        raise ValueError(
            f"{TITLES[format]} cannot run this network ({runtime.reason(error)}). "
            f"{_USE_SAVED_MODEL}"
        ) from error
    _check_agreement(converted_outputs, serve(*rows.values()), format)
    with scratch_folder(file.resolve().parent) as scratch:
        draft = scratch / DRAFT
        draft.write_bytes(content)
        move_over(draft, file.resolve())


def _check_portable(
    serving: Serving, inputs: list[tf.TensorSpec], manifest: dict[str, Any], format: str
) -> None:
    title = TITLES[format]
    if manifest["likelihood"] in _UNSUPPORTED_LIKELIHOODS or "decode" in serving.extra_endpoints:
        raise ValueError(
            f"Only classifiers and regressors are exported to {title}. {_USE_SAVED_MODEL}"
        )
    if texts := [spec.name for spec in inputs if spec.dtype == tf.string]:
        raise ValueError(
            f"{title} cannot read text by the rules that this model was trained with, as it would "
            f"have to for {texts[0]!r}. {_USE_SAVED_MODEL}"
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


def _check_agreement(actual: dict[str, np.ndarray], reference: dict[str, Any], format: str) -> None:
    """Raises a ValueError if the converter has silently changed what the graph computes."""
    for name in (name for name, x in reference.items() if x.dtype.is_floating):
        expected = reference[name].numpy()
        scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
        if actual[name].shape != expected.shape or not np.allclose(
            actual[name], expected, rtol=0, atol=_TOLERANCE * scale, equal_nan=True
        ):
            raise ValueError(
                f"{TITLES[format]} gets this network's {name} wrong. {_USE_SAVED_MODEL}"
            )
