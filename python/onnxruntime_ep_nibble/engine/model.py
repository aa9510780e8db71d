"""What `nibble.load` returns."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Self

from nibble_models.chat import Chat
from nibble_models.errors import PromptError
from nibble_models.folder import Folder
from nibble_models.reply import Reply

from .core import Engine, Progress, Token
from .request import Prompt, Request, read_request


@dataclass
class Answer:
    """A whole answer, or the part of it that is new. docs/python.md describes the fields."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None


class Model:
    """It may be used from several threads."""

    def __init__(self, engine: Engine, folder: Folder, chat: Chat) -> None:
        self._engine, self._folder, self._chat = engine, folder, chat

    @property
    def context_length(self) -> int:
        return self._folder.context_length

    @property
    def vocab_size(self) -> int:
        return self._folder.vocab_size

    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[Answer]:
        """One answer for each prompt. All prompts are checked before the first is answered."""
        if not isinstance(prompts, list | tuple) or any(isinstance(prompt, int | dict) for prompt in prompts):
            raise PromptError("generate takes a list of prompts: put a single one in a list of its own")
        requests = [self._request(prompt, settings) for prompt in prompts]
        return [_joined(list(self._answer(request))) for request in requests]

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[Answer]:
        """Yields a piece for each new token. Closing it cancels the answer."""
        return self._answer(self._request(prompt, settings))

    def close(self) -> None:
        """Frees the model's memory. A stream that is still open then raises."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, prompt: Prompt, settings: dict[str, Any]) -> Request:
        return read_request(prompt, settings, self._folder, self._chat)

    def _answer(self, request: Request, on_progress: Callable[[Progress], object] = id) -> Generator[Answer]:
        reply = Reply(self._chat.tokenizer, request.prompt, request.stop_texts, request.tags)
        piece = Answer(prompt_token_ids=list(request.prompt))
        if request.prompt_logprobs is not None:
            piece.prompt_logprobs, piece.prompt_top_logprobs = [None], [None]
        with closing(self._engine.run(request)) as events:
            for event in events:
                if isinstance(event, Progress):
                    _add_scores(piece, event)
                    on_progress(event)
                    continue
                _add_token(piece, event, request, reply)
                if piece.finish_reason:
                    break
                yield piece
                piece = Answer()
        if not piece.finish_reason:  # No token was asked for.
            piece.finish_reason = "length"
            piece.logprobs, piece.top_logprobs = (None, None) if request.logprobs is None else ([], [])
        yield piece


def _add_scores(piece: Answer, progress: Progress) -> None:
    if piece.prompt_logprobs is not None and piece.prompt_top_logprobs is not None:
        piece.prompt_logprobs += [draw.logprob for draw in progress.scores]
        piece.prompt_top_logprobs += [draw.alternatives for draw in progress.scores]


def _add_token(piece: Answer, token: Token, request: Request, reply: Reply) -> None:
    piece.token_ids = [token.draw.token]
    if request.logprobs is not None:
        piece.logprobs, piece.top_logprobs = [token.draw.logprob], [token.draw.alternatives]
    parts = [] if token.finish_reason == "stop" else [reply.add(token.draw.token)]
    if token.finish_reason:
        parts.append(reply.finish())
    piece.text, piece.reasoning = ("".join(texts) for texts in zip(*parts, strict=True))
    piece.finish_reason = "stop" if reply.is_stopped else token.finish_reason


def _joined(pieces: list[Answer]) -> Answer:
    whole = pieces[0]
    whole.text = "".join(piece.text for piece in pieces)
    whole.reasoning = "".join(piece.reasoning for piece in pieces)
    whole.token_ids = [token for piece in pieces for token in piece.token_ids]
    if whole.logprobs is not None:
        whole.logprobs = [logprob for piece in pieces for logprob in piece.logprobs or ()]
        whole.top_logprobs = [top for piece in pieces for top in piece.top_logprobs or ()]
    whole.finish_reason = pieces[-1].finish_reason
    return whole
