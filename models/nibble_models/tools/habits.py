"""What a chat template does with tools, their calls and their results, as seen on short conversations."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from .forms import FORMS, HARMONY, Form, described_form
from .reader import Reader

Render = Callable[[list[Any], dict[str, Any]], str]  # It gives no text where the template fails.

_ARGUMENTS = {"place": "Oslo", "days": 2}
_SCHEMA = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Where"},
        "days": {"type": "integer", "description": "When"},
    },
    "required": ["place"],
}
_NAMES, _RESULT, _QUESTION = ("find_rain", "find_snow"), "Dry at noon", {"role": "user", "content": "Any umbrellas?"}
_TOOLS = {
    "tools": [
        {"type": "function", "function": {"name": name, "description": "Looks", "parameters": _SCHEMA}}
        for name in _NAMES
    ]
}


@dataclass(frozen=True)
class Habits:
    form: Form | None
    writes_calls: bool = False  # Or else they must be put into the content.
    writes_several: bool = True  # In one message.
    shows_results: bool = False
    wants_text: bool = False  # Arguments as JSON text, and not as an object.
    wants_short_ids: bool = False  # Of nine letters and digits.


def find_habits(render: Render, added: set[str], is_harmony: bool) -> Habits:
    def turn(count: int, wants_text: bool, wants_short_ids: bool) -> str:
        """The text after the question."""
        arguments = json.dumps(_ARGUMENTS) if wants_text else _ARGUMENTS
        ids = [f"{'' if wants_short_ids else 'call_'}abcdefgh{index}" for index in range(count)]
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name in zip(ids, _NAMES, strict=False)
        ]
        results = [{"role": "tool", "tool_call_id": id, "content": _RESULT} for id in ids]
        text = render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results], _TOOLS)
        return text.partition(_QUESTION["content"])[2]

    described = HARMONY if is_harmony else described_form(render([_QUESTION], _TOOLS), added)
    for wants in product((False, True), repeat=2):
        if "Oslo" in (text := turn(1, *wants)):
            form = HARMONY if is_harmony else next((form for form in FORMS if _is_written(form, text)), None)
            return Habits(form, True, turn(2, *wants).count("Oslo") > 1, _RESULT in text, *wants)
    return Habits(described, shows_results=_RESULT in turn(1, False, False))


def _is_written(form: Form, text: str) -> bool:
    starts = [match.end() for match in re.finditer(re.escape(form.opening), text)]
    if form.bare_start == "{" and f'"{form.arguments_key}"' in text:
        starts.append(text.find("{"))
    for start in starts:
        with suppress(ValueError):
            [(name, arguments)], _ = Reader(form, {_NAMES[0]: _SCHEMA}).read(text, start, has_ended=False)
            if (name, json.loads(arguments)) == (_NAMES[0], _ARGUMENTS):
                return True
    return False
