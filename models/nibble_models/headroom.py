"""Keeps a decoder's residual stream, and the values inside its dense MLPs, within f16's range.

In many models it grows to a million times its first size. A norm hides the stream's scale, so a model with large
embeddings can carry it divided by a power of two, and give the same logits.
"""

import math

import numpy as np

from .matrix import Matrix

# An MLP's inner values are carried divided by this, which its last matrix undoes. In granite-4.0-350m they pass 67,000.
MLP_HEADROOM = 16
# An embedding's typical value is brought down to this, or up to twice as much. That leaves room for values 2^21 times
# as large, and full precision down to 2^-8 times.
_TYPICAL_EXPONENT = -6
_MAX_SHIFT = 10  # So that the factor itself is a normal f16.
_SAMPLES, _ROWS_PER_SAMPLE = 16, 64


def stream_scale(embedding: Matrix, embedding_scale: float) -> float:
    """The factor, at most 1, for the embedding and for all that is added to it."""
    size = embedding.shape[0]
    starts = range(0, size, max(size // _SAMPLES, _ROWS_PER_SAMPLE))
    found = [embedding.floats(np.arange(start, min(start + _ROWS_PER_SAMPLE, size))) for start in starts]
    sample = np.concatenate(found)
    typical = math.sqrt(np.square(sample.astype(np.float64)).mean()) * embedding_scale
    shift = math.floor(math.log2(typical)) - _TYPICAL_EXPONENT if typical > 0 else 0
    return 2.0 ** -min(max(shift, 0), _MAX_SHIFT)
