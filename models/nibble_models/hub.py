"""Finds a model given as a folder or as a Hugging Face name, downloading and exporting it once."""

import os
import re
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from .chat import TOKENIZER_FILES
from .config import Config
from .errors import ModelError
from .export import export, is_current, supported_type
from .folder import FORMAT_VERSION
from .quantize import BITS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def find_checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    # The config comes first, so that an unsupported model is refused before gigabytes are fetched.
    supported_type(Config.read(_download(model, ["config.json"]) / "config.json"))
    # No code and no pickles.
    return _download(model, ["*config.json", "model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES])


def find_export(model: str) -> Path:
    """`model` itself if it is a folder, else its export in the user's cache."""
    if Path(model).is_dir():
        return Path(model)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"
    folder = cache / "models" / _hub_name(model).replace("/", "--") / f"int{BITS}-v{FORMAT_VERSION}"
    if not is_current(folder):
        if folder.exists():
            print(f"{folder} is not what this version of Nibble exports, and will be replaced", file=sys.stderr)
        print(f"Downloading {model} and exporting it to {folder}", file=sys.stderr)
        export(find_checkpoint(model), folder, overwrite=True)
    return folder


def _hub_name(model: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        raise ModelError(f"{model} is neither a folder nor a Hugging Face name (owner/model)")
    return model


def _download(model: str, patterns: list[str]) -> Path:
    name = _hub_name(model)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client lets through the errors of several HTTP libraries.
        raise ModelError(f"{name} is not a folder, and downloading it from Hugging Face failed: {error}") from error
