"""Lays a decoder out as onnxruntime-genai's builder does: the same operators, inputs and outputs."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper
from tqdm import tqdm

from .architecture import Attention, Decoder, Linear, Mixture, Settings
from .checksum import checksum
from .folder import GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, WEIGHTS_FILE, cache_names
from .graph import Graph
from .headroom import stream_scale
from .operands import Operands, store_experts, store_matrix
from .quantized import Floats, Quantized


def write_decoder(model: Decoder, folder: Path, native_mxfp4: bool, float_type: DTypeLike) -> None:
    """Holds one layer's attention or experts in memory at a time."""
    settings = model.settings
    with (folder / WEIGHTS_FILE).open("wb") as weights_file:
        whole = _Builder(Graph(weights_file, float_type), settings)
        head = whole.ends(model.head(), model.embedding())
        shared = attention_lengths(whole.graph) + whole.rotary_tables()
        with tqdm(range(settings.layers), "Exporting", unit="layer", disable=None, leave=False) as layers:
            for index in layers:
                whole.attention(index, model.attention(index), shared)
                whole.mixture(index, model.mixture(index), native_mxfp4)
        hidden = whole.norm("/model/final_norm", model.final_norm())

    weights_checksum = checksum(folder / WEIGHTS_FILE)
    last = _Builder(whole.graph.branch(), settings)
    last_hidden = last.graph.node("Gather", "/lm_head/Gather", [hidden, last.graph.constant([-1], np.int64)], axis=1)
    last.logits(last_hidden, head, 1)
    last.graph.save(folder / LAST_LOGITS_GRAPH_FILE, weights_checksum)
    whole.logits(hidden, head, "sequence_length")
    whole.graph.save(folder / GRAPH_FILE, weights_checksum)


