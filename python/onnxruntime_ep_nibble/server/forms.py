"""What a route makes of a body: requests for the engine, and then a response of their answers."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic_core import to_json

from ..engine.answers import Answer
from ..engine.request import Request
from .errors import ApiError
from .fields import ChoicesBody, Json
from .served import Served

Pieces = Sequence[tuple[int, Answer]]  # Each with the index of its request.


class Form(ABC):
    """It is used either for `whole`, or for a stream: `start`, `add` for each piece, and then `end` or `fail`."""

    requests: list[Request]
    is_streamed: bool

    @abstractmethod
    def __init__(self, body: bytes, served: Served) -> None: ...

    @abstractmethod
    def whole(self, pieces: Pieces) -> Json: ...

    def start(self) -> bytes:
        return b""

    @abstractmethod
    def add(self, index: int, piece: Answer) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def fail(self, error: ApiError) -> bytes: ...


class Usage:
    """A prompt counts once, however many choices it has."""

    def __init__(self, requests: Sequence[Request], n: int = 1) -> None:
        self._n = n
        self.prompt = sum(len(request.prompt) for request in requests[::n])
        self.cached = self.answer = self.reasoning = 0

    def add(self, index: int, piece: Answer) -> None:
        self.answer += len(piece.token_ids)
        self.reasoning += piece.reasoning_tokens
        if index % self._n == 0:
            self.cached += piece.cached_tokens


class ChoicesForm(Form):
    """What chat completions and completions have in common."""

    def _begin(self, body: ChoicesBody, served: Served, prefix: str, kind: str) -> None:
        self.is_streamed, self._options, self._served = body.stream, body.stream_options, served
        self._usage = Usage(self.requests, body.n)
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": served.name}
        self._event_head = b"data: " + to_json(self._head)[:-1] + b',"choices":['
        self._event_tail = b'],"usage":null}\n\n' if self._options.include_usage else b"]}\n\n"

    @abstractmethod
    def _choice(self, index: int, pieces: list[Answer]) -> Json:
        """Of a whole response."""

    @abstractmethod
    def _delta(self, index: int, piece: Answer) -> Json: ...

    def whole(self, pieces: Pieces) -> Json:
        choices: list[list[Answer]] = [[] for _ in self.requests]
        for index, piece in pieces:
            self._usage.add(index, piece)
            choices[index].append(piece)
        return self._head | {"choices": [self._choice(*each) for each in enumerate(choices)], "usage": self._used()}

    def add(self, index: int, piece: Answer) -> bytes:
        self._usage.add(index, piece)
        return self._event(self._delta(index, piece))

    def end(self) -> bytes:
        return (self._event_head + self._usage_tail()) * self._options.include_usage + b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> bytes:
        return b"data: %b\n\ndata: [DONE]\n\n" % to_json(error.body())

    def _event(self, choice: Json) -> bytes:
        tail = self._usage_tail() if self._options.continuous_usage_stats else self._event_tail
        return self._event_head + to_json(choice) + tail

    def _usage_tail(self) -> bytes:
        return b'],"usage":%b}\n\n' % to_json(self._used())

    def _used(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.answer,
            "total_tokens": usage.prompt + usage.answer,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
