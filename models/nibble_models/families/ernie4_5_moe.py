"""ERNIE 4.5's mixtures: a softmax router with a bias on the choice, shared experts, and dense first layers."""

from dataclasses import replace

from ..architecture import Decoder
from ..blocks.mixture import Experts, Mixture
from ..blocks.mlp import Mlp
from ..blocks.routers import Router, Routing
from ..config import Config
from ..rotary import read_rotary
from ..scope import Scope
from . import common
from .family import Family


class _Router(Router):
    def choose(self, scope: Scope, logits: str) -> Routing:
        weights = scope.op("Softmax", scope.reshaped(logits, -1, self.experts), axis=-1)
        (bias,) = scope.floats("moe_statics.e_score_correction_bias", 1, self.experts)
        # Its mean changes no choice, and would use up the precision of 16 bits.
        return Routing(scope.op("Add", weights, scope.constant("bias", bias - bias.mean(), is_added=True)), weights)


def describe(config: Config) -> Decoder:
    common.require_silu(config)
    config = config.with_aliases({"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"})
    for key, value in {"use_bias": False, "moe_norm_min": 1e-12, "moe_gate_act": "softmax"}.items():
        config.require(key, value)
    attention = common.attention(config, rotates=False)
    attention = replace(attention, rotary=read_rotary(config, attention.head_size).interleaved())
    width, shared = common.width(config, "moe_intermediate_size"), config.count_or_zero("moe_num_shared_experts")
    router = _Router(*common.choice_of(config, "moe_num_experts", chosen_key="moe_k"))
    mixture = Mixture(
        "mlp", router, Experts(width), shared=Mlp("mlp.shared_experts", width * shared) if shared else None
    )
    count, interval = common.layer_count(config), config.count("moe_layer_interval")
    last = count if config.values["moe_layer_end_index"] == -1 else config.count_or_zero("moe_layer_end_index")
    first = config.count_or_zero("moe_layer_start_index")
    is_sparse = [first <= index <= last and (index + 1) % interval == 0 for index in range(count)]
    layers = [common.layer(config, attention, mixture if sparse else common.dense_mlp(config)) for sparse in is_sparse]
    return common.decoder(config, "ernie4_5", layers)


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=103424, hidden_size=2560, intermediate_size=12288, moe_intermediate_size=1536, num_hidden_layers=28,
        num_attention_heads=20, num_key_value_heads=4, max_position_embeddings=131072, rms_norm_eps=1e-5,
        rope_theta=5e5, tie_word_embeddings=True, moe_k=6, moe_num_experts=64, moe_num_shared_experts=2,
        moe_layer_start_index=1, moe_layer_end_index=-1, moe_layer_interval=1,
        pad_token_id=0, bos_token_id=1, eos_token_id=2,
    ),
    renames={r"\.gate\.moe_statics\.": ".moe_statics."},
    skipped=("model.mtp_",),
)
