"""Turns text and messages into tokens, by a model's chat template and tokenizer."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from . import harmony
from .encoding import Encoder
from .errors import ModelError, PromptError
from .thinking import find_tags
from .tokenizer import load_tokenizer
from .turns import TRIALS, Turns, common_length
from .vocabulary import Vocabulary

Message = Mapping[str, Any]  # As in OpenAI's chat API.

_CHARACTERS_PER_COUNT = 1 << 16
_REASONING_KEYS = ("reasoning_content", "reasoning")  # Templates read one or the other.


class Chat:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaded = load_tokenizer(folder)
        self.tokenizer: Tokenizer = self._loaded.backend_tokenizer
        self.vocabulary = Vocabulary(self.tokenizer)
        self.class_name = type(self._loaded).__name__
        self.has_template: bool = self._loaded.chat_template is not None
        self._templates = str(self._loaded.chat_template or "")
        self._encoder = Encoder(self.tokenizer, self._markup())

    @property
    def end_tokens(self) -> list[int]:
        """Those that the tokenizer names. The model's config may name others."""
        named = [self._loaded.special_tokens_map.get(key) for key in ("eos_token", "eot_token")]
        if harmony.Channels.after(self.tokenizer, ()):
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
        messages = [_checked(message, number) for number, message in enumerate(messages, 1)]
        lines = "\n".join(message.get("content") or "" for message in messages)
        if context_length is not None:
            self.require_room(lines, context_length)
        variables = self._checked_variables(tools, variables)
        if not self.has_template:
            if variables:
                raise PromptError(f"{self._folder} has no chat template to take {', '.join(variables)}")
            return self.encode_text(lines)
        masked = list(map(self._masked_message, messages))
        variables = self._masked(variables, keep_markup=False)
        text = self._render(masked, variables)
        if tools and text == self._render(masked, variables | {"tools": None}):
            raise PromptError(f"the chat template in {self._folder} does not show tools to the model")
        return self._encoder.encode(text, add_special_tokens=False)  # The template has written them.

    def turns(self, variables: Mapping[str, Any] | None = None) -> Turns:
        """For a chat whose template gets these `variables`."""
        return self._try_turns(variables) if variables else self._usual_turns

    @cached_property
    def _usual_turns(self) -> Turns:
        return self._try_turns({})

    def _try_turns(self, variables: Mapping[str, Any]) -> Turns:
        texts, masked = ["", ""], self._masked(variables, keep_markup=False)
        with suppress(ModelError):  # There is no template, or it insists on other messages.
            texts = [self._render(list(messages), masked) for messages in TRIALS]
        first, second = (self._encoder.encode(text, add_special_tokens=False) for text in texts)
        tags = find_tags(lambda tag: tag in self._templates or self.tokenizer.token_to_id(tag) is not None, texts[1])
        return Turns(first[common_length(first, second) :], tags)

    def reasons(self, variables: Mapping[str, Any] | None = None) -> bool:
        """Whether the model has a way to mark its reasoning."""
        return bool(self.turns(variables).tags or harmony.Channels.after(self.tokenizer, ()))

    def thinking_switch(self, is_on: bool) -> dict[str, bool]:
        """The template's variables that turn reasoning on or off."""
        for name in ("enable_thinking", "thinking"):
            if self.has_template and len({self._render(list(TRIALS[0]), {name: each}) for each in (True, False)}) == 2:
                return {name: is_on}
        raise PromptError(f"the chat template in {self._folder} has no switch for reasoning")

    def _masked_message(self, message: Message) -> Message:
        """An assistant's reasoning reaches the template by either of its names, or in its tags before the answer."""
        if message["role"] != "assistant":
            return dict(self._masked(message, keep_markup=False))
        masked, tags = dict(self._masked(message, keep_markup=True)), self._usual_turns.tags
        if given := [masked[key] for key in _REASONING_KEYS if masked.get(key) is not None]:
            return masked | {key: given[0] for key in _REASONING_KEYS if masked.get(key) is None}
        if tags and message["content"].startswith(tags.opening) and tags.closing in message["content"]:
            parts = self._masked(message["content"].removeprefix(tags.opening).split(tags.closing, 1), keep_markup=True)
            return masked | {"content": tags.opening + tags.closing.join(parts)}
        return masked

    def _checked_variables(self, tools: Any, variables: Any) -> dict[str, Any]:
        if not isinstance(variables or {}, Mapping) or not all(isinstance(name, str) for name in variables or ()):
            raise PromptError("chat_template_kwargs must map names to values")
        own = inspect.signature(self._loaded.apply_chat_template).parameters.keys() - {"documents", "kwargs"}
        if reserved := sorted((own | {"messages"}).intersection(variables or ())):
            raise PromptError(f"chat_template_kwargs may not set {reserved[0]}")
        if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
            raise PromptError("tools must be a list of JSON objects")
        return dict(variables or {}) | ({"tools": tools} if tools else {})

    def _masked(self, value: Any, keep_markup: bool) -> Any:
        if isinstance(value, str):
            return self._encoder.mask(value, keep_markup)
        if isinstance(value, Mapping):
            return {self._masked(key, keep_markup): self._masked(item, keep_markup) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._masked(item, keep_markup) for item in value]
        if value is not None and not isinstance(value, int | float):
            raise PromptError(f"a template takes only JSON values, and was given a {type(value).__name__}")
        return value

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return str(
                self._loaded.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)
            )
        except Exception as error:  # Whatever the template's own expressions raise.
            raise ModelError(f"the chat template in {self._folder} failed: {error}") from error

    def encode_text(self, text: str) -> list[int]:
        """Without the template."""
        return self._encoder.encode(self._encoder.mask(text), add_special_tokens=True)

    def _markup(self) -> list[str]:
        """The added tokens that are not special and still steer the model, such as <tool_call>."""
        if (listed := getattr(self._loaded, "chat_control_tokens", None)) is not None:
            return list(listed)
        added = (token.content for token in self.tokenizer.get_added_tokens_decoder().values())
        return [text for text in added if text.startswith(("<", "[")) and text in self._templates]

    def require_room(self, text: str, context_length: int) -> None:
        count = 0
        for start in range(_CHARACTERS_PER_COUNT, len(text), _CHARACTERS_PER_COUNT):
            count += len(self.encode_text(text[start - _CHARACTERS_PER_COUNT : start]))
            if count > 2 * context_length:  # Twice, since cutting a text changes its tokens a little.
                raise PromptError(f"more than {count} tokens do not fit the model's context of {context_length}")


def _checked(message: Any, number: int) -> Message:
    """With its content as one text. Only an assistant's, which may call tools instead, can have none."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {number} must be an object with a role")
    content = message.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    if content is None and message["role"] == "assistant":
        return {**message, "content": ""}
    if not isinstance(content, str):
        raise PromptError(f"the content of message {number} must be text, or a list of parts of type text")
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
