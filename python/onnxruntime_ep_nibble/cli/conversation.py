"""A chat with a model. Answers go to standard output, and all else to standard error."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import click

from nibble_models.chat import Message

from ..engine.events import Progress
from ..engine.model import Answer, Model
from .shared import report


class _Stopped(Exception):
    """While the prompt was being read."""


class Conversation:
    def __init__(self, model: Model, system: str | None, settings: dict[str, Any]) -> None:
        self._model, self._settings = model, settings
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []

    def answer(self, message: str, is_stopped: Callable[[], bool] = lambda: False) -> None:
        """`is_stopped` is asked between steps. An answer that it ends is remembered as far as it came."""
        turn = {"role": "user", "content": message}
        request = self._model._request([*self._system, *self.turns, turn], self._settings)
        printer, times, piece = _Printer(), [time.perf_counter()], Answer()
        try:
            with (
                closing(_Reading(is_stopped)) as reading,
                closing(self._model._answer(request, reading.note)) as pieces,
            ):
                for piece in pieces:
                    times.append(time.perf_counter())
                    if is_stopped():
                        break
                    printer.show(piece)
        except _Stopped:
            report("Stopped. The message is not part of the chat.")
            return
        self.turns += [turn, printer.finish()]

        report(f"\nPrompt: {_rate(reading.tokens, times[1] - times[0])}")
        if steps := len(times) - 2:
            report(f"Answer: {_rate(steps, times[-1] - times[1])}")
        if is_stopped():
            report("Stopped.")
        elif piece.finish_reason == "length":
            report("The answer reached --max-new-tokens or the end of the context, and may be cut short.")


class _Reading(ExitStack):
    """Shows a bar for a prompt that takes several steps."""

    def __init__(self, is_stopped: Callable[[], bool]) -> None:
        super().__init__()
        self._is_stopped = is_stopped
        self._bar: Any = None
        self.tokens = 0

    def note(self, progress: Progress) -> None:
        if not self.tokens:
            self.tokens = progress.unread
            return
        if self._bar is None:
            label, is_short = "Reading the prompt", not progress.unread
            bar: Any = click.progressbar(
                length=self.tokens, label=label, show_pos=True, hidden=is_short, file=sys.stderr
            )
            self._bar = self.enter_context(bar)
        self._bar.update(self.tokens - progress.unread - self._bar.pos)
        if not progress.unread:
            self.close()
        if self._is_stopped():
            raise _Stopped


class _Printer:
    def __init__(self) -> None:
        self._pieces: list[Answer] = []
        self._is_reasoning = False

    def show(self, piece: Answer) -> None:
        self._pieces.append(piece)
        if piece.reasoning:
            self._switch(is_reasoning=True)
            print(piece.reasoning, end="", flush=True, file=sys.stderr)
        if piece.text:
            self._switch(is_reasoning=False)
            print(piece.text, end="", flush=True)

    def finish(self) -> Message:
        """Returns the reply. The template decides whether the model sees its reasoning again."""
        self._switch(is_reasoning=False)
        print(flush=True)
        answer, reasoning = "".join(p.text for p in self._pieces), "".join(p.reasoning for p in self._pieces)
        return {"role": "assistant", "content": answer, "reasoning": reasoning}

    def _switch(self, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            report("Reasoning:" if is_reasoning else "\n")
        self._is_reasoning = is_reasoning


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens at {tokens / seconds:.1f} tokens/s"
