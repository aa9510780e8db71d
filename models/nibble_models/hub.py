"""Finds a model given as a path or as a Hugging Face name, downloading and exporting it once."""

import glob
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import huggingface_hub  # It loads its HTTP client only when that is first used.
from xxhash import xxh3_64_hexdigest

from .config import Config
from .errors import ModelError
from .export import export, has_mxfp4, is_current
from .families import family_of
from .folder import FORMAT_VERSION, GENAI_FILE, RECORD_FILE
from .formats import read_format
from .gguf.file_names import choose_model, models_among, part_names
from .hub_names import HubName
from .quantizer_settings import QUANTIZER_FILES
from .recipes import DEFAULT_CHOICE, Choice
from .shards import find_shards
from .special_ids import GENERATION_FILE
from .tokenizer import TOKENIZER_FILES

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SETTINGS_FILES = ("config.json", *QUANTIZER_FILES)


class DownloadError(ModelError):
    """The hub cannot be reached, or does not have the model."""


def find_checkpoint(model: str) -> Path:
    """A folder or a GGUF file. From the hub, only what an export reads: no code and no pickles."""
    if os.path.isdir(model):
        models = _only_ggufs(os.listdir(model))
        return Path(model, choose_model(model, models)) if models else Path(model)
    if os.path.exists(model):
        return Path(model)
    name = HubName.parse(model)
    download = _Download(name)
    if name.file or name.tag:
        return download.gguf(name.file or choose_model(name.repository, models_among(download.files()), name.tag))
    try:
        return download.safetensors()
    except DownloadError:
        raise
    except ModelError:  # A repository of GGUF files may have a config.json too.
        models = []
        with suppress(DownloadError):
            models = _only_ggufs(download.files())
        if not models:
            raise
    return download.gguf(choose_model(name.repository, models))


def find_export(model: str, choice: Choice = DEFAULT_CHOICE) -> Path:
    """`model` itself if it is an exported folder, else its export in the user's cache."""
    if os.path.isdir(model) and not _is_checkpoint(Path(model)):
        if not choice.is_default:
            raise ModelError(f"{model} is exported already, so a recipe, bits or a block size cannot change it")
        return Path(model)
    if os.path.exists(model):
        return _export_of_path(find_checkpoint(model), choice)
    name = HubName.parse(model)
    suffix = "" if str(name) == name.repository else f"--{xxh3_64_hexdigest(str(name).encode())}"
    folder = _in_cache(name.repository.replace("/", "--") + suffix, choice)
    if is_current(folder, choice):
        return folder
    try:
        checkpoint = find_checkpoint(model)
    except DownloadError as error:
        if not (folder / RECORD_FILE).is_file():
            raise
        print(f"Using the earlier export in {folder}, which cannot be made again: {error.__cause__}", file=sys.stderr)
        return folder
    _export(checkpoint, folder, choice)
    return folder


def _is_checkpoint(folder: Path) -> bool:
    names = os.listdir(folder)
    return not {GENAI_FILE, RECORD_FILE} & set(names) and ("config.json" in names or bool(models_among(names)))


def _only_ggufs(names: list[str]) -> list[str]:
    """The GGUF models among files of which none is safetensors."""
    return (
        [] if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names) else models_among(names)
    )


def _in_cache(name: str, choice: Choice) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nibble"
    label = "int4" if choice.is_default else choice.label  # Where every release looks for the default.
    return cache / "models" / name / f"{label}-v{FORMAT_VERSION}"


def _export_of_path(checkpoint: Path, choice: Choice) -> Path:
    """A file beside it says what the checkpoint's files were like when the export began."""
    path = Path(os.path.abspath(checkpoint))
    folder = _in_cache(f"{path.name[:48]}--{xxh3_64_hexdigest(os.fsencode(path))}", choice)
    stamp_file, stamp = folder.with_name(f"{folder.name}.source"), _stamp(checkpoint)
    try:
        if not (is_current(folder, choice) and stamp_file.is_file() and stamp_file.read_bytes() == stamp):
            stamp_file.unlink(missing_ok=True)
            _export(checkpoint, folder, choice)
            stamp_file.write_bytes(stamp)
    except OSError as error:
        raise ModelError(f"cannot export to {folder}: {error}") from error
    return folder


def _stamp(checkpoint: Path) -> bytes:
    """No write leaves a file's time of change as it was, even one that restores its time of modification."""
    if checkpoint.is_dir():
        paths = [x for each in (*_SETTINGS_FILES, GENERATION_FILE, *TOKENIZER_FILES) for x in checkpoint.glob(each)]
        paths += find_shards(Config.read(checkpoint / "config.json"))
    else:
        paths = [checkpoint.with_name(name) for name in part_names(checkpoint.name)]
    found = [(path.name, path.stat()) for path in sorted(paths) if path.exists()]
    return "".join(f"{name!a} {x.st_ino} {x.st_size} {x.st_mtime_ns} {x.st_ctime_ns}\n" for name, x in found).encode()


def _export(checkpoint: Path, folder: Path, choice: Choice) -> None:
    is_native = has_mxfp4(checkpoint)
    if folder.exists():
        print(f"{folder} is not what Nibble exports from this checkpoint now, and will be replaced", file=sys.stderr)
    print(f"Exporting it to {folder}", file=sys.stderr)
    export(checkpoint, folder, **asdict(choice), native_mxfp4=is_native, overwrite=True)


class _Download:
    def __init__(self, name: HubName) -> None:
        self._name = name
        self._revision: dict[str, Any] = {"revision": name.revision} if name.revision else {}
        self._patterns: list[str] = []

    def safetensors(self) -> Path:
        """The settings come first, so that an unsupported model is refused before gigabytes are fetched."""
        config = Config.read(self._fetch(_SETTINGS_FILES) / "config.json")
        family_of(config).decoder(config)
        read_format(config)
        print(f"Downloading {self._name}", file=sys.stderr)
        self._fetch([GENERATION_FILE, *TOKENIZER_FILES])
        find_shards(config, lambda names: self._fetch(map(glob.escape, names)))
        return self._folder

    def gguf(self, file: str) -> Path:
        """A split model's first part has the settings, so an unsupported one is refused before the others come."""
        from .gguf.header import read_part
        from .gguf.model import architecture_of

        if not (path := self._fetch([glob.escape(file)]) / file).is_file():
            models = ", ".join(models_among(self.files())) or "none"
            raise ModelError(f"{self._name.repository} has no {file}. Its GGUF models are: {models}")
        with ExitStack() as files:
            architecture_of(read_part(path, files).metadata)
        return self._fetch(map(glob.escape, part_names(file)[1:])) / file

    def files(self) -> list[str]:
        with self._reaching():
            return list(huggingface_hub.list_repo_files(self._name.repository, **self._revision))

    def _fetch(self, patterns: Iterable[str]) -> Path:
        """Asks for the earlier files too, so that the folder has them all even if the model has just changed."""
        self._patterns += patterns
        with self._reaching():
            found = huggingface_hub.snapshot_download(
                self._name.repository, allow_patterns=self._patterns, **self._revision
            )
        self._folder = Path(found)
        return self._folder

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client lets through the errors of several HTTP libraries.
            kind = "file" if self._name.file else "folder"
            raise DownloadError(
                f"{self._name} is not a {kind}, and downloading it from Hugging Face failed: {error}"
            ) from error
