"""Finds a model given as a folder or as a Hugging Face name, downloading and exporting it once."""

import glob
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import huggingface_hub  # It loads its HTTP client only when that is first used.

from .config import Config
from .errors import ModelError
from .export import export, has_mxfp4, is_current
from .families import family_of
from .folder import FORMAT_VERSION, RECORD_FILE
from .formats import QUANTIZER_FILES, read_format
from .recipes import DEFAULT_CHOICE, Choice
from .shards import find_shards
from .special_ids import GENERATION_FILE
from .tokenizer import TOKENIZER_FILES

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class DownloadError(ModelError):
    """The hub cannot be reached, or does not have the model."""


def find_checkpoint(model: str) -> Path:
    """From the hub, only what an export reads: no code and no pickles."""
    if Path(model).is_dir():
        return Path(model)
    download = _Download(_hub_name(model))
    # The settings come first, so that an unsupported model is refused before gigabytes are fetched.
    config = Config.read(download.fetch(["config.json", *QUANTIZER_FILES]) / "config.json")
    family_of(config).decoder(config)
    read_format(config)
    print(f"Downloading {model}", file=sys.stderr)
    download.fetch([GENERATION_FILE, *TOKENIZER_FILES])
    find_shards(config, lambda names: download.fetch(map(glob.escape, names)))
    return download.folder


def find_export(model: str, choice: Choice = DEFAULT_CHOICE) -> Path:
    """`model` itself if it is a folder, else its export in the user's cache."""
    if Path(model).is_dir():
        if not choice.is_default:
            raise ModelError(f"{model} is exported already, so a recipe, bits or a block size cannot change it")
        return Path(model)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"
    label = "int4" if choice.is_default else choice.label  # Where every release looks for the default.
    folder = cache / "models" / _hub_name(model).replace("/", "--") / f"{label}-v{FORMAT_VERSION}"
    if is_current(folder, choice):
        return folder
    try:
        checkpoint = find_checkpoint(model)
    except DownloadError as error:
        if not (folder / RECORD_FILE).is_file():
            raise
        print(f"Using the earlier export in {folder}, which cannot be made again: {error.__cause__}", file=sys.stderr)
        return folder
    if folder.exists():
        print(f"{folder} is not what this version of Nibble exports, and will be replaced", file=sys.stderr)
    print(f"Exporting it to {folder}", file=sys.stderr)
    export(checkpoint, folder, **asdict(choice), native_mxfp4=has_mxfp4(checkpoint), overwrite=True)
    return folder


def _hub_name(model: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        raise ModelError(f"{model} is neither a folder nor a Hugging Face name (owner/model)")
    return model


class _Download:
    def __init__(self, name: str) -> None:
        self._name = name
        self._patterns: list[str] = []

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Asks for the earlier files too, so that the folder has them all even if the model has just changed."""
        self._patterns += patterns
        try:
            self.folder = Path(huggingface_hub.snapshot_download(self._name, allow_patterns=self._patterns))
        except Exception as error:  # The client lets through the errors of several HTTP libraries.
            cause = f"{self._name} is not a folder, and downloading it from Hugging Face failed: {error}"
            raise DownloadError(cause) from error
        return self.folder
