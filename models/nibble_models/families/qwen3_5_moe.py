"""Qwen3.5's and Qwen3.6's mixtures: Qwen3-Next with other projections. For text, their three-axis rotary is plain."""

from ..architecture import Decoder
from ..blocks.routers import Router
from ..config import Config
from . import common, qwen2_moe, qwen3_next
from .family import TEXT_OF_MULTIMODAL, Family


def describe(config: Config) -> Decoder:
    config.require("mlp_only_layers", [])
    config.require("norm_topk_prob", True)
    mixture = qwen2_moe.mixture(config, Router(*common.choice_of(config, "num_experts")))
    return qwen3_next.hybrid(config, [mixture] * common.layer_count(config), grouped_by_key_head=False)


FAMILY = Family(
    describe,
    qwen3_next.FAMILY.defaults | dict(vocab_size=248320, num_hidden_layers=40, num_experts=256, num_experts_per_tok=8),
    renames=TEXT_OF_MULTIMODAL,
    skipped=("model.visual.", "mtp."),
)
