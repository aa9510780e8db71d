"""/v1/responses. The server keeps no response, so a client sends the whole conversation each time."""

import itertools
import time
from dataclasses import dataclass, field

from pydantic_core import to_json

from ..engine.answers import Answer
from .errors import ApiError
from .fields import Json
from .forms import Form, Pieces, Usage, new_id
from .responses_body import ResponsesBody
from .served import Served

# For each type of item: the prefix of its id, and what its text's events are named for.
_KINDS = {
    "reasoning": ("rs_", "reasoning_text"),
    "message": ("msg_", "output_text"),
    "function_call": ("fc_", "function_call_arguments"),
}


@dataclass
class _Item:
    """The one that is being written."""

    fields: Json
    place: Json  # How events refer to its text.
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part: Json = {"type": _KINDS[self.fields["type"]][1], "text": "".join(self.texts)}
        return part | {"annotations": [], "logprobs": self.logprobs} if self.fields["type"] == "message" else part


class ResponsesForm(Form):
    def __init__(self, body: bytes, served: Served) -> None:
        fields = ResponsesBody.read(body)
        served.require_name(fields.model)
        self.requests = served.requests("input", fields.messages(), fields.chat_settings())
        self.is_streamed, self._served, self._usage = fields.stream, served, Usage(self.requests)
        self._numbers = itertools.count()
        self._events: list[bytes] = []
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._logprobs: list[Json] = []  # Of the answer's tokens that have had no text yet.
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
            "tool_choice": fields.tool_choice or "auto",
            "temperature": self.requests[0].sampler.temperature,
            "top_p": self.requests[0].sampler.top_p,
            **fields.model_dump(
                include={"instructions", "max_output_tokens", "metadata", "reasoning", "text", "tools"}
            ),
        }

    def whole(self, pieces: Pieces) -> Json:
        for index, piece in pieces:
            self.add(index, piece)
        return self._response

    def start(self) -> bytes:
        self._emit("created", {"response": self._response})
        self._emit("in_progress", {"response": self._response})
        return self._emitted()

    def add(self, index: int, piece: Answer) -> bytes:
        self._usage.add(index, piece)
        if piece.logprobs is not None and piece.top_logprobs is not None and not piece.reasoning_tokens:
            self._logprobs += self._served.scored(piece.token_ids, piece.logprobs, piece.top_logprobs)
        if piece.reasoning:
            self._write("reasoning", piece.reasoning)
        if piece.text or (piece.finish_reason and not (self._item or piece.tool_calls)):
            self._write("message", piece.text)
        for call in piece.tool_calls:
            if call.id is not None:
                self._open("function_call", {"call_id": call.id, "name": call.name, "arguments": ""})
            if call.arguments:
                self._write("function_call", call.arguments)
            self._logprobs = []
        if piece.finish_reason:
            self._finish(is_cut=piece.finish_reason == "length")
        return self._emitted()

    def end(self) -> bytes:
        self._emit(self._response["status"], {"response": self._response})
        return self._emitted()

    def fail(self, error: ApiError) -> bytes:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        failed = self.end()
        # The official client raises for the key `error`.
        event = {"type": "error", "code": error.code, "message": str(error), "param": error.param} | error.body()
        return failed + b"event: error\ndata: %b\n\n" % to_json(event | {"sequence_number": next(self._numbers)})

    def _open(self, kind: str, fields: Json) -> _Item:
        self._close("completed")
        fields = {"id": new_id(_KINDS[kind][0]), "type": kind, "status": "in_progress"} | fields
        item = self._item = _Item(fields, {"item_id": fields["id"], "output_index": len(self._output)})
        self._emit("output_item.added", {"output_index": len(self._output), "item": fields})
        if "content" in fields:
            item.place["content_index"] = 0
            self._emit("content_part.added", item.place | {"part": item.part()})
        return item

    def _write(self, kind: str, text: str) -> None:
        item = self._item
        if item is None or item.fields["type"] != kind:
            more: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            item = self._open(kind, more | {"content": []})
        item.texts.append(text)
        delta: Json = item.place | {"delta": text}
        if kind == "message":
            delta["logprobs"], self._logprobs = self._logprobs, []
            item.logprobs += delta["logprobs"]
        self._emit(f"{_KINDS[kind][1]}.delta", delta)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        fields, part = item.fields, item.part()
        if "content" in fields:
            fields["content"] = [part]
            logprobs = {"logprobs": item.logprobs} if fields["type"] == "message" else {}
            self._emit(f"{part['type']}.done", item.place | {"text": part["text"]} | logprobs)
            self._emit("content_part.done", item.place | {"part": part})
        else:
            fields["arguments"] = part["text"]
            self._emit(f"{part['type']}.done", item.place | {"name": fields["name"], "arguments": part["text"]})
        fields["status"], self._item = status, None
        self._emit("output_item.done", {"output_index": len(self._output), "item": fields})
        self._output.append(fields)

    def _finish(self, is_cut: bool) -> None:
        usage, status = self._usage, "incomplete" if is_cut else "completed"
        self._close(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.answer,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.answer,
            },
        }

    def _emit(self, name: str, fields: Json) -> None:
        if self.is_streamed:
            event = {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields
            self._events.append(b"event: response.%b\ndata: %b\n\n" % (name.encode(), to_json(event)))

    def _emitted(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
