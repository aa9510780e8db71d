"""A whole decoder with random weights: the nodes that onnxruntime-genai's builder makes of gpt-oss for CUDA."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from nibble_models.builder import attention_lengths
from nibble_models.folder import GRAPH_FILE, WEIGHTS_FILE, cache_names
from nibble_models.graph import Graph

from ..nodes.layers import F16, random_bytes
from ..nodes.reference import Array

_BLOCK = 32
_EPSILON = 1e-5


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int  # an expert's width too
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    positions: int  # in the rotary tables
    window: int  # of every other layer


GPT_OSS_20B = Sizes(24, 2880, 32, 4, 64, 8, 64, vocabulary=201088, positions=4096, window=128)
TINY = Sizes(2, 64, 4, 2, 2, 1, 64, vocabulary=136, positions=64, window=4)


def write_decoder(sizes: Sizes, folder: Path) -> tuple[Path, int]:
    """The graph's file, and the bytes of its weights. On disk the layers share theirs, all but the routers'."""
    with (folder / WEIGHTS_FILE).open("wb") as file:
        writer = _Writer(Graph(file), sizes)
        writer.decoder()
    writer.graph.save(folder / GRAPH_FILE)
    return folder / GRAPH_FILE, writer.weight_bytes


class _Writer:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self._sizes, self._rng = graph, sizes, np.random.default_rng(0)
        self._written: dict[str, int] = {}  # bytes by role
        self.weight_bytes = 0

    def decoder(self) -> None:
        graph, s = self.graph, self._sizes
        ids = graph.input("input_ids", TensorProto.INT64, ["batch", "new"])
        angles = np.outer(np.arange(s.positions), 150000.0 ** -(np.arange(0, s.head_size, 2) / s.head_size))
        tables = [graph.weight(wave.__name__, wave(angles).astype(F16)) for wave in (np.cos, np.sin)]
        self.weight_bytes += len(tables) * angles.size * F16.itemsize
        lengths_and_tables = attention_lengths(graph) + tables
        table = self._weight("embedding", (s.vocabulary, s.hidden), spread=4)
        residual = graph.node("Gather", "/embedding", [table, ids])
        x = graph.node("SimplifiedLayerNormalization", "/norm", [residual, self._gain()], epsilon=_EPSILON)
        for layer in range(s.layers):
            x, residual = self._add_norm(f"/{layer}/norm1", residual, self._attention(layer, x, lengths_and_tables))
            x, residual = self._add_norm(f"/{layer}/norm2", residual, self._mixture(layer, x))
        self._product("/lm_head", "lm_head", x, s.vocabulary, s.hidden)
        graph.nodes[-1].output[0] = "logits"
        shape: list[str | int] = ["batch", "new", s.vocabulary]
        graph.outputs.insert(0, helper.make_tensor_value_info("logits", TensorProto.FLOAT16, shape))

    def _attention(self, layer: int, x: str, lengths_and_tables: list[str]) -> str:
        graph, s, name = self.graph, self._sizes, f"/{layer}/attention"
        pasts, presents = zip(*cache_names(layer), strict=True)
        for past, present in cache_names(layer):
            graph.input(past, TensorProto.FLOAT16, ["batch", s.kv_heads, "past", s.head_size])
            shape = ("batch", s.kv_heads, "kept", s.head_size)
            graph.outputs.append(helper.make_tensor_value_info(present, TensorProto.FLOAT16, shape))
        qkv = self._linear(f"/{layer}/qkv", "qkv", x, (s.heads + 2 * s.kv_heads) * s.head_size, s.hidden)
        x = graph.node(
            "com.microsoft.GroupQueryAttention",
            name,
            [qkv, "", "", *pasts, *lengths_and_tables, "", "", self._weight("sinks", (s.heads,), spread=1)],
            [f"{name}/output_0", *presents],
            num_heads=s.heads,
            kv_num_heads=s.kv_heads,
            do_rotary=1,
            scale=s.head_size**-0.5,
            local_window_size=-1 if layer % 2 else s.window,
        )
        return self._linear(f"/{layer}/out", "out", x, s.hidden, s.heads * s.head_size)

    def _mixture(self, layer: int, x: str) -> str:
        graph, s = self.graph, self._sizes
        logits = self._linear(f"/{layer}/router", f"router{layer}", x, s.experts, s.hidden)
        inputs = [x, graph.node("Reshape", f"/{layer}/Reshape", [logits, graph.constant([-1, s.experts], np.int64)])]
        for role, n in {"fc1": 2 * s.hidden, "fc2": s.hidden}.items():
            inputs += [
                self._weight(role, (s.experts, s.hidden, n // 2)),  # the shape that says "packed for CUDA"
                self._scales(role, (s.experts, n), s.hidden),
                self._weight(f"{role}.bias", (s.experts, n), spread=0.02),
            ]
        return graph.node(
            "com.microsoft.QMoE",
            f"/{layer}/experts",
            inputs,
            k=s.top_k,
            activation_type="swiglu",
            swiglu_fusion=1,
            activation_alpha=1.702,
            activation_beta=1.0,
            swiglu_limit=7.0,
            normalize_routing_weights=1,
            expert_weight_bits=4,
            block_size=_BLOCK,
        )

    def _add_norm(self, name: str, residual: str, update: str) -> tuple[str, str]:
        op, total = "com.microsoft.SkipSimplifiedLayerNormalization", f"{name}/sum"
        outputs = [f"{name}/output_0", "", "", total]
        return self.graph.node(op, name, [residual, update, self._gain()], outputs, epsilon=_EPSILON), total

    def _linear(self, name: str, role: str, x: str, n: int, k: int) -> str:
        terms = [self._product(name, role, x, n, k), self._weight(f"{role}.bias", (n,), spread=0.02)]
        return self.graph.node("Add", f"{name}/Add", terms)

    def _product(self, name: str, role: str, x: str, n: int, k: int) -> str:
        inputs = [x, self._weight(role, (n, k // _BLOCK, _BLOCK // 2)), self._scales(role, (n,), k)]
        return self.graph.node("com.microsoft.MatMulNBits", name, inputs, K=k, N=n, bits=4, block_size=_BLOCK)

    def _scales(self, role: str, channels: tuple[int, ...], k: int) -> str:
        return self._weight(f"{role}.scales", (*channels, k // _BLOCK), spread=0.2 / k**0.5)

    def _gain(self) -> str:
        return self._weight("gain", (self._sizes.hidden,), spread=0.02, mean=1)

    def _weight(self, role: str, shape: tuple[int, ...], spread: float | None = None, mean: float = 0) -> str:
        """Random codes or, with a `spread`, normal values. Each call makes a weight of its own for the device."""
        if role in self._written:
            name = self.graph.repeat(f"{role}@{self.weight_bytes}", role)
        else:
            values = random_bytes(self._rng, *shape) if spread is None else self._normal(shape, mean, spread)
            name, self._written[role] = self.graph.weight(role, values), values.nbytes
        self.weight_bytes += self._written[role]
        return name

    def _normal(self, shape: tuple[int, ...], mean: float, spread: float) -> Array:
        values = np.empty(shape, F16)
        for part in np.array_split(values.reshape(-1), 1 + (values.size >> 24)):  # so that the f32 copy stays small
            part[:] = mean + spread * self._rng.standard_normal(len(part), np.float32)
        return values
