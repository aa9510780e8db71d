"""Reads the settings that say which tools an answer may call, and what its text must be."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..errors import PromptError
from ..grammar import require_enforceable
from ..thinking import Tags
from ..vocabulary import Vocabulary
from . import schemas
from .calls import Calling
from .forms import Form
from .lark import Lark
from .reader import is_word

SETTINGS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
MAX_TOOLS = 512
_NAME = re.compile(r"\S{1,128}")
_MODES = ("none", "auto", "required")


@dataclass(frozen=True)
class Choice:
    shown: list[Mapping[str, Any]]  # The definitions, for the template.
    allowed: dict[str, Mapping[str, Any]]  # The functions that may be called.
    must_call: bool
    is_narrowed: bool  # The model knows of tools that it may not call.
    is_single: bool
    may_end: bool  # As an answer with a grammar must.
    schema: Any  # Of the answer's text, or None.

    @classmethod
    def read(cls, settings: Mapping[str, Any], has_called: bool) -> Self:
        """`has_called` if the conversation has calls, which a model may imitate."""
        tools, parallel = settings.get("tools", []), settings.get("parallel_tool_calls", True)
        if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
            raise PromptError(f"tools must be a list of at most {MAX_TOOLS} JSON objects")
        if not isinstance(parallel, bool):
            raise PromptError(f"parallel_tool_calls must be true or false, and is {parallel!r:.80}")
        functions = {function["name"]: function for function in map(_function, tools)}
        if len(functions) < len(tools):
            raise PromptError("two of the tools have the same name")
        choice = settings.get("tool_choice", "auto")
        mode, names, is_named = _mode(choice, functions)
        if mode == "required" and not names:
            raise PromptError("tool_choice requires a call, and there are no tools")
        return cls(
            list(tools) if names else [],
            {name: functions[name] for name in names},
            mode == "required",
            0 < len(names) < len(functions) or (mode == "none" and has_called),
            is_named or not parallel,
            not settings.get("ignore_eos"),
            _schema(settings.get("response_format", {"type": "text"})),
        )

    def plan(
        self, form: Form | None, vocabulary: Vocabulary, prompt: Sequence[int], tags: Tags | None
    ) -> tuple[Calling | None, str | None]:
        """How to read the answer, and its grammar if it needs one."""
        tools = {name: function.get("parameters") or {} for name, function in self.allowed.items()}
        is_strict = any(function.get("strict") for function in self.allowed.values())
        needs_form = self.must_call or self.is_narrowed or is_strict or self.is_single or self.schema is not None
        if self.shown and form is None and needs_form:
            raise PromptError(
                "tools can only be shown, with no other setting that concerns them and no response_format: "
                "the model's chat template has no form of tool calls that Nibble reads"
            )
        is_bound = self.schema is not None or (form is not None and (self.must_call or self.is_narrowed or is_strict))
        if not (is_bound or (form and form.misspellings and self.may_end)):
            return Calling(form, tools, self.is_single) if form and tools else None, None
        lark, answer, calls, calling = Lark(vocabulary), None, None, None
        if self.schema is not None and not self.must_call:
            answer = lark.json(self.schema)
        elif form and not self.must_call:
            answer = lark.text(form, may_be_bare=not is_bound)
        if form and tools:
            tools = {name: _enforced(function, form, vocabulary) for name, function in self.allowed.items()}
            after_text = self.schema is None and not self.must_call
            calls = lark.calls(form, tools, self.is_single, after_text)
            calling = Calling(
                form, tools, self.is_single, is_enforced=True, may_be_bare=not is_bound, excludes_text=not after_text
            )
        grammar = lark.grammar(lark.reply(prompt, tags, answer, calls))
        require_enforceable(grammar)
        return calling, grammar


def _function(tool: Any) -> Mapping[str, Any]:
    """Some templates take a function with nothing around it."""
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise PromptError("each of tools must be a JSON object of type function")
    function = tool.get("function", tool)
    if not (
        isinstance(function, Mapping) and isinstance(function.get("name"), str) and _NAME.fullmatch(function["name"])
    ):
        raise PromptError("each of tools needs a function with a name, of at most 128 characters and no white space")
    for key, kind, what in (
        ("description", str, "text"),
        ("parameters", Mapping, "a schema"),
        ("strict", bool, "a flag"),
    ):
        if not isinstance(function.get(key), kind | None):
            raise PromptError(f"the {key} of the tool {function['name']!r} must be {what}")
    return function


def _mode(choice: Any, functions: Mapping[str, Any]) -> tuple[str, list[str], bool]:
    """With the tools that it allows, and whether it names one call."""
    if isinstance(choice, str) and choice in _MODES:
        return choice, [] if choice == "none" else list(functions), False
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    allowed = {"mode": "required", "tools": [choice]} if kind == "function" else None
    allowed = choice.get(kind) if kind == "allowed_tools" else allowed
    if not (
        isinstance(allowed, Mapping) and allowed.get("mode") in _MODES[1:] and isinstance(allowed.get("tools"), list)
    ):
        raise PromptError(
            f"tool_choice must be none, auto, required, a function or allowed_tools, and is {choice!r:.80}"
        )
    names = []
    for tool in allowed["tools"]:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or name not in functions:
            raise PromptError(f"tool_choice names the function {name!r:.80}, which is not among the tools")
        names.append(name)
    return str(allowed["mode"]), list(dict.fromkeys(names)), kind == "function"


def _schema(response_format: Any) -> Any:
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise PromptError(f"response_format must have the type text, json_object or json_schema, and has {kind!r:.80}")
    known = ("type", "json_schema") if kind == "json_schema" else ("type",)
    if unknown := [key for key, value in response_format.items() if key not in known and value is not None]:
        raise PromptError(f"a response_format of type {kind} has no {unknown[0]!r:.80}")
    if kind != "json_schema":
        return None if kind == "text" else {"type": "object"}
    described = response_format.get("json_schema")
    if not isinstance(described, Mapping) or not isinstance(described.get("schema"), Mapping):
        raise PromptError("response_format needs json_schema.schema, a JSON object")
    schemas.require_small_and_local(described["schema"])
    return described["schema"]


def _enforced(function: Mapping[str, Any], form: Form, vocabulary: Vocabulary) -> Mapping[str, Any]:
    """The schema that a grammar holds its arguments to. Unless it is strict, that may be only their names and types."""
    given = function.get("parameters") or {"properties": {}}
    schema, listed = {"type": "object", **given}, schemas.properties(given)
    is_listed = "properties" in given and listed.keys() >= set(schemas.required(given))
    if is_listed and schemas.has_only(given, "type", "properties", "required"):
        schema["additionalProperties"] = False  # A model should not make up arguments.
    try:
        if schema["type"] != "object":
            raise PromptError("its parameters must have the type object")
        schemas.require_small_and_local(schema)
        lark = Lark(vocabulary)
        require_enforceable(lark.grammar(lark.json(schema)))  # A form may show it only the schema's parts.
        require_enforceable(lark.grammar(lark.calls(form, {function["name"]: schema}, True, False)))
    except PromptError as error:
        if function.get("strict"):
            raise PromptError(f"the tool {function['name']!r} is strict, and {error}") from error
        known = {"string", "number", "boolean", "array", "object", "null"}
        kinds = {key: sorted(schemas.types(value, given) & known) for key, value in listed.items() if is_word(key)}
        kinds = dict(list(kinds.items())[: schemas.MAX_PROPERTIES])
        return {
            "type": "object",
            "properties": {key: {"type": kind} if kind else {} for key, kind in kinds.items()},
            "required": [key for key in schemas.required(given) if key in kinds],
            "additionalProperties": not kinds,
        }
    return schema
