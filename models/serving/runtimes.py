"""Converts a traced function for another runtime, and runs the result there."""

import re
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

from keras_lbd.models.serving.formats import LITERT, ONNX

MANIFEST_KEY = "keras_lbd.json"  # in the file's metadata

Arrays = dict[str, np.ndarray]


class Runtime:
    """One format. Its packages are extras, so each method imports what it needs."""

    def convert(self, function: Any, manifest: str) -> bytes:
        """Gives the file's content. Inputs and outputs keep the function's names."""
        raise NotImplementedError

    def run(self, content: bytes, inputs: Arrays) -> Arrays:
        """Gives the outputs."""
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
        """The converter leaves large ones, such as a `Normalization` layer's, as inputs."""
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
