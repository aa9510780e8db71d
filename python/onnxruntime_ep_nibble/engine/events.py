"""What the engine says of a request, and of itself."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Draw(NamedTuple):
    token: int  # -1 if the logits are not finite.
    logprob: float
    alternatives: dict[int, float]  # The likeliest tokens, with their log-probabilities.


@dataclass(frozen=True)
class Progress:
    """Of a prompt. A request begins with one. If it asks for no tokens, it ends with the one that has none unread."""

    unread: int
    cached: int = 0  # The tokens that came from the prefix cache.
    scores: list[Draw] = field(default_factory=list)  # Of the tokens after those just read, if they were asked for.


class Token(NamedTuple):
    draw: Draw
    finish_reason: str | None  # The last event has one.


@dataclass(frozen=True)
class Failure:
    """It ends the request, and may be its only event."""

    error: Exception  # A PromptError if the request is at fault, and else a ModelError.


Event = Progress | Token | Failure


@dataclass
class Counts:
    """The first four are as of now, and the others since the start."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0  # By requests, in all pools. Those that only the prefix cache keeps count as free.
    blocks: int = 0  # The most that there can be.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
