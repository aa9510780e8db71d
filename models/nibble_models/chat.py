"""Text in and out: a model's chat template and tokenizer."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from . import harmony
from .encoding import Encoder
from .errors import ModelError, PromptError
from .streaming import TextStream
from .tokenizer import load_tokenizer

Message = dict[str, str]  # Its role and its content.

_CHARACTERS_PER_COUNT = 1 << 16


class Piece(NamedTuple):
    """Some new text of a reply."""

    text: str
    is_reasoning: bool


class Chat:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaded = load_tokenizer(folder)
        self.tokenizer: Tokenizer = self._loaded.backend_tokenizer
        self.has_template: bool = self._loaded.chat_template is not None
        self._encoder = Encoder(self.tokenizer, self._markup())

    @property
    def end_tokens(self) -> list[int]:
        """Those that the tokenizer names. The model's config may name others."""
        named = [self._loaded.special_tokens_map.get(key) for key in ("eos_token", "eot_token")]
        if harmony.Channels.after(self.tokenizer, ()):
            named += harmony.END_TOKENS
        return [id for id in map(self.tokenizer.token_to_id, filter(None, named)) if id is not None]

    def encode(self, prompt: str, history: Sequence[Message] = (), context_length: int | None = None) -> list[int]:
        """The tokens of a user's message after `history`: in the chat template, or without one as plain lines.

        A message far longer than `context_length` is refused before all of it has been tokenized.
        """
        messages = [*history, {"role": "user", "content": prompt}]
        if context_length is not None:
            self._require_room(prompt, context_length)
        if not self.has_template:
            return self.encode_text("\n".join(message["content"] for message in messages))
        masked = [
            message | {"content": self._encoder.mask(message["content"], keep_markup=message["role"] == "assistant")}
            for message in messages
        ]
        try:
            text = self._loaded.apply_chat_template(masked, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # Whatever the template's own expressions raise.
            raise ModelError(f"the chat template in {self._folder} failed: {error}") from error
        return self._encoder.encode(text, add_special_tokens=False)  # The template has written them.

    def encode_text(self, text: str) -> list[int]:
        """Without the template."""
        return self._encoder.encode(self._encoder.mask(text), add_special_tokens=True)

    def read_reply(self, tokens: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[Piece]:
        """The answer and the reasoning, as the tokens that follow `prompt` arrive."""
        stream, channels, is_reasoning = (
            TextStream(self.tokenizer),
            harmony.Channels.after(self.tokenizer, prompt),
            False,
        )
        for token in tokens:
            if channels is None or channels.is_text(token):
                is_reasoning = channels is not None and channels.is_reasoning
                text = stream.add(token)
            else:
                text = stream.finish()
            if text:
                yield Piece(text, is_reasoning)
        if text := stream.finish():
            yield Piece(text, is_reasoning)

    def _markup(self) -> list[str]:
        """The added tokens that are not special and still steer the model, such as <tool_call>."""
        if (listed := getattr(self._loaded, "chat_control_tokens", None)) is not None:
            return list(listed)
        templates = str(self._loaded.chat_template or "")
        added = (token.content for token in self.tokenizer.get_added_tokens_decoder().values())
        return [text for text in added if text.startswith(("<", "[")) and text in templates]

    def _require_room(self, text: str, context_length: int) -> None:
        count = 0
        for start in range(_CHARACTERS_PER_COUNT, len(text), _CHARACTERS_PER_COUNT):
            count += len(self.encode_text(text[start - _CHARACTERS_PER_COUNT : start]))
            if count > 2 * context_length:  # Twice, since cutting a text changes its tokens a little.
                raise PromptError(f"more than {count} tokens do not fit the model's context of {context_length}")
