"""Decides which steps a request takes. It touches no session and no device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from nibble_models.turns import common_length

from .request import Request
from .saving import Mark

# Room for an answer, so that the caches are not copied right after its prompt.
_SPARE_POSITIONS = 512
# Each has a row of logits, which is the size of the vocabulary.
_SCORED_PER_STEP = 256


@dataclass(frozen=True)
class Chunk:
    """Some of a prompt's positions, which are read in one step."""

    start: int
    end: int
    is_scored: bool = False  # Whether the token after each gets its log-probability.


@dataclass
class History:
    """What a slot holds."""

    tokens: list[int] = field(default_factory=list)
    prompt_length: int = 0
    settled: int = 0  # How much of the prompt a chat's next turn starts with.
    # How many were read in whole chunks from the start. Reading them again would give the very same bits.
    repeatable: int = 0
    turns: tuple[int, ...] = ()  # Of a chat, `settled` as it was when each of its last two turns began.

    def cut_to(self, length: int) -> "History":
        turns = tuple(start for start in self.turns if start <= length)
        return History(self.tokens[:length], length, length, min(length, self.repeatable), turns)


@dataclass(frozen=True)
class Limits:
    context: int
    chunk: int  # The most tokens of one step.
    scores_every_row: bool
    remembers: Callable[[int, int], bool]  # Whether the state at the second length can go back to the first.


class Scheduler:
    """For one request."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self._request, self._limits = request, limits
        self._chunk = limits.chunk
        # The last token of an answer is never read, so it needs no room.
        room = limits.context - len(request.prompt) + 1
        self.max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self.drawn = 0
        self._is_plain = request.prompt_logprobs is None
        length = len(request.prompt)
        self._settled = length - request.rewritten if self._is_plain else length
        # Where the next request is expected to go on. One with a seed can do so only after a whole chunk.
        is_seeded = self._is_plain and request.sampler.seed is not None
        mark = min(self._settled, length - 1) // self._chunk * self._chunk if is_seeded else self._settled
        self.mark = Mark(mark, begins_turn=request.last_role != "tool")
        # A step must end there, if the state cannot go back to it afterwards.
        self._cut = length if limits.remembers(mark, length) else mark

    def reusable(self, history: History) -> tuple[int, int]:
        """How many of a slot's tokens need not be read again, and what any smaller number must be a multiple of.

        Other kernels read a prompt than write an answer, and they round differently. So only the next turn of a chat
        takes all that it can. Any other request gives what it would in a new slot.
        """
        if not self._is_plain:
            return 0, 1
        request, length = self._request, len(self._request.prompt)
        common = common_length(history.tokens, request.prompt[: (most := min(self._cut, length - 1))])
        # A prompt that is cut where the last one was takes the same steps from there on.
        goes_on = common >= history.settled and (length > history.prompt_length or self._cut == history.settled)
        # The user has changed the last message, or the template has rewritten a reply.
        branches = request.last_role is not None and any(start <= common < most for start in history.turns)
        if request.sampler.seed is None and (goes_on or branches):
            return common, 1
        return min(common, history.repeatable) // self._chunk * self._chunk, self._chunk

    def history_after_prompt(self, kept: History) -> History:
        """`kept` is what was reused."""
        prompt, reused, turns = self._request.prompt, len(kept.tokens), kept.turns
        is_repeatable = self._is_plain and reused == kept.repeatable and reused % self._chunk == 0
        if self._request.last_role not in (None, "tool") and self._settled not in turns:
            turns = (*turns[-1:], self._settled)
        return History(list(prompt), len(prompt), self._settled, self._cut if is_repeatable else kept.repeatable, turns)

    def chunks(self, reused: int) -> Iterator[Chunk]:
        length = len(self._request.prompt)
        if self._request.prompt_logprobs is not None:
            step = _SCORED_PER_STEP if self._limits.scores_every_row else 1
            yield from (Chunk(start, min(start + step, length - 1), True) for start in range(0, length - 1, step))
            reused = length - 1
        for first, end in pairwise([reused, self._cut, length]):
            yield from (Chunk(start, min(start + self._chunk, end)) for start in range(first, end, self._chunk))

    def capacity(self, held: int) -> int:
        """For the next step, of caches that have room for `held` positions. They double when they are full."""
        needed = len(self._request.prompt) + self.drawn
        if needed <= held:
            return held
        return min(max(needed + _SPARE_POSITIONS, 2 * held), self._limits.context)

    def expect_draw(self) -> bool:
        """Counts a token that is about to be drawn, and says whether another may follow it."""
        self.drawn += 1
        return self.drawn < self.max_tokens
