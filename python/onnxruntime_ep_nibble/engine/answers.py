"""Turns the engine's events into answers."""

from dataclasses import dataclass, field

from nibble_models.chat import Chat
from nibble_models.reply import Reply
from nibble_models.tools.calls import ToolCall

from .events import Event, Failure, Progress, Token
from .request import Request

__all__ = ["Answer", "Answering", "ToolCall", "joined"]


@dataclass
class Answer:
    """A whole answer, or the part of it that is new. docs/python.md describes the fields."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    finish_reason: str | None = None
    prompt_token_ids: list[int] = field(default_factory=list)
    cached_tokens: int = field(default=0, compare=False)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None


class Answering:
    """Gives a piece for each token. The first also has all that is known of the prompt."""

    def __init__(self, request: Request, chat: Chat) -> None:
        self._request = request
        self._reply = Reply(chat.vocabulary, request.prompt, request.stop_texts, request.tags, request.calling)
        self._first: Answer | None = Answer(prompt_token_ids=list(request.prompt))
        if request.prompt_logprobs is not None:
            self._first.prompt_logprobs, self._first.prompt_top_logprobs = [None], [None]

    def add(self, event: Event) -> Answer | None:
        """The last piece has a `finish_reason`. After a stop string, the caller cancels the request."""
        if not isinstance(event, Token):
            if isinstance(event, Failure):
                raise event.error
            return self._add_progress(event)
        (token, logprob, alternatives), reason = event
        reply = self._reply
        text, reasoning = ("", "") if reason == "stop" else reply.add(token)
        is_reasoning = reply.is_reasoning and reason != "stop"
        if reason:
            last = reply.finish(is_cut=reason != "stop")
            text, reasoning = text + last[0], reasoning + last[1]
        piece = Answer(text, reasoning, [token], [], int(is_reasoning), "stop" if reply.is_stopped else reason, [])
        if (calls := reply.calls) is not None and calls.count:
            piece.tool_calls, calls.new = calls.new, []
            if piece.finish_reason == "stop":
                piece.finish_reason = "tool_calls"
        if self._request.logprobs is not None:
            piece.logprobs, piece.top_logprobs = [logprob], [alternatives]
        if (first := self._first) is not None:
            piece.prompt_token_ids, piece.cached_tokens = first.prompt_token_ids, first.cached_tokens
            piece.prompt_logprobs, piece.prompt_top_logprobs = first.prompt_logprobs, first.prompt_top_logprobs
            self._first = None
        return piece

    def _add_progress(self, progress: Progress) -> Answer | None:
        if (first := self._first) is None:
            return None
        first.cached_tokens = max(first.cached_tokens, progress.cached)
        if first.prompt_logprobs is not None and first.prompt_top_logprobs is not None:
            first.prompt_logprobs += [draw.logprob for draw in progress.scores]
            first.prompt_top_logprobs += [draw.alternatives for draw in progress.scores]
        if progress.unread or self._request.max_tokens != 0:
            return None
        first.finish_reason = "length"
        if self._request.logprobs is not None:
            first.logprobs, first.top_logprobs = [], []
        return first


def joined(pieces: list[Answer]) -> Answer:
    """It is made of the first piece."""
    whole = pieces[0]
    whole.text = "".join([piece.text for piece in pieces])
    whole.reasoning = "".join([piece.reasoning for piece in pieces])
    whole.token_ids = [token for piece in pieces for token in piece.token_ids]
    whole.reasoning_tokens = sum([piece.reasoning_tokens for piece in pieces])
    whole.tool_calls = [call for piece in pieces for call in piece.tool_calls]
    if whole.logprobs is not None:
        whole.logprobs = [logprob for piece in pieces for logprob in piece.logprobs or ()]
        whole.top_logprobs = [top for piece in pieces for top in piece.top_logprobs or ()]
    whole.finish_reason = pieces[-1].finish_reason
    return whole
