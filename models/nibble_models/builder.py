"""Lays a decoder out with the inputs and outputs that onnxruntime-genai's builder gives it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from .architecture import Decoder
from .calibration import Calibration
from .checksum import checksum
from .errors import ModelError
from .folder import GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, WEIGHTS_FILE
from .graph import Graph
from .headroom import stream_scale
from .matrix import Matrix
from .operands import Operands, store_floats, store_matrix
from .rounding import Rounder
from .scope import Scope, Shared
from .stream import Stream
from .weights import Weights


def write_decoder(
    model: Decoder,
    weights: Weights,
    folder: Path,
    rounder: Rounder,
    float_type: DTypeLike,
    calibration: Calibration | None = None,
) -> None:
    """The whole graph is laid out first, so a missing, misshapen or unknown tensor fails before the long work."""
    with (folder / WEIGHTS_FILE).open("wb", buffering=0) as weights_file:
        graph = Graph(weights_file, float_type)
        ids = graph.input("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])
        shared = Shared(_attention_lengths(graph), rounder)
        scope = Scope(graph, weights, shared, model.hidden_size)
        weights.require_layers(len(model.layers))
        head, table = weights.ends(model)
        scale = stream_scale(head if table is None else table, model.embedding_scale)
        scale = scale if graph.float_type == np.float16 else 1.0
        gain = scope.gain(model.final_norm, model.hidden_size)
        stored_head = store_matrix(graph, "/lm_head", rounder.head(head, gain))
        stream = Stream(_embed(scope.within("embed_tokens"), model, ids, table or stored_head, scale), scale)
        for index, steps in enumerate(model.layers):
            for step in steps:
                step.update(scope.of_layer(index), stream)
        hidden = stream.normalized(scope.within("final_norm"), gain, model.final_norm.epsilon)
        weights.require_all_used()
        if all(node.op_type != "GroupQueryAttention" for node in graph.nodes):
            raise ModelError("cannot export a model in which no layer has attention")
        whole, last = (replace(scope, graph=each, name="/lm_head") for each in (graph, graph.branch()))
        _logits(whole, model, hidden, stored_head, "sequence_length")
        _logits(last, model, last.op("Gather", hidden, last.graph.constant([-1], np.int64), axis=1), stored_head, 1)
        if calibration and not rounder.sites:
            raise ModelError(
                "there is nothing to calibrate: with these weights and this recipe, none is rounded to 4 bits"
            )
        graph.write_deferred()
        if calibration:
            last.graph.save(folder / LAST_LOGITS_GRAPH_FILE, weights_checksum="")
            calibration.run(folder, rounder.sites, model.context_length)

    weights_checksum = checksum(folder / WEIGHTS_FILE)
    last.graph.save(folder / LAST_LOGITS_GRAPH_FILE, weights_checksum)
    graph.save(folder / GRAPH_FILE, weights_checksum)


def _attention_lengths(graph: Graph) -> list[str]:
    """What GroupQueryAttention takes in place of a mask: each row's last position, and the longest length."""
    name = "/model/attention_mask"
    mask = graph.input("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])
    ones, one = graph.constant([1], np.int64), graph.constant(1, np.int64)
    lengths = graph.node("ReduceSum", f"{name}/ReduceSum", [mask, ones], keepdims=0)
    last = graph.node("Sub", f"{name}/Sub", [lengths, ones])
    total = graph.node("Gather", f"{name}/Gather", [graph.node("Shape", f"{name}/Shape", [mask]), one], axis=0)
    return [graph.node("Cast", f"{value}/Cast", [value], to=TensorProto.INT32) for value in (last, total)]


def _embed(scope: Scope, model: Decoder, ids: str, table: Matrix | Operands, scale: float) -> str:
    """`table` is the head's operands where the head is the embedding too."""
    graph, name = scope.graph, f"{scope.name}.weight"
    if isinstance(table, Matrix) and (form := table.form or scope.shared.rounder.recipe.embedding):
        table = store_matrix(graph, scope.name, scope.shared.rounder.rounded(table, form))
    if isinstance(table, Operands):
        codes, scales, zeros = table.inputs
        sizes = {key: table.attributes[key] for key in ("bits", "block_size")}
        inputs = scope.reshaped(codes, model.vocab_size, -1), ids, scales, zeros
        rows = scope.op("com.microsoft.GatherBlockQuantized", *inputs, **sizes, gather_axis=0, quantize_axis=1)
        return scope.scaled(rows, model.embedding_scale * scale)
    if np.dtype(table.dtype).itemsize < graph.float_type.itemsize:
        rows = scope.op("Gather", store_floats(graph, name, table, table.dtype), ids)
        rows = scope.op("Cast", rows, to=graph.element_type)
    else:
        rows = scope.op("Gather", store_floats(graph, name, table, graph.float_type, scale), ids)
    return scope.scaled(rows, model.embedding_scale)


def _logits(scope: Scope, model: Decoder, hidden: str, head: Operands, positions: int | str) -> None:
    graph, cap = scope.graph, model.logits_cap
    logits = scope.scaled(scope.multiply(hidden, head), model.logits_scale / (cap or 1))
    if cap:
        scope.scaled(scope.op("Tanh", logits), cap)
    graph.nodes[-1].output[0] = "logits"
    shape = ["batch_size", positions, model.vocab_size]
    graph.outputs.insert(0, helper.make_tensor_value_info("logits", graph.element_type, shape))
