"""The model as requests see it: its name, its limits and its tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nibble_models.chat import Chat
from nibble_models.errors import ModelError
from nibble_models.folder import Folder

from ..engine.request import Request, read_request
from .errors import ApiError
from .fields import Json

_UNLIKELY = -9999.0  # OpenAI's log-probability for a token that cannot be drawn. JSON has no infinity.


@dataclass(frozen=True)
class Served:
    name: str
    folder: Folder
    chat: Chat
    max_length: int

    def require_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(404, f"the model {name:.200} is not served here: {self.name} is", "model", "model_not_found")

    def requests(self, field: str, prompt: Any, settings: Mapping[str, Any], n: int = 1) -> list[Request]:
        """One for each choice of the prompt, which is the body's `field`."""
        settings = {name: value for name, value in settings.items() if value is not None}
        try:
            request = read_request(prompt, settings, self.folder, self.chat)
        except ModelError as error:  # Such as a template's, which refuses these messages.
            message = str(error).replace(str(self.folder.path), self.name)
            if "context of" in message:
                raise ApiError(400, message, field, "context_length_exceeded") from None
            word = message.partition(" ")[0]
            raise ApiError(400, message, word if word in settings else None) from None
        if len(request.prompt) + (request.max_tokens != 0) > self.max_length:
            message = f"{len(request.prompt)} tokens and an answer do not fit the context of {self.max_length}"
            raise ApiError(400, message, field, "context_length_exceeded")
        if request.max_tokens is not None:
            request = replace(request, max_tokens=min(request.max_tokens, self.max_length))
        if (seed := request.sampler.seed) is None:
            return [request] * n
        return [replace(request, sampler=replace(request.sampler, seed=seed + index)) for index in range(n)]

    def spelling(self, token: int) -> str:
        """As OpenAI writes a token, so that two parts of characters differ."""
        spelled = self.chat.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def scored(self, tokens: Sequence[int], logprobs: Sequence[float], tops: Sequence[dict[int, float]]) -> list[Json]:
        """In the form of chats and responses."""
        return [
            self._scored(token, logprob) | {"top_logprobs": [self._scored(*pair) for pair in ranked(top)]}
            for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
        ]

    def _scored(self, token: int, logprob: float) -> Json:
        return {"token": self.spelling(token), "bytes": list(self.chat.token_bytes(token)), "logprob": finite(logprob)}


def finite(logprob: float) -> float:
    return max(logprob, _UNLIKELY)


def ranked(logprobs: Mapping[int, float]) -> list[tuple[int, float]]:
    return sorted(logprobs.items(), key=lambda pair: -pair[1])
