"""Grouped-query attention."""

from dataclasses import dataclass, replace

import numpy as np

from ..architecture import Norm
from ..matrix import Matrix, by_group, in_each_head, joined
from ..rotary import Rotary
from ..scope import Scope


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    module: str = "self_attn"
    out_module: str = "o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    window: int | None = None  # How many positions a token sees, its own included.
    qk_norms: tuple[Norm, Norm] | None = None
    norms_span_heads: bool = False  # One norm takes all of a token's queries, and one all its keys.
    value_epsilon: float | None = None  # Of a norm of each value head, which has no gain.
    key_is_value: bool = False  # There is no v_proj: values are the keys before their norm and their rotation.
    qkv_limit: float | None = None
    has_sinks: bool = False
    has_gate: bool = False  # Each head's rows of q_proj are followed by those of a sigmoid gate on its output.

    def build(self, scope: Scope, x: str) -> str:
        scope, size = scope.within("attn", self.module), self.heads * self.head_size
        matrices = self._projections(scope)
        if self.qk_norms or self.value_epsilon or self.key_is_value or self.has_gate:
            query, key, *others = scope.linears("qkv_proj", x, matrices)
            qkv = self._normalized(scope, query, key, key if self.key_is_value else others.pop(0))
        else:
            qkv, others = [scope.linear("qkv_proj", x, joined(matrices)), "", ""], []
        if self.qkv_limit is not None:
            bounds = [scope.graph.number(sign * self.qkv_limit) for sign in (-1, 1)]
            qkv = [part and scope.op("Clip", part, *bounds) for part in qkv]
        x = self.attend(scope, qkv)
        if self.has_gate:
            x = scope.op("Mul", x, scope.op("Sigmoid", *others))
        out = scope.matrix(self.out_module, scope.hidden_size, size, self.out_bias)
        if self.key_is_value and self.rotary and self.rotary.order is not None:
            out = out.columns(in_each_head(self.rotary.order, self.heads))
        return scope.linear("o_proj", x, out)

    def attend(self, scope: Scope, qkv: list[str]) -> str:
        """Queries, keys and values may be packed in the first."""
        pasts, presents = scope.caches(self.kv_heads, self.head_size)
        tables = _tables(scope, self.rotary) if self.rotary else ["", ""]
        sinks = scope.constant("sinks", scope.floats("sinks", self.heads), is_added=True) if self.has_sinks else ""
        return scope.stateful_op(
            "com.microsoft.GroupQueryAttention",
            [*qkv, *pasts, *scope.shared.lengths, *tables, "", "", sinks],  # The gaps are positions and a bias.
            presents,
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            scale=self.scale,
            local_window_size=self.window or -1,
            softcap=0.0,
            do_rotary=int(self.rotary is not None),
            rotary_interleaved=0,
        )

    def _projections(self, scope: Scope) -> list[Matrix]:
        """Of queries, keys, any values and any gate."""
        size, kv_size = self.heads * self.head_size, self.kv_heads * self.head_size
        query, gate = scope.input_matrix("q_proj", size * (1 + self.has_gate), self.qkv_bias), []
        if self.has_gate:
            query, *gate = map(query.rows, by_group(self.heads, [self.head_size] * 2))
        key = scope.input_matrix("k_proj", kv_size, self.qkv_bias)
        value = [] if self.key_is_value else [scope.input_matrix("v_proj", kv_size, self.qkv_bias)]
        if self.rotary and (order := self.rotary.order) is not None:
            query, key = query.rows(in_each_head(order, self.heads)), key.rows(in_each_head(order, self.kv_heads))
        return [query, key, *value, *gate]

    def _normalized(self, scope: Scope, query: str, key: str, value: str) -> list[str]:
        parts = [query, key, value]
        for index, norm in enumerate(self.qk_norms or ()):
            size = (self.heads, self.kv_heads)[index] * self.head_size
            gain = scope.gain(norm, size if self.norms_span_heads else self.head_size)
            if self.rotary and self.rotary.order is not None:
                gain = gain[in_each_head(self.rotary.order, len(gain) // self.head_size)]
            parts[index] = scope.within(f"{'qk'[index]}_norm").rms_norm(parts[index], gain, norm.epsilon, size)
        if self.value_epsilon:
            ones, size = np.ones(self.head_size, np.float32), self.kv_heads * self.head_size
            parts[2] = scope.within("v_norm").rms_norm(value, ones, self.value_epsilon, size)
        return parts


def _tables(scope: Scope, rotary: Rotary) -> list[str]:
    """The cosines and the sines. ONNX Runtime computes them as it loads the graph, which saves up to 200 MB on disk."""
    tables = scope.shared.tables
    if rotary not in tables:
        scope, (coarse, fine) = replace(scope, name=f"/model/rotary.{len(tables)}"), rotary.factors()
        first = scope.f32_constant("coarse", np.stack([coarse.real, coarse.imag]).astype(np.float32))
        tables[rotary] = []
        for name, parts in {"cos": [fine.real, -fine.imag], "sin": [fine.imag, fine.real]}.items():
            x = scope.op(
                "Einsum", first, scope.f32_constant(name, np.array(parts, np.float32)), equation="pcf,pnf->cnf"
            )
            x = scope.reshaped(scope.op("Cast", x, to=scope.graph.element_type), -1, len(rotary.frequencies))
            if rotary.positions % len(fine):
                x = scope.op("Slice", x, *(scope.graph.constant([end], np.int64) for end in (0, rotary.positions)))
            tables[rotary].append(x)
    return tables[rotary]
