"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention without positions, experts or an MLP."""

from collections.abc import Callable
from dataclasses import replace

from ..architecture import Block, Decoder, Norm, Residual
from ..blocks.mixture import Bottleneck, Experts, Mixture
from ..blocks.mlp import Mlp
from ..blocks.recurrent import Mamba2
from ..config import Config
from . import common
from .common import FULL, LINEAR
from .family import Family

_LETTERS = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
# transformers lets the first of each pair win.
_ALIASES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_ALIASES |= {"mamba_dt_limit": "time_step_limit", "layer_types": "layers_block_type"}


def describe(config: Config) -> Decoder:
    config = config.with_aliases(_ALIASES)
    config.choice("mlp_hidden_act", ("relu2",))
    config.require("sliding_window", None)
    pattern = [_LETTERS.get(letter, letter) for letter in str(config.values["hybrid_override_pattern"])]
    stated = config.values.get("layers_block_type")
    config = replace(
        config, values=config.values | {"num_hidden_layers": len(stated if isinstance(stated, list) else pattern)}
    )
    readers: dict[str, Callable[[Config], Block]] = {LINEAR: _mamba, FULL: _attention, "moe": _mixture, "mlp": _mlp}
    kinds = common.layer_types(config, list(readers), pattern, "layers_block_type")
    epsilon = config.number("layer_norm_epsilon")
    layers = [[Residual(Norm("norm", epsilon), readers[kind](config))] for kind in kinds]
    ends = {"final_norm": Norm("norm_f", epsilon), "embedding": "model.embeddings.weight"}
    return common.decoder(config, "decoder", layers, **ends)


def _attention(config: Config) -> Block:
    config.require("attention_bias", False)
    return common.attention(config, rotates=False, module="mixer")


def _mamba(config: Config) -> Block:
    common.require_silu(config, "mamba_hidden_act")
    common.require_free_time_step(config)
    groups = config.count("n_groups")
    return Mamba2(
        "mixer",
        config.count("mamba_num_heads", multiple_of=groups),
        config.count("mamba_head_dim"),
        groups,
        config.count("ssm_state_size"),
        common.taps(config, "conv_kernel"),
        config.number("layer_norm_epsilon"),
        conv_bias=config.flag("use_conv_bias"),
        bias=config.flag("use_bias"),
    )


def _mlp(config: Config, module: str = "mixer", key: str = "intermediate_size") -> Mlp:
    return Mlp(module, common.width(config, key), "relu2", bias=config.flag("mlp_bias"))


def _mixture(config: Config) -> Block:
    config.require("n_shared_experts", 1)
    bottleneck, modules = None, ("fc1_latent_proj", "fc2_latent_proj")
    if config.has("moe_latent_size"):
        bottleneck = Bottleneck(common.width(config, "moe_latent_size"), modules, config.flag("mlp_bias"))
    return Mixture(
        "mixer",
        common.group_router(config),
        Experts(common.width(config, "moe_intermediate_size"), "relu2"),
        config.number("routed_scaling_factor"),
        shared=_mlp(config, "mixer.shared_experts", "moe_shared_expert_intermediate_size"),
        bottleneck=bottleneck,
    )


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=131072, hidden_size=4096, intermediate_size=21504, hybrid_override_pattern="ME*-",
        num_attention_heads=32, num_key_value_heads=8, head_dim=128, max_position_embeddings=4096,
        mlp_hidden_act="relu2", ssm_state_size=128, mamba_num_heads=128, mamba_head_dim=64, n_groups=8, conv_kernel=4,
        use_conv_bias=True, n_routed_experts=8, moe_intermediate_size=7688, moe_shared_expert_intermediate_size=7688,
        num_experts_per_tok=2, routed_scaling_factor=1, n_group=1, topk_group=1, norm_topk_prob=True,
        layer_norm_epsilon=1e-5, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    ),
    renames={r"^backbone\.": "model."},
    skipped=("mtp.",),
)
