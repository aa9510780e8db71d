"""Turns tokens into text as they arrive. The pieces, joined, equal all the tokens decoded at once."""

from .vocabulary import BYTE_TOKEN, Vocabulary

# Enough to hold a character that is not finished, and to decide whether the next word gets a space.
_CONTEXT_TOKENS = 4


class TextStream:
    """Special tokens have no text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._known = vocabulary, vocabulary.known_texts
        self._window: list[int] = []
        self._shown = 0  # How much of the window's text has been returned, unless that is all.
        self._is_all_shown = False  # And the text has begun.

    def add(self, token: int) -> str:
        """The text that no later token can change."""
        if self._is_all_shown and (known := self._known.get(token) or self._vocabulary.whole_text(token)):
            self._window, self._known[token] = [token], known
            return known
        spelling = self._vocabulary.tokenizer.id_to_token(token)
        if spelling is None or token in self._vocabulary.special:
            return ""
        if was_all_shown := self._is_all_shown:
            self._shown, self._is_all_shown = len(self._text()), False
        self._window.append(token)
        # A run of byte tokens is decoded as one: if any part of it is not UTF-8, each of its bytes becomes U+FFFD.
        if BYTE_TOKEN.fullmatch(spelling):
            return ""
        text = self._text()
        self._is_all_shown = not text.endswith("\ufffd")  # It may be the start of a character.
        piece = text[self._shown : len(text) - (not self._is_all_shown)]
        del self._window[:-_CONTEXT_TOKENS]
        if not self._is_all_shown:
            self._shown = len(self._text()) - 1
        elif was_all_shown and self._vocabulary.is_local:
            self._known[token] = piece
        return piece

    def flush(self) -> str:
        """What was held back. The text goes on."""
        return "" if self._is_all_shown else self.finish()

    def finish(self) -> str:
        """What was held back. The next token starts a new text."""
        piece = "" if self._is_all_shown else self._text()[self._shown :]
        self._window, self._shown, self._is_all_shown = [], 0, False
        return piece

    def _text(self) -> str:
        return str(self._vocabulary.tokenizer.decode(self._window))
