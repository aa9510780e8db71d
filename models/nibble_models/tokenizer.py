"""Loads a folder's tokenizer through transformers, so that its files mean what they mean there."""

import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from .errors import ModelError
from .files import read_json, read_text, write_json
from .folder import RECORD_FILE

_DEFINITION, _PROCESSOR_TEMPLATE = "tokenizer.json", "chat_template.json"
# Patterns. These are all data: no code of a checkpoint's is ever fetched or run.
TOKENIZER_FILES = (
    _DEFINITION,
    "tokenizer.[0-9]*.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _PROCESSOR_TEMPLATE,
)
# The keys of config.json by which transformers chooses the tokenizer's class. An export has them in its record.
CLASS_KEYS = ("model_type", "tokenizer_class")
# In an export's record: the class that transformers chose, and a digest of what it chose from. To choose again it would
# import PyTorch, where that is installed, which takes longer than loading a large model.
_CHOICE_KEY = "tokenizer_choice"


def copy_tokenizer(source: Path, destination: Path) -> None:
    """Through text, since other readers of these files refuse a byte-order mark."""
    for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(read_text(path), encoding="utf-8")


def load_tokenizer(folder: Path) -> Any:
    """A transformers tokenizer, of a checkpoint or of an export. It neither pads nor truncates."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it would say that PyTorch is missing.
    import transformers

    # transformers would not say which file is damaged.
    contents = {
        path.name: read_json(path)
        for pattern in TOKENIZER_FILES
        for path in folder.glob(pattern)
        if path.suffix == ".json"
    }
    if _DEFINITION not in contents:
        raise ModelError(f"{folder / _DEFINITION} is missing")
    with tempfile.TemporaryDirectory() as name:
        copy_tokenizer(folder, Path(name))
        # Without the version, transformers takes any large vocabulary for a faulty one of Mistral's, and warns.
        hints = _class_hints(folder, contents.pop(_DEFINITION)) | {"transformers_version": transformers.__version__}
        write_json(Path(name, "config.json"), hints)
        chosen = getattr(transformers, _chosen_class(folder), None) or transformers.AutoTokenizer
        try:
            tokenizer = chosen.from_pretrained(name, local_files_only=True, trust_remote_code=False)
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        except Exception as error:  # Neither library has an exception type of its own.
            raise ModelError(
                f"{folder / _DEFINITION} is not a tokenizer, or its settings are wrong: {error}"
            ) from error
    if tokenizer.chat_template is None:
        tokenizer.chat_template = contents.get(_PROCESSOR_TEMPLATE, {}).get("chat_template")
    return tokenizer


def describe_choice(folder: Path, class_name: str) -> dict[str, str]:
    """For the record of the export in `folder`."""
    return {_CHOICE_KEY: f"{class_name} {_digest(folder)}"}


def _chosen_class(folder: Path) -> str:
    """Empty unless the record has a choice that still holds."""
    record = read_json(folder / RECORD_FILE) if (folder / RECORD_FILE).is_file() else {}
    name, _, digest = str(record.get(_CHOICE_KEY)).partition(" ")
    return name if "Tokenizer" in name and digest == _digest(folder) else ""


def _digest(folder: Path) -> str:
    digest = xxh3_128(version("transformers").encode())
    for path in sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _class_hints(folder: Path, definition: dict[str, Any]) -> dict[str, Any]:
    model = definition.get("model")
    # A family's class takes any vocabulary for that of a BPE, and would drop the words of another kind.
    if isinstance(model, dict) and model.get("type", "BPE") == "BPE":
        for path in (folder / RECORD_FILE, folder / "config.json"):
            if path.is_file():
                return {key: value for key, value in read_json(path).items() if key in CLASS_KEYS}
    return {}
