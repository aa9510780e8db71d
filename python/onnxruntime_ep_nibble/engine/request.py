"""Checks a prompt and its settings, before any work is done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypeGuard

import numpy as np

from nibble_models.chat import Chat
from nibble_models.effort import with_effort
from nibble_models.errors import PromptError
from nibble_models.folder import Folder
from nibble_models.json_values import require_json
from nibble_models.sampling import MAX_ALTERNATIVES, Sampler, require_integer
from nibble_models.thinking import Tags
from nibble_models.tools import choice
from nibble_models.tools.calls import Calling

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_SAMPLING = tuple(field.name for field in fields(Sampler))
_TEMPLATE = ("tools", "chat_template_kwargs", "reasoning_effort")
_SETTINGS = (
    "max_tokens",
    *_SAMPLING,
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    *choice.SETTINGS,
    "reasoning_effort",
    "chat_template_kwargs",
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
    calling: Calling | None = None


def read_request(prompt: Prompt, settings: Mapping[str, Any], folder: Folder, chat: Chat) -> Request:
    """A setting of None has its default."""
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise PromptError(
            f"the setting {ascii(unknown[0])[1:-1]:.80} is unknown; known settings: {', '.join(_SETTINGS)}"
        )
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        require_json(name, value, is_strict=name in (*_TEMPLATE, *choice.SETTINGS))
    if "logit_bias" in given:
        given["logit_bias"] = _biases(given["logit_bias"], folder)
    sampler = Sampler(**folder.sampling | {name: given[name] for name in _SAMPLING if name in given})
    require_integer("max_tokens", given.get("max_tokens", 0), 0)
    for name in ("logprobs", "prompt_logprobs"):
        require_integer(name, given.get(name, 0), 0, MAX_ALTERNATIVES)
    if not isinstance(ignore_eos := given.get("ignore_eos", False), bool):
        raise PromptError(f"ignore_eos must be True or False, and is {ignore_eos!r:.80}")
    stop_tokens = _tokens("stop_token_ids", given.get("stop_token_ids", []), folder)
    stop_texts, messages = _stop_texts(given.get("stop", [])), prompt if _is_chat(prompt) else ()
    if not messages and (misplaced := [name for name in _TEMPLATE if given.get(name) not in (None, [], (), {})]):
        raise PromptError(f"{misplaced[0]} needs a prompt that is a list of messages")
    chosen = choice.Choice.read(given, any(isinstance(each, Mapping) and each.get("tool_calls") for each in messages))
    variables = _variables(given, chat)
    if messages:
        prompt = chat.encode_messages(messages, folder.context_length, chosen.shown, variables)
    tokens, turns = _prompt_tokens(prompt, folder, chat), chat.turns(variables)
    form = chat.habits.form if chosen.shown or chosen.is_narrowed else None
    calling, grammar = chosen.plan(form, chat.vocabulary, tokens, turns.tags if turns.expects_reasoning else None)
    end_tokens = set() if ignore_eos else {*folder.stop_tokens, *chat.end_tokens}
    if form and form.hands_over in chat.vocabulary.added_ids and not ignore_eos:
        end_tokens.add(chat.vocabulary.added_ids[form.hands_over])
    if grammar and not (end_tokens or stop_tokens):
        cause = "ignore_eos is set" if ignore_eos else "the model has none"
        raise PromptError(f"an answer that is held to a schema or to a choice of tools needs an end token, and {cause}")
    return Request(
        tokens,
        sampler,
        given.get("max_tokens"),
        frozenset(token for token in (*end_tokens, *stop_tokens) if token < folder.vocab_size),
        stop_texts,
        given.get("logprobs"),
        given.get("prompt_logprobs"),
        turns.rewritten_of(tokens),
        messages[-1]["role"] if messages else None,
        turns.tags,
        grammar,
        calling,
    )


def _variables(given: Mapping[str, Any], chat: Chat) -> Mapping[str, Any]:
    if not isinstance(variables := given.get("chat_template_kwargs", {}), Mapping):
        raise PromptError("chat_template_kwargs must map names to values")
    return with_effort(variables, given["reasoning_effort"], chat) if "reasoning_effort" in given else variables


def _prompt_tokens(prompt: Any, folder: Folder, chat: Chat) -> list[int]:
    if isinstance(prompt, str):
        chat.require_room(prompt, folder.context_length)
        prompt = chat.encode_text(prompt)
    elif not _is_list(prompt):
        require_json("the prompt", prompt, is_strict=False)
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
        require_json(name, outside[0])
        raise PromptError(f"token {outside[0]} is outside the model's vocabulary of {folder.vocab_size}")
    return tokens


def _biases(biases: Any, folder: Folder) -> dict[int, float]:
    """In JSON, the tokens are written as text."""
    if not isinstance(biases, Mapping):
        raise PromptError(f"logit_bias must map token ids to numbers, and is {biases!r:.80}")
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in biases]
    return dict(zip(_tokens("logit_bias", keys, folder), biases.values(), strict=True))


def _stop_texts(stop: Any) -> tuple[str, ...]:
    texts = tuple(stop) if _is_list(stop) else (stop,)
    if not all(isinstance(text, str) and text for text in texts):
        raise PromptError(f"stop must be a text or a list of texts, none of them empty, and is {stop!r:.80}")
    return texts
