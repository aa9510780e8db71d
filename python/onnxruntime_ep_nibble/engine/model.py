"""What `nibble.load` returns."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, Self

from nibble_models.chat import Chat
from nibble_models.errors import PromptError
from nibble_models.folder import Folder

from .._placement import Placement
from .answers import Answer, Answering, joined
from .core import Engine
from .events import Progress
from .readers import Mailbox, SharedEngine
from .request import Prompt, Request, read_request

__all__ = ["Answer", "Model"]

# Half a million pieces would keep the garbage collector busy, so `generate` joins them as they come.
_LOOSE_PIECES = 64


class Model:
    """It may be used from several threads."""

    def __init__(self, engine: Engine, folder: Folder, chat: Chat, placement: Placement | None = None) -> None:
        self.placement = placement  # On an NVIDIA GPU, what is there and what is on the host.
        self._engine, self._shared, self._folder, self._chat = engine, SharedEngine(engine), folder, chat

    @property
    def context_length(self) -> int:
        return self._folder.context_length

    @property
    def vocab_size(self) -> int:
        return self._folder.vocab_size

    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[Answer]:
        """One answer for each prompt. All prompts are checked first, and then answered together."""
        if not isinstance(prompts, list | tuple) or any(isinstance(prompt, int | dict) for prompt in prompts):
            raise PromptError("generate takes a list of prompts: put a single one in a list of its own")
        requests = [self._request(prompt, settings) for prompt in prompts]
        answers: list[list[Answer]] = [[] for _ in requests]
        with closing(self._pieces(requests)) as pieces:
            for index, piece in pieces:
                answer = answers[index]
                answer.append(piece)
                if piece.finish_reason or len(answer) > _LOOSE_PIECES:
                    answer[:] = [joined(answer)]
        return [whole for [whole] in answers]

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[Answer]:
        """Yields a piece for each new token. Closing it cancels the answer."""
        return self._answer(self._request(prompt, settings))

    def close(self) -> None:
        """Frees the model's memory. A stream that is still open then raises."""
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, settings: dict[str, Any]) -> Request:
        return read_request(prompt, settings, self._folder, self._chat)

    def _answer(self, request: Request, on_progress: Callable[[Progress], object] = id) -> Generator[Answer]:
        with closing(self._pieces([request], on_progress)) as pieces:
            for _, piece in pieces:
                yield piece

    def _pieces(
        self, requests: Sequence[Request], on_progress: Callable[[Progress], object] = id
    ) -> Generator[tuple[int, Answer]]:
        """With the index of their request."""
        mailbox: Mailbox = deque()
        readers = [(index, Answering(request, self._chat)) for index, request in enumerate(requests)]
        unfinished = dict(zip(self._shared.submit(requests, mailbox), readers, strict=True))
        try:
            while unfinished:
                key, event = self._shared.next_event(mailbox)
                if key not in unfinished:  # It has met a stop string.
                    continue
                if isinstance(event, Progress):
                    on_progress(event)
                index, answering = unfinished[key]
                if (piece := answering.add(event)) is None:
                    continue
                if piece.finish_reason:
                    self._shared.leave(key)
                    del unfinished[key]
                yield index, piece
        finally:
            for key in unfinished:
                self._shared.leave(key)
