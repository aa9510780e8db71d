"""What a chat template does from one turn to the next, as seen on a short conversation."""

from collections.abc import Sequence
from dataclasses import dataclass

from .thinking import Tags

_FIRST = [{"role": "user", "content": "One"}]
# A first turn, and the one after it.
TRIALS = _FIRST, [*_FIRST, {"role": "assistant", "content": "Two"}, {"role": "user", "content": "Three"}]


@dataclass(frozen=True)
class Turns:
    # The last tokens of a prompt that the next prompt no longer has, such as an opening <think>.
    rewritten: Sequence[int]
    tags: Tags | None
    expects_reasoning: bool  # The template knows the tags, and has not switched reasoning off.

    def rewritten_of(self, prompt: Sequence[int]) -> int:
        """How many of them `prompt` ends with: all or none."""
        count = len(self.rewritten)
        return count if count < len(prompt) and list(prompt[len(prompt) - count :]) == list(self.rewritten) else 0


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the start that they share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
