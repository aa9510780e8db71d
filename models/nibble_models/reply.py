"""Turns a reply's tokens into its answer, its reasoning and its tool calls, as they arrive."""

from collections.abc import Sequence

from .harmony import Channels
from .stops import Stops
from .streaming import TextStream
from .thinking import Tags, Thinking
from .tools.calls import Calling, Calls
from .vocabulary import Vocabulary

_ADDRESS = b"to="


class Reply:
    """`add` and `finish` give the new text of the answer, and that of the reasoning."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        tags: Tags | None = None,
        calling: Calling | None = None,
    ) -> None:
        """The answer ends before the first of `stops` that occurs in its text."""
        self._vocabulary, self._stream = vocabulary, TextStream(vocabulary)
        self._stops = Stops(stops) if stops else None
        self.calls = Calls(calling, vocabulary, prompt) if calling else None
        self._channels = Channels.after(vocabulary, prompt)
        self._thinking: Thinking | None = None
        self._tags: dict[int, str] = {}  # Those that are special tokens.
        self._undecided: list[int] | None = None  # The first tokens, while they may be a header's recipient.
        self._is_in_call = False
        self._controls = set(self.calls.stand_ins if self.calls else ())
        self.is_reasoning = self.is_stopped = False
        if self._channels:
            self._undecided = [] if self._channels.awaits_channel else None
            self._controls = self._channels.markers
            self._enter_message(self._channels)
        elif tags:
            self._thinking = Thinking(tags, vocabulary.end_of(prompt))
            ids = {vocabulary.added_ids.get(tag, -1): tag for tag in (tags.opening, tags.closing)}
            self._tags = {id: tag for id, tag in ids.items() if id in vocabulary.special}
            self._controls.update(self._tags)

    def add(self, token: int) -> tuple[str, str]:
        if self._channels and (self._channels.in_header or token in self._controls):
            return self._add_to_header(token, self._channels)
        if self._thinking and token in self._tags:
            return _joined(
                self._sort(self._stream.finish()), self._thought(self._thinking.add_control(self._tags[token]))
            )
        if self.calls and token in self._controls and not self.is_reasoning:
            before, stand_in = self._sort(self._stream.flush()), self.calls.stand_ins[token]
            if self._thinking and stand_in == self.calls.opening:
                before = _joined(before, self._thought(self._thinking.end_wrapping()))
            return _joined(before, self._sort(stand_in))
        return self._sort(self._stream.add(token))

    def finish(self, is_cut: bool = False) -> tuple[str, str]:
        """`is_cut` if the model had more to say."""
        if self.is_stopped:
            return "", ""
        begun = "".join(map(self._stream.add, self._undecided or ()))
        answer, reasoning = self._sort(begun + self._stream.finish(), is_last=True)
        if self.calls and not self.is_stopped:
            answer += self._before_stop(self.calls.finish(is_cut))
        return answer + (self._stops.flush() if self._stops else ""), reasoning

    def _add_to_header(self, token: int, channels: Channels) -> tuple[str, str]:
        if self._undecided is not None and token not in self._controls:
            self._undecided.append(token)
            begun = b"".join(map(self._vocabulary.bytes_of, self._undecided)).removeprefix(b" ")
            if not _ADDRESS.startswith(begun[: len(_ADDRESS)]) or len(self._undecided) > 256:
                tokens, self._undecided, channels.in_header = self._undecided, None, False
                return self._sort("".join(map(self._stream.add, tokens)))  # A reply with no header is heard too.
        else:
            self._undecided = None
        channels.is_text(token)
        if token not in self._controls:
            return "", ""
        ended = self._sort(self._stream.finish() + (self.calls.closing if self.calls and self._is_in_call else ""))
        self._enter_message(channels)
        if self.calls and self._is_in_call and not self.is_stopped:
            return _joined(ended, self._sort(f"{self.calls.opening}to={channels.recipient} "))
        return ended

    def _enter_message(self, channels: Channels) -> None:
        """Beside tools, commentary for no recipient tells the user of the calls to come."""
        self._is_in_call = self.calls is not None and channels.recipient.startswith("functions.")
        is_preamble = self.calls is not None and channels.name == "commentary" and not channels.recipient
        self.is_reasoning = not (self._is_in_call or is_preamble or channels.name.startswith("final"))

    def _sort(self, text: str, is_last: bool = False) -> tuple[str, str]:
        if self._thinking:
            return self._thought(self._thinking.add(text, is_last))
        return ("", text) if self.is_reasoning else (self._answer(text), "")

    def _thought(self, parts: tuple[str, str]) -> tuple[str, str]:
        self.is_reasoning = self._thinking is not None and self._thinking.is_reasoning
        return self._answer(parts[0]), parts[1]

    def _answer(self, text: str) -> str:
        if not text or self.is_stopped:
            return ""
        if self.calls is None:
            return self._before_stop(text) if self._stops else text
        text = self._before_stop(self.calls.add(text))
        if self.calls.is_done:
            self.is_stopped, text = True, text + (self._stops.flush() if self._stops else "")
        return text

    def _before_stop(self, text: str) -> str:
        if self._stops:
            text = self._stops.add(text)
            self.is_stopped = self._stops.is_met
        return text


def _joined(first: tuple[str, str], second: tuple[str, str]) -> tuple[str, str]:
    return first[0] + second[0], first[1] + second[1]
