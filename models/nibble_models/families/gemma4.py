"""Gemma 4: norms on both sides of every block, two kinds of attention, and a dense MLP beside any experts."""

from dataclasses import dataclass, replace

import numpy as np

from ..architecture import Decoder, Norm
from ..blocks.attention import Attention
from ..blocks.mixture import Experts
from ..blocks.mlp import Mlp
from ..blocks.routers import Router
from ..config import Config
from ..errors import ModelError
from ..matrix import Matrix
from ..quantized import Floats
from ..scope import Scope
from ..stream import Stream
from . import common
from .common import FULL, SLIDING
from .family import TEXT_OF_MULTIMODAL, Family


class _Experts(Experts):
    def read(self, scope: Scope, count: int, size: int) -> tuple[list[Matrix], list[Matrix]]:
        first, second = super().read(scope, count, size)
        factors = scope.weights.factors(scope.tensor("router.per_expert_scale"), count)
        return first, [matrix.scaled(factor) for matrix, factor in zip(second, factors, strict=True)]


@dataclass(frozen=True)
class _Layer:
    """The norms that end a block take the stream's scale into their gains, so that no large value is ever in f16."""

    block: Attention
    mlp: Mlp
    mixture: tuple[Router, Experts] | None
    epsilon: float

    def update(self, scope: Scope, stream: Stream) -> None:
        x = self.block.build(scope, self._read(scope, "input_layernorm", stream))
        stream.add_scaled(scope, self._norm(scope, "post_attention_layernorm", x, stream.scale))
        if self.mixture:
            x = self._beside_experts(scope, stream, *self.mixture)
        else:
            x = self.mlp.build(scope, self._read(scope, "pre_feedforward_layernorm", stream))
            x = self._norm(scope, "post_feedforward_layernorm", x, stream.scale)
        stream.add_scaled(scope, x, float(scope.weights.factors(scope.tensor("layer_scalar"), 1)[0]))

    def _beside_experts(self, scope: Scope, stream: Stream, router: Router, experts: Experts) -> str:
        own, hidden = scope.within("moe"), scope.hidden_size
        inputs = [self._read(scope, f"pre_feedforward_layernorm{suffix}", stream) for suffix in ("", "_2")]
        gain = scope.weights.factors(scope.tensor("router.scale"), hidden) * np.float32(hidden**-0.5)
        routing = router.route(own, stream.normalized(scope.within("router_norm"), gain, self.epsilon))
        dense = self._norm(scope, "post_feedforward_layernorm_1", self.mlp.build(scope, inputs[0]))
        routed = experts.build(own, inputs[1], hidden, router, routing)
        routed = self._norm(scope, "post_feedforward_layernorm_2", routed)
        last = "post_feedforward_layernorm"
        return scope.within(last).norm_of_sum(dense, routed, self._gain(scope, last, stream.scale), self.epsilon)[0]

    def _gain(self, scope: Scope, module: str, factor: float = 1.0) -> Floats:
        return scope.gain(Norm(module, self.epsilon), scope.hidden_size) * np.float32(factor)

    def _norm(self, scope: Scope, module: str, x: str, factor: float = 1.0) -> str:
        return scope.within(module).rms_norm(x, self._gain(scope, module, factor), self.epsilon)

    def _read(self, scope: Scope, module: str, stream: Stream) -> str:
        return stream.normalized(scope.within(module), self._gain(scope, module), self.epsilon)


def describe(config: Config) -> Decoder:
    config.choice("hidden_activation", ("gelu_pytorch_tanh",))
    config.require("hidden_size_per_layer_input", 0)
    config.require("num_kv_shared_layers", 0)
    config.require("use_bidirectional_attention", "vision")  # Which leaves text causal.
    default = [SLIDING if (index + 1) % 6 else FULL for index in range(common.layer_count(config))]
    kinds = [*common.layer_types(config, (SLIDING, FULL), default)[:-1], FULL]  # transformers forces the last.
    mixture = None
    if config.flag("enable_moe_block"):
        router = Router(*common.choice_of(config, "num_experts", chosen_key="top_k_experts"), module="router.proj")
        mixture = router, _Experts(common.width(config, "moe_intermediate_size"), "geglu")
    mlp, epsilon = common.dense_mlp(config, activation="geglu"), config.number("rms_norm_eps")
    layers = {kind: _Layer(_attention(config, kind, kinds), mlp, mixture, epsilon) for kind in set(kinds)}
    return common.decoder(
        replace(config, values=config.values | {"per_layer_config": {}}),
        "gemma4_text",
        [[layers[kind]] for kind in kinds],
        has_experts=mixture is not None,
        embedding_scale=config.count("hidden_size") ** 0.5,
        logits_cap=config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None,
    )


def _attention(config: Config, kind: str, kinds: list[str]) -> Attention:
    rope = {"rope_parameters": config.section("rope_parameters").section(kind).values, "rope_scaling": None}
    return common.attention(
        replace(config, values=config.values | _own_sizes(config, kind, kinds) | rope),
        scale=1.0,
        window=common.window(config) if kind == SLIDING else None,
        qk_norms=common.qk_norms(config),
        value_epsilon=config.number("rms_norm_eps"),
        key_is_value=kind == FULL and config.flag("attention_k_eq_v"),
        **common.biases(config),
    )


def _own_sizes(config: Config, kind: str, kinds: list[str]) -> dict[str, object]:
    """transformers saves them by layer. Published configs have keys for the layers with full attention."""
    if "per_layer_config" not in config.values:
        has_heads = config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads")
        heads = {"num_key_value_heads": config.count("num_global_key_value_heads")} if has_heads else {}
        return {"head_dim": config.count("global_head_dim"), **heads} if kind == FULL else {}
    stated = config.with_defaults(per_layer_config={}).section("per_layer_config")
    by_layer = {key.lstrip("0") or "0": stated.section(key).values for key in stated.values}
    first, *others = (by_layer.get(str(index), {}) for index, each in enumerate(kinds) if each == kind)
    if any(other != first for other in others) or first.keys() - {"head_dim", "num_key_value_heads"}:
        raise ModelError(f"{config.path}: per_layer_config may only give all {kind} layers other heads")
    return first


# fmt: off
FAMILY = Family(
    describe,
    dict(
        vocab_size=262144, hidden_size=2304, intermediate_size=9216, num_hidden_layers=30, num_attention_heads=8,
        num_key_value_heads=4, head_dim=256, global_head_dim=512, hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131072, rms_norm_eps=1e-6, tie_word_embeddings=True, sliding_window=512,
        hidden_size_per_layer_input=256, pad_token_id=0, eos_token_id=1, bos_token_id=2,
        rope_parameters={
            SLIDING: dict(rope_type="default", rope_theta=1e4),
            FULL: dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6),
        },
    ),
    renames=TEXT_OF_MULTIMODAL,
    skipped=("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."),
)
