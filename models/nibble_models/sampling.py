"""Picks the next token from a model's logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Sampler:
    """The steps are those of transformers, in its order. The defaults take the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def __call__(self, logits: NDArray[np.float32], earlier: Sequence[int]) -> int:
        scores: Scores = logits
        if self.repetition_penalty != 1:
            scores, seen = logits.astype(np.float64), np.unique(earlier)
            scores[seen] *= np.where(scores[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        if self.temperature == 0:
            return int(scores.argmax())
        tokens = np.arange(len(scores))
        if self.top_k is not None and self.top_k < len(scores):
            tokens = _likeliest(scores, self.top_k, np.partition(scores, -self.top_k)[-self.top_k])
            scores = scores[tokens]
        if self.top_p < 1:
            descending = np.sort(scores)[::-1]
            running = np.cumsum(self._odds(descending))
            count = int(np.searchsorted(running, self.top_p * running[-1])) + 1
            kept = _likeliest(scores, count, descending[count - 1])
            tokens, scores = tokens[kept], scores[kept]
        running = np.cumsum(self._odds(scores))
        return int(tokens[np.searchsorted(running, self.random.random() * running[-1], side="right")])

    def _odds(self, scores: Scores) -> NDArray[np.float64]:
        return np.asarray(np.exp((scores.astype(np.float64) - scores.max()) / self.temperature))


def _likeliest(scores: Scores, count: int, lowest: float) -> NDArray[np.intp]:
    """The indices of the `count` best scores, of which the last is `lowest`. Ties go to the lower index."""
    better = np.flatnonzero(scores > lowest)
    return np.concatenate([better, np.flatnonzero(scores == lowest)[: count - len(better)]])
