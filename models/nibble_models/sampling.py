"""How the next token is chosen: the settings, and their meaning in NumPy, which the plugin's kernels are held to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import PromptError

MAX_ALTERNATIVES = 20  # The likeliest tokens that can be reported beside the chosen one.
_LIMIT = 1e6  # Of any factor or term, which keeps scores far inside f32.


@dataclass(frozen=True)
class Sampler:
    """The steps are those of transformers, in its order. The defaults take the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, 0, math.inf)
        require_integer("top_k", self.top_k, -1)
        require_number("top_p", self.top_p, 0, 1)
        require_number("min_p", self.min_p, 0, 1)
        require_number("repetition_penalty", self.repetition_penalty, 1 / _LIMIT, _LIMIT)
        require_number("presence_penalty", self.presence_penalty, -_LIMIT, _LIMIT)
        require_number("frequency_penalty", self.frequency_penalty, -_LIMIT, _LIMIT)
        for token, bias in self.logit_bias.items():
            require_integer("a token of logit_bias", token, 0)
            require_number(f"logit_bias of token {token}", bias, -_LIMIT, _LIMIT)
        if self.seed is not None:
            require_integer("seed", self.seed, -math.inf)

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def scores(self, logits: NDArray[Any], prompt: Sequence[int], drawn: Sequence[int] = ()) -> NDArray[Any]:
        if not self.adjusts_logits:
            return logits
        scores = logits.astype(np.float64)
        scores[list(self.logit_bias)] += list(self.logit_bias.values())
        seen = list({*prompt, *drawn})
        scores[seen] *= np.where(scores[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        counts = np.bincount(np.array(drawn, np.intp), minlength=len(scores))
        scores -= self.presence_penalty * (counts > 0) + self.frequency_penalty * counts
        return scores

    def odds(self, scores: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that can be drawn, and the probability of each. Of equal scores, the lower token ranks first."""
        if self.temperature == 0:
            return np.array([scores.argmax()]), np.ones(1)
        has_k = 0 < self.top_k < len(scores)
        tokens = np.flatnonzero(scores >= (np.partition(scores, -self.top_k)[-self.top_k] if has_k else -np.inf))
        kept = scores[tokens].astype(np.float64)
        if has_k or self.top_p < 1:
            order = np.argsort(-kept, kind="stable")[: self.top_k if has_k else None]
            tokens, kept = tokens[order], kept[order]
        weights = np.exp((kept - kept.max()) / self.temperature)
        stays = weights >= self.min_p
        if self.top_p < 1:
            stays[1:] &= np.cumsum(weights)[:-1] < self.top_p * weights.sum()
        return tokens[stays], weights[stays] / weights[stays].sum()

    def __call__(self, logits: NDArray[Any], prompt: Sequence[int], drawn: Sequence[int] = ()) -> int:
        """A token with those odds. For a seed, it is not the one that the plugin draws."""
        tokens, odds = self.odds(self.scores(logits, prompt, drawn))
        random = np.random.default_rng(None if self.seed is None else [self.seed % 2**64, len(drawn)])
        return int(random.choice(tokens, p=odds))


def require_number(name: str, value: Any, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most or value == math.inf:
        allowed = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise PromptError(f"{name} must be a number {allowed}, and is {value!r:.80}")


def require_integer(name: str, value: Any, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
        raise PromptError(f"{name} must be an integer{allowed}, and is {value!r:.80}")
