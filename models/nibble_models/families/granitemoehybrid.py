"""Granite 4.0-H: Mamba-2 in most layers, and a shared MLP beside any experts."""

from dataclasses import replace

from ..architecture import Block, Decoder
from ..blocks.mlp import Mlp
from ..blocks.recurrent import Mamba2
from ..config import Config
from ..errors import ModelError
from . import common, granitemoe
from .common import FULL, LINEAR


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    config = config.with_aliases({"layers_block_type": "layer_types"}).with_defaults(position_embedding_type="nope")
    rotates = config.choice("position_embedding_type", ("nope", "rope")) == "rope"
    attention = common.attention(config, rotates, scale=config.number("attention_multiplier"), **common.biases(config))
    projections = "input_linear", "input_linear", "output_linear"
    shared = Mlp("shared_mlp", common.width(config, "shared_intermediate_size"), projections=projections)
    mlp: Block = (
        replace(granitemoe.mixture(config), shared=shared) if config.count_or_zero("num_local_experts") else shared
    )
    kinds = common.layer_types(config, (LINEAR, FULL), [LINEAR] * common.layer_count(config))
    factor = config.number("residual_multiplier")
    layers = [common.layer(config, attention if kind == FULL else _mamba(config), mlp, factor) for kind in kinds]
    return common.decoder(config, "granitemoehybrid", layers, **granitemoe.scales(config))


def _mamba(config: Config) -> Mamba2:
    common.require_free_time_step(config)
    groups, size = config.count("mamba_n_groups"), config.count("mamba_expand") * config.count("hidden_size")
    heads = config.count("mamba_n_heads", multiple_of=groups)
    if size % heads or config.values["mamba_d_head"] not in ("auto", size // heads):
        raise ModelError(f"{config.path}: mamba_n_heads times mamba_d_head must be mamba_expand times hidden_size")
    return Mamba2(
        "mamba",
        heads,
        size // heads,
        groups,
        config.count("mamba_d_state"),
        common.taps(config, "mamba_d_conv"),
        config.number("rms_norm_eps"),
        conv_bias=config.flag("mamba_conv_bias"),
        bias=config.flag("mamba_proj_bias"),
    )


# fmt: off
FAMILY = replace(granitemoe.FAMILY, describe=describe, defaults=granitemoe.FAMILY.defaults | dict(
    shared_intermediate_size=1024, mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256, mamba_d_head="auto",
    mamba_d_conv=4, mamba_expand=2, mamba_conv_bias=True,
))
