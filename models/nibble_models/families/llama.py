"""Llama, and the many dense models that have its layout."""

from ..architecture import Decoder
from ..config import Config
from . import common
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    config.require("rope_interleaved", False)
    mlp = common.dense_mlp(config, bias=config.flag("mlp_bias"))
    layer = common.layer(config, common.attention(config, **common.biases(config)), mlp)
    return common.decoder(config, "llama", [layer] * common.layer_count(config))


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32,
    max_position_embeddings=2048, rms_norm_eps=1e-6, rope_theta=1e4, bos_token_id=1, eos_token_id=2,
))
