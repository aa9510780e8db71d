"""How well a model predicts a text."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .errors import ModelError
from .generate import Decoder

# The opening of Abraham Lincoln's second inaugural address, of 1865, which is in the public domain.
DEFAULT_TEXT = Path(__file__).with_name("second_inaugural.txt")


def perplexity(decoder: Decoder, tokens: Sequence[int], tokens_per_run: int) -> float:
    """Of every token but the first, given those before it. `decoder` is new, and gives every position's logits."""
    if len(tokens) < 2:
        raise ModelError(f"perplexity needs a text of at least 2 tokens, and this has {len(tokens)}")
    given, surprise = tokens[:-1], 0.0
    for start in range(0, len(given), tokens_per_run):
        rows = decoder.feed_each(given[start : start + tokens_per_run])
        if not np.isfinite(rows).all():
            raise ModelError(f"the model's logits for tokens {start + 1} to {decoder.length} are not all finite")
        for row, actual in zip(rows, tokens[start + 1 : decoder.length + 1], strict=True):
            scores = row.astype(np.float64) - row.max()
            surprise += math.log(np.exp(scores).sum()) - scores[actual]
    return float(np.exp(surprise / len(given)))
