"""gpt-oss's reply format, harmony: messages of the form <|start|>role<|channel|>name<|message|>text<|end|>."""

from collections.abc import Sequence
from typing import Self

from tokenizers import Tokenizer

END_TOKENS = ("<|return|>", "<|call|>")


class Channels:
    """Follows a reply token by token. Its answer is the channel `final`, and any text that is in no channel."""

    def __init__(self, tokenizer: Tokenizer, markers: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._start, self._channel, self._message, self._end = self._markers = markers
        self._in_header = False
        self._name: list[int] | None = None  # The header's tokens after <|channel|>.
        self.is_reasoning = False

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: Sequence[int]) -> Self | None:
        """None for a model of another format."""
        ids = [tokenizer.token_to_id(f"<|{name}|>") for name in ("start", "channel", "message", "end")]
        markers = [id for id in ids if id is not None]
        if markers != ids:
            return None
        channels = cls(tokenizer, markers)
        for token in prompt:  # A template may have begun the reply's header.
            channels.is_text(token)
        if channels._name is None:  # A model that answers without a header is heard too.
            channels._in_header = False
        return channels

    def is_text(self, token: int) -> bool:
        """Takes the next token, and says whether it is of a message's text."""
        if token in (self._start, self._end):
            self._in_header, self._name, self.is_reasoning = True, None, False
        elif token == self._channel:
            self._in_header, self._name = True, []
        elif token == self._message:
            name = "final" if self._name is None else self._tokenizer.decode(self._name).strip()
            self._in_header, self.is_reasoning = False, not name.startswith("final")
        elif self._in_header and self._name is not None:
            self._name.append(token)
        return not self._in_header and token not in self._markers
