"""Finds a decoder's weights under the names that checkpoints give them, and quantizes those that are floats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .architecture import Attention, Experts, Linear, Mixture, Settings
from .checkpoint import Checkpoint
from .errors import ModelError
from .mxfp4 import read_mxfp4
from .packed import Packing
from .packed_matrix import read_packed
from .quantize import quantize
from .quantized import Floats, Quantized, joined

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head"
# The names under a layer. transformers 5 reads and can write a second spelling of most.
_ROUTERS = (
    "mlp.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router.layer",
    "block_sparse_moe.router",
)
# The names under a router's parent, `mlp` or `block_sparse_moe`.
_STACKED_EXPERTS = (("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj"))
_SEPARATE_EXPERTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Weights:
    """Reads on demand, and keeps nothing."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, packing: Packing | None, bits: int) -> None:
        self.settings = settings
        self._checkpoint = checkpoint
        self._packing = packing
        self._bits = bits
        self._require_sizes()
        self._shared_table = self._find_shared_table()

    def _require_sizes(self) -> None:
        """From the headers alone, those that nothing else would check before a long wait or a large allocation."""
        s, checkpoint = self.settings, self._checkpoint
        gains = [f"model.layers.{index}.input_layernorm.weight" for index in (s.layers - 1, s.layers)]
        if gains[0] not in checkpoint:
            raise ModelError(f"num_hidden_layers is {s.layers} in config.json, but tensor {gains[0]} is missing")
        if gains[1] in checkpoint:
            raise ModelError(f"num_hidden_layers is {s.layers} in config.json, so the export would drop {gains[1]}")
        for table in (_EMBEDDING, f"{_HEAD}.weight"):
            if table in checkpoint:
                checkpoint.require_shape(table, s.vocab_size, s.hidden_size)
        queries = "model.layers.0.self_attn.q_proj"
        if f"{queries}.scales" in checkpoint:
            checkpoint.require_shape(f"{queries}.scales", *checkpoint.shape(f"{queries}.scales")[:1], s.qkv_sizes[0])
        else:
            checkpoint.require_shape(f"{queries}.weight", s.qkv_sizes[0], s.hidden_size)

    def _find_shared_table(self) -> str | None:
        """The tensor that is both the embedding and the head. As in transformers, two that differ are not tied."""
        if not self.settings.tied_embedding or f"{_HEAD}.qweight" in self._checkpoint:
            return None
        names = [name for name in (_EMBEDDING, f"{_HEAD}.weight") if name in self._checkpoint] or [_EMBEDDING]
        return names[0] if len(names) == 1 or np.array_equal(self._table(names[0]), self._table(names[1])) else None

    def head(self) -> Quantized:
        if self._shared_table is None:
            return self._matrix(_HEAD, self.settings.vocab_size, self.settings.hidden_size, gain=self.final_norm())
        return quantize(self._table(self._shared_table), self._bits, self.final_norm())

    def embedding(self) -> NDArray[Any] | None:
        return None if self._shared_table else self._table(_EMBEDDING)

    def final_norm(self) -> Floats:
        return self._checkpoint.take("model.norm.weight", self.settings.hidden_size)

    def attention(self, index: int) -> Attention:
        s, take, layer = self.settings, self._checkpoint.take, f"model.layers.{index}"
        name = f"{layer}.self_attn"
        norm = take(f"{layer}.input_layernorm.weight", s.hidden_size)
        sizes = {f"{name}.{x}_proj": n for x, n in zip("qkv", s.qkv_sizes, strict=True)}
        qkv = Linear(
            joined([self._matrix(module, n, s.hidden_size, s.attention_bias, norm) for module, n in sizes.items()]),
            np.concatenate([take(f"{module}.bias", n) for module, n in sizes.items()]) if s.attention_bias else None,
        )
        out = Linear(
            self._matrix(f"{name}.o_proj", s.hidden_size, s.qkv_sizes[0], s.attention_bias),
            take(f"{name}.o_proj.bias", s.hidden_size) if s.attention_bias else None,
        )
        q_span, k_span = (s.head_size, s.head_size) if s.qk_norm == "head" else s.qkv_sizes[:2]
        gains = (take(f"{name}.q_norm.weight", q_span), take(f"{name}.k_norm.weight", k_span)) if s.qk_norm else None
        return Attention(norm, qkv, out, gains, take(f"{name}.sinks", s.heads) if s.attention_sinks else None)

    def mixture(self, index: int) -> Mixture:
        """Call it after `attention`: it ends the layer."""
        s, take, layer = self.settings, self._checkpoint.take, f"model.layers.{index}"
        norm = take(f"{layer}.post_attention_layernorm.weight", s.hidden_size)
        found = next((name for name in _ROUTERS if self._has_matrix(f"{layer}.{name}")), None)
        if found is None:
            raise ModelError(f"the router of {layer} is missing: it has none of {', '.join(_ROUTERS)}")
        module, parent = f"{layer}.{found}", f"{layer}.{found.partition('.')[0]}"
        if f"{module}.qweight" in self._checkpoint:
            router = self._matrix(module, s.experts, s.hidden_size, s.moe_bias).dequantize()
        else:
            router = take(f"{module}.weight", s.experts, s.hidden_size)
        bias = take(f"{module}.bias", s.experts) if s.moe_bias else None
        gate_up, down = self._gpt_oss_experts(parent) if s.moe_bias else self._experts(parent)
        self._checkpoint.require_all_used(f"{layer}.")  # Now, rather than after all the other layers.
        return Mixture(norm, router, bias, gate_up, down)

    def _experts(self, parent: str) -> tuple[Experts, Experts]:
        for gate_up, down in _STACKED_EXPERTS:
            if f"{parent}.{gate_up}" in self._checkpoint or f"{parent}.{down}" in self._checkpoint:
                return self._stacked_experts(f"{parent}.{gate_up}", f"{parent}.{down}")
        s, hidden, width = self.settings, self.settings.hidden_size, self.settings.expert_width
        spellings = (names for names in _SEPARATE_EXPERTS for x in names if self._has_matrix(f"{parent}.experts.0.{x}"))
        *halves, down = next(spellings, _SEPARATE_EXPERTS[0])
        experts = [f"{parent}.experts.{index}" for index in range(s.experts)]
        gate_ups = [joined([self._matrix(f"{e}.{x}", width, hidden) for x in halves], alternate=True) for e in experts]
        return Experts(gate_ups), Experts([self._matrix(f"{e}.{down}", hidden, width) for e in experts])

    def _stacked_experts(self, gate_up: str, down: str) -> tuple[Experts, Experts]:
        s, take = self.settings, self._checkpoint.take_as_stored
        # An expert has all of its gate rows, then all of its up rows.
        gate_ups = [
            joined([quantize(half, self._bits) for half in np.split(expert, 2)], alternate=True)
            for expert in take(gate_up, s.experts, 2 * s.expert_width, s.hidden_size)
        ]
        downs = [quantize(expert, self._bits) for expert in take(down, s.experts, s.hidden_size, s.expert_width)]
        return Experts(gate_ups), Experts(downs)

    def _gpt_oss_experts(self, parent: str) -> tuple[Experts, Experts]:
        """Gate and up rows alternate already. Floats are stored as [inputs, outputs]."""
        s, checkpoint = self.settings, self._checkpoint

        def projection(name: str, n: int, k: int) -> Experts:
            bias = checkpoint.take(f"{name}_bias", s.experts, n)
            if f"{name}_blocks" in checkpoint or f"{name}_scales" in checkpoint:
                return Experts(read_mxfp4(checkpoint, name, s.experts, n, k), bias)
            return Experts([quantize(x.T, self._bits) for x in checkpoint.take_as_stored(name, s.experts, k, n)], bias)

        gate_up = projection(f"{parent}.experts.gate_up_proj", 2 * s.expert_width, s.hidden_size)
        return gate_up, projection(f"{parent}.experts.down_proj", s.hidden_size, s.expert_width)

    def _has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self._checkpoint or f"{module}.qweight" in self._checkpoint

    def _matrix(self, module: str, n: int, k: int, biased: bool = False, gain: Floats | None = None) -> Quantized:
        """`gain` is that of the norm before the matrix, as an estimate of its inputs' sizes.

        Experts are given none: in Granite their largest inputs often have the smallest gains.
        """
        checkpoint = self._checkpoint
        if f"{module}.qweight" not in checkpoint and f"{module}.scales" not in checkpoint:
            return quantize(checkpoint.take_as_stored(f"{module}.weight", n, k), self._bits, gain)
        if self._packing is None:
            raise ModelError(f"{module} is quantized, but config.json has no quantization_config that says how")
        # AutoGPTQ saves a bias of zeros for a module that has none.
        if not biased and f"{module}.bias" in checkpoint and checkpoint.take(f"{module}.bias", n).any():
            raise ModelError(f"tensor {module}.bias is not zero, but the architecture has no such bias")
        return read_packed(checkpoint, self._packing, module, n, k)

    def _table(self, name: str) -> NDArray[Any]:
        return self._checkpoint.take_as_stored(name, self.settings.vocab_size, self.settings.hidden_size)
