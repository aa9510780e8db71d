"""Lays a decoder out as onnxruntime-genai's builder does: the same operators, inputs and outputs."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper
from tqdm import tqdm

from .architecture import Architecture, Floats, Layer, Settings
from .folder import GRAPH_FILE, LAST_LOGITS_GRAPH_FILE, WEIGHTS_FILE, cache_names
from .graph import Graph
from .quantize import BITS, BLOCK_SIZE, quantize

Operands = tuple[str, str]  # The names of a quantized matrix's codes and scales.


def write_decoder(model: Architecture, folder: Path) -> None:
    """Holds one layer's weights in memory at a time."""
    settings = model.settings
    with (folder / WEIGHTS_FILE).open("wb") as weights_file:
        whole = _Builder(Graph(weights_file), settings)
        head = whole.matrix("/lm_head", model.head())
        whole.embed(model.embedding(), head)
        shared = whole.attention_lengths() + whole.rotary_tables()
        for index in tqdm(range(settings.layers), "Exporting", unit="layer", disable=None):
            whole.layer(index, model.layer(index), shared)
        hidden = whole.norm("/model/final_norm", model.final_norm())

    last = _Builder(whole.graph.branch(), settings)
    last_hidden = last.graph.node("Gather", "/lm_head/Gather", [hidden, last.graph.constant([-1], np.int64)], axis=1)
    last.logits(last_hidden, head, 1)
    last.graph.save(folder / LAST_LOGITS_GRAPH_FILE)
    whole.logits(hidden, head, "sequence_length")
    whole.graph.save(folder / GRAPH_FILE)


