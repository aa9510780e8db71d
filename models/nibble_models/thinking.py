"""Reasoning that a reply begins with, between two tags such as <think> and </think>."""

from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tags:
    opening: str
    closing: str
    label: str = ""  # It follows the opening, and is no part of the reasoning.
    reopens: bool = False  # Whether the opening's control token counts in the middle of an answer too.
    around_answer: tuple[str, str] | None = None


_THINK = Tags("<think>", "</think>")
_GEMMA = Tags("<|channel>", "<channel|>", label="thought\n", reopens=True)
_PHRASES = Tags("Here is my thought process:", "Here is my response:")  # Granite 3.2's.
_RESPONSE = "<response>", "</response>"  # ERNIE's and Granite's.
MARKERS = frozenset(tag for tags in (_THINK, _GEMMA) for tag in (tags.opening, tags.closing))


def find_tags(knows: Callable[[str], bool], conversation: str) -> Tags | None:
    """`knows` says if the template or the vocabulary has a tag. `conversation` is one that the template has written."""
    if _PHRASES.closing in conversation:
        return _PHRASES
    if knows(_GEMMA.closing):
        return _GEMMA
    if knows(_THINK.opening) or knows(_THINK.closing):
        return replace(_THINK, around_answer=_RESPONSE) if _RESPONSE[0] in conversation else _THINK
    return None


class Thinking:
    """Parts a reply's text as it arrives. The tags, and the white space beside them, belong to neither part."""

    def __init__(self, tags: Tags, prompt_end: str) -> None:
        """The template may have opened the reasoning, or closed it."""
        self._tags = tags
        self._held = self._answer = self._reasoning = ""
        self._is_wrapped = False
        # A state takes what it can of the held text, and may name the next one.
        self._state: Callable[[bool], None] = self._at_start
        if prompt_end.rstrip().endswith((tags.opening, tags.opening + tags.label.rstrip())):
            self._state = self._before_reasoning
        elif prompt_end.rstrip().endswith(tags.closing):
            self._state = self._before_answer
        self.is_at_start = self._state == self._at_start  # As of the prompt's end.
        self._note_state()

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """The new text of the answer, and that of the reasoning."""
        if self._is_steady and not self._held and self._next_tag not in text and not text[-1:].isspace():
            return ("", text) if self.is_reasoning else (text, "")
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            state(is_last)
        self._note_state()
        parts, self._answer, self._reasoning = (self._answer, self._reasoning), "", ""
        return parts

    def add_control(self, tag: str) -> tuple[str, str]:
        """For a tag that is a special token. Where it has no meaning it has no text either."""
        if tag == self._tags.closing:
            return self.add(tag * self.is_reasoning)
        if self._state == self._at_start:
            return self.add(tag)
        if self._tags.reopens and self._state in (self._before_answer, self._in_answer):
            self._state = self._before_reasoning
            self._note_state()
        return "", ""

    def end_wrapping(self) -> tuple[str, str]:
        """Before a tool call, which comes after the tag that ends an answer."""
        if not self._is_wrapped:
            return "", ""
        parts = self.add("", is_last=True)
        self._held, self._is_wrapped = "", False
        return parts

    def _note_state(self) -> None:
        self.is_reasoning = self._state in (self._before_reasoning, self._in_reasoning)
        # Whether text without the first character of the next tag changes nothing.
        self._is_steady = self._state in (self._in_reasoning, self._in_answer)
        self._next_tag = (self._tags.closing if self.is_reasoning else _RESPONSE[1])[0]

    def _at_start(self, is_last: bool) -> None:
        if (found := self._skip(self._tags.opening, is_last)) is not None:
            self._state = self._before_reasoning if found else self._in_answer

    def _before_reasoning(self, is_last: bool) -> None:
        """A model may repeat an opening that the template has written."""
        if all(self._skip(tag, is_last) is not None for tag in (self._tags.opening, self._tags.label)):
            self._held = self._held.lstrip()
            self._state = self._in_reasoning if self._held else self._state

    def _in_reasoning(self, is_last: bool) -> None:
        before, closing, after = self._held.partition(self._tags.closing)
        end = len(before.rstrip()) if closing or is_last else sure_length(before, self._tags.closing)
        self._reasoning += before[:end]
        self._held, self._state = (after, self._before_answer) if closing else (before[end:], self._state)

    def _before_answer(self, is_last: bool) -> None:
        if self._tags.around_answer and not self._is_wrapped:
            if (found := self._skip(self._tags.around_answer[0], is_last)) is None:
                return
            self._is_wrapped = found
        self._held = self._held.lstrip()
        self._state = self._in_answer if self._held else self._state

    def _in_answer(self, is_last: bool) -> None:
        """The tag after an answer is held until the reply ends: if more follows, the answer has only mentioned it."""
        end = len(self._held)
        if self._is_wrapped and self._tags.around_answer:
            closing, text = self._tags.around_answer[1], self._held.rstrip()
            if text.endswith(closing):
                end = len(text.removesuffix(closing).rstrip())
            elif not is_last:
                end = sure_length(self._held, closing)
        self._answer += self._held[:end]
        self._held = self._held[end:]

    def _skip(self, tag: str, is_last: bool) -> bool | None:
        """Whether the held text starts with `tag`, which is then dropped. None if that is not yet known."""
        text = self._held.lstrip()
        if text.startswith(tag):
            self._held = text.removeprefix(tag)
            return True
        return None if tag.startswith(text) and not is_last else False


def sure_length(text: str, tag: str) -> int:
    """Of the text before what may turn out to be `tag`, or white space in front of it."""
    start = text.find(tag[0], max(len(text) - len(tag), 0))
    while start >= 0 and not tag.startswith(text[start:]):
        start = text.find(tag[0], start + 1)
    return len((text if start < 0 else text[:start]).rstrip())
