"""What the graph builder needs to know of a decoder, whichever family its checkpoint is from."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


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
    rope_theta: float
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logits_scale: float


@dataclass(frozen=True)
class Layer:
    """One layer's weights. Matrices are [outputs, inputs]."""

    attention_norm: Floats
    qkv: Floats  # Query rows, then key rows, then value rows.
    attention_out: Floats
    moe_norm: Floats
    router: Floats
    gate_up: Floats  # [experts, 2 * width, hidden]; gate and up rows alternate, gate first.
    down: Floats  # [experts, hidden, width]


class Architecture(Protocol):
    """A family's checkpoint, read on demand."""

    settings: Settings

    def head(self) -> Floats: ...

    def embedding(self) -> Floats | None:
        """None where the head's matrix is the embedding too."""

    def layer(self, index: int) -> Layer: ...

    def final_norm(self) -> Floats: ...
