"""Turns tokens into text as they arrive. The pieces, joined, equal all the tokens decoded at once."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
# Enough to hold a character that is not finished, and to decide whether the next word gets a space.
_CONTEXT_TOKENS = 4


class TextStream:
    """Special tokens have no text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._window: list[int] = []
        self._shown = 0  # How much of the window's text has been returned.

    def add(self, token: int) -> str:
        """The text that no later token can change."""
        spelling = self._tokenizer.id_to_token(token)
        if spelling is None or token in self.special:
            return ""
        self._window.append(token)
        # A run of byte tokens is decoded as one: if any part of it is not UTF-8, each of its bytes becomes U+FFFD.
        if _BYTE_TOKEN.fullmatch(spelling):
            return ""
        text = self._text()
        held = int(text.endswith("\ufffd"))  # It may be the start of a character.
        piece = text[self._shown : len(text) - held]
        del self._window[:-_CONTEXT_TOKENS]
        self._shown = len(self._text()) - held
        return piece

    def finish(self) -> str:
        """What was held back. The next token starts a new text."""
        piece = self._text()[self._shown :]
        self._window, self._shown = [], 0
        return piece

    def _text(self) -> str:
        return str(self._tokenizer.decode(self._window))
