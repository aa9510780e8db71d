"""Turns a reply's tokens into its answer and its reasoning, as they arrive."""

from collections.abc import Sequence

from . import harmony
from .stops import Stops
from .streaming import TextStream
from .thinking import Tags, Thinking
from .vocabulary import Vocabulary

_PROMPT_END = 48  # Tokens. They hold any tag, even where each of its bytes is one.


class Reply:
    """`add` and `finish` give the new text of the answer, and that of the reasoning."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int] = (), stops: Sequence[str] = (), tags: Tags | None = None
    ) -> None:
        """The answer ends before the first of `stops` that occurs in it."""
        if not isinstance(vocabulary, Vocabulary):
            vocabulary = Vocabulary(vocabulary)
        tokenizer, self._stream = vocabulary.tokenizer, TextStream(vocabulary)
        self._channels = harmony.Channels.after(tokenizer, prompt)
        self._thinking: Thinking | None = None
        self._controls: dict[int, str] = {}  # The tags that are special tokens.
        if tags and self._channels is None:
            self._thinking = Thinking(tags, tokenizer.decode(prompt[-_PROMPT_END:], skip_special_tokens=False))
            ids = {tokenizer.token_to_id(tag): tag for tag in (tags.opening, tags.closing)}
            self._controls = {id: tag for id, tag in ids.items() if id in vocabulary.special}
        self._is_reasoning = False
        self._stops = Stops(stops) if stops else None
        self.is_stopped = False

    @property
    def is_reasoning(self) -> bool:
        return self._is_reasoning or (self._thinking is not None and self._thinking.is_reasoning)

    def add(self, token: int) -> tuple[str, str]:
        if self._channels is not None and not self._channels.is_text(token):
            return self._sort(self._stream.finish())
        if self._thinking is not None and token in self._controls:
            parts = self._thinking.add(self._stream.finish()), self._thinking.add_control(self._controls[token])
            answer, reasoning = map("".join, zip(*parts, strict=True))
            return self._before_stop(answer), reasoning
        self._is_reasoning = self._channels is not None and self._channels.is_reasoning
        return self._sort(self._stream.add(token))

    def finish(self) -> tuple[str, str]:
        if self.is_stopped:
            return "", ""
        answer, reasoning = self._sort(self._stream.finish(), is_last=True)
        return answer + (self._stops.held if self._stops else ""), reasoning

    def _sort(self, text: str, is_last: bool = False) -> tuple[str, str]:
        if self._is_reasoning:
            return "", text
        answer, reasoning = self._thinking.add(text, is_last) if self._thinking else (text, "")
        return self._before_stop(answer), reasoning

    def _before_stop(self, text: str) -> str:
        if self._stops is None:
            return text
        text = self._stops.add(text)
        self.is_stopped = self._stops.is_met
        return text
