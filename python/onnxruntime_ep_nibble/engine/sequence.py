"""A request in the engine."""

from array import array
from typing import NamedTuple

from .holding import Holding
from .prefixes import Mark
from .request import Request
from .step import NONE


class Sequence:
    """Its tokens outlast a preemption, and its holding does not."""

    def __init__(self, key: int, request: Request, max_length: int) -> None:
        self.key, self.request = key, request
        self.tokens = array("i", request.prompt)  # And then those that the host has seen drawn.
        self.prompt_length = len(request.prompt)
        # The last token of an answer is never read, so it needs no room.
        asked = max_length if request.max_tokens is None else self.prompt_length + request.max_tokens - 1
        self.last_length = min(asked, max_length)  # What it has read when its last token is drawn.
        self.settled = self.prompt_length - request.rewritten  # How much of the prompt a chat's next turn starts with.
        # The tokens before this one are scored, or about to be.
        self.unscored = self.prompt_length if request.prompt_logprobs is None else 1

        self.holding: Holding | None = None
        self.read = 0  # By the steps that are planned. It passes the tokens while the newest is only on the device.
        self.cuts: set[int] = set()  # A step must end at these lengths, whose states the cache is to keep.
        self.cached: int | None = None  # As it was first admitted.
        # Whether its last chunk has given finite logits. A NaN spoils a chunk's earlier tokens too.
        self.is_sound = False
        self.destination = NONE  # Of the token that is being drawn, among those of the next step.
        self.leaders: list[Sequence] = []  # It has waited for these to read a prefix that it shares.
        self.is_over = False


class Due(NamedTuple):
    """Logits that are to be sampled."""

    sequence: Sequence
    row: int
    length: int  # Of what they follow.
    scores: int = 0  # So many rows from there on score the prompt's own tokens. With 0, one row draws a token.
    mark: Mark | None = None  # The cache is to keep the row with it.
