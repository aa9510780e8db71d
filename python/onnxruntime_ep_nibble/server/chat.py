"""/v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ..engine.answers import Answer, ToolCall, joined
from .errors import ApiError
from .fields import ChoicesBody, ConversationBody, Fields, Json, Length
from .forms import ChoicesForm
from .served import Served


class _Part(Fields):
    type: Literal["text"]
    text: str
    # Harmless.
    prompt_cache_breakpoint: Any = Field(None, exclude=True)
    cache_control: Any = Field(None, exclude=True)


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    refusal: Literal[""] = Field("", exclude=True)
    # Harmless: clients add them to an answer, and send them back with it.
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)
    provider_specific_fields: Any = Field(None, exclude=True)
    cache_control: Any = Field(None, exclude=True)


class ChatBody(ChoicesBody, ConversationBody):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"
    prediction: Json | None = None  # Harmless: a guess at the answer, for speed.


class ChatForm(ChoicesForm):
    def __init__(self, body: bytes, served: Served) -> None:
        fields = ChatBody.read(body)
        served.require_name(fields.model)
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        settings = fields.settings() | {
            "max_tokens": min(filter(None, [fields.max_tokens, fields.max_completion_tokens]), default=None),
            "logprobs": fields.top_logprobs or 0 if fields.logprobs else None,
            "tools": fields.tools,
            "tool_choice": fields.tool_choice,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "response_format": fields.response_format,
            "reasoning_effort": fields.reasoning_effort,
            "chat_template_kwargs": fields.chat_template_kwargs,
        }
        messages = [message.model_dump(exclude_none=True) for message in fields.messages]
        self.requests = served.requests("messages", messages, settings, fields.n)
        self._begin(fields, served, "chatcmpl-", "chat.completion.chunk" if fields.stream else "chat.completion")

    def start(self) -> bytes:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._event({"index": index} | first) for index in range(len(self.requests)))

    def _choice(self, index: int, pieces: list[Answer]) -> Json:
        answer = joined(pieces)
        message: Json = {"role": "assistant", "content": None if answer.tool_calls else "", "refusal": None}
        message |= _said(answer)
        for call in message.get("tool_calls", ()):
            del call["index"]
        logprobs = self._logprobs(answer)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish_reason}

    def _delta(self, index: int, piece: Answer) -> Json:
        delta = _said(piece) or {"content": ""}
        return {"index": index, "delta": delta, "logprobs": self._logprobs(piece), "finish_reason": piece.finish_reason}

    def _logprobs(self, answer: Answer) -> Json | None:
        if answer.logprobs is None or answer.top_logprobs is None:
            return None
        return {"content": self._served.scored(answer.token_ids, answer.logprobs, answer.top_logprobs), "refusal": None}


def _said(answer: Answer) -> Json:
    said: Json = {"content": answer.text} if answer.text else {}
    if answer.reasoning:  # Clients read one or the other.
        said["reasoning"] = said["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        said["tool_calls"] = list(map(_call, answer.tool_calls))
    return said


def _call(call: ToolCall) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
