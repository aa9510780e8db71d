"""Text in and out: a model's chat template and tokenizer."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .errors import ModelError
from .files import read_json, read_text

_TOKENIZER, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
TOKENIZER_FILES = (_TOKENIZER, _CONFIG, _TEMPLATE, "special_tokens_map.json")

Message = dict[str, str]  # Its role and its content.


class Chat:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = read_json(folder / _CONFIG)
        definition = read_text(folder / _TOKENIZER)
        try:
            self.tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # tokenizers has no exception type of its own.
            raise ModelError(f"{folder / _TOKENIZER} is not a tokenizer: {error}") from error

    def encode(self, prompt: str, history: Sequence[Message] = ()) -> list[int]:
        """The tokens of a user's message after `history`: in the chat template, or without one as plain lines."""
        template, messages = self._template(), [*history, {"role": "user", "content": prompt}]
        # A template writes the special tokens itself.
        text = "\n".join(each["content"] for each in messages) if template is None else self._render(template, messages)
        return self.tokenizer.encode(text, add_special_tokens=template is None).ids

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields text as the tokens arrive, holding back a character until all of its bytes have."""
        stream = DecodeStream(skip_special_tokens=True)
        for token in tokens:
            if text := stream.step(self.tokenizer, token):
                yield text

    def _template(self) -> str | None:
        if (self._folder / _TEMPLATE).exists():
            return read_text(self._folder / _TEMPLATE)
        template = self._config.get("chat_template")
        if template is not None and not isinstance(template, str):
            raise ModelError(f"{self._folder / _CONFIG}: chat_template must be one template, as text")
        return template

    def _render(self, template: str, messages: list[Message]) -> str:
        # A template is a stranger's program. The settings and helpers are those that transformers gives it.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token")
        }
        try:
            return sandbox.from_string(template).render(
                special_tokens,
                messages=messages,
                add_generation_prompt=True,
                raise_exception=_raise,
                strftime_now=lambda form: datetime.now().strftime(form),
            )
        except Exception as error:  # Whatever the template's own expressions raise.
            raise ModelError(f"the chat template in {self._folder} failed: {error}") from error


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
