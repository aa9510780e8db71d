"""gpt-oss: attention sinks, biases everywhere, a clamped SwiGLU, and experts in MXFP4."""

from dataclasses import dataclass, replace
from typing import Any

from ..architecture import Decoder
from ..blocks.mixture import Experts, Mixture
from ..blocks.routers import Router
from ..config import Config
from ..matrix import Matrix, alternated, joined
from ..scope import Scope
from . import common
from .common import FULL, SLIDING
from .family import Family


@dataclass(frozen=True, kw_only=True)
class _Experts(Experts):
    """`g * sigmoid(alpha * g) * (up + 1)`, with the gate `g` and `up` clamped at `limit` first."""

    alpha: float
    limit: float

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {
            "activation_alpha": self.alpha,
            "activation_beta": 1.0,
            "swiglu_limit": self.limit,
        }

    def read(self, scope: Scope, count: int, size: int) -> tuple[list[Matrix], list[Matrix]]:
        """Gate and up rows alternate already. Floats are stored as [inputs, outputs]."""
        own_bias, stacked_bias = (scope.tensor(f"experts.{name}") for name in ("0.down_proj.bias", "down_proj_bias"))
        if scope.weights.has(own_bias) and not scope.weights.has(stacked_bias):  # As llm-compressor saves them.
            gates, ups, downs = (
                [scope.matrix(f"experts.{index}.{module}", *shape, bias=True) for index in range(count)]
                for module, shape in zip(self.projections, [(self.width, size)] * 2 + [(size, self.width)], strict=True)
            )
            return [alternated(joined(pair)) for pair in zip(gates, ups, strict=True)], downs

        def projection(module: str, n: int, k: int) -> list[Matrix]:
            weights, name = scope.weights, scope.tensor(f"experts.{module}")
            biases = weights.floats(f"{name}_bias", count, n)
            if weights.has(f"{name}_blocks") or weights.has(f"{name}_scales"):
                matrices = weights.mxfp4(name, count, n, k)
            else:
                matrices = weights.stacked(name, count, n, k, transposed=True)
            return [replace(matrix, bias=bias) for matrix, bias in zip(matrices, biases, strict=True)]

        return projection("gate_up_proj", 2 * self.width, size), projection("down_proj", size, self.width)


def describe(config: Config) -> Decoder:
    attention = common.attention(config, has_sinks=True, **common.biases(config))
    router = Router(*common.choice_of(config, "num_experts", "num_local_experts"), module="router", bias=True)
    width = common.width(config, "intermediate_size")
    mixture = Mixture(
        "mlp", router, _Experts(width, alpha=config.number("swiglu_alpha"), limit=config.number("swiglu_limit"))
    )
    default = [FULL if index % 2 else SLIDING for index in range(common.layer_count(config))]
    windows = [
        common.window(config) if kind == SLIDING else None
        for kind in common.layer_types(config, (SLIDING, FULL), default)
    ]
    return common.decoder(
        config, "gptoss", [common.layer(config, replace(attention, window=x), mixture) for x in windows]
    )


# fmt: off
FAMILY = Family(describe, dict(
    vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=36, num_attention_heads=64,
    num_key_value_heads=8, head_dim=64, num_local_experts=128, num_experts_per_tok=4,
    max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=15e4, sliding_window=128, attention_bias=True,
    swiglu_alpha=1.702, swiglu_limit=7,
    rope_parameters=dict(rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096),
))
