"""Turns a reply's tokens into its answer and its reasoning, as they arrive."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from . import harmony
from .streaming import TextStream


class Reply:
    """`add` and `finish` give the new text of the answer, and that of the reasoning."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        """The answer ends before the first of `stops` that occurs in it."""
        self._stream = TextStream(tokenizer)
        self._channels = harmony.Channels.after(tokenizer, prompt)
        self._is_reasoning = False
        self._stops = stops
        self._held = ""  # It may be the start of a stop.
        self.is_stopped = False

    def add(self, token: int) -> tuple[str, str]:
        if self._channels is not None and not self._channels.is_text(token):
            return self._sort(self._stream.finish())
        self._is_reasoning = self._channels is not None and self._channels.is_reasoning
        return self._sort(self._stream.add(token))

    def finish(self) -> tuple[str, str]:
        if self.is_stopped:
            return "", ""
        answer, reasoning = self._sort(self._stream.finish())
        return answer + self._held, reasoning

    def _sort(self, text: str) -> tuple[str, str]:
        if self._is_reasoning:
            return "", text
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(starts)], ""
        begins_stop = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        shown = next(begins_stop, len(text))
        self._held = text[shown:]
        return text[:shown], ""
