"""The format of an exported folder: onnxruntime-genai's files, a second graph, and a record of the export.

A folder from onnxruntime-genai's own builder has only the first, and is read too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .config import MAX_HEAD_SIZE, MAX_LAYERS, Config
from .errors import ModelError
from .sampling_defaults import read_sampling

# Raise it when a reader of this version would misread a folder, and go on reading every earlier version.
FORMAT_VERSION = 1

GRAPH_FILE = "model.onnx"
LAST_LOGITS_GRAPH_FILE = "model_last_logits.onnx"
WEIGHTS_FILE = "model.onnx.data"
GENAI_FILE = "genai_config.json"
RECORD_FILE = "nibble_export.json"

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids", "logits_indices")
_PAST, _PRESENT = "past_key_values.%d.", "present.%d."


def cache_names(layer: int) -> list[tuple[str, str]]:
    """The input and the output for a layer's keys, then for its values."""
    return [(_PAST % layer + part, _PRESENT % layer + part) for part in ("key", "value")]


@dataclass(frozen=True)
class StateNames:
    """An input that takes what an output gave in the step before. The graph need not have it."""

    past: str
    present: str
    is_cache: bool  # Keys or values.


@dataclass(frozen=True)
class Folder:
    """An export, and what generation needs to know of it."""

    path: Path
    graph: Path
    layers: int
    kv_heads: int
    head_size: int
    context_length: int
    vocab_size: int
    stop_tokens: frozenset[int]
    token_inputs: dict[str, str]  # The graph's name for each of `_TOKEN_INPUTS`.
    logits_output: str
    states: tuple[StateNames, ...]
    shares_cache: bool  # Whether a cache's past and present may be one buffer.
    sampling: dict[str, Any]  # The defaults of a `Sampler`.

    @classmethod
    def open(cls, path: Path) -> Self:
        record = _read_any_record(path)
        config = Config.read(path / GENAI_FILE).with_defaults(search={})
        model = config.section("model")
        decoder = model.section("decoder").with_defaults(inputs={}, outputs={})
        inputs, outputs = decoder.section("inputs"), decoder.section("outputs")
        if decoder.has("sliding_window"):
            for key in ("slide_key_value_cache", "slide_inputs"):  # These ask the host to move the window.
                decoder.section("sliding_window").require(key, False)
        search = config.section("search").with_defaults(do_sample=False, min_p=record.get("min_p"))
        if not record and not search.flag("do_sample"):  # genai's builder then writes a top_k that nobody chose.
            search = Config(search.path, search.values | {"top_k": None})
        return cls(
            path,
            graph=path / _name(decoder, "filename", GRAPH_FILE),
            layers=decoder.count("num_hidden_layers", at_most=MAX_LAYERS),
            kv_heads=decoder.count("num_key_value_heads"),
            head_size=decoder.count("head_size", at_most=MAX_HEAD_SIZE),
            context_length=model.count("context_length", at_most=2**31 - 1),
            vocab_size=model.count("vocab_size"),
            stop_tokens=frozenset(model.token_ids("eos_token_id")),
            token_inputs={role: _name(inputs, role, role) for role in _TOKEN_INPUTS},
            logits_output=_name(outputs, "logits", "logits"),
            states=tuple(_states(decoder)),
            shares_cache=search.flag("past_present_share_buffer"),
            sampling=read_sampling(search),
        )

    def cache_sizes(self, shape: Sequence[object]) -> tuple[int, int]:
        """The heads, and their size, of a cache that the graph declares with `shape`. Layers may differ in both."""
        heads, size = (shape[1], shape[3]) if len(shape) == 4 else (None, None)
        return heads if isinstance(heads, int) else self.kv_heads, size if isinstance(size, int) else self.head_size


def read_record(path: Path) -> Config:
    """Of the export in the folder `path`."""
    record = Config.read(path / RECORD_FILE)
    if (version := record.count("format_version")) > FORMAT_VERSION:
        raise ModelError(f"{path} has format version {version}, and this Nibble reads up to {FORMAT_VERSION}")
    return record


def _read_any_record(path: Path) -> dict[str, Any]:
    """Empty unless the export is Nibble's."""
    if (path / RECORD_FILE).is_file():
        record = read_record(path)
        if record.flag("unfinished"):
            raise ModelError(f"the last export to {path} was stopped halfway: run it again, with --overwrite")
        return record.values
    if not (path / GENAI_FILE).is_file():
        raise ModelError(f"{path} is not an exported folder: it has no {GENAI_FILE}")
    return {}


def _name(config: Config, key: str, default: str) -> str:
    return str(config.values.get(key) or default)


def _states(decoder: Config) -> Iterator[StateNames]:
    inputs, outputs = decoder.section("inputs"), decoder.section("outputs")
    for layer in range(decoder.count("num_hidden_layers")):
        for kind in ("key", "value", "conv", "recurrent"):
            past = _name(inputs, f"past_{kind}_names", _PAST + kind).replace("%d", str(layer))
            present = _name(outputs, f"present_{kind}_names", _PRESENT + kind).replace("%d", str(layer))
            yield StateNames(past, present, kind in ("key", "value"))
