"""Writes the two JSON files of an exported folder."""

from pathlib import Path
from typing import Any

from onnx import helper

from .architecture import Decoder
from .external import read_unchecked_graph
from .files import write_json
from .folder import FORMAT_VERSION, GENAI_FILE, GRAPH_FILE, RECORD_FILE, cache_names
from .record import list_files
from .sampling_defaults import GENAI_KEYS, as_search
from .scope import STATE_NAMES


def write_descriptions(
    folder: Path,
    settings: Decoder,
    tokens: dict[str, int | list[int]],
    sampling: dict[str, Any],
    record: dict[str, Any],
) -> None:
    """A folder is recognized by these files, so call it last."""
    (past_key, present_key), (past_value, present_value) = (
        [name.replace(".0.", ".%d.") for name in names] for names in cache_names(0)
    )
    graph, layers = read_unchecked_graph(folder / GRAPH_FILE).graph, range(len(settings.layers))
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.input}
    # Where layers differ, the graph has each one's sizes.
    attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
    _, kv_heads, _, head_size = shapes[attention.input[3]]
    states = {kind: names for kind, names in STATE_NAMES.items() if any(names[0] % i in shapes for i in layers)}
    decoder = {
        "filename": GRAPH_FILE,
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "head_size": head_size,
        "hidden_size": settings.hidden_size,
        "num_attention_heads": helper.get_node_attr_value(attention, "num_heads"),
        "num_hidden_layers": len(settings.layers),
        "num_key_value_heads": kv_heads,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": past_key,
            "past_value_names": past_value,
            **{f"past_{kind}_names": past for kind, (past, _) in states.items()},
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": present_key,
            "present_value_names": present_value,
            **{f"present_{kind}_names": present for kind, (_, present) in states.items()},
        },
    }
    if list(states) == ["conv"]:  # onnxruntime-genai finds such a state by these, and any other by the graph.
        pasts = [shapes.get(states["conv"][0] % i) for i in layers]
        decoder["layer_types"] = ["conv" if past else "full_attention" for past in pasts]
        decoder["conv_cache_size"] = next(filter(None, pasts))[1]
    model = {"type": settings.genai_type, "vocab_size": settings.vocab_size, "context_length": settings.context_length}
    # onnxruntime-genai allocates the cache for max_length at once: 13 GB for Granite's whole context.
    search = as_search(sampling) | {"max_length": min(settings.context_length, 4096), "past_present_share_buffer": True}
    record = record | {key: value for key, value in sampling.items() if key not in GENAI_KEYS}
    write_json(folder / GENAI_FILE, {"model": {**model, **tokens, "decoder": decoder}, "search": search})
    write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **record, "files": list_files(folder)})
