"""A chat with a model. Answers go to standard output, and all else to standard error."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Sequence

import click

from nibble_models.chat import Chat, Message, Piece
from nibble_models.generate import TOKENS_PER_RUN, Logits, generate
from nibble_models.sampling import Sampler

from .opening import Setup, find_folder, open_decoder
from .shared import report


class _Stopped(Exception):
    """While the prompt was being read."""


class Conversation:
    def __init__(self, model: str, setup: Setup, system: str | None, sampler: Sampler, limit: int) -> None:
        folder = find_folder(model, setup.device)
        self._chat = Chat(folder.path)
        folder = dataclasses.replace(folder, stop_tokens=folder.stop_tokens.union(self._chat.end_tokens))
        self._decoder = open_decoder(folder, folder.graph, setup.for_generation())
        self._sampler, self._limit = sampler, limit
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []

    def answer(self, message: str, is_stopped: Callable[[], bool] = lambda: False) -> None:
        """`is_stopped` is asked between runs. An answer that it ends is remembered as far as it came."""
        decoder = self._decoder
        prompt = self._chat.encode(message, self._system + self.turns, decoder.folder.context_length)
        unread = decoder.resume(prompt)
        start = time.perf_counter()
        try:
            logits = self._read(unread, is_stopped)
        except _Stopped:
            report("Stopped. The message is not part of the chat.")
            return
        prompt_read = time.perf_counter()
        tokens = itertools.takewhile(lambda _: not is_stopped(), generate(decoder, logits, self._limit, self._sampler))
        answer = _show(self._chat.read_reply(tokens, prompt))
        end = time.perf_counter()
        self.turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]

        report(f"\nPrompt: {_rate(len(unread), prompt_read - start)}")
        if steps := decoder.length - len(prompt):
            report(f"Answer: {_rate(steps, end - prompt_read)}")
        if is_stopped():
            report("Stopped.")
        elif steps + 1 == self._limit or decoder.length == decoder.folder.context_length:
            report("The answer reached --max-new-tokens or the end of the context, and may be cut short.")

    def _read(self, tokens: Sequence[int], is_stopped: Callable[[], bool]) -> Logits:
        self._decoder.require_room(tokens)
        is_short = len(tokens) <= TOKENS_PER_RUN
        with click.progressbar(
            length=len(tokens), label="Reading the prompt", show_pos=True, hidden=is_short, file=sys.stderr
        ) as bar:

            def advance(count: int) -> None:
                bar.update(count)
                if is_stopped():
                    raise _Stopped

            return self._decoder.feed(tokens, advance)


def _show(pieces: Iterable[Piece]) -> str:
    """Prints a reply as it arrives, and returns its answer."""
    answer = ""
    for is_reasoning, run in itertools.groupby(pieces, lambda piece: piece.is_reasoning):
        if is_reasoning:
            report("Reasoning:")
        for piece in run:
            print(piece.text, end="", flush=True, file=sys.stderr if is_reasoning else sys.stdout)
            answer += "" if is_reasoning else piece.text
        if is_reasoning:
            report("\n")
    print(flush=True)
    return answer


def _rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens at {tokens / seconds:.1f} tokens/s"
