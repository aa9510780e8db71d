"""The fields of /v1/responses, and their meaning in a chat."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from .errors import ApiError
from .fields import ConversationBody, Fields, Json, Length


class _Part(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    # Harmless.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None
    prompt_cache_breakpoint: Any = None


class _Item(Fields):
    type: str = "message"
    id: str | None = None
    status: str | None = None


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    phase: str | None = None


class _Reasoning(_Item):
    content: list[_Part] = Field([])
    summary: list[_Part] = Field([])


class _Call(_Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _Result(_Item):
    call_id: str
    output: str | list[_Part]
    name: str | None = None


_AnyItem = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="Input should be a message, reasoning, function_call or function_call_output",
    ),
]


class _Tool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Literal[False] = Field(False, exclude=True)


class _Effort(Fields):
    effort: str | None = None
    # These leave the choice to the server. It writes no summary, since it gives the reasoning itself.
    summary: Literal["auto"] | None = None
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class _Text(Fields):
    format: Json = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(ConversationBody):
    input: str | Annotated[list[_AnyItem], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tools: list[_Tool] = Field([])
    tool_choice: str | Json | None = None
    reasoning: _Effort = _Effort()
    text: _Text = _Text()
    include: list[str] = Field([])  # But for the log-probabilities, these are parts of items that we never make.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    # Harmless.
    storage_routing: Json | None = None
    client_metadata: Json | None = None

    def chat_settings(self) -> Json:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.settings() | {
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs or 0 if has_logprobs else None,
            "tools": [_nested(tool.model_dump(exclude_none=True)) for tool in self.tools] or None,
            "tool_choice": _tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": _nested(self.text.format),
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }

    def messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls, where they come in that order, are one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant_without(*keys: str) -> Json:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & keys:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, _Reasoning):
                assistant_without("reasoning", "content", "tool_calls")["reasoning"] = _text(
                    item.content or item.summary
                )
            elif isinstance(item, _Call):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                assistant_without().setdefault("tool_calls", []).append(call)
            elif isinstance(item, _Result):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif item.role == "assistant":
                assistant_without("content")["content"] = _text(item.content)
            else:
                messages.append({"role": item.role, "content": _text(item.content)})
        return messages


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _nested(flat: Json) -> Json:
    """Where a response has {"type": T, ...}, a chat has {"type": T, T: {...}}."""
    kind, rest = str(flat.get("type")), {name: value for name, value in flat.items() if name != "type"}
    return {"type": kind, kind: rest} if rest else flat


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    tools = choice.get("tools", [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ApiError(400, "tool_choice.tools must be a list of objects", "tool_choice")
    return _nested(choice | {"tools": list(map(_nested, tools))} if tools else choice)
