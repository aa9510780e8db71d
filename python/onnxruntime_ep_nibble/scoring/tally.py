"""Runs models side by side over a window, and keeps only sums of what they predict."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nibble_models.errors import ModelError

from ..engine.runner import SessionRunner
from ..engine.single import SingleSequence
from .texts import Window


@dataclass(frozen=True)
class Tally:
    """Sums over the tokens that were predicted, in nats. A model that is scored alone is its own other."""

    predicted: int = 0
    surprise: float = 0
    other_surprise: float = 0
    divergence: float = 0
    agreements: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Reader:
    """A model that reads windows, so many tokens at a time."""

    def __init__(self, runner: SessionRunner, tokens_per_run: int) -> None:
        self._runner, self._step = runner, tokens_per_run if runner.layout.scores_every_row else 1
        self._sequence = SingleSequence(runner, self._step, self._step)

    def predictions(self, tokens: list[int]) -> Iterator[NDArray[np.float64]]:
        """The log-probabilities of what follows each token."""
        folder, self._sequence.length = self._runner.folder, 0
        for start in range(0, len(tokens), self._step):
            chunk = tokens[start : start + self._step]
            self._sequence.read(chunk, len(chunk))
            for row in self._runner.logits.read(len(chunk)):
                yield _normalized(row[: folder.vocab_size], folder.path)


def score(readers: Sequence[Reader], window: Window) -> Tally:
    """Of the first reader's model, against the last one's."""
    total = Tally()
    predictions = zip(*(reader.predictions(window.tokens[:-1]) for reader in readers), strict=True)
    for position, rows in enumerate(predictions, 1):
        if position >= window.first_scored:
            ours, theirs, token = rows[0], rows[-1], window.tokens[position]
            divergence = float(np.sum(np.exp(theirs) * (theirs - ours))) if len(rows) > 1 else 0
            total += Tally(1, -ours[token], -theirs[token], divergence, int(ours.argmax() == theirs.argmax()))
    return total


def _normalized(logits: NDArray[Any], source: object) -> NDArray[np.float64]:
    values = logits.astype(np.float64)
    if not np.isfinite(largest := values.max()):
        advice = ". If its activations pass f16's range, export it with --float bf16 or --float f32"
        raise ModelError(f"the logits of {source} are not finite{advice * (logits.dtype == np.float16)}")
    # A token that is ruled out would otherwise make the divergence 0 times infinity.
    values = np.maximum(values - largest, np.finfo(np.float32).min)
    return np.asarray(values - np.log(np.exp(values).sum()))
