"""gpt-oss's reply format, harmony: messages of the form <|start|>role<|channel|>name<|message|>text<|end|>."""

import re
from collections.abc import Sequence
from typing import Self

from .vocabulary import Vocabulary

MARKERS = tuple(f"<|{name}|>" for name in ("start", "channel", "message", "end", "constrain"))
END_TOKENS = ("<|return|>", "<|call|>")
_RECIPIENT = re.compile(r"to=(\S+)")
_LONGEST_HEADER = 512  # Tokens.


class Channels:
    """Follows a reply token by token."""

    def __init__(self, vocabulary: Vocabulary, markers: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._start, self._channel, self._message, self._end = markers
        self.markers = set(markers)
        self.in_header = False
        self._header: list[int] = []
        # Of the message. Text that is in no channel counts as final.
        self.name, self.recipient = "final", ""

    @classmethod
    def after(cls, vocabulary: Vocabulary, prompt: Sequence[int]) -> Self | None:
        """None for a model of another format."""
        ids = list(map(vocabulary.tokenizer.token_to_id, MARKERS[:4]))
        markers = [id for id in ids if id is not None]
        if markers != ids:
            return None
        channels, backwards = cls(vocabulary, markers), list(prompt)[::-1]
        count = backwards.index(markers[0]) + 1 if markers[0] in backwards else len(prompt)
        for token in prompt[len(prompt) - count :]:  # A template may have begun the reply's header.
            channels.is_text(token)
        return channels

    @property
    def awaits_channel(self) -> bool:
        return self.in_header and self._channel not in self._header

    def is_text(self, token: int) -> bool:
        """Takes the next token, and says whether it is of a message's text."""
        if token not in self.markers:
            if self.in_header and len(self._header) < _LONGEST_HEADER:
                self._header.append(token)
            return not self.in_header
        if token in (self._start, self._end) or not self.in_header:
            self._header, self.name, self.recipient = [], "final", ""
        self._header.append(token)
        self.in_header = token != self._message
        if not self.in_header:
            if self._channel in self._header:
                self.name = self._spelled(self._header[self._header.index(self._channel) :]).strip()
            self.recipient = match[1] if (match := _RECIPIENT.search(self._spelled(self._header))) else ""
        return False

    def _spelled(self, tokens: Sequence[int]) -> str:
        vocabulary = self._vocabulary
        parts = (b" " if vocabulary.added.get(token) in MARKERS else vocabulary.bytes_of(token) for token in tokens)
        return b"".join(parts).decode(errors="replace")
