"""Reads Granite-MoE checkpoints (`model_type` granitemoe)."""

import numpy as np

from .architecture import Floats, Layer, Settings
from .checkpoint import Checkpoint
from .config import Config
from .errors import ModelError
from .quantize import BLOCK_SIZE

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class GraniteMoe:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.settings = _settings(config)
        self._checkpoint = checkpoint
        self._tied = bool(config.values.get("tie_word_embeddings"))

    def head(self) -> Floats:
        if not self._tied:
            return self._table(_HEAD)
        table = self._table(_EMBEDDING)
        if _HEAD in self._checkpoint and not np.array_equal(self._table(_HEAD), table):
            raise ModelError(f"tensor {_HEAD} differs from {_EMBEDDING}, though config.json ties them")
        return table

    def embedding(self) -> Floats | None:
        return None if self._tied else self._table(_EMBEDDING)

    def layer(self, index: int) -> Layer:
        def take(name: str, *shape: int) -> Floats:
            return self._checkpoint.take(f"model.layers.{index}.{name}.weight", *shape)

        s = self.settings
        hidden, width = s.hidden_size, s.expert_width
        heads = {"q": s.heads, "k": s.kv_heads, "v": s.kv_heads}
        # The checkpoint has all of an expert's gate rows, then all of its up rows.
        halves = take("block_sparse_moe.input_linear", s.experts, 2 * width, hidden)
        return Layer(
            attention_norm=take("input_layernorm", hidden),
            qkv=np.concatenate([take(f"self_attn.{x}_proj", n * s.head_size, hidden) for x, n in heads.items()]),
            attention_out=take("self_attn.o_proj", hidden, hidden),
            moe_norm=take("post_attention_layernorm", hidden),
            router=take("block_sparse_moe.router.layer", s.experts, hidden),
            gate_up=halves.reshape(s.experts, 2, width, hidden).swapaxes(1, 2).reshape(halves.shape),
            down=take("block_sparse_moe.output_linear", s.experts, hidden, width),
        )

    def final_norm(self) -> Floats:
        return self._checkpoint.take("model.norm.weight", self.settings.hidden_size)

    def _table(self, name: str) -> Floats:
        return self._checkpoint.take(name, self.settings.vocab_size, self.settings.hidden_size)


def _settings(config: Config) -> Settings:
    config.require("hidden_act", "silu")
    config.require("attention_bias", False)
    kv_heads = config.count("num_key_value_heads")
    heads = config.count("num_attention_heads", multiple_of=kv_heads)
    # GroupQueryAttention's rotary embedding takes heads whose size is a multiple of 16.
    head_size = config.count("hidden_size", multiple_of=16 * heads) // heads
    experts, experts_per_token = config.count("num_local_experts"), config.count("num_experts_per_tok")
    if experts_per_token > experts:
        raise ModelError(f"{config.path}: num_experts_per_tok is {experts_per_token}, of only {experts} experts")
    return Settings(
        genai_type="granite",
        layers=config.count("num_hidden_layers"),
        hidden_size=config.count("hidden_size", multiple_of=BLOCK_SIZE),
        vocab_size=config.count("vocab_size"),
        context_length=config.count("max_position_embeddings"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        experts=experts,
        experts_per_token=experts_per_token,
        expert_width=config.count("intermediate_size", multiple_of=BLOCK_SIZE),
        norm_epsilon=config.number("rms_norm_eps"),
        rope_theta=_rope_theta(config),
        attention_scale=config.number("attention_multiplier"),
        embedding_scale=config.number("embedding_multiplier"),
        residual_scale=config.number("residual_multiplier"),
        logits_scale=1 / config.number("logits_scaling"),
    )


def _rope_theta(config: Config) -> float:
    config.require("rope_scaling", None)
    # transformers 5 moved the rotary settings into a section of their own.
    rope = config.section("rope_parameters") if "rope_parameters" in config.values else config
    rope.require("rope_type", "default")
    return rope.number("rope_theta")