class _Builder:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph = graph
        self._settings = settings
        # The residual stream, and a block's output that the next norm is to add to it.
        self._residual = ""
        self._update: str | None = None

    def attention_lengths(self) -> list[str]:
        """What GroupQueryAttention takes in place of a mask: each row's last position, and the longest length."""
        graph, name = self.graph, "/model/attention_mask"
        mask = graph.input("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])
        ones, one = graph.constant([1], np.int64), graph.constant(1, np.int64)
        lengths = graph.node("ReduceSum", f"{name}/ReduceSum", [mask, ones], keepdims=0)
        last = graph.node("Sub", f"{name}/Sub", [lengths, ones])
        total = graph.node("Gather", f"{name}/Gather", [graph.node("Shape", f"{name}/Shape", [mask]), one], axis=0)
        return [graph.node("Cast", f"{value}/Cast", [value], to=TensorProto.INT32) for value in (last, total)]

    def rotary_tables(self) -> list[str]:
        s = self._settings
        frequencies = s.rope_theta ** -(np.arange(0, s.head_size, 2) / s.head_size)
        angles = np.outer(np.arange(s.context_length), frequencies)
        return [self.graph.weight(f"{f.__name__}_cache", f(angles).astype(np.float32)) for f in (np.cos, np.sin)]

    def matrix(self, name: str, weights: Floats) -> Operands:
        """Stores a matrix in MatMulNBits' shape."""
        matrix = quantize(weights)
        codes = matrix.codes.reshape(*matrix.scales.shape, -1)
        return self.graph.weight(f"{name}.qweight", codes), self.graph.weight(f"{name}.scales", matrix.scales)

    def embed(self, table: Floats | None, head: Operands) -> None:
        graph, name = self.graph, "/model/embed_tokens"
        ids = graph.input("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"])
        if table is not None:
            rows = graph.node("Gather", f"{name}/Gather", [graph.weight(f"{name}.weight", table), ids])
        else:
            codes, scales = head
            shape = graph.constant([self._settings.vocab_size, -1], np.int64)
            rows = graph.node(
                "com.microsoft.GatherBlockQuantized",
                f"{name}/GatherBlockQuantized",
                [graph.node("Reshape", f"{name}/Reshape", [codes, shape]), ids, scales],
                bits=BITS,
                block_size=BLOCK_SIZE,
                gather_axis=0,
                quantize_axis=1,
            )
        self._residual = self._scaled(name, rows, self._settings.embedding_scale)

    def layer(self, index: int, weights: Layer, lengths_and_tables: list[str]) -> None:
        name, scale = f"/model/layers.{index}", self._settings.residual_scale
        x = self.norm(f"{name}/input_layernorm", weights.attention_norm)
        x = self._linear(f"{name}/attn/qkv_proj", x, weights.qkv)
        x = self._attention(index, x, lengths_and_tables)
        x = self._linear(f"{name}/attn/o_proj", x, weights.attention_out)
        self._update = self._scaled(f"{name}/attn", x, scale)
        x = self.norm(f"{name}/post_attention_layernorm", weights.moe_norm)
        self._update = self._scaled(f"{name}/moe", self._moe(f"{name}/moe", x, weights), scale)

    def norm(self, name: str, gain: Floats) -> str:
        """Adds the last block's output to the residual stream, and returns the stream normalized."""
        graph, epsilon = self.graph, self._settings.norm_epsilon
        weight = graph.weight(f"{name}.weight", gain)
        if self._update is None:
            inputs = [self._residual, weight]
            return graph.node("SimplifiedLayerNormalization", name, inputs, epsilon=epsilon, axis=-1, stash_type=1)
        inputs = [self._residual, self._update, weight]
        self._residual = f"{name}/output_3"
        outputs = [f"{name}/output_0", "", "", self._residual]
        return graph.node("com.microsoft.SkipSimplifiedLayerNormalization", name, inputs, outputs, epsilon=epsilon)

    def logits(self, hidden: str, head: Operands, positions: int | str) -> None:
        s = self._settings
        self._scaled("/lm_head", self._matmul("/lm_head", hidden, head, s.vocab_size, s.hidden_size), s.logits_scale)
        self.graph.nodes[-1].output[0] = "logits"
        shape = ["batch_size", positions, s.vocab_size]
        self.graph.outputs.insert(0, helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape))

    def _attention(self, index: int, qkv: str, lengths_and_tables: list[str]) -> str:
        graph, s, name = self.graph, self._settings, f"/model/layers.{index}/attn/GroupQueryAttention"
        pasts, presents = zip(*cache_names(index), strict=True)
        for past, present in cache_names(index):
            graph.input(past, TensorProto.FLOAT, ["batch_size", s.kv_heads, "past_sequence_length", s.head_size])
            shape = ("batch_size", s.kv_heads, "total_sequence_length", s.head_size)
            graph.outputs.append(helper.make_tensor_value_info(present, TensorProto.FLOAT, shape))
        return graph.node(
            "com.microsoft.GroupQueryAttention",
            name,
            [qkv, "", "", *pasts, *lengths_and_tables],
            [f"{name}/output_0", *presents],
            num_heads=s.heads,
            kv_num_heads=s.kv_heads,
            scale=s.attention_scale,
            local_window_size=-1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
        )

    def _moe(self, name: str, x: str, weights: Layer) -> str:
        graph, s = self.graph, self._settings
        # The router stays in float: rounding it changes which experts are chosen, to save very little.
        router = graph.weight(f"{name}/router.weight", weights.router.T)
        logits = graph.node("MatMul", f"{name}/router/MatMul", [x, router])
        logits = graph.node("Reshape", f"{name}/router/Reshape", [logits, graph.constant([-1, s.experts], np.int64)])
        gate_up = self._experts(f"{name}/gate_up_proj", weights.gate_up)
        down = self._experts(f"{name}/down_proj", weights.down)
        return graph.node(
            "com.microsoft.QMoE",
            f"{name}/QMoE",
            [x, logits, *gate_up, "", *down],  # The gap is FC1's bias.
            activation_type="swiglu",
            activation_alpha=1.0,
            activation_beta=0.0,
            swiglu_fusion=1,
            expert_weight_bits=BITS,
            block_size=BLOCK_SIZE,
            k=s.experts_per_token,
            normalize_routing_weights=1,
            use_sparse_mixer=0,
            weights_prepacked=0,
        )

    def _experts(self, name: str, weights: Floats) -> Operands:
        experts = quantize(weights)
        return self.graph.weight(f"{name}.qweight", experts.codes), self.graph.weight(f"{name}.scales", experts.scales)

    def _linear(self, name: str, x: str, weights: Floats) -> str:
        return self._matmul(name, x, self.matrix(name, weights), *weights.shape)

    def _matmul(self, name: str, x: str, matrix: Operands, n: int, k: int) -> str:
        op = "com.microsoft.MatMulNBits"
        return self.graph.node(op, f"{name}/MatMulNBits", [x, *matrix], K=k, N=n, bits=BITS, block_size=BLOCK_SIZE)

    def _scaled(self, name: str, x: str, factor: float) -> str:
        if factor == 1:
            return x
        return self.graph.node("Mul", f"{name}/Mul", [x, self.graph.constant(factor, np.float32)])
