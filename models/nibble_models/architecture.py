"""What the graph builder needs to know of a decoder, whichever family its checkpoint is from."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from .mxfp4 import Mxfp4
from .quantized import Floats, Quantized
from .rotary import Rotary


@dataclass(frozen=True)
class SwiGlu:
    """`g * sigmoid(alpha * g) * (up + beta)`, with the gate `g` and `up` clamped at `limit` first."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None


@dataclass(frozen=True)
class Settings:
    genai_type: str  # A model type that onnxruntime-genai knows.
    layers: int
    hidden_size: int
    vocab_size: int
    context_length: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    experts_per_token: int
    expert_width: int
    norm_epsilon: float
    rotary: Rotary
    tied_embedding: bool
    attention_scale: float
    attention_bias: bool
    attention_sinks: bool = False
    window: int | None = None  # How many positions a token sees, its own included.
    full_attention_layers: frozenset[int] = frozenset()  # Those that ignore the window.
    qk_norm: Literal["head", "whole"] | None = None  # What one RMS norm of queries or keys spans.
    qkv_limit: float | None = None
    normalize_routing: bool = True
    moe_bias: bool = False  # On the router and on the experts.
    activation: SwiGlu = SwiGlu()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_scale: float = 1.0

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size


@dataclass(frozen=True)
class Linear:
    matrix: Quantized
    bias: Floats | None = None


@dataclass(frozen=True)
class Attention:
    norm: Floats
    qkv: Linear  # Query rows, then key rows, then value rows.
    out: Linear
    qk_norms: tuple[Floats, Floats] | None
    sinks: Floats | None


@dataclass(frozen=True)
class Experts:
    """One projection of all experts."""

    matrices: list[Quantized] | list[Mxfp4]
    bias: Floats | None = None  # [experts, outputs]


@dataclass(frozen=True)
class Mixture:
    norm: Floats
    router: Floats  # [experts, hidden]
    router_bias: Floats | None
    gate_up: Experts  # Gate and up rows alternate, gate first.
    down: Experts


class Decoder(Protocol):
    """Gives the builder a decoder's weights, a part at a time."""

    settings: Settings

    def head(self) -> Quantized: ...

    def embedding(self) -> NDArray[Any] | None:
        """In any float type. None where the head's matrix is the embedding too."""

    def final_norm(self) -> Floats: ...

    def attention(self, index: int, /) -> Attention: ...

    def mixture(self, index: int, /) -> Mixture: ...
