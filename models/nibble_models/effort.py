"""Turns OpenAI's `reasoning_effort` into a chat template's own variables."""

from collections.abc import Mapping
from typing import Any

from .chat import Chat
from .errors import PromptError

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_effort(variables: Mapping[str, Any], effort: Any, chat: Chat) -> dict[str, Any]:
    if not isinstance(effort, str) or effort not in _LEVELS:
        raise PromptError(f"reasoning_effort must be one of {', '.join(_LEVELS)}, and is {effort!r:.80}")
    if effort not in (levels := _levels(chat)):
        known = f"takes only {', '.join(levels)}" if levels else "has no means to set it"
        raise PromptError(f"reasoning_effort is {effort}, and this model's chat template {known}")
    if differing := [name for name, value in levels[effort].items() if variables.get(name, value) != value]:
        raise PromptError(f"reasoning_effort contradicts {differing[0]} in chat_template_kwargs")
    return {**variables, **levels[effort]}


def _levels(chat: Chat) -> dict[str, dict[str, Any]]:
    switch = chat.switch
    on = {switch: True} if switch else {}
    levels: dict[str, dict[str, Any]] = {}
    if switch or not chat.reasons():
        levels["none"] = {switch: False} if switch else {}
    if chat.mentions("reasoning_effort"):
        # gpt-oss's template writes any word, and the model knows three.
        named = _LEVELS[2:5] if chat.is_harmony else [level for level in _LEVELS if chat.mentions(level, quoted=True)]
        for level in named or _LEVELS[2:5]:
            variables = {"reasoning_effort": level} | (on if level != "none" else levels.get("none", {}))
            if chat.try_render(variables=variables):
                levels[level] = variables
    elif switch:
        levels |= {"low": on | {"low_effort": True}} if chat.mentions("low_effort") else {}
        levels |= {"medium": on, "high": on}
    return levels
