"""Turns a prompt into token ids so that a user's text stays text, even where it spells a control token.

A user's text is masked before a template sees it: the first character of each such spelling becomes a stand-in. The
control tokens that are in the template's output are then the template's own.
"""

import re
import secrets
from collections.abc import Collection
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from .errors import PromptError

# Stand-ins are lone surrogates, which no valid text has. A template's `tojson` may write one as an escape.
_FIRST_STAND_IN = 0xDB00
_NOTHING = "\udbff"  # It stands for no character.
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_STAND_IN = re.compile(r"\\u(db[0-9a-f]{2})(?!\\ud[c-f])")


class Encoder:
    def __init__(self, tokenizer: Tokenizer, markup: Collection[str]) -> None:
        """The control tokens are the special ones, and the added ones in `markup`."""
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self._special = {token.content for token in self._added.values() if token.special}
        self._controls = {
            id: token.content for id, token in self._added.items() if token.special or token.content in markup
        }
        spellings = sorted(self._controls.values(), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._beginnings = {spelling[:end] for spelling in spellings for end in range(1, len(spelling))}
        self._longest = len(spellings[0]) if spellings else 0
        firsts = sorted({"u", *(spelling[0] for spelling in spellings)})
        self._stand_ins = {first: chr(_FIRST_STAND_IN + index) for index, first in enumerate(firsts)}
        self._originals = str.maketrans(
            {stand_in: first for first, stand_in in self._stand_ins.items()} | {_NOTHING: ""}
        )

    def mask(self, text: str, kept: Collection[str] = ()) -> str:
        """`kept` is for what the model wrote, in which a template looks for </think>. No special token is kept."""
        if _SURROGATE.search(text):
            raise PromptError("the prompt is not valid UTF-8")
        starts, match = [], self._pattern.search(text)
        while match:  # Spellings may overlap.
            if match[0] not in kept or match[0] in self._special:
                starts.append(match.start())
            match = self._pattern.search(text, match.start() + 1)
        # What follows the text could finish a spelling that it begins.
        end = len(text.rstrip())
        starts += [start for start in range(max(end - self._longest, 0), end) if text[start:end] in self._beginnings]
        starts += [match.start() + 1 for match in _ESCAPED_STAND_IN.finditer(text)]
        if not starts:
            return text
        characters = list(text)
        for start in starts:
            characters[start] = self._stand_ins[text[start]]
        return "".join(characters)

    def mask_name(self, text: str) -> str:
        """For text of which a template may make a tag, as some do of a schema's keys."""
        is_tag = any(self._pattern.match(f"{opening}{text[: self._longest]}>") for opening in ("<", "</"))
        return _NOTHING * is_tag + self.mask(text)

    def encode(self, prompt: str, add_special_tokens: bool) -> list[int]:
        """`prompt` is made of a template's own text, and of texts from `mask`."""
        prompt = _ESCAPED_STAND_IN.sub(lambda match: chr(int(match[1], 16)), prompt)
        if not _SURROGATE.search(prompt):
            # Unlike `encode`, this lets other threads run.
            [encoding] = self._tokenizer.encode_batch([prompt], add_special_tokens=add_special_tokens)
            spans = zip(encoding.ids, encoding.offsets, strict=True)
            # A normalizer can turn other text into a control token's.
            if all(
                self._controls[id] in prompt[start:end] for id, (start, end) in spans if id in self._controls and end
            ):
                return list(encoding.ids)
        return self._encode_by_aliases(prompt, add_special_tokens)

    def _encode_by_aliases(self, prompt: str, add_special_tokens: bool) -> list[int]:
        tokenizer, aliases, real_ids = self._aliased
        text = self._pattern.sub(lambda match: aliases[match[0]], prompt).translate(self._originals)
        [encoding], ids = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens), []
        normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        for id, (start, end), is_added in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if is_added:  # By the post-processor, which has the real ids.
                ids.append(id)
            elif id in real_ids:
                ids.append(real_ids[id])
            elif id in self._controls and self._controls[id] in normalize(text[start:end]):
                # The vocabulary itself makes a control token of this word.
                ids += [piece.id for character in self._controls[id] for piece in tokenizer.model.tokenize(character)]
            else:
                ids.append(id)
        return ids

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows the control tokens only by names that nobody can guess; those names; the real ids."""
        tokenizer, secret = Tokenizer(self._tokenizer.model), secrets.token_hex(16)
        tokenizer.normalizer = self._tokenizer.normalizer
        tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer
        tokenizer.post_processor = self._tokenizer.post_processor
        aliases = {spelling: f"\0{secret}{id}\0" for id, spelling in self._controls.items()}
        tokens = {
            id: AddedToken(aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if id in self._controls
            else token
            for id, token in self._added.items()
        }
        tokenizer.add_tokens(list(tokens.values()))
        own_ids = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, aliases, {own_ids[token.content]: id for id, token in tokens.items()}
