"""The formats of an export, and the extras that they need."""

from importlib.util import find_spec
from pathlib import Path

SAVED_MODEL, ONNX, LITERT = "tf_saved_model", "onnx", "litert"
TITLES = {ONNX: "ONNX", LITERT: "LiteRT"}

_NAMES = {
    SAVED_MODEL: SAVED_MODEL, "saved_model": SAVED_MODEL, "savedmodel": SAVED_MODEL,
    ONNX: ONNX, LITERT: LITERT, "tflite": LITERT,
}  # fmt: skip
_ENDINGS = {".onnx": ONNX, ".tflite": LITERT, ".litert": LITERT}
_OTHER_ENDINGS = (".xml", ".keras", ".h5")
_PACKAGES = {ONNX: ("tf2onnx", "onnxruntime"), LITERT: ("ai_edge_litert",)}


def format_of(path: Path, asked: str) -> str:
    """Settles the format, from the file's ending unless another than the default is asked for."""
    if (format := _NAMES.get(str(asked).strip().lower())) is None:
        raise ValueError(
            f"The format must be {SAVED_MODEL}, {ONNX} or {LITERT}. Received: {asked!r}"
        )
    ending = path.suffix.lower()
    if format == SAVED_MODEL:
        format = _ENDINGS.get(ending, format)
    if ending in _OTHER_ENDINGS or _ENDINGS.get(ending, format) != format:
        raise ValueError(
            f"{path.name!r} is no name for the format {format}. Name a folder for a SavedModel, "
            "a .onnx file for ONNX, or a .tflite file for LiteRT."
        )
    if not all(map(find_spec, _PACKAGES.get(format, ()))):
        raise ValueError(
            f"Exporting to {TITLES[format]} needs an extra. Install it with "
            f"`pip install 'keras-lbd[{format}]'`."
        )
    return format
