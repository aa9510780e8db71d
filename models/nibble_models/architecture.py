"""A decoder as a family describes it: its layers' blocks, and the names of their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .scope import Scope
    from .stream import Stream


@dataclass(frozen=True)
class Norm:
    """An RMS norm, whose gain is `offset` more than the weight of `module`."""

    module: str
    epsilon: float
    offset: float = 0.0


class Block(Protocol):
    def build(self, scope: Scope, x: str, /) -> str:
        """Adds the nodes that turn `x` into the result. Both are [batch, tokens, hidden size]."""


class Step(Protocol):
    def update(self, scope: Scope, stream: Stream, /) -> None:
        """Adds the nodes that read the residual stream and add to it."""


@dataclass(frozen=True)
class Residual:
    """`stream += factor * block(norm(stream))`."""

    norm: Norm
    block: Block
    factor: float = 1.0

    def update(self, scope: Scope, stream: Stream) -> None:
        gain = scope.gain(self.norm, scope.hidden_size)
        x = stream.normalized(scope.within(self.norm.module), gain, self.norm.epsilon)
        stream.add(scope, self.block.build(scope, x), self.factor)


@dataclass(frozen=True)
class Decoder:
    genai_type: str  # A model type that onnxruntime-genai knows.
    hidden_size: int
    vocab_size: int
    context_length: int
    layers: Sequence[Sequence[Step]]  # Their tensors' names are under `model.layers.N`.
    final_norm: Norm  # Under `model`.
    tied_embedding: bool
    has_experts: bool
    embedding: str = "model.embed_tokens.weight"
    embedding_scale: float = 1.0
    logits_scale: float = 1.0
    logits_cap: float | None = None
