"""Takes the tool calls out of an answer's text, as it arrives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_hexdigest

from ..thinking import sure_length
from ..vocabulary import Vocabulary
from .forms import Form
from .reader import Reader

_FIRST_STAND_IN = 0xDC00  # Lone surrogates, which no decoded text has.


@dataclass
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str  # JSON text.


@dataclass(frozen=True)
class Calling:
    """How one answer may call tools."""

    form: Form
    tools: Mapping[str, Any]  # The schema of each one's arguments.
    is_single: bool = False  # The first call ends the answer.
    is_enforced: bool = False  # By a grammar.
    may_be_bare: bool = True  # A call without its opening would escape that.
    excludes_text: bool = False  # An answer that has begun with text calls nothing.


class Calls:
    """A block is held until it is whole, since one that turns out malformed is text after all.

    Where the vocabulary has a token for a marker, only that token is the marker. `add` takes its stand-in.
    """

    def __init__(self, calling: Calling, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        self._calling, self._prompt, form = calling, prompt, calling.form
        tokens = {marker: vocabulary.added_ids[marker] for marker in form.markers if marker in vocabulary.added_ids}
        stand_ins = {marker: chr(code) for code, marker in enumerate(tokens, _FIRST_STAND_IN)}
        self.stand_ins = {token: stand_ins[marker] for marker, token in tokens.items()}
        texts = {ord(stand_ins[marker]): marker * (token not in vocabulary.special) for marker, token in tokens.items()}
        self._restore: Callable[[str], str] = lambda text: text if text.isascii() else text.translate(texts)
        self._reader = Reader(form, calling.tools, calling.is_enforced, stand_ins, self._restore)
        self.opening, self.closing = self._reader.marked(form.opening), self._reader.marked(form.closing)
        self._openings = (self.opening, *form.misspellings)
        self._firsts = {opening[0] for opening in self._openings}
        self._bare_start = form.bare_start * calling.may_be_bare  # Empty once the reply has begun otherwise.
        self._held = ""  # White space, and then perhaps a block or a part of its opening.
        self._body: int | None = None  # Where the held block goes on after its opening.
        self._may_call, self._follows_call = True, False
        self.new: list[ToolCall] = []  # The caller empties it.
        self.count = 0
        self.is_done = False

    def add(self, text: str) -> str:
        """The text that is now known to be no part of a call."""
        if not (self._held or self._bare_start or text[-1:].isspace()) and self._firsts.isdisjoint(text):
            return self._shown(text)
        self._held += text
        if self._body is not None and not (
            self.closing and self.closing in self._held[-len(text) - len(self.closing) :]
        ):
            return ""
        if self._bare_start and self._held.lstrip()[:1] in self._bare_start:
            return ""
        self._bare_start = ""
        return self._scan(is_last=False, has_ended=False)

    def finish(self, is_cut: bool) -> str:
        """`is_cut` if the model had more to say."""
        if self._bare_start:
            self._read(0, not is_cut, must_be_known=True)
        return self._scan(is_last=True, has_ended=not is_cut)

    def _scan(self, is_last: bool, has_ended: bool) -> str:
        shown = []
        while not self.is_done:
            if self._body is None:
                found = [(at, opening) for opening in self._openings if (at := self._held.find(opening)) >= 0]
                if not (found and self._may_call):
                    end = min(sure_length(self._held, opening) for opening in self._openings)
                    if is_last and not (self._follows_call and self._held.isspace()):
                        end = len(self._held)
                    shown.append(self._release(end))
                    break
                at, opening = min(found)
                shown.append(self._release(len(self._held[:at].rstrip())))
                if not self._may_call:
                    continue
                self._body = self._held.index(opening) + len(opening)
            if not ((self.closing or is_last) and self._read(self._body, has_ended)):
                if not is_last:
                    break
                shown.append(self._release(self._body))
            self._body = None
        return "".join(shown)

    def _release(self, end: int) -> str:
        text, self._held = self._held[:end], self._held[end:]
        return self._shown(text)

    def _shown(self, text: str) -> str:
        if text:
            self._follows_call, self._may_call = False, not self._calling.excludes_text
        return self._restore(text)

    def _read(self, start: int, has_ended: bool, must_be_known: bool = False) -> bool:
        try:
            calls, end = self._reader.read(self._held, start, has_ended)
        except ValueError:
            return False
        if must_be_known and any(name not in self._calling.tools for name, _ in calls):
            return False
        for name, arguments in calls[: 1 if self._calling.is_single else None]:
            # The same answer gets the same ids, and no two calls of a conversation share one.
            digest = xxh3_128_hexdigest(repr((self._prompt, self.count, name, arguments)).encode())
            self.new.append(ToolCall(self.count, f"call_{digest[:24]}", name, arguments))
            self.count += 1
        self._held, self._follows_call, self.is_done = self._held[end:], True, self._calling.is_single
        return True
