"""Turns text and messages into tokens, by a model's chat template and tokenizer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from . import harmony
from .encoding import Encoder
from .errors import PromptError
from .json_values import require_json
from .messages import MAX_MESSAGES, ROLES, Message, checked, with_calls_fitted, with_one_system_message
from .thinking import MARKERS, find_tags
from .tokenizer import load_tokenizer
from .tools import forms
from .tools.habits import Habits, find_habits
from .turns import TRIALS, Turns, common_length
from .vocabulary import Vocabulary

__all__ = ["Chat", "Message"]

_CHARACTERS_PER_COUNT = 1 << 16
# Templates look these up, so they stay as they are even if a control token is named after one.
_SCHEMA_WORDS = {"type", "function", "name", "description", "parameters", "properties", "required", "arguments", "id"}
_SCHEMA_WORDS |= {"items", "enum", "default", "object", "array", "string", "number", "integer", "boolean"}


class Chat:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaded = load_tokenizer(folder)
        self.tokenizer: Tokenizer = self._loaded.backend_tokenizer
        self.vocabulary = Vocabulary(self.tokenizer)
        self.is_harmony = harmony.Channels.after(self.vocabulary, ()) is not None
        self.class_name = type(self._loaded).__name__
        self.has_template: bool = self._loaded.chat_template is not None
        self._templates = str(self._loaded.chat_template or "")
        self._encoder = Encoder(self.tokenizer, self._markup())

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those that the tokenizer names. The model's config may name others."""
        named = [self._loaded.special_tokens_map.get(key) for key in ("eos_token", "eot_token")]
        if self.is_harmony:
            named += harmony.END_TOKENS
        return [id for id in map(self.tokenizer.token_to_id, filter(None, named)) if id is not None]

    def token_bytes(self, token: int) -> bytes:
        """Exactly, though they may be a part of a character. A special token has those of its name."""
        return self.vocabulary.bytes_of(token)

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def encode(self, prompt: str, history: Sequence[Message] = (), context_length: int | None = None) -> list[int]:
        """The tokens of a user's message after `history`."""
        return self.encode_messages([*history, {"role": "user", "content": prompt}], context_length)

    def encode_messages(
        self,
        messages: Sequence[Message],
        context_length: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """In the chat template, which also gets the `variables`, or without one as plain lines.

        Messages far longer than `context_length` are refused before all of them have been tokenized.
        """
        if len(messages) > MAX_MESSAGES:
            raise PromptError(f"a prompt may have at most {MAX_MESSAGES} messages")
        require_json("the prompt", list(messages))
        messages = [checked(message, number) for number, message in enumerate(messages, 1)]
        lines = "\n".join(message["content"] for message in messages)
        if context_length is not None:
            self.require_room(lines, context_length)
        variables = self._checked_variables(tools, variables)
        if not self.has_template:
            if unread := [*variables, *("tool_calls" for message in messages if "tool_calls" in message)]:
                raise PromptError(f"the model has no chat template to take {unread[0]}")
            return self.encode_text(lines)
        text = self._render_with_tools(self._fitted(messages), self._masked_variables(variables))
        if context_length is not None:
            self._require_room(text, context_length, str)
        return self._encoder.encode(text, add_special_tokens=False)  # The template has written the special tokens.

    def _fitted(self, messages: Sequence[Message]) -> list[Message]:
        """Masked, and such that the template drops none of them."""
        roles = [message["role"] for message in messages]
        if unknown := [role for role in set(roles) if role not in ROLES and not self.mentions(role, quoted=True)]:
            raise PromptError(f"a message's role must be one of {', '.join(ROLES)}, and is {min(unknown)!r:.80}")
        masked = list(map(self._masked_message, messages))
        if "system" in roles[1:] and not self._shows_later_system_messages:
            masked = with_one_system_message(masked)
        if "tool" in roles or any("tool_calls" in message for message in masked):
            masked = with_calls_fitted(masked, self.habits)
        return masked

    def _render_with_tools(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if "tools" not in variables:
            return self._render(messages, variables)
        try:
            text = self._render(messages, variables)
        except PromptError:  # Some templates need what the API leaves optional.
            text = self._render(messages, variables | {"tools": list(map(_filled, variables["tools"]))})
        if text == self.try_render(messages, variables | {"tools": None}):
            raise PromptError("the model's chat template does not show tools to it")
        return text

    @cached_property
    def habits(self) -> Habits:
        return find_habits(self.try_render, set(self.vocabulary.added_ids), self.is_harmony)

    @cached_property
    def _shows_later_system_messages(self) -> bool:
        first, later = ({"role": "system", "content": text} for text in ("Be brief", "Be kind"))
        return later["content"] in self.try_render([first, *TRIALS[1][:2], later, TRIALS[1][2]])

    def mentions(self, word: str, quoted: bool = False) -> bool:
        """In the template's source."""
        return any(f"{quote}{word}{quote}" in self._templates for quote in (("'", '"') if quoted else ("",)))

    def turns(self, variables: Mapping[str, Any] | None = None) -> Turns:
        """For a chat whose template gets these `variables`."""
        return self._try_turns(variables) if variables else self._usual_turns

    @cached_property
    def _usual_turns(self) -> Turns:
        return self._try_turns({})

    def _try_turns(self, variables: Mapping[str, Any]) -> Turns:
        masked = self._masked_variables(variables)
        texts = [self.try_render(messages, masked) for messages in TRIALS]
        texts = texts if all(texts) else ["", ""]
        first, second = (self._encoder.encode(text, add_special_tokens=False) for text in texts)
        tags = find_tags(lambda tag: tag in self._templates or self.tokenizer.token_to_id(tag) is not None, texts[1])
        is_off = self.switch is not None and texts[0] == self.try_render(variables=masked | {self.switch: False})
        is_known = tags is not None and (self.mentions(tags.opening) or self.mentions(tags.closing))
        return Turns(first[common_length(first, second) :], tags, is_known and not is_off)

    def reasons(self, variables: Mapping[str, Any] | None = None) -> bool:
        """Whether the model has a way to mark its reasoning."""
        return bool(self.turns(variables).tags or self.is_harmony)

    @cached_property
    def switch(self) -> str | None:
        """The template's variable that turns reasoning on or off."""
        for name in ("enable_thinking", "thinking"):
            if self.try_render(variables={name: True}) != self.try_render(variables={name: False}):
                return name
        return None

    def thinking_switch(self, is_on: bool) -> dict[str, bool]:
        if self.switch is None:
            raise PromptError(f"the chat template in {self._folder} has no switch for reasoning")
        return {self.switch: is_on}

    def _masked_message(self, message: Message) -> Message:
        """An assistant's content may have its reasoning before it, in tags that the template looks for."""
        mask, content = self._encoder.mask, message["content"]
        masked = dict(self._masked({**message, "content": ""}, mask))
        if "tool_calls" in message:
            masked["tool_calls"] = self._masked(message["tool_calls"], self._mask_name)
        tags = self._usual_turns.tags if message["role"] == "assistant" and not message.get("reasoning") else None
        if tags and content.startswith(tags.opening) and tags.closing in content:
            parts = map(mask, content.removeprefix(tags.opening).split(tags.closing, 1))
            return masked | {"content": tags.opening + tags.closing.join(parts)}
        return masked | {"content": mask(content, MARKERS if tags else ())}

    def _checked_variables(self, tools: Any, variables: Any) -> dict[str, Any]:
        if not isinstance(variables, Mapping | None):
            raise PromptError("chat_template_kwargs must map names to values")
        require_json("chat_template_kwargs", variables)
        require_json("tools", tools)
        if reserved := sorted(self._reserved.intersection(variables or ())):
            raise PromptError(f"chat_template_kwargs may not set {reserved[0]}")
        return dict(variables or {}) | ({"tools": tools} if tools else {})

    @cached_property
    def _reserved(self) -> set[str]:
        own = inspect.signature(self._loaded.apply_chat_template).parameters.keys() - {"documents", "kwargs"}
        return {*own, *self._loaded.special_tokens_map, "messages", "available_tools"}

    def _masked_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Their names are the template's own."""
        return {
            name: self._masked(value, self._mask_name if name == "tools" else self._encoder.mask)
            for name, value in variables.items()
        }

    def _masked(self, value: Any, mask: Callable[[str], str]) -> Any:
        if isinstance(value, str):
            return mask(value)
        if isinstance(value, Mapping):
            return {mask(key): self._masked(item, mask) for key, item in value.items()}
        return [self._masked(item, mask) for item in value] if isinstance(value, list | tuple) else value

    def _mask_name(self, text: str) -> str:
        return text if text in _SCHEMA_WORDS else self._encoder.mask_name(text)

    def try_render(self, messages: Sequence[Message] = TRIALS[0], variables: Mapping[str, Any] | None = None) -> str:
        """No text if there is no template, or it refuses these."""
        try:
            return self._render(list(messages), dict(variables or {}))
        except PromptError:
            return ""

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return str(
                self._loaded.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
            )
        except Exception as error:  # Whatever the template's own expressions raise.
            cause = str(error)[:500].encode(errors="replace").decode()  # It may quote masked text.
            raise PromptError(f"the model's chat template failed: {cause}") from error

    def encode_text(self, text: str) -> list[int]:
        """Without the template."""
        return self._encoder.encode(self._encoder.mask(text), add_special_tokens=True)

    def _markup(self) -> list[str]:
        """The added tokens that are not special and still steer the model, such as <tool_call>."""
        added = self.vocabulary.added_ids
        if (listed := getattr(self._loaded, "chat_control_tokens", None)) is None:
            listed = [text for text in added if text.startswith(("<", "[")) and text in self._templates]
        return [*listed, *forms.MARKERS.intersection(added)]

    def require_room(self, text: str, context_length: int) -> None:
        self._require_room(text, context_length, self._encoder.mask)

    def _require_room(self, text: str, context_length: int, mask: Callable[[str], str]) -> None:
        if len(text) <= context_length:
            return
        count = 0
        for start in range(_CHARACTERS_PER_COUNT, len(text), _CHARACTERS_PER_COUNT):
            count += len(self._encoder.encode(mask(text[start - _CHARACTERS_PER_COUNT : start]), False))
            if count > 2 * context_length:  # Twice, since cutting a text changes its tokens a little.
                raise PromptError(f"more than {count} tokens do not fit the model's context of {context_length}")


def _filled(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = {key: value for key, value in tool.get("function", tool).items() if value is not None}
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {"type": "function", "function": {"description": "", **function, "parameters": parameters}}
