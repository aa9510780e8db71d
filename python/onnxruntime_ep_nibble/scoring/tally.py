"""Runs models side by side over a window, and keeps only sums of what they predict."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nibble_models.errors import ModelError

from ..engine.runner import Runner, Slot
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


def score(runners: Sequence[Runner], window: Window, tokens_per_run: int) -> Tally:
    """Of the first runner's model, against the last one's."""
    total = Tally()
    predictions = zip(*(_predictions(runner, window.tokens[:-1], tokens_per_run) for runner in runners), strict=True)
    for position, rows in enumerate(predictions, 1):
        if position >= window.first_scored:
            ours, theirs, token = rows[0], rows[-1], window.tokens[position]
            divergence = float(np.sum(np.exp(theirs) * (theirs - ours))) if len(rows) > 1 else 0
            total += Tally(1, -ours[token], -theirs[token], divergence, int(ours.argmax() == theirs.argmax()))
    return total


def _predictions(runner: Runner, tokens: list[int], tokens_per_run: int) -> Iterator[NDArray[np.float64]]:
    """The log-probabilities of what follows each token."""
    slot, step = Slot(runner), tokens_per_run if runner.gives_every_row else 1
    slot.reserve(len(tokens))
    for start in range(0, len(tokens), step):
        chunk = tokens[start : start + step]
        slot.read(chunk, len(chunk))
        for row in slot.logits.read()[0]:
            yield _normalized(row[: runner.folder.vocab_size], runner.folder.path)


def _normalized(logits: NDArray[Any], source: object) -> NDArray[np.float64]:
    values = logits.astype(np.float64)
    if not np.isfinite(largest := values.max()):
        advice = ". If its activations pass f16's range, export it with --float bf16 or --float f32"
        raise ModelError(f"the logits of {source} are not finite{advice * (logits.dtype == np.float16)}")
    # A token that is ruled out would otherwise make the divergence 0 times infinity.
    values = np.maximum(values - largest, np.finfo(np.float32).min)
    return np.asarray(values - np.log(np.exp(values).sum()))