def attention_lengths(graph: Graph) -> list[str]:
    """What GroupQueryAttention takes in place of a mask: each row's last position, and the longest length."""
    name = "/model/attention_mask"
    mask = graph.input("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])
    ones, one = graph.constant([1], np.int64), graph.constant(1, np.int64)
    lengths = graph.node("ReduceSum", f"{name}/ReduceSum", [mask, ones], keepdims=0)
    last = graph.node("Sub", f"{name}/Sub", [lengths, ones])
    total = graph.node("Gather", f"{name}/Gather", [graph.node("Shape", f"{name}/Shape", [mask]), one], axis=0)
    return [graph.node("Cast", f"{value}/Cast", [value], to=TensorProto.INT32) for value in (last, total)]


class _Builder:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph = graph
        self._settings = settings
        # The residual stream, and a block's output that the next norm is to add to it.
        self._residual = ""
        self._update: str | None = None
        self._stream_scale = 1.0

    def rotary_tables(self) -> list[str]:
        rotary, functions = self._settings.rotary, {"cos_cache": np.cos, "sin_cache": np.sin}
        tables = {
            name: (part.astype(self.graph.float_type) for part in rotary.table(f)) for name, f in functions.items()
        }
        return [self.graph.weight_in_parts(name, rotary.table_shape, parts) for name, parts in tables.items()]

    def ends(self, head: Quantized, table: NDArray[Any] | None) -> Operands:
        """Stores the head and starts the residual stream. Without a `table`, the head is the embedding too."""
        if self.graph.float_type == np.float16:
            self._stream_scale = stream_scale(head if table is None else table, self._settings.embedding_scale)
        stored = store_matrix(self.graph, "/lm_head", head)
        self._embed(table, stored)
        return stored

    def _embed(self, table: NDArray[Any] | None, head: Operands) -> None:
        graph, name, factor = self.graph, "/model/embed_tokens", self._settings.embedding_scale
        ids = graph.input("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])
        if table is not None and table.itemsize < graph.float_type.itemsize:
            rows = graph.node("Gather", f"{name}/Gather", [graph.weight(f"{name}.weight", table), ids])
            rows = graph.node("Cast", f"{name}/Cast", [rows], to=graph.element_type)
        elif table is not None:
            rows = graph.node(
                "Gather", f"{name}/Gather", [graph.floats(f"{name}.weight", table, self._stream_scale), ids]
            )
        else:
            factor *= self._stream_scale
            codes, scales, zeros = head.inputs
            rows = graph.node(
                "com.microsoft.GatherBlockQuantized",
                f"{name}/GatherBlockQuantized",
                [self._reshaped(name, codes, [self._settings.vocab_size, -1]), ids, scales, zeros],
                bits=head.attributes["bits"],
                block_size=head.attributes["block_size"],
                gather_axis=0,
                quantize_axis=1,
            )
        self._residual = self._scaled(name, rows, factor)

    def attention(self, index: int, weights: Attention, lengths_and_tables: list[str]) -> None:
        name = f"/model/layers.{index}/attn"
        x = self.norm(f"/model/layers.{index}/input_layernorm", weights.norm)
        qkv = self._attention_inputs(name, self._linear(f"{name}/qkv_proj", x, weights.qkv), weights.qk_norms)
        sinks = "" if weights.sinks is None else self.graph.floats(f"{name}.sinks", weights.sinks, is_added=True)
        x = self._attend(index, qkv, [*lengths_and_tables, "", "", sinks])  # The gaps are positions and a bias.
        x = self._linear(f"{name}/o_proj", x, weights.out)
        self._update = self._scaled(name, x, self._settings.residual_scale * self._stream_scale)

    def mixture(self, index: int, weights: Mixture, native_mxfp4: bool) -> None:
        graph, s, name = self.graph, self._settings, f"/model/layers.{index}/moe"
        x = self.norm(f"/model/layers.{index}/post_attention_layernorm", weights.norm)
        # The router stays in float: rounding it changes which experts are chosen, to save very little.
        router = graph.floats(f"{name}/router.weight", weights.router.T)
        logits = graph.node("MatMul", f"{name}/router/MatMul", [x, router])
        if weights.router_bias is not None:
            bias = graph.floats(f"{name}/router.bias", weights.router_bias, is_added=True)
            logits = graph.node("Add", f"{name}/router/Add", [logits, bias])
        logits = self._reshaped(f"{name}/router", logits, [-1, s.experts])
        # ONNX Runtime's CPU kernel normalizes the weights that it computes, whatever it is told, but not given ones.
        shares = "" if s.normalize_routing else graph.node("Softmax", f"{name}/router/Softmax", [logits], axis=-1)
        projections = {f"{name}/gate_up_proj": weights.gate_up, f"{name}/down_proj": weights.down}
        experts = store_experts(graph, projections, shares, native_mxfp4)
        x = graph.node(
            "com.microsoft.QMoE",
            f"{name}/QMoE",
            [x, logits, *experts.inputs],
            activation_type="swiglu",
            activation_alpha=s.activation.alpha,
            activation_beta=s.activation.beta,
            swiglu_limit=s.activation.limit,
            swiglu_fusion=1,
            k=s.experts_per_token,
            normalize_routing_weights=int(s.normalize_routing),
            use_sparse_mixer=0,
            **experts.attributes,
        )
        self._update = self._scaled(name, x, s.residual_scale * self._stream_scale)

    def norm(self, name: str, gain: Floats) -> str:
        """Adds the last block's output to the residual stream, and returns the stream normalized."""
        epsilon = self._settings.norm_epsilon * self._stream_scale**2
        if self._update is None:
            return self._rms_norm(name, self._residual, gain, epsilon)
        inputs = [self._residual, self._update, self.graph.floats(f"{name}.weight", gain)]
        self._residual = f"{name}/output_3"
        op, outputs = "com.microsoft.SkipSimplifiedLayerNormalization", [f"{name}/output_0", "", "", self._residual]
        return self.graph.node(op, name, inputs, outputs, epsilon=epsilon)

    def logits(self, hidden: str, head: Operands, positions: int | str) -> None:
        s = self._settings
        self._scaled("/lm_head", self._matmul("/lm_head", hidden, head), s.logits_scale)
        self.graph.nodes[-1].output[0] = "logits"
        shape = ["batch_size", positions, s.vocab_size]
        self.graph.outputs.insert(0, helper.make_tensor_value_info("logits", self.graph.element_type, shape))

    def _attention_inputs(self, name: str, qkv: str, gains: tuple[Floats, Floats] | None) -> list[str]:
        """Queries, keys and values: packed in the first, unless they must be taken apart to be normalized."""
        graph, s = self.graph, self._settings
        parts = [qkv, "", ""]
        if gains is not None:
            parts = [f"{name}/Split/output_{index}" for index in range(3)]
            graph.node("Split", f"{name}/Split", [qkv, graph.constant(list(s.qkv_sizes), np.int64)], parts, axis=-1)
            for index, gain in enumerate(gains):
                parts[index] = self._span_norm(f"{name}/{'qk'[index]}_norm", parts[index], gain, s.qkv_sizes[index])
        if s.qkv_limit is not None:
            bounds = [graph.number(sign * s.qkv_limit) for sign in (-1, 1)]
            parts = [part and graph.node("Clip", f"{part}/Clip", [part, *bounds]) for part in parts]
        return parts

    def _span_norm(self, name: str, x: str, gain: Floats, size: int) -> str:
        """Normalizes each `len(gain)` of a token's `size` channels on their own."""
        epsilon = self._settings.norm_epsilon
        if len(gain) == size:
            return self._rms_norm(name, x, gain, epsilon)
        spans = self._reshaped(f"{name}/heads", x, [0, 0, size // len(gain), len(gain)])
        return self._reshaped(name, self._rms_norm(name, spans, gain, epsilon), [0, 0, size])

    def _rms_norm(self, name: str, x: str, gain: Floats, epsilon: float) -> str:
        inputs = [x, self.graph.floats(f"{name}.weight", gain)]
        return self.graph.node("SimplifiedLayerNormalization", name, inputs, epsilon=epsilon, axis=-1, stash_type=1)

    def _attend(self, index: int, qkv: list[str], later_inputs: list[str]) -> str:
        graph, s, name = self.graph, self._settings, f"/model/layers.{index}/attn/GroupQueryAttention"
        pasts, presents = zip(*cache_names(index), strict=True)
        for past, present in cache_names(index):
            graph.input(past, graph.element_type, ["batch_size", s.kv_heads, "past_sequence_length", s.head_size])
            shape = ("batch_size", s.kv_heads, "total_sequence_length", s.head_size)
            graph.outputs.append(helper.make_tensor_value_info(present, graph.element_type, shape))
        return graph.node(
            "com.microsoft.GroupQueryAttention",
            name,
            [*qkv, *pasts, *later_inputs],
            [f"{name}/output_0", *presents],
            num_heads=s.heads,
            kv_num_heads=s.kv_heads,
            scale=s.attention_scale,
            local_window_size=-1 if s.window is None or index in s.full_attention_layers else s.window,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )

    def _linear(self, name: str, x: str, weights: Linear) -> str:
        bias = "" if weights.bias is None else self.graph.floats(f"{name}.bias", weights.bias, is_added=True)
        return self._matmul(name, x, store_matrix(self.graph, name, weights.matrix), bias)

    def _matmul(self, name: str, x: str, matrix: Operands, bias: str = "") -> str:
        inputs = [x, *matrix.inputs, "", bias]  # The gap is g_idx.
        return self.graph.node("com.microsoft.MatMulNBits", f"{name}/MatMulNBits", inputs, **matrix.attributes)

    def _reshaped(self, name: str, x: str, shape: list[int]) -> str:
        return self.graph.node("Reshape", f"{name}/Reshape", [x, self.graph.constant(shape, np.int64)])

    def _scaled(self, name: str, x: str, factor: float) -> str:
        if factor == 1:
            return x
        return self.graph.node("Mul", f"{name}/Mul", [x, self.graph.number(factor)])
