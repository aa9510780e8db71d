"""Latent attention, which caches one short vector for each token in place of all heads' keys and values."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from ..architecture import Norm
from ..matrix import in_each_head
from ..quantized import Floats
from ..rotary import Rotary
from ..scope import Scope
from .attention import Attention

# transformers gives these norms its default epsilon, whatever the config says.
_QUERY_NORM, _LATENT_NORM = Norm("q_a_layernorm", 1e-6), Norm("kv_a_layernorm", 1e-6)


@dataclass(frozen=True)
class LatentAttention:
    """The matrices that would expand the latent vector are applied to the queries and to the result instead."""

    heads: int
    query_rank: int | None
    latent_size: int
    plain_size: int  # Of the part of a query head that does not rotate.
    value_size: int
    scale: float
    rotary: Rotary
    bias: bool

    def build(self, scope: Scope, x: str) -> str:
        scope, heads, latent_size = scope.within("attn", "self_attn"), self.heads, self.latent_size
        rope_size = 2 * len(self.rotary.frequencies)
        query, rope_key, latent = self._projections(scope, x, rope_size)
        expansion = scope.dense("kv_b_proj", heads * (self.plain_size + self.value_size), latent_size)
        to_keys, to_values = np.split(expansion.reshape(heads, -1, latent_size), [self.plain_size], axis=1)

        sizes = [rope_size, self.plain_size]
        rope, plain = scope.split(scope.as_channels(query, heads, sum(sizes)), sizes)
        query = scope.op("Concat", rope, _by_head(scope.within("to_latent"), plain, to_keys), axis=-1)
        key = scope.op("Concat", rope_key, _normalized(scope, latent, _LATENT_NORM, latent_size), axis=-1)
        size = rope_size + latent_size
        attention = Attention(heads, 1, size, self.scale, self.rotary)
        x = attention.attend(scope, [scope.as_channels(query, heads * size), key, key])

        _, x = scope.split(scope.as_channels(x, heads, size), [rope_size, latent_size])
        x = _by_head(scope.within("to_values"), x, to_values.transpose(0, 2, 1))
        out = scope.matrix("o_proj", scope.hidden_size, heads * self.value_size, self.bias)
        return scope.linear("o_proj", scope.as_channels(x, heads * self.value_size), out)

    def _projections(self, scope: Scope, x: str, rope_size: int) -> list[str]:
        """The queries, with each head's rotating part first; the key's rotating part; and the latent vector."""
        size = self.heads * (self.plain_size + rope_size)
        kv = scope.input_matrix("kv_a_proj_with_mqa", self.latent_size + rope_size, self.bias)
        rank = self.query_rank
        query = scope.matrix("q_b_proj", size, rank) if rank else scope.input_matrix("q_proj", size)
        rope = np.arange(rope_size) if self.rotary.order is None else self.rotary.order
        query = query.rows(in_each_head(np.r_[self.plain_size + rope, : self.plain_size], self.heads))
        first = scope.input_matrix("q_a_proj", rank, self.bias) if rank else query
        found = scope.linears("qkv_proj", x, [first, kv.rows(self.latent_size + rope), kv.part(0, self.latent_size)])
        if rank:
            found[0] = scope.linear("q_b_proj", _normalized(scope, found[0], _QUERY_NORM, rank), query)
        return found


def _normalized(scope: Scope, x: str, norm: Norm, size: int) -> str:
    return scope.within(norm.module).rms_norm(x, scope.gain(norm, size), norm.epsilon)


def _by_head(scope: Scope, x: str, matrices: Floats) -> str:
    equation = "bthk,hkn->bthn"
    if scope.graph.element_type != TensorProto.BFLOAT16:
        return scope.op("Einsum", x, scope.constant("weight", matrices), equation=equation)
    x = scope.op("Cast", x, to=TensorProto.FLOAT)  # Einsum takes no bf16.
    x = scope.op("Einsum", x, scope.f32_constant("weight", matrices), equation=equation)
    return scope.op("Cast", x, to=TensorProto.BFLOAT16)
