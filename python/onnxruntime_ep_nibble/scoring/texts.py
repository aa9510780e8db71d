"""Turns a text of any length into windows of tokens, a piece at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.folder import Folder
from nibble_models.turns import common_length

# Model-written for Nibble, so that no model has learnt them by heart.
DEFAULT_TEXTS = {name: Path(__file__).with_name(f"{name}.txt") for name in ("prose", "code")}
_CHARACTERS_PER_PIECE = 1 << 16


class Window(NamedTuple):
    tokens: list[int]
    first_scored: int  # Those before it are only context.


def open_text(path: Path) -> Iterator[str]:
    """Pieces that end with a line, if it is not too long. The first is read at once, so that a bad file fails early."""

    def pieces() -> Iterator[str]:
        try:
            with path.open(encoding="utf-8-sig") as file:
                while piece := file.read(_CHARACTERS_PER_PIECE):
                    yield piece + file.readline(_CHARACTERS_PER_PIECE)
        except FileNotFoundError:
            raise ModelError(f"{path} is missing") from None
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text: {error.reason}") from error

    rest = pieces()
    return chain([next(rest, "")], rest)


class Tokenizers:
    """Those of the exports that are compared. They must agree."""

    def __init__(self, folders: Sequence[Folder]) -> None:
        self._chats = [Chat(folder.path) for folder in folders]
        self._refusal = f"{' and '.join(str(folder.path) for folder in folders)} cannot be compared"
        sizes = [folder.vocab_size for folder in folders]
        if sizes[0] != sizes[-1]:
            raise ModelError(f"{self._refusal}: their vocabularies have {sizes[0]} and {sizes[-1]} tokens")
        self._size = sizes[0]
        for id in range(self._size):
            # A tokenizer need not name the rows that pad the vocabulary.
            first, last = (self._chats[side].tokenizer.id_to_token(id) for side in (0, -1))
            if first != last and None not in (first, last):
                raise ModelError(f"{self._refusal}: token {id} of their vocabularies is {first!r} and {last!r}")
        added = self._encode("")
        self._opening = added[: common_length(added, self._encode("a"))]
        self._closing_length = len(added) - len(self._opening)

    def _encode(self, text: str) -> list[int]:
        tokens, *others = (chat.encode_text(text) for chat in self._chats)
        if others and others[0] != tokens:
            raise ModelError(f"{self._refusal}: their tokenizers turn the same text into different tokens")
        if (largest := max(tokens, default=0)) >= self._size:
            raise ModelError(f"token {largest} is outside the model's vocabulary of {self._size}")
        return tokens

    def windows(self, pieces: Iterable[str], size: int) -> Iterator[Window]:
        """Each starts as the tokenizer starts a text, or else with the token before it. No token is scored twice."""
        opening = self._opening[: size - 1]
        given, held = max(len(opening), 1), list(opening)
        for tokens in map(self._encode, pieces):
            held += tokens[len(self._opening) : len(tokens) - self._closing_length]
            while len(held) >= size:
                yield Window(held[:size], given)
                held[:size] = opening or [held[size - 1]]
        if len(held) > given:
            yield Window(held, given)
