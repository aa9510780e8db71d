"""What a block is built with: the checkpoint's tensors under one module, and the nodes that most blocks need."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from onnx import TensorProto

from .architecture import Norm
from .folder import cache_names
from .graph import Graph
from .matrix import Matrix, joined
from .operands import Operands
from .quantized import Floats
from .recipes import Kind
from .rotary import Rotary
from .rounding import Rounder
from .weights import Weights

STATE_NAMES = {kind: (f"past.%d.{kind}", f"present.%d.{kind}") for kind in ("conv", "recurrent")}


@dataclass
class Shared:
    """What the layers have in common."""

    lengths: list[str]  # Attention's two inputs.
    rounder: Rounder
    tables: dict[Rotary, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Scope:
    graph: Graph
    weights: Weights
    shared: Shared
    hidden_size: int
    name: str = "/model"  # The start of its nodes' names.
    module: str = "model"  # The start of its tensors' names.
    layer: int = 0
    kind: Kind = "mixers"  # Of its matrices.

    def within(self, name: str, module: str = "") -> Self:
        return replace(self, name=f"{self.name}/{name}", module=self.tensor(module) if module else self.module)

    def of_layer(self, index: int) -> Self:
        return replace(self.within(f"layers.{index}", f"layers.{index}"), layer=index)

    def of_mlp(self) -> Self:
        return replace(self, kind="mlps")

    def tensor(self, name: str) -> str:
        return f"{self.module}.{name}"

    def floats(self, name: str, *shape: int) -> Floats:
        return self.weights.floats(self.tensor(name), *shape)

    def gain(self, norm: Norm, size: int) -> Floats:
        return self.weights.factors(self.tensor(f"{norm.module}.weight"), size, norm.offset)

    def dense(self, module: str, n: int, k: int, bias: bool = False) -> Floats:
        """A matrix that is not to be rounded."""
        return self.weights.dense(self.tensor(module), n, k, bias)

    def matrix(self, module: str, n: int, k: int, bias: bool = False) -> Matrix:
        return self.weights.matrix(self.tensor(module), n, k, bias)

    def input_matrix(self, module: str, n: int, bias: bool = False) -> Matrix:
        """One that multiplies the block's input."""
        return self.matrix(module, n, self.hidden_size, bias)

    def constant(self, name: str, values: Floats, is_added: bool = False) -> str:
        return self.graph.floats(f"{self.name}/{name}", values, is_added)

    def f32_constant(self, name: str, values: Floats) -> str:
        return self.graph.weight(f"{self.name}/{name}", values)

    def op(self, op: str, *inputs: str, outputs: Sequence[str] | None = None, **attributes: Any) -> str:
        return self.graph.node(op, self._node_name(op), inputs, outputs, **attributes)

    def stateful_op(self, op: str, inputs: Sequence[str], presents: Sequence[str], **attributes: Any) -> str:
        return self.op(op, *inputs, outputs=[f"{self._node_name(op)}/output_0", *presents], **attributes)

    def _node_name(self, op: str) -> str:
        return self.graph.free_name(f"{self.name}/{op.rpartition('.')[2]}")

    def linear(self, name: str, x: str, matrix: Matrix) -> str:
        own = self.within(name)
        bias = "" if matrix.bias is None else own.constant("bias", matrix.bias, is_added=True)
        return own.multiply(x, self.shared.rounder.store(self.graph, own.name, matrix, self.kind, x), bias)

    def multiply(self, x: str, matrix: Operands, bias: str = "") -> str:
        return self.op("com.microsoft.MatMulNBits", x, *matrix.inputs, "", bias, **matrix.attributes)  # No g_idx.

    def linears(self, name: str, x: str, matrices: Sequence[Matrix]) -> list[str]:
        """As one product, which is then split."""
        return self.split(self.linear(name, x, joined(matrices)), [matrix.shape[0] for matrix in matrices])

    def float_linear(self, name: str, x: str, weights: Floats) -> str:
        own = self.within(name)
        return own.op("MatMul", x, own.constant("weight", weights.T))

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        parts = [f"{self._node_name('Split')}/output_{index}" for index in range(len(sizes))]
        self.op("Split", x, self.graph.constant(list(sizes), np.int64), outputs=parts, axis=-1)
        return parts

    def reshaped(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.graph.constant(list(shape), np.int64))

    def as_channels(self, x: str, *shape: int) -> str:
        """Reshapes each token's values."""
        return self.reshaped(x, 0, 0, *shape)

    def scaled(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.op("Mul", x, self.graph.number(factor))

    def silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def rms_norm(self, x: str, gain: Floats, epsilon: float, size: int | None = None) -> str:
        """Normalizes each `len(gain)` of a token's `size` channels on their own."""
        if size and size != len(gain):
            spans = self.as_channels(x, size // len(gain), len(gain))
            return self.as_channels(self.rms_norm(spans, gain, epsilon), size)
        weight = self.constant("weight", gain)
        x = self.op("SimplifiedLayerNormalization", x, weight, epsilon=epsilon, axis=-1, stash_type=1)
        self.shared.rounder.note_norm(x, gain)
        return x

    def norm_of_sum(self, x: str, y: str, gain: Floats, epsilon: float, keeps_sum: bool = False) -> tuple[str, str]:
        """The result, and the sum if that is kept."""
        op, total = "com.microsoft.SkipSimplifiedLayerNormalization", f"{self.name}/sum" if keeps_sum else ""
        others = ["", "", total] if keeps_sum else []
        x = self.stateful_op(op, [x, y, self.constant("weight", gain)], others, epsilon=epsilon)
        self.shared.rounder.note_norm(x, gain)
        return x, total

    def state(self, kind: str, *shape: int) -> tuple[str, str]:
        """The input and the output that carry this layer's `conv` or `recurrent` state."""
        past, present = (name % self.layer for name in STATE_NAMES[kind])
        element_type = TensorProto.FLOAT if kind == "recurrent" else self.graph.element_type
        self.graph.input(past, element_type, ["batch_size", *shape])
        self.graph.output(present, element_type, ["batch_size", *shape])
        return past, present

    def caches(self, kv_heads: int, size: int) -> tuple[list[str], list[str]]:
        """The inputs, then the outputs, that carry this layer's keys and values."""
        graph, names = self.graph, cache_names(self.layer)
        for past, present in names:
            graph.input(past, graph.element_type, ["batch_size", kv_heads, "past_sequence_length", size])
            graph.output(present, graph.element_type, ["batch_size", kv_heads, "total_sequence_length", size])
        return [past for past, _ in names], [present for _, present in names]
