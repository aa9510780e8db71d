"""Dense Qwen3."""

from dataclasses import replace

from ..architecture import Decoder
from ..config import Config
from . import common
from .common import FULL, SLIDING
from .family import Family


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    attention = common.attention(config, qk_norms=common.qk_norms(config), **common.biases(config))
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    first = config.count_or_zero("max_window_layers")
    default = [SLIDING if slides and index >= first else FULL for index in range(common.layer_count(config))]
    kinds = common.layer_types(config, (SLIDING, FULL) if slides else (FULL,), default)
    mixers = [replace(attention, window=common.window(config)) if kind == SLIDING else attention for kind in kinds]
    return common.decoder(config, "qwen3", [common.layer(config, mixer, common.dense_mlp(config)) for mixer in mixers])


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=151936, hidden_size=4096, intermediate_size=22016, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=32, head_dim=128, max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=1e4,
    sliding_window=4096, max_window_layers=28,
))
