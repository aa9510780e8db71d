"""/v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from nibble_models.streaming import TextStream

from ..engine.answers import Answer, joined
from .errors import ApiError
from .fields import Alternatives, ChoicesBody, Json
from .forms import ChoicesForm
from .policy import MAX_CHOICES, MAX_ECHOED_SCORES
from .served import Served, finite, ranked


class CompletionsBody(ChoicesBody):
    prompt: str | list[Any]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


class CompletionsForm(ChoicesForm):
    def __init__(self, body: bytes, served: Served) -> None:
        fields = CompletionsBody.read(body)
        served.require_name(fields.model)
        if fields.best_of not in (None, fields.n):
            raise ApiError(400, "best_of is not supported, unless it equals n", "best_of", "unsupported_parameter")
        prompts = _prompts(fields.prompt)
        if len(prompts) * fields.n > MAX_CHOICES:
            raise ApiError(400, f"the number of prompts times n may be at most {MAX_CHOICES}", "prompt")
        settings = fields.settings() | {
            "max_tokens": fields.max_tokens,
            "logprobs": fields.logprobs,
            "prompt_logprobs": fields.logprobs if fields.echo else None,
        }
        self.requests = [
            replace(request, tags=None)  # Reasoning stays in the text.
            for prompt in prompts
            for request in served.requests("prompt", prompt, settings, fields.n)
        ]
        if fields.echo and fields.logprobs is not None:
            scores = sum(len(request.prompt) for request in self.requests) * (fields.logprobs + 1)
            if scores > MAX_ECHOED_SCORES:
                raise ApiError(
                    400, f"echo gives at most {MAX_ECHOED_SCORES} log-probabilities, not {scores}", "logprobs"
                )
        self._begin(fields, served, "cmpl-", "text_completion")
        # For each choice: the text that is still to go before its answer, and where its tokens lie.
        echoes = [_text_of(prompt, served) if fields.echo else "" for prompt in prompts]
        self._echoes = [echo for echo in echoes for _ in range(fields.n)]
        self._offsets = [_Offsets(served, len(echo)) for echo in self._echoes]

    def _choice(self, index: int, pieces: list[Answer]) -> Json:
        for piece in pieces:
            piece.text, piece.reasoning = piece.reasoning + piece.text, ""
        return self._delta(index, joined(pieces))

    def _delta(self, index: int, piece: Answer) -> Json:
        text, self._echoes[index] = self._echoes[index] + piece.reasoning + piece.text, ""
        logprobs = None if piece.logprobs is None else self._logprobs(index, piece)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _logprobs(self, index: int, piece: Answer) -> Json:
        scored = [] if piece.prompt_logprobs is None else piece.prompt_token_ids
        tokens = [*scored, *piece.token_ids]
        logprobs = [*(piece.prompt_logprobs or ()), *(piece.logprobs or ())]
        tops = [*(piece.prompt_top_logprobs or ()), *(piece.top_logprobs or ())]
        return {
            "tokens": list(map(self._served.spelling, tokens)),
            "token_logprobs": [None if logprob is None else finite(logprob) for logprob in logprobs],
            "top_logprobs": [
                None if logprob is None or top is None else self._spelled({token: logprob} | top)
                for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
            ],
            "text_offset": _Offsets(self._served, 0).of(scored) + self._offsets[index].of(piece.token_ids),
        }

    def _spelled(self, logprobs: dict[int, float]) -> dict[str, float]:
        """Of two tokens that are spelled alike, the likelier stays."""
        spelled: dict[str, float] = {}
        for token, logprob in ranked(logprobs):
            spelled.setdefault(self._served.spelling(token), finite(logprob))
        return spelled


class _Offsets:
    """Where tokens begin in their text, in characters."""

    def __init__(self, served: Served, start: int) -> None:
        self._stream, self._next = TextStream(served.chat.vocabulary), start

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._next)
            self._next += len(self._stream.add(token))
        return offsets


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if not all(isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int}) for each in prompts):
        raise ApiError(400, "prompt must be a text, a list of token ids, or a list of either", "prompt")
    return prompts


def _text_of(prompt: str | list[int], served: Served) -> str:
    return prompt if isinstance(prompt, str) else str(served.chat.tokenizer.decode(prompt))
