"""Checks a prompt and its settings, before any work is done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypeGuard

import numpy as np

from nibble_models.chat import Chat
from nibble_models.errors import PromptError
from nibble_models.folder import Folder
from nibble_models.sampling import MAX_ALTERNATIVES, Sampler, require_integer
from nibble_models.thinking import Tags

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_SAMPLING = tuple(field.name for field in fields(Sampler))
_TEMPLATE = ("tools", "chat_template_kwargs")
_SETTINGS = (
    "max_tokens",
    *_SAMPLING,
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    *_TEMPLATE,
)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampler: Sampler
    max_tokens: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    stop_texts: tuple[str, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    rewritten: int = 0  # The prompt's last tokens, which the template replaces in a chat's next turn.
    last_role: str | None = None  # Of a chat's messages.
    tags: Tags | None = None  # Around the reasoning.
    grammar: str | None = None  # For `Grammars.matcher`.


def read_request(prompt: Prompt, settings: Mapping[str, Any], folder: Folder, chat: Chat) -> Request:
    """A setting of None has its default."""
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise PromptError(f"the setting {unknown[0]} is unknown; known settings: {', '.join(_SETTINGS)}")
    given = {name: value for name, value in settings.items() if value is not None}
    if "logit_bias" in given:
        given["logit_bias"] = _biases(given["logit_bias"], folder)
    sampler = Sampler(**folder.sampling | {name: given[name] for name in _SAMPLING if name in given})
    require_integer("max_tokens", given.get("max_tokens", 0), 0)
    for name in ("logprobs", "prompt_logprobs"):
        require_integer(name, given.get(name, 0), 0, MAX_ALTERNATIVES)
    if not isinstance(ignore_eos := given.get("ignore_eos", False), bool):
        raise PromptError(f"ignore_eos must be True or False, and is {ignore_eos!r}")
    end_tokens = set() if ignore_eos else folder.stop_tokens.union(chat.end_tokens)
    tokens = _prompt_tokens(prompt, given, folder, chat)
    turns = chat.turns(given.get("chat_template_kwargs"))
    return Request(
        tokens,
        sampler,
        given.get("max_tokens"),
        frozenset([*end_tokens, *_tokens("stop_token_ids", given.get("stop_token_ids", []), folder)]),
        _stop_texts(given.get("stop", [])),
        given.get("logprobs"),
        given.get("prompt_logprobs"),
        turns.rewritten_of(tokens),
        prompt[-1]["role"] if _is_chat(prompt) else None,
        turns.tags,
    )


def _prompt_tokens(prompt: Any, given: Mapping[str, Any], folder: Folder, chat: Chat) -> list[int]:
    is_chat = _is_chat(prompt)
    if not is_chat and (misplaced := [name for name in _TEMPLATE if given.get(name)]):
        raise PromptError(f"{misplaced[0]} needs a prompt that is a list of messages")
    if is_chat:
        tools, variables = given.get("tools"), given.get("chat_template_kwargs")
        prompt = chat.encode_messages(prompt, folder.context_length, tools, variables)
    elif isinstance(prompt, str):
        chat.require_room(prompt, folder.context_length)
        prompt = chat.encode_text(prompt)
    elif not _is_list(prompt):
        raise PromptError(f"a prompt must be text, a list of messages or a list of token ids, and is {prompt!r:.80}")
    if len(prompt) == 0:
        raise PromptError("the prompt is empty")
    if len(prompt) > folder.context_length:
        raise PromptError(f"{len(prompt)} tokens do not fit the model's context of {folder.context_length}")
    return _tokens("the prompt", prompt, folder)


def _is_chat(prompt: Any) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    return _is_list(prompt) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _tokens(name: str, values: Any, folder: Folder) -> list[int]:
    if not _is_list(values):
        raise PromptError(f"{name} must be a list of token ids, and is {values!r:.80}")
    if wrong := [kind for kind in set(map(type, values)) if kind is bool or not issubclass(kind, Integral)]:
        raise PromptError(f"{name} must hold token ids, and has a {wrong[0].__name__}")
    tokens = list(map(int, values))
    # A kernel would answer such a token with zeros.
    if outside := [
        token for token in (min(tokens, default=0), max(tokens, default=0)) if not 0 <= token < folder.vocab_size
    ]:
        raise PromptError(f"token {outside[0]} is outside the model's vocabulary of {folder.vocab_size}")
    return tokens


def _biases(biases: Any, folder: Folder) -> dict[int, float]:
    """In JSON, the tokens are written as text."""
    if not isinstance(biases, Mapping):
        raise PromptError(f"logit_bias must map token ids to numbers, and is {biases!r:.80}")
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in biases]
    return dict(zip(_tokens("logit_bias", keys, folder), biases.values(), strict=True))


def _stop_texts(stop: Any) -> tuple[str, ...]:
    texts = tuple(stop) if _is_list(stop) else (stop,)
    if not all(isinstance(text, str) and text for text in texts):
        raise PromptError(f"stop must be a text or a list of texts, none of them empty, and is {stop!r:.80}")
    return texts
