"""Checks messages in the form of OpenAI's chat API, and puts them as a template needs them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from .errors import PromptError
from .json_values import require_json
from .tools.forms import HARMONY, Form, Syntax
from .tools.habits import Habits

Message = Mapping[str, Any]

MAX_MESSAGES = 4096  # Some templates look at each pair of them.
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates read one or another.


def checked(message: Any, number: int) -> dict[str, Any]:
    """With its content as one text, its calls' arguments as objects, and no field that is null."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {number} must be an object with a role")
    fields = {key: value for key, value in message.items() if value is not None}
    role = fields["role"] = "system" if fields["role"] == "developer" else fields["role"]
    content = fields.get("content", fields.get("refusal", "") if role == "assistant" else None)
    if isinstance(content, list | tuple) and None not in (texts := list(map(_text_of, content))):
        content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise PromptError(f"the content of message {number} must be text, or a list of parts of type text")
    fields["content"] = content
    if wrong := [key for key in ("name", "tool_call_id", *REASONING_KEYS) if not isinstance(fields.get(key, ""), str)]:
        raise PromptError(f"the {wrong[0]} of message {number} must be text")
    if unread := [key for key in ("function_call", "audio") if key in fields]:
        raise PromptError(f"the {unread[0]} of message {number} is not supported")
    if not isinstance(calls := fields.pop("tool_calls", []), list | tuple) or (calls and role != "assistant"):
        raise PromptError(f"the tool_calls of message {number} must be a list, and an assistant's")
    if calls:
        fields["tool_calls"] = [_checked_call(call, number) for call in calls]
    if role == "assistant" and (given := [fields[key] for key in REASONING_KEYS if fields.get(key)]):
        fields |= {key: fields.get(key) or given[0] for key in REASONING_KEYS}
    return fields


def _text_of(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return part[kind] if kind in ("text", "refusal") and isinstance(part.get(kind), str) else None


def _checked_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise PromptError(f"each of the tool_calls of message {number} needs a function with a name")
    if call.get("type") not in (None, "function") or not isinstance(call.get("id"), str | None):
        raise PromptError(f"each of the tool_calls of message {number} must be of type function, with text as its id")
    what, arguments = f"the arguments of a tool call in message {number}", function.get("arguments")
    try:
        arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise PromptError(f"{what} are not JSON: {error}") from error
    if not isinstance(arguments, Mapping | None):
        raise PromptError(f"{what} must be a JSON object")
    require_json(what, arguments)
    function = {"name": function["name"], "arguments": arguments or {}}
    own = {key: value for key, value in call.items() if value is not None and key != "index"}
    return (
        {"type": "function", **own, "function": function}
        if "function" in call
        else own | function | {"function": function}
    )


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """At the start, for a template that would drop or refuse the others."""
    texts = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def with_calls_fitted(messages: Sequence[Message], habits: Habits) -> list[Message]:
    """The messages are masked already, since this may write a form's markers into them."""
    if not habits.shows_results and any(message["role"] == "tool" for message in messages):
        raise PromptError("the chat template does not show messages of the role tool to the model")
    fitted: list[Message] = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", [])
        if habits.form == HARMONY and calls and message["content"] and message.get("thinking"):
            # Its template takes either for the reasoning, and refuses both.
            message = {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}
        if calls and not habits.writes_calls:
            plain = {key: value for key, value in message.items() if key != "tool_calls"}
            fitted += [plain | {"content": message["content"] + _written(calls, habits.form)}, *results]
        elif len(calls) > 1 and not habits.writes_several:
            for index, call in enumerate(calls):
                fitted.append({**({"role": "assistant", "content": ""} if index else message), "tool_calls": [call]})
                fitted += results[index : index + 1 if index + 1 < len(calls) else None]
        else:
            fitted += [message, *results]
    return [_as_wanted(message, habits) for message in fitted]


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, and the results of its calls. Most templates show no ids, so the order must tell which is whose."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    for message, results in groups:
        places = {call.get("id"): index for index, call in enumerate(message.get("tool_calls", ()))}
        if all(result.get("tool_call_id") in places for result in results):
            results.sort(key=lambda result: places[result.get("tool_call_id")])
    return groups


def _as_wanted(message: Message, habits: Habits) -> Message:
    def short(id: str) -> str:
        return id if len(id) == 9 else xxh3_64_hexdigest(ascii(id).encode())[:9]

    fields, calls = dict(message), message.get("tool_calls", ())
    if habits.wants_short_ids:
        calls = [{**call, "id": short(call.get("id", ""))} for call in calls]
        fields |= {"tool_call_id": short(fields.get("tool_call_id", ""))} if fields["role"] == "tool" else {}
    if habits.wants_text:
        calls = [
            {**call, "function": {**call["function"], "arguments": _json(call["function"]["arguments"])}}
            for call in calls
        ]
    return fields | ({"tool_calls": calls} if calls else {})


def _written(calls: Sequence[Message], form: Form | None) -> str:
    """As the model would have written them."""
    if form is None or form == HARMONY:
        raise PromptError("the chat template does not show earlier tool_calls to the model")
    texts = [_written_call(call["function"], form) for call in calls]
    bodies = texts if form.between is None else [form.between.replace("\n", " ").join(texts)]
    return "\n".join(f"{form.opening}{form.start}{body}{form.end}{form.closing}" for body in bodies)


def _written_call(function: Message, form: Form) -> str:
    if form.syntax == Syntax.OBJECT:
        return _json(function)
    is_tagged, members = form.syntax == Syntax.TAGS, []
    for key, value in function["arguments"].items():
        is_plain = isinstance(value, str) if is_tagged else isinstance(value, bool | None)
        text = f"{form.padding}{value if is_plain else _json(value)}{form.padding}"
        members.append(f"{form.before_key}{key}{form.after_key}{text}{form.after_value}")
    arguments = ("" if is_tagged else ", ").join(members)
    return f"{form.before_name}{function['name']}{form.after_name}{arguments}{form.after_call}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
