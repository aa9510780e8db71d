"""What each token of a tokenizer spells."""

import re
from collections.abc import Sequence
from contextlib import suppress

from tokenizers import Tokenizer

BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTES = dict(enumerate(_UNPRINTABLE, 256))
_PROMPT_END = 48  # Tokens. They hold any tag, even where each of its bytes is one.


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[int, str] = {id: token.content for id, token in added.items()}
        self.added_ids = {text: id for id, text in self.added.items()}
        self.special = {id for id, token in added.items() if token.special}
        decoder = repr(tokenizer.decoder)
        self._is_byte_level = "ByteLevel" in decoder
        self._decodes_bytes_only = decoder.startswith("ByteLevel")
        # Whether a token's text in the middle of a reply is the same after any whole character.
        self.is_local = not any(kind in decoder for kind in ("BPEDecoder", "CTC"))
        self.known_texts: dict[int, str] = {}  # Those texts, as streams have met them.

    def end_of(self, prompt: Sequence[int]) -> str:
        return str(self.tokenizer.decode(prompt[-_PROMPT_END:], skip_special_tokens=False))

    def whole_text(self, token: int) -> str | None:
        """That of a byte-level token of whole characters, which needs no decoder."""
        if self._decodes_bytes_only and token not in self.added:
            with suppress(UnicodeDecodeError):
                return self.bytes_of(token).decode()
        return None

    def bytes_of(self, token: int) -> bytes:
        """In the middle of a text. They may be a part of a character. An id that has no token has none."""
        if token in self.added:
            return self.added[token].encode()
        if (spelling := self.tokenizer.id_to_token(token)) is None:
            return b""
        if self._is_byte_level:
            try:
                return str(spelling).translate(_BYTES).encode("latin-1")
            except UnicodeEncodeError:  # The decoder too takes such a token as it is written.
                return str(spelling).encode()
        if BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(spelling[3:5])
        # A decoder may drop the space before a text's first word.
        return str(self.tokenizer.decode([token, token]))[len(self.tokenizer.decode([token])) :].encode()
