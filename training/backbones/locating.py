"""Turns what `--backbone` names into files on this machine. It loads no TensorFlow."""

import logging
import re
from importlib.util import find_spec
from pathlib import Path

from keras_lbd.training.errors import UserError

EXAMPLE = "hf://timm/resnet18.a1_in1k"

_HUB = "hf://"
_EXTRA = ("keras_hub", "huggingface_hub", "safetensors")
_PRESET_FILES = ["*.json", "*.safetensors", "*.weights.h5"]  # and never a pickle
_REPLY_SECONDS = 15
_log = logging.getLogger(__name__)


def locate(name: str) -> Path | str:
    """Gives a `.keras` file, a preset's folder, or a name that keras-hub fetches itself."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() == ".keras":
        return path
    is_name = re.fullmatch(r"(hf|kaggle)://\S+|\w+(\.\d\w*)?", name)
    if not ((path / "config.json").is_file() or (is_name and not path.exists())):
        raise UserError(
            f"--backbone {name!r} is neither a .keras file nor a preset's folder with a "
            f"config.json. Name one of those, or a preset such as {EXAMPLE}."
        )
    if not all(map(find_spec, _EXTRA)):
        raise UserError(
            "A keras-hub preset needs an extra. Install it with `pip install "
            "'keras-lbd[backbones]'`."
        )
    if name.startswith(_HUB):
        return _downloaded(name.removeprefix(_HUB))
    return path if path.exists() else name


def _downloaded(repository: str) -> Path:
    """A copy in Hugging Face's cache needs no network."""
    import huggingface_hub as hub

    unknown = UserError(
        f"Hugging Face has no open model {repository!r}. Check the name, which is like {EXAMPLE}, "
        "or for a private model set HF_TOKEN."
    )
    if not re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repository):
        raise unknown
    config = hub.try_to_load_from_cache(repository, "config.json")
    if isinstance(config, str) and _has_weights(Path(config).parent):
        return Path(config).parent
    try:
        # One try, since the download itself would retry for minutes.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"), timeout=_REPLY_SECONDS)
        _log.info(f"Downloading {_HUB}{repository}. Later runs will use this copy.")
        return Path(hub.snapshot_download(repository, allow_patterns=_PRESET_FILES))
    except Exception as error:  # its HTTP client's errors are not its own
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise unknown from error
        raise UserError(
            f"Cannot download {_HUB}{repository} ({type(error).__name__}). Check the network, or "
            "fetch it elsewhere and give --backbone its folder."
        ) from error


def _has_weights(folder: Path) -> bool:
    """A model in several parts has an index, and is always checked against the hub."""
    return any((folder / name).exists() for name in ("model.safetensors", "model.weights.h5"))
