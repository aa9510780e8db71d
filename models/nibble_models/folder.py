"""The format of an exported folder: onnxruntime-genai's files, a second graph, and a record of the export."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .config import Config
from .errors import ModelError

# Raise it when a reader of this version would misread a folder, and go on reading every earlier version.
FORMAT_VERSION = 1

GRAPH_FILE = "model.onnx"
LAST_LOGITS_GRAPH_FILE = "model_last_logits.onnx"
WEIGHTS_FILE = "model.onnx.data"
GENAI_FILE = "genai_config.json"
RECORD_FILE = "nibble_export.json"

_PAST, _PRESENT = "past_key_values.%d.", "present.%d."


def cache_names(layer: int) -> list[tuple[str, str]]:
    """The input and the output for a layer's keys, then for its values."""
    return [(_PAST % layer + part, _PRESENT % layer + part) for part in ("key", "value")]


@dataclass(frozen=True)
class Folder:
    """An export, and what generation needs to know of it."""

    path: Path
    layers: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_length: int
    stop_tokens: frozenset[int]

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (path / RECORD_FILE).is_file():
            raise ModelError(f"{path} is not an exported folder: it has no {RECORD_FILE}")
        version = Config.read(path / RECORD_FILE).count("format_version")
        if version > FORMAT_VERSION:
            raise ModelError(f"{path} has format version {version}, and this Nibble reads up to {FORMAT_VERSION}")
        model = Config.read(path / GENAI_FILE).section("model")
        decoder = model.section("decoder")
        return cls(
            path,
            layers=decoder.count("num_hidden_layers"),
            kv_heads=decoder.count("num_key_value_heads"),
            head_size=decoder.count("head_size"),
            vocab_size=model.count("vocab_size"),
            context_length=model.count("context_length"),
            stop_tokens=frozenset(model.token_ids("eos_token_id")),
        )
