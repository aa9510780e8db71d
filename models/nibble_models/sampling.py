"""Picks the next token from a model's logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sampler:
    """The steps are those of transformers, in its order. The defaults take the likeliest token."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def __call__(self, logits: NDArray[np.float32], earlier: Sequence[int]) -> int:
        scores = logits.astype(np.float64)
        if self.repetition_penalty != 1:
            seen = np.unique(earlier)
            scores[seen] *= np.where(scores[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        if self.temperature == 0:
            return int(scores.argmax())
        ranked = np.argsort(-scores, kind="stable")[: self.top_k]
        odds = np.exp((scores[ranked] - scores[ranked[0]]) / self.temperature)
        running = np.cumsum(odds)
        kept = int(np.searchsorted(running, self.top_p * running[-1])) + 1
        return int(self.random.choice(ranked[:kept], p=odds[:kept] / running[kept - 1]))
